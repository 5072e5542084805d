//! `vmrunner console`

use std::io;
use std::sync::mpsc;

use nix::sys::signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SigSet, Signal, raise};

use super::target::Target;
use crate::api::Failure;
use crate::sys::terminal::{self, ESCAPE_NAME, Event, RawTerminal};

enum End {
    Relay(Event),
    Signal(Signal),
}

pub fn console(target: &Target) -> Result<(), Failure> {
    let port = target.find()?.console()?;
    let broken = |error: io::Error| Failure::failed(format!("cannot attach the console: {error}"));
    let (ender, ends) = mpsc::channel();

    // Held back, in every thread, until the terminal is as it was.
    let signals: SigSet = [SIGTERM, SIGINT, SIGHUP, SIGQUIT].into_iter().collect();
    signals.thread_block().map_err(|e| broken(e.into()))?;
    let on_signal = ender.clone();
    std::thread::Builder::new()
        .spawn(move || signals.wait().map(|one| on_signal.send(End::Signal(one))))
        .map_err(broken)?;

    let terminal = RawTerminal::enter();
    let is_interactive = terminal.is_some();
    let say = |text: &str| {
        if is_interactive {
            terminal::write_briefly(io::stderr(), format!("{text}\n"));
        }
    };
    say(&format!(
        "Connected to the serial port; {ESCAPE_NAME} detaches."
    ));
    terminal::relay(port, move |event| drop(ender.send(End::Relay(event)))).map_err(broken)?;
    let end = ends.recv();
    drop(terminal);
    let _ = signals.thread_unblock();
    match end {
        Ok(End::Relay(Event::PortClosed)) => say("\nThe VM has stopped."),
        Ok(End::Relay(Event::Escape)) => say("\nDetached; the VM keeps running."),
        Ok(End::Signal(signal)) => drop(raise(signal)),
        Ok(End::Relay(Event::OutputClosed)) | Err(_) => {}
    }
    Ok(())
}
