//! Passes the live steps of an edit to the parts of the lifecycle that take them.

use super::event::Step;
use super::vm::Vm;
use crate::machine::Setting;
use crate::spec::{Loaded, SpecErrors};

impl Vm {
    pub fn spec_edited(&mut self, result: Result<Loaded, SpecErrors>, step: &mut Step) {
        let is_valid = result.is_ok();
        for setting in self.wanted.edit(result, step) {
            match setting {
                // A resize lasts until the spec's own value changes.
                Setting::Cpus(count) => self.wanted.cpus = count,
                Setting::Ram { target, .. } => self.wanted.ram = target.unwrap_or(self.wanted.ram),
                Setting::Disc { drive, image } => self.media.want(drive, &image),
                Setting::Password(password) => self.display.want(&password),
                Setting::LoggedInUser(user) => self.login.want(user, step),
                Setting::ResetCounter(Some(count)) => self.reset_counter_changed(count, step),
                // It may be in a part of the file that is still to be written.
                Setting::ResetCounter(None) => {}
                // The devices read these from the running machine.
                Setting::Size(_) | Setting::Forwards(_) => {}
            }
        }
        if is_valid {
            self.devices.start_over(&self.wanted, false);
        }
    }

    fn reset_counter_changed(&mut self, count: i64, step: &mut Step) {
        // A lower value is only a new baseline: the manager counts from 0 after its own restart.
        let went_up = std::mem::replace(&mut self.wanted.reset_counter, count) < count;
        if went_up && self.takes_changes().is_ok() {
            step.info("resetting the guest, as resetCounter went up");
            self.execution.reset();
        }
    }
}
