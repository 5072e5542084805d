//! What the manager is to be told, worked out from the runner's status.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use crate::api::status::{Level, Login, State, Status};

/// A moving balloon reports every second. Its target is written at once.
const RAM_INTERVAL: Duration = Duration::from_secs(15);
/// The guest writes this, and must not be able to make our patches too large.
const OSINFO_LIMIT: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    RunnerStarted,
    VmStarted,
    VmBooted,
    VmTerminating,
    VmStopped,
}

impl Phase {
    pub fn of(status: &Status) -> Self {
        match status.state {
            State::Starting => Self::RunnerStarted,
            State::Stopping => Self::VmTerminating,
            _ if status.guest.booted => Self::VmBooted,
            _ => Self::VmStarted,
        }
    }

    /// The reason, and the message.
    pub fn why(self) -> (&'static str, &'static str) {
        match self {
            Self::RunnerStarted => ("RunnerStarted", "The runner is preparing the VM"),
            Self::VmStarted => ("VmStarted", "The VM has started"),
            Self::VmBooted => ("VmBooted", "The guest agent has answered"),
            Self::VmTerminating => ("VmTerminating", "The VM is shutting down"),
            Self::VmStopped => ("VmStopped", "The VM is off"),
        }
    }

    fn is_running(self) -> bool {
        !matches!(self, Self::RunnerStarted | Self::VmStopped)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition {
    pub kind: &'static str,
    pub holds: bool,
    pub reason: &'static str,
    pub message: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passwords {
    NotKnownYet,
    Unprotected,
    /// How many QEMU has accepted in this run.
    Accepted(u64),
}

/// Two equal reports need no second write.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub phase: Phase,
    pub runner_version: String,
    pub specs_applied: u64,
    pub cpus: u64,
    pub ram: u64,
    pub passwords: Passwords,
    pub osinfo: Option<Value>,
    pub console_client: String,
    pub logged_in_user: Option<String>,
    pub conditions: [Condition; 5],
}

/// Remembers what the latest status alone does not tell.
#[derive(Default)]
pub struct Observer {
    console_was_used: bool,
    /// The size last reported, and when.
    ram: Option<(u64, Instant)>,
}

impl Observer {
    pub fn report(&mut self, status: &Status, phase: Phase, now: Instant) -> Report {
        let running = phase.is_running();
        let guest = &status.guest;
        let spice = status.spice.as_ref().filter(|_| running);
        let client = spice.and_then(|spice| spice.client.clone());
        self.console_was_used |= client.is_some();
        let (cpus, ram) = match phase {
            Phase::RunnerStarted => (1, status.ram.maximum),
            Phase::VmStopped => (0, 0),
            _ => (status.cpus.current, self.ram(&status.ram, now)),
        };
        let osinfo = guest
            .osinfo
            .as_ref()
            .filter(|info| running && info.is_object() && info.to_string().len() <= OSINFO_LIMIT);
        Report {
            phase,
            runner_version: status.runner_version.clone(),
            specs_applied: status.specs_applied,
            cpus,
            ram,
            passwords: passwords(status),
            osinfo: osinfo.cloned(),
            logged_in_user: guest.logged_in_user.clone().filter(|_| running),
            conditions: [
                condition("Running", running, phase.why()),
                condition("Booted", phase == Phase::VmBooted, phase.why()),
                console(client.is_some(), running && self.console_was_used),
                vmop_agent(running && guest.vmop_agent_connected),
                login(running.then_some(guest.login)),
            ],
            console_client: client.unwrap_or_default(),
        }
    }

    /// When a size that was held back is to be reported.
    pub fn ram_due(&self, ram: &Level) -> Option<Instant> {
        let (reported, at) = self.ram?;
        (ram.current != 0 && reported != ram.current).then(|| at + RAM_INTERVAL)
    }

    fn ram(&mut self, ram: &Level, now: Instant) -> u64 {
        let held_back = ram.current != ram.desired && self.ram_due(ram).is_some_and(|at| now < at);
        let reported = self.ram.map(|(size, _)| size);
        if ram.current != 0 && !held_back && reported != Some(ram.current) {
            self.ram = Some((ram.current, now));
        }
        self.ram.map_or(ram.maximum, |(size, _)| size)
    }
}

pub fn passwords(status: &Status) -> Passwords {
    match status.spice.as_ref().map(|spice| spice.passwords_set) {
        Some(Some(count)) => Passwords::Accepted(count),
        _ if matches!(status.state, State::Running | State::Paused) => Passwords::Unprotected,
        _ => Passwords::NotKnownYet,
    }
}

fn condition(
    kind: &'static str,
    holds: bool,
    (reason, message): (&'static str, &'static str),
) -> Condition {
    Condition {
        kind,
        holds,
        reason,
        message,
    }
}

fn console(connected: bool, was_used: bool) -> Condition {
    let why = match (connected, was_used) {
        (true, _) => ("Connected", "A client is connected"),
        (false, true) => ("Disconnected", "The client has disconnected"),
        (false, false) => ("VmStopped", "No client has connected since the VM was off"),
    };
    condition("ConsoleConnected", connected, why)
}

fn vmop_agent(connected: bool) -> Condition {
    let why = if connected {
        ("VmopAgentStarted", "The vmop agent is ready")
    } else {
        ("VmStopped", "The vmop agent is not running")
    };
    condition("VmopAgentConnected", connected, why)
}

/// The manager opens the console to ordinary users only on `NotRequested` or their own login.
fn login(login: Option<Login>) -> Condition {
    let why = match login {
        None => ("VmStopped", "The VM is not running"),
        Some(Login::NotRequested) => ("NotRequested", "No user is to be logged in"),
        Some(Login::VmopAgentDisconnected) => {
            ("VmopAgentDisconnected", "Waiting for the vmop agent")
        }
        Some(Login::Processing) => ("Processing", "The vmop agent has not confirmed the login"),
        Some(Login::LoggedIn) => ("LoggedIn", "The user is logged in"),
    };
    condition("UserLoggedIn", login == Some(Login::LoggedIn), why)
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    pub fn busy_vm() -> Status {
        serde_json::from_value(json!({
            "name": "desk", "state": "running", "runnerVersion": "1.2.3", "specsApplied": 1,
            "cpus": {"current": 2, "desired": 3, "maximum": 4},
            "ram": {"current": 1 << 29, "desired": 1 << 29, "maximum": 1 << 30},
            "spice": {"client": "192.0.2.7", "passwordsSet": 1},
            "guest": {"booted": true, "osinfo": {"id": "debian"}, "vmopAgentConnected": true,
                      "login": "LoggedIn", "loggedInUser": "kim"},
        }))
        .unwrap()
    }

    pub fn report_of(status: &Status) -> Report {
        Observer::default().report(status, Phase::of(status), Instant::now())
    }

    fn reasons(report: &Report) -> String {
        let show = |c: Condition| format!("{}{}", if c.holds { "+" } else { "-" }, c.reason);
        report.conditions.map(show).join(" ")
    }

    #[test]
    fn conditions_and_fields_follow_the_phase() {
        use Phase::*;
        let off = "-VmStopped -VmStopped -VmStopped";
        let on = "+Connected +VmopAgentStarted +LoggedIn";
        for (phase, own, others, cpus, ram) in [
            (
                RunnerStarted,
                "-RunnerStarted -RunnerStarted",
                off,
                1,
                1 << 30,
            ),
            (VmStarted, "+VmStarted -VmStarted", on, 2, 1 << 29),
            (VmBooted, "+VmBooted +VmBooted", on, 2, 1 << 29),
            (
                VmTerminating,
                "+VmTerminating -VmTerminating",
                on,
                2,
                1 << 29,
            ),
            (VmStopped, "-VmStopped -VmStopped", off, 0, 0),
        ] {
            let report = Observer::default().report(&busy_vm(), phase, Instant::now());
            assert_eq!(reasons(&report), format!("{own} {others}"));
            assert_eq!((report.cpus, report.ram), (cpus, ram));
            assert_eq!(report.osinfo.is_some(), others == on);
            assert_eq!(report.logged_in_user.is_some(), others == on);
            assert_eq!(report.console_client.is_empty(), others == off);
        }
    }

    #[test]
    fn a_client_that_has_left_is_told_from_one_that_never_came() {
        let mut alone = busy_vm();
        alone.spice.as_mut().unwrap().client = None;
        let mut observer = Observer::default();
        let seen = [&alone, &busy_vm(), &alone].map(|status| {
            let report = observer.report(status, Phase::VmBooted, Instant::now());
            report.conditions[2].reason
        });
        assert_eq!(seen, ["VmStopped", "Connected", "Disconnected"]);
    }

    #[test]
    fn a_moving_balloon_is_reported_seldom_and_its_target_at_once() {
        let start = Instant::now();
        let mut observer = Observer::default();
        let mut at = |seconds, current| {
            let level = Level {
                current,
                desired: 100,
                maximum: 1000,
                ..Level::default()
            };
            let size = observer.ram(&level, start + Duration::from_secs(seconds));
            let due = observer.ram_due(&level).map(|due| (due - start).as_secs());
            (size, due)
        };
        assert_eq!(at(0, 0), (1000, None));
        assert_eq!(at(0, 900), (900, None));
        assert_eq!(at(1, 800), (900, Some(15)));
        assert_eq!(at(15, 700), (700, None));
        assert_eq!(at(16, 100), (100, None));
    }

    #[test]
    fn osinfo_that_the_server_would_refuse_is_left_out() {
        for hostile in [json!("text"), json!({"id": "x".repeat(OSINFO_LIMIT)})] {
            let mut status = busy_vm();
            status.guest.osinfo = Some(hostile);
            assert_eq!(report_of(&status).osinfo, None);
        }
    }

    #[test]
    fn a_start_does_not_claim_that_there_is_no_password() {
        let mut status = Status::default();
        assert_eq!(passwords(&status), Passwords::NotKnownYet);
        status.state = State::Running;
        assert_eq!(passwords(&status), Passwords::Unprotected);
    }
}
