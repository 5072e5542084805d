//! A program on a real pseudo-terminal, which is its controlling terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::signal::kill;
use nix::sys::termios::{LocalFlags, Termios, tcgetattr};
use nix::unistd::Pid;

use crate::support::{Signal, wait_for, wait_until};

pub const ESCAPE: &str = "\x1d";
pub const CTRL_C: &str = "\x03";

/// The screen is read only while a test waits for something.
pub struct Pty {
    master: PtyMaster,
    terminal: File,
    settings_before: Termios,
    child: Child,
    screen: Vec<u8>,
    /// How much of the screen `expect` has passed.
    seen: usize,
}

impl Pty {
    pub fn spawn(command: &Command) -> Self {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let master = posix_openpt(flags).unwrap();
        grantpt(&master).and(unlockpt(&master)).unwrap();
        let mut options = File::options();
        options.read(true).write(true);
        options.custom_flags(OFlag::O_NOCTTY.bits());
        let terminal = options.open(ptsname_r(&master).unwrap()).unwrap();
        let settings_before = tcgetattr(&terminal).unwrap();
        let stream = || terminal.try_clone().unwrap();
        let variables = command.get_envs();
        let child = Command::new("setsid")
            // Tests that were started in the background inherit an ignored SIGINT.
            .args(["--ctty", "env", "--default-signal"])
            .arg(command.get_program())
            .args(command.get_args())
            .current_dir(command.get_current_dir().unwrap_or(".".as_ref()))
            .env_clear()
            .env("TERM", "xterm")
            .envs(variables.filter_map(|(name, value)| Some((name, value?))))
            .stdin(stream())
            .stdout(stream())
            .stderr(stream())
            .spawn()
            .unwrap();
        Self {
            master,
            terminal,
            settings_before,
            child,
            screen: Vec::new(),
            seen: 0,
        }
    }

    pub fn type_in(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().try_into().unwrap()), signal).unwrap();
    }

    /// Everything so far, without carriage returns.
    pub fn screen(&mut self) -> String {
        // It ends with "would block", and keeps what it has read.
        let _ = self.master.read_to_end(&mut self.screen);
        String::from_utf8_lossy(&self.screen).replace('\r', "")
    }

    /// Waits for `text`, after what earlier calls found. Returns what lay between.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let between = wait_for(&format!("{text:?} on the terminal"), || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let screen = self.screen();
            let tail = &screen[screen.floor_char_boundary(screen.len().saturating_sub(2000))..];
            match screen[self.seen..].split_once(text) {
                Some((between, _)) => Ok(between.to_owned()),
                None if has_ended => panic!("it ended without {text:?}: {tail:?}"),
                None => Err(format!("{tail:?}")),
            }
        });
        self.seen += between.len() + text.len();
        between
    }

    /// The exit code, or 128 plus the signal.
    #[track_caller]
    pub fn wait_exit(&mut self) -> i32 {
        wait_until("the program on the terminal to end", || {
            self.screen();
            self.has_ended()
        });
        let status = self.child.wait().unwrap();
        status.code().or(status.signal().map(|n| 128 + n)).unwrap()
    }

    /// Reads nothing.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn is_raw(&self) -> bool {
        let cooked = LocalFlags::ICANON | LocalFlags::ECHO | LocalFlags::ISIG;
        !self.settings().local_flags.intersects(cooked)
    }

    #[track_caller]
    pub fn assert_restored(&self) {
        assert_eq!(self.settings(), self.settings_before);
    }

    fn settings(&self) -> Termios {
        tcgetattr(&self.terminal).unwrap()
    }
}

impl Drop for Pty {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// `command` as the `"$@"` of a shell script.
pub fn in_shell(script: &str, command: &Command) -> Command {
    let mut shell = Command::new("/bin/bash");
    shell.args(["--norc", "-c", script, "bash"]);
    shell.arg(command.get_program()).args(command.get_args());
    let variables = command.get_envs();
    shell.envs(variables.filter_map(|(name, value)| Some((name, value?))));
    shell
}
