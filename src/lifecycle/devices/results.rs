//! What the result of each errand means for its device.

use super::tracked::{Stage, Tracked};
use crate::api::{Exit, Failure};
use crate::lifecycle::errand::{Errand, Found};
use crate::lifecycle::event::{Action, Step};
use crate::lifecycle::wanted::Wanted;
use crate::machine::{Device, DeviceId};
use crate::spec::Bytes;

/// A guest that still has a device after this many requests gets one warning.
const PATIENCE: u32 = 4;

impl Tracked {
    pub fn call_off(&mut self, step: &mut Step) {
        if let (Some((device, _)), false) = (&self.errand, self.is_called_off) {
            self.is_called_off = true;
            step.act(Action::CallOff(device.id.clone()));
        }
    }

    pub fn retry_unless_leaving(&mut self, id: &DeviceId, wanted: &Wanted) {
        if !wanted.changes.departures.contains(id) {
            self.forwards.start_over();
            self.problem.take_if(|_| self.stage == Stage::Coming);
            self.pace.hurry();
        }
    }

    /// Bad input is tried again only after an edit or a SIGHUP, as it may be a large download.
    pub fn fail(&mut self, title: &str, failure: &Failure, step: &mut Step) {
        if self.problem.replace(failure.message.clone()).as_ref() != Some(&failure.message) {
            step.error(format!("{title} is not as the spec wants it: {failure}"));
        }
        if failure.exit != Exit::BadInput {
            self.pace.back_off(step.now);
        }
    }

    /// For a device of which QEMU has nothing.
    pub fn leave(&mut self, id: &DeviceId, wanted: &mut Wanted, step: &mut Step) {
        step.act(Action::LetGo(id.clone()));
        // The edit may have mended what this try has failed on.
        let was_edited = wanted.changes.held_back.contains_key(id);
        if was_edited {
            self.pace.restart();
        }
        wanted.detach(id);
        *self = Self {
            pace: self.pace.clone(),
            problem: (self.problem.take()).filter(|_| self.stage != Stage::Present && !was_edited),
            ..Self::default()
        };
    }

    /// Returns whether the device has given up something of the host.
    pub fn finished(
        &mut self,
        result: Result<Found, Failure>,
        wanted: &mut Wanted,
        step: &mut Step,
    ) -> bool {
        let Some((device, errand)) = self.errand.take() else {
            return false;
        };
        self.pace.finished();
        self.job = None;
        let (title, was_present) = (device.title(), self.stage == Stage::Present);
        match (errand, result) {
            (Errand::Prepare(_), result) => self.prepared(&device, result, wanted, step),
            (Errand::Plug, Ok(_)) => self.arrived(&device, wanted, step),
            (Errand::Plug, Err(failure)) => {
                self.is_in_doubt = true;
                self.pace.hurry();
                self.fail(&title, &failure, step);
            }
            (Errand::Release, Ok(Found::StillThere)) if was_present => self.pace.hurry(),
            (Errand::Release, Ok(Found::StillThere)) => self.arrived(&device, wanted, step),
            (Errand::Release, Ok(_)) => {
                self.went(&device, wanted, step);
                return was_present;
            }
            // QEMU takes a moment to let go of what was behind a device.
            (Errand::Release, Err(_)) => {
                self.is_in_doubt = true;
                self.pace.back_off(step.now);
            }
            (Errand::FindMount, result) => self.heard_agent(&title, result, step),
            (Errand::AskToLeave, result) => self.asked(&title, result, step),
            (Errand::Grow(_, before), Ok(Found::Size(size))) => {
                self.problem = None;
                if let Some(facts) = wanted.host.disks.get_mut(&device.id) {
                    facts.size = size;
                }
                if size > before.size {
                    step.info(format!(
                        "{title}: grown from {} to {}",
                        Bytes(before.size),
                        Bytes(size)
                    ));
                }
            }
            (Errand::Grow(..), Err(failure)) => {
                self.may_have_to_grow |= failure.exit != Exit::BadInput;
                self.fail(&title, &failure, step);
            }
            (Errand::OpenForward(written), Ok(Found::Forward(actual))) => {
                step.info(format!("forwarding {actual}"));
                self.forwards.opened(written, actual);
                self.pace.hurry();
            }
            (Errand::OpenForward(written), Err(failure)) => {
                if self.forwards.was_refused(written, &failure.message) {
                    step.error(format!("{title}: {failure}"));
                }
                self.pace.hurry();
            }
            (Errand::CloseForward(actual), Ok(_)) => {
                step.info(format!("no longer forwarding {actual}"));
                self.forwards.closed(actual);
                self.problem = None;
                self.pace.hurry();
                return true;
            }
            (Errand::CloseForward(_), Err(failure)) => self.fail(&title, &failure, step),
            (Errand::Grow(..) | Errand::OpenForward(_), Ok(_)) => {}
        }
        false
    }

