//! What is known of the QEMU guest agent.

use serde_json::Value;

use super::event::{Answer, Call, CallError, Step, Time};
use super::pace::Pace;
use crate::api::status::GuestStatus;

#[derive(Debug, Default)]
pub(super) struct GuestAgent {
    port_open: bool,
    answered: bool,
    connections: u64,
    osinfo: Option<Value>,
    ask: Pace,
}

impl GuestAgent {
    pub fn is_connected(&self) -> bool {
        self.port_open
    }

    pub fn answers(&self) -> bool {
        self.answered
    }

    pub fn port_changed(&mut self, open: bool) {
        self.port_open = open;
        // QEMU tells of a port once a second at most, so a second opening hides a close.
        self.answered = false;
        if open {
            self.ask.restart()
        } else {
            self.ask.cancel()
        }
    }

    pub fn answered(&mut self, result: Result<Answer, CallError>, step: &mut Step) {
        self.ask.finished();
        match result {
            _ if !self.port_open => return,
            Ok(Answer::OsInfo(osinfo)) => self.osinfo = Some(osinfo),
            // An agent that has this command switched off is there all the same.
            Ok(_) | Err(CallError::Refused(_)) => {}
            Err(_) => return self.ask.back_off(step.now),
        }
        if !std::mem::replace(&mut self.answered, true) {
            self.connections += 1;
            let name = self
                .osinfo
                .as_ref()
                .and_then(|osinfo| osinfo["pretty-name"].as_str());
            step.info(format!(
                "the guest agent answers: {}",
                name.unwrap_or("unknown OS")
            ));
        }
    }

    pub fn reconcile(&mut self, step: &mut Step) {
        if self.ask.take(step.now) {
            step.call(Call::AgentOsInfo);
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.ask.next()
    }

    pub fn describe(&self, status: &mut GuestStatus) {
        status.booted = self.answered;
        status.agent_connections = self.connections;
        status.osinfo.clone_from(&self.osinfo);
    }
}
