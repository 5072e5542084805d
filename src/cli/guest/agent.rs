//! One command's use of the guest agent: its calls, its deadline, and what it leaves to the runner.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use qapi::{Command, qga};
use serde_json::{Value, json};

use crate::api::Failure;
use crate::api::status::State;
use crate::cli::interrupts::Interrupts;
use crate::cli::watch;
use crate::control::client::{ClientError, Runner, Will};
use crate::control::protocol::{AgentCall, Request, agent_in_use};
use crate::lifecycle::CallError;

const REPLY_SECONDS: u32 = 300;
/// A reply that is under way when the time is up may hold output, or a process id.
const LAST_REPLY: Duration = Duration::from_secs(5);
const WINDING_DOWN: Duration = Duration::from_secs(30);
/// How soon a signal or the deadline is noticed.
pub const GLANCE: Duration = Duration::from_millis(100);
const FILE_CALLS: [&str; 6] = ["open", "close", "read", "write", "flush", "seek"];

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error("interrupted")]
    Interrupted,
    #[error("timed out")]
    TimedOut,
    #[error("the output was closed")]
    OutputClosed,
    /// By the agent itself, so the call has had no effect.
    #[error("the guest agent: {0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
}

impl From<Trouble> for Failure {
    fn from(trouble: Trouble) -> Self {
        Self::failed(trouble)
    }
}

impl From<ClientError> for Trouble {
    fn from(error: ClientError) -> Self {
        let text = error.to_string();
        let is_runners = |why| {
            [CallError::Timeout, CallError::Closed]
                .iter()
                .any(|it| it.to_string() == why)
        };
        match text.strip_prefix("the guest agent: ") {
            Some(why) if !is_runners(why) => Self::Refused(why.to_owned()),
            _ => Self::Failed(text),
        }
    }
}

pub struct Agent<'a> {
    runner: Runner,
    connection: u64,
    pub is_windows: bool,
    interrupts: &'a Interrupts,
    deadline: Cell<Option<Instant>>,
    is_winding_down: Cell<bool>,
    /// A call got no reply, so tidying up is left to the runner.
    is_out_of_reach: Cell<bool>,
    /// An older runner takes none.
    will: RefCell<Option<Will>>,
}

impl<'a> Agent<'a> {
    pub fn of(
        runner: Runner,
        timeout: Option<Duration>,
        interrupts: &'a Interrupts,
    ) -> Result<Self, Failure> {
        // The agent of a paused guest would act whenever the guest is resumed.
        let status = runner.glance()?;
        if status.state == State::Paused {
            return Err(Failure::failed(watch::state(&status)));
        }
        let connection = agent_in_use(&status.guest);
        Ok(Self {
            will: RefCell::new(runner.will(connection).ok()),
            runner,
            connection,
            is_windows: json!(status.guest)["osinfo"]["id"] == "mswindows",
            interrupts,
            deadline: Cell::new(timeout.and_then(|it| Instant::now().checked_add(it))),
            is_winding_down: Cell::new(false),
            is_out_of_reach: Cell::new(false),
        })
    }

    /// Every loop asks this.
    pub fn may_go_on(&self) -> Result<(), Trouble> {
        if self.interrupts.has_come() && !self.is_winding_down.get() {
            Err(Trouble::Interrupted)
        } else if watch::is_past(self.deadline.get()) {
            Err(Trouble::TimedOut)
        } else {
            Ok(())
        }
    }

    /// Gives time to tidy up, after a signal or the deadline.
    pub fn wind_down(&self) {
        self.wind_down_within(WINDING_DOWN);
    }

    pub fn wind_down_within(&self, time: Duration) {
        self.is_winding_down.set(true);
        self.deadline.set(Some(Instant::now() + time));
    }

    /// Has the runner make this call if this process is killed.
    pub fn bequeath<C: Command>(&self, command: &C) {
        if let Some(will) = &mut *self.will.borrow_mut() {
            will.add(&AgentCall {
                name: C::NAME.into(),
                arguments: json!(command),
            });
        }
    }

