//! Has the vmop agent log the wanted user in or out.
//!
//! A command ends the user's desktop, so one is sent only when the wanted user changes or the
//! agent starts, and a failed one is not repeated.

use std::collections::VecDeque;

use super::event::{Action, Step};
use crate::api::status::{GuestStatus, Login as LoginStatus};
use crate::spec::User;

const READY: u16 = 220;
const GOODBYE: u16 = 240;
const LOGGED_IN: u16 = 201;
const LOGGED_OUT: u16 = 202;
/// More than this, and the agent has stopped answering.
const MOST_UNANSWERED: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Login {
    wanted: Option<User>,
    connected: bool,
    /// The user of each command; `None` is a logout.
    unanswered: VecDeque<Option<String>>,
    confirmed: Option<String>,
    failure: Option<String>,
}

impl Login {
    pub fn new(wanted: Option<User>) -> Self {
        Self {
            wanted,
            ..Self::default()
        }
    }

    pub fn want(&mut self, user: Option<User>, step: &mut Step) {
        self.wanted = user;
        if self.connected {
            self.command(step);
        }
    }

    /// Whether the agent is there, and whom it has logged in.
    pub fn state(&self) -> (bool, Option<String>) {
        (self.connected, self.confirmed.clone())
    }

    /// The agent of a guest that has run elsewhere does not greet again.
    pub fn inherit(&mut self, connected: bool, confirmed: Option<String>, step: &mut Step) {
        (self.connected, self.confirmed) = (self.connected || connected, confirmed);
        if connected && self.confirmed.as_deref() != self.wanted.as_ref().and_then(User::name) {
            self.command(step);
        }
    }

    fn command(&mut self, step: &mut Step) {
        if self.unanswered.len() == MOST_UNANSWERED {
            self.unanswered.pop_front();
        }
        // For a name that cannot be used, the user before must still leave.
        let name = self.wanted.as_ref().and_then(User::name);
        self.unanswered.push_back(name.map(str::to_owned));
        self.failure = None;
        let line = name.map_or("logout".into(), |user| format!("login {user}"));
        step.act(Action::TellVmopAgent(line));
    }

    pub fn disconnected(&mut self) {
        *self = Self::new(self.wanted.take());
    }

    pub fn heard(&mut self, code: u16, text: &str, step: &mut Step) {
        match code {
            ..200 => {}
            READY => {
                self.disconnected();
                self.connected = true;
                self.command(step);
            }
            GOODBYE => self.disconnected(),
            _ => match (code, self.unanswered.pop_front()) {
                (LOGGED_IN, Some(Some(user))) => {
                    step.info(format!("display: {user} is logged in"));
                    self.confirmed = Some(user);
                }
                (LOGGED_OUT, _) => {
                    if let Some(user) = self.confirmed.take() {
                        step.info(format!("display: {user} is logged out"));
                    }
                }
                (_, Some(user)) => {
                    let what = user.map_or("log out".into(), |user| format!("log in {user}"));
                    let failure = format!("the vmop agent could not {what}: {code} {text}");
                    step.warn(&failure);
                    self.failure = Some(failure);
                }
                (_, None) => {}
            },
        }
    }

    pub fn warning(&self) -> Option<String> {
        self.failure.clone()
    }

    pub fn describe(&self, status: &mut GuestStatus) {
        status.vmop_agent_connected = self.connected;
        status.logged_in_user.clone_from(&self.confirmed);
        // `NotRequested` opens the console to others, so it waits for the logout.
        status.login = match (&self.wanted, &self.confirmed) {
            (None, None) => LoginStatus::NotRequested,
            _ if !self.connected => LoginStatus::VmopAgentDisconnected,
            (Some(User::Named(wanted)), Some(user)) if wanted == user => LoginStatus::LoggedIn,
            _ => LoginStatus::Processing,
        };
    }
}