    fn prepared(
        &mut self,
        device: &Device,
        result: Result<Found, Failure>,
        wanted: &mut Wanted,
        step: &mut Step,
    ) {
        let id = device.id.clone();
        if std::mem::take(&mut self.is_called_off) || !wanted.still_awaits(device) {
            self.pace.hurry();
            return step.act(Action::LetGo(id));
        }
        self.warnings = match result {
            Ok(Found::Disk(facts, warnings)) => {
                wanted.host.disks.insert(id, facts);
                warnings
            }
            Ok(Found::Network(facts, warnings)) => {
                wanted.host.networks.insert(id, facts);
                warnings
            }
            Ok(_) => Vec::new(),
            Err(failure) => return self.fail(&device.title(), &failure, step),
        };
        if self.problem.is_none() {
            self.warnings.iter().for_each(|text| step.warn(text));
        }
        wanted.attach(&device.id);
        self.stage = Stage::Recording;
    }

    fn arrived(&mut self, device: &Device, wanted: &Wanted, step: &mut Step) {
        let address = device.address().unwrap_or_default();
        step.info(format!("{}: added at {address}", device.title()));
        (self.stage, self.problem) = (Stage::Present, None);
        // Its size may have been raised while it was made.
        if let Some(device) = wanted.running.device(&device.id) {
            self.look_at_size(device, wanted, false);
        }
        self.pace.hurry();
    }

    fn went(&mut self, device: &Device, wanted: &mut Wanted, step: &mut Step) {
        let (title, was_to_go) = (
            device.title(),
            wanted.changes.departures.contains(&device.id),
        );
        match self.stage {
            Stage::Present if was_to_go || self.was_asked_to_leave => {
                step.info(format!("{title}: removed"));
                self.pace.restart();
            }
            Stage::Present => step.warn(format!("{title} was ejected, but not by an edit")),
            _ => {}
        }
        self.leave(&device.id, wanted, step);
        self.pace.back_off(step.now);
    }

    fn heard_agent(&mut self, title: &str, result: Result<Found, Failure>, step: &mut Step) {
        if let Ok(Found::Mount(mount)) = &result {
            if let Some(place) = mount.as_ref().filter(|_| self.mount.is_none()) {
                step.warn(format!(
                    "{title} has left the spec, but stays while the guest has it mounted on {place}"
                ));
            }
            self.mount.clone_from(mount);
        }
        // An agent that does not answer may have had something to say.
        self.may_leave = result.is_ok() && self.mount.is_none();
        match self.may_leave {
            true => self.pace.hurry(),
            false => self.pace.back_off(step.now),
        }
    }

    fn asked(&mut self, title: &str, result: Result<Found, Failure>, step: &mut Step) {
        if !std::mem::replace(&mut self.was_asked_to_leave, true) {
            step.info(format!("{title}: asking the guest to let go of it"));
        }
        if self.pace.attempts() == PATIENCE {
            let refusal = result.err().map(|why| format!(" ({why})"));
            step.warn(format!(
                "{title}: the guest has not let go of it{}; asking again from time to time",
                refusal.unwrap_or_default()
            ));
        }
        self.is_in_doubt = true;
        self.pace.back_off(step.now);
    }
}