    /// The most bytes for one read or write. An older runner drops a reply above 256 KiB.
    pub fn portion(&self) -> usize {
        match *self.will.borrow() {
            Some(_) => 512 << 10,
            None => 128 << 10,
        }
    }

    pub fn has_file_calls(&self) -> Result<bool, Trouble> {
        loop {
            let info = self.call(&qga::guest_info {})?;
            let is_enabled = |verb: &&str| {
                let mut commands = info.supported_commands.iter();
                commands.any(|it| it.enabled && it.name.strip_prefix("guest-file-") == Some(verb))
            };
            let has_all = FILE_CALLS.iter().all(is_enabled);
            if has_all || !self.await_thaw()? {
                return Ok(has_all);
            }
        }
    }

    /// Sits out a freeze of the guest's file systems, during which the agent refuses nearly all.
    pub fn call<C: Command>(&self, command: &C) -> Result<C::Ok, Trouble> {
        let mut may_have_just_thawed = true;
        let reply = loop {
            match self.exchange(C::NAME, json!(command)) {
                Err(Trouble::Refused(why)) if why.contains("has been disabled") => {
                    if !self.await_thaw()? && !std::mem::take(&mut may_have_just_thawed) {
                        return Err(Trouble::Refused(format!(
                            "{why}; allow {} in the agent's settings in the guest",
                            C::NAME
                        )));
                    }
                }
                reply => break reply?,
            }
        };
        serde_json::from_value(reply).map_err(|_| {
            Trouble::Failed(format!("the guest agent's reply to {} is garbled", C::NAME))
        })
    }

    /// Whether the guest was frozen.
    fn await_thaw(&self) -> Result<bool, Trouble> {
        let mut was_frozen = false;
        loop {
            match self.exchange(qga::guest_fsfreeze_status::NAME, json!({})) {
                Ok(status) if status == "frozen" => was_frozen = true,
                Ok(_) | Err(Trouble::Refused(_)) => return Ok(was_frozen),
                Err(trouble) => return Err(trouble),
            }
            self.may_go_on()?;
            std::thread::sleep(GLANCE);
        }
    }

    fn exchange(&self, name: &str, arguments: Value) -> Result<Value, Trouble> {
        if self.is_out_of_reach.get() {
            return Err(Trouble::Failed("the guest agent does not answer".into()));
        }
        let reply = self.ask(&Request::Agent {
            name: name.into(),
            arguments,
            timeout_seconds: REPLY_SECONDS,
            connection: Some(self.connection),
        });
        (self.is_out_of_reach).set(!matches!(reply, Ok(_) | Err(Trouble::Refused(_))));
        reply
    }

    fn ask(&self, request: &Request) -> Result<Value, Trouble> {
        let mut conversation = self.runner.send(request)?;
        let mut limit = Instant::now() + Duration::from_secs(REPLY_SECONDS.into()) + LAST_REPLY;
        loop {
            match conversation.next(Some(Instant::now() + GLANCE)) {
                Err(ClientError::Timeout) if Instant::now() < limit => {}
                Err(ClientError::Timeout) => {
                    self.may_go_on()?;
                    return Err(ClientError::Timeout.into());
                }
                reply => return Ok(reply?),
            }
            if self.may_go_on().is_err() {
                limit = limit.min(Instant::now() + LAST_REPLY);
            }
        }
    }
}

impl Drop for Agent<'_> {
    fn drop(&mut self) {
        if let Some(will) = self.will.take()
            && !self.is_out_of_reach.get()
        {
            will.revoke();
        }
    }
}

/// The agent announces nothing, so it is asked: often at first, and less so while nothing happens.
pub struct Pace {
    pause: Duration,
    round_began: Instant,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            pause: Duration::from_millis(2),
            round_began: Instant::now(),
        }
    }

    /// At least as long as the asking took, which a slow guest could have spent on the command.
    pub fn rest(&mut self, sleep: impl FnOnce(Duration)) {
        sleep(self.pause.max(self.round_began.elapsed()).min(2 * GLANCE));
        self.pause = (self.pause * 3 / 2).min(2 * GLANCE);
        self.round_began = Instant::now();
    }
}
