//! QEMU's own word on when things happen, from its trace events. So every contender is timed by
//! the same clock at the same place, and nothing polls it meanwhile.

use std::fs::{File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::{Duration, UNIX_EPOCH};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::support::{Host, PATIENCE, run};

/// In milliseconds, on the clock of the trace.
pub fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs_f64() * 1e3
}

pub struct Probe {
    trace: BufReader<File>,
    monitor: String,
    /// For QEMU.
    pub arguments: Vec<String>,
}

impl Probe {
    pub fn new(host: &Host, name: &str, events: &[&str]) -> Self {
        let folder = host.path(&format!("probe-{name}"));
        run(&["install", "-d", "-m777", &folder]);
        let (pipe, monitor) = (format!("{folder}/trace"), format!("{folder}/monitor"));
        mkfifo(pipe.as_str(), Mode::empty()).unwrap();
        // As a writer too, so that the pipe outlasts each QEMU.
        let trace = File::options().read(true).write(true).open(&pipe).unwrap();
        let for_all = Permissions::from_mode(0o666);
        trace.set_permissions(for_all).unwrap();

        let mut options = vec![
            ("-msg", "timestamp=on".to_owned()),
            ("-D", pipe),
            ("-monitor", format!("unix:{monitor},server=on,wait=off")),
        ];
        for event in events {
            options.push(("-trace", (*event).to_owned()));
        }
        let arguments = options.into_iter().flat_map(|(flag, v)| [flag.into(), v]);
        Self {
            trace: BufReader::new(trace),
            monitor,
            arguments: arguments.collect(),
        }
    }

    /// For [`Self::running`] and [`Self::power_off`].
    pub fn of_runs(host: &Host, name: &str) -> Self {
        let events = ["runstate_set", "qemu_system_shutdown_request"];
        Self::new(host, name, &events)
    }

    /// For [`Self::device_added`]. These events would fill the pipe while QEMU starts.
    pub fn follow_commands(&self) {
        let events = ["handle_qmp_command", "monitor_qmp_respond"];
        let mut monitor = UnixStream::connect(&self.monitor).unwrap();
        for event in events {
            writeln!(monitor, "trace-event {event} on").unwrap();
        }
        // The prompt, `(qemu)`, follows the greeting and each command.
        let prompts = BufReader::new(monitor).split(b')');
        prompts.take(events.len() + 1).for_each(drop);
    }

    pub fn device_added(&mut self) -> f64 {
        self.next(|line| line.contains("device_add"));
        self.next(|line| line.contains("monitor_qmp_respond"))
    }

    /// When the guest's CPUs began to run.
    pub fn running(&mut self) -> f64 {
        self.next(|line| line.trim_end().ends_with("(running)"))
    }

    /// Writes S5 to the ACPI sleep register, as a guest's kernel does last, and returns when the
    /// chipset took it. That spares a boot for each sample.
    pub fn power_off(&mut self) -> f64 {
        let mut monitor = UnixStream::connect(&self.monitor).unwrap();
        self.skip_all();
        // The register is there once the firmware has mapped it.
        while !self.has_line(Duration::from_millis(100)) {
            monitor.write_all(b"o /h 0x604 0x2000\n").unwrap();
        }
        self.next(|line| line.contains("qemu_system_shutdown_request"))
    }

    /// The time of the next event that is wanted.
    pub fn next(&mut self, wanted: impl Fn(&str) -> bool) -> f64 {
        loop {
            assert!(self.has_line(PATIENCE), "QEMU traced nothing");
            let mut line = String::new();
            self.trace.read_line(&mut line).unwrap();
            if wanted(&line) {
                // PID@SECONDS:EVENT ...
                let seconds = line.split(['@', ':']).nth(1).and_then(|s| s.parse().ok());
                return seconds.map(|s: f64| s * 1e3).expect(&line);
            }
        }
    }

    pub fn skip_all(&mut self) {
        while self.has_line(Duration::ZERO) {
            self.trace.skip_until(b'\n').unwrap();
        }
    }

    fn has_line(&self, patience: Duration) -> bool {
        let mut pipe = [PollFd::new(self.trace.get_ref().as_fd(), PollFlags::POLLIN)];
        let patience = PollTimeout::try_from(patience).unwrap();
        !self.trace.buffer().is_empty() || poll(&mut pipe, patience) == Ok(1)
    }
}

/// Lets what the last sample left behind finish.
pub fn settle() {
    sleep(Duration::from_millis(100));
}
