//! The display's password and its client.

use super::delivery::Delivery;
use super::event::{Answer, Call, CallError, SpiceClient, Step, Time};
use crate::api::status::SpiceStatus;
use crate::spec::{Password, VmSpec};

#[derive(Debug)]
pub(super) struct Display {
    /// `None` where SPICE started without one, which cannot change while QEMU runs.
    password: Option<Delivery<Password>>,
    passwords_set: u64,
    client: Option<SpiceClient>,
}

impl Display {
    pub fn new(spec: &VmSpec) -> Self {
        let spice = spec.display.spice.as_ref();
        let password = spice
            .and_then(|spice| spice.password.as_ref())
            .map(|password| Delivery::new(password.clone(), None));
        Self {
            password,
            passwords_set: 0,
            client: None,
        }
    }

    pub fn want(&mut self, password: &Password) {
        if let Some(setting) = &mut self.password {
            setting.want(password);
        }
    }

    pub fn is_prepared(&self) -> bool {
        self.password
            .as_ref()
            .is_none_or(|setting| setting.is_applied() || setting.error().is_some())
    }

    pub fn is_pending(&self) -> bool {
        self.password.as_ref().is_some_and(|it| !it.is_applied())
    }

    pub fn password_set(
        &mut self,
        password: Password,
        result: Result<Answer, CallError>,
        step: &mut Step,
    ) {
        let Some(setting) = &mut self.password else {
            return;
        };
        match setting.finished(password, result, step.now) {
            Some(Ok(())) => {
                self.passwords_set += 1;
                if self.passwords_set > 1 {
                    step.info("display: the new password is set");
                }
            }
            Some(Err(error)) => step.warn(password_problem(&error)),
            None => {}
        }
    }

    pub fn connected(&mut self, client: SpiceClient, step: &mut Step) {
        step.info(format!("display: {} connected", client.host));
        self.client = Some(client);
    }

    /// Each of a client's channels has a port of its own; only the main one counts.
    pub fn disconnected(&mut self, client: &SpiceClient, step: &mut Step) {
        if self.client.take_if(|main| main == client).is_some() {
            step.info(format!("display: {} disconnected", client.host));
        }
    }

    pub fn reconcile(&mut self, step: &mut Step) {
        if let Some(password) = self
            .password
            .as_mut()
            .and_then(|setting| setting.take(step.now))
        {
            step.call(Call::SetPassword(password));
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.password.as_ref()?.next()
    }

    pub fn warning(&self) -> Option<String> {
        self.password.as_ref()?.error().map(password_problem)
    }

    pub fn describe(&self, status: &mut SpiceStatus) {
        status.client = self.client.as_ref().map(|client| client.host.clone());
        status.passwords_set = self.password.as_ref().map(|_| self.passwords_set);
    }
}

fn password_problem(error: &CallError) -> String {
    format!("display: QEMU did not take the password: {error}")
}
