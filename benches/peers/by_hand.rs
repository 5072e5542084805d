//! The floor: the command lines of `vmrunner plan`, started together with no supervisor.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::machine;
use crate::probe::now;
use crate::support::{Finished, Host};

#[derive(Clone)]
pub struct Plan {
    swtpm: Vec<String>,
    qemu: Vec<String>,
}

pub struct ByHand {
    children: [Child; 2],
    /// Each with its option.
    sockets: Vec<(String, UnixStream)>,
    /// Just before the first exec.
    pub started: f64,
}

impl Plan {
    /// The VM in `folder` must have been started once.
    pub fn of(host: &Host, folder: &str) -> Self {
        Self::printed_by(&mut machine::command(host, "plan", folder))
    }

    /// Replaces the value of each of QEMU's properties that `is_it`.
    pub fn with(mut self, is_it: impl Fn(&str) -> bool, value: &str) -> Self {
        for argument in &mut self.qemu {
            let replace = |property: &str| match property.split_once('=') {
                Some((key, old)) if is_it(old) => format!("{key}={value}"),
                _ => property.to_owned(),
            };
            *argument = Vec::from_iter(argument.split(',').map(replace)).join(",");
        }
        self
    }

    pub fn printed_by(command: &mut Command) -> Self {
        let mut plan = Finished::of(command.arg("--json")).json();
        let [swtpm, qemu] =
            ["swtpm", "qemu"].map(|name| serde_json::from_value(plan[name].take()).unwrap());
        Self { swtpm, qemu }
    }

    /// The guest runs at once. Nobody could set its balloon or its password first.
    pub fn never_held(mut self) -> Self {
        self.qemu.retain(|argument| argument != "-S");
        self
    }

    /// To receive a guest. A second swtpm needs a folder of its own.
    pub fn incoming(&self, tpm_folder: &str) -> Self {
        let mut plan = self.clone();
        if !plan.qemu.iter().any(|it| it == "-incoming") {
            plan.qemu.extend(["-incoming".into(), "defer".into()]);
        }
        for state in plan.swtpm.iter_mut().filter(|it| it.starts_with("dir=")) {
            *state = format!("dir={tpm_folder}");
        }
        plan
    }

    pub fn start(&self) -> ByHand {
        let (for_swtpm, for_qemu) = UnixStream::pair().unwrap();
        let mut for_qemu = Some(for_qemu);
        let mut ours = Vec::new();
        let mut swtpm = Launch::new(&self.swtpm, |_| for_swtpm.try_clone().unwrap());
        drop(for_swtpm);
        let mut qemu = Launch::new(&self.qemu, |option| {
            if option.contains("id=swtpm") {
                return for_qemu.take().unwrap();
            }
            let (mut our_end, its_end) = UnixStream::pair().unwrap();
            let has = |wanted: &str| self.qemu.iter().any(|argument| argument == wanted);
            if option.contains("id=qmp") && has("-S") && !has("-incoming") {
                // They wait in the socket, so QEMU never waits for us.
                let commands = br#"{"execute":"qmp_capabilities"}{"execute":"cont"}"#;
                our_end.write_all(commands).unwrap();
            }
            ours.push((option.to_owned(), our_end));
            its_end
        });
        ByHand {
            started: now(),
            children: [swtpm.spawn(), qemu.spawn()],
            sockets: ours,
        }
    }
}

impl ByHand {
    pub fn qmp(&self) -> &UnixStream {
        self.socket("id=qmp")
    }

    pub fn socket(&self, word: &str) -> &UnixStream {
        &self
            .sockets
            .iter()
            .find(|(option, _)| option.contains(word))
            .unwrap()
            .1
    }

    /// Waits for both to exit, and returns that time.
    pub fn exited(mut self) -> f64 {
        for child in &mut self.children {
            assert!(child.wait().unwrap().success());
        }
        now()
    }
}

struct Launch {
    command: Command,
    inherited: Vec<UnixStream>,
}

impl Launch {
    /// Each option with `fd=N` gets the number of the socket that is made for it.
    fn new(argv: &[String], mut socket_for: impl FnMut(&str) -> UnixStream) -> Self {
        let mut command = Command::new(&argv[0]);
        let mut inherited = Vec::new();
        for argument in &argv[1..] {
            if let Some((before, _)) = argument.rsplit_once("fd=") {
                let socket = socket_for(argument);
                command.arg(format!("{before}fd={}", socket.as_raw_fd()));
                inherited.push(socket);
            } else {
                command.arg(argument);
            }
        }
        command.env_clear().stdin(Stdio::null());
        command.stdout(Stdio::null()).stderr(Stdio::null());
        Self { command, inherited }
    }

    fn spawn(&mut self) -> Child {
        for socket in &self.inherited {
            fcntl(socket, FcntlArg::F_SETFD(FdFlag::empty())).unwrap();
        }
        let child = self.command.spawn().unwrap();
        self.inherited.clear();
        child
    }
}
