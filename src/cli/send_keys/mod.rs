//! `vmrunner send-keys`

mod keys;

use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::{Value, json};

use self::keys::Chord;
use super::interrupts::Interrupts;
use super::target::Target;
use super::watch;
use crate::api::Failure;
use crate::api::status::State;
use crate::control::client::Runner;
use crate::control::protocol::Request;

/// Firmware takes keys from the controller into a small buffer, which the host cannot see.
const BETWEEN_CHORDS: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(10);
const ASK_CONTROLLER: &str = "i /b 0x64";
const HAS_UNREAD_BYTE: u8 = 1;
const NO_CONTROLLER: u8 = 0xff;

#[derive(Args)]
pub struct SendKeysArgs {
    /// Pressed one after the other, such as ret, f2 or ctrl-alt-delete
    #[arg(value_name = "KEY", required_unless_present = "text", value_parser = keys::chord)]
    keys: Vec<Chord>,
    /// Type this as on a US keyboard, before any KEY
    #[arg(long, allow_hyphen_values = true)]
    text: Option<String>,
    #[command(flatten)]
    target: Target,
}

pub fn send_keys(args: &SendKeysArgs) -> Result<(), Failure> {
    let text = args.text.as_deref().unwrap_or_default();
    let typed: Result<Vec<_>, _> = text.chars().map(keys::typing).collect();
    let chords = [typed.map_err(Failure::bad_input)?, args.keys.clone()].concat();
    let runner = args.target.find()?;
    let status = runner.glance()?;
    if status.state == State::Paused {
        return Err(Failure::failed(watch::state(&status)));
    }
    // No key may stay down.
    Interrupts::held_during(|interrupts| {
        for (sent, chord) in chords.iter().enumerate() {
            if interrupts.has_come() {
                break;
            }
            strike(&runner, chord).map_err(|why| {
                Failure::failed(format!("{why}; {sent} of {} keys were sent", chords.len()))
            })?;
            sleep(BETWEEN_CHORDS);
        }
        Ok(())
    })
}

fn strike(runner: &Runner, chord: &[&str]) -> Result<(), Failure> {
    let event = |key: &str, down: bool| json!({"type": "key", "data": {"down": down, "key": {"type": "qcode", "data": key}}});
    let send = |events: &[Value]| qmp(runner, "input-send-event", json!({"events": events}));
    await_guest(runner)?;
    match chord {
        [] => Ok(()),
        // Together, or a stall of the host would make the guest repeat the key.
        [key] => send(&[event(key, true), event(key, false)]).map(drop),
        [held, rest @ ..] => {
            send(&[event(held, true)])?;
            let struck = strike(runner, rest).and_then(|()| await_guest(runner));
            struck.and(send(&[event(held, false)]).map(drop))
        }
    }
}

/// The keyboard holds 16 bytes, and QEMU drops the rest without a word.
fn await_guest(runner: &Runner) -> Result<(), Failure> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let question = json!({"command-line": ASK_CONTROLLER});
        let answer = qmp(runner, "human-monitor-command", question)?;
        let status = (answer.as_str())
            .and_then(|text| u8::from_str_radix(text.trim().rsplit("0x").next()?, 16).ok());
        if status.is_none_or(|it| it == NO_CONTROLLER || it & HAS_UNREAD_BYTE == 0) {
            return Ok(());
        }
        if Instant::now() > deadline {
            return Err(Failure::failed("the guest does not read its keyboard"));
        }
        sleep(Duration::from_millis(2));
    }
}

fn qmp(runner: &Runner, name: &str, arguments: Value) -> Result<Value, Failure> {
    let name = name.to_owned();
    Ok(runner.ask(&Request::Qmp { name, arguments })?)
}
