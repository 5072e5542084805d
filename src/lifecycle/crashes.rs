//! What follows when the guest's kernel panics, or its watchdog expires.

use super::event::Step;
use super::vm::Vm;
use crate::spec::Watchdog;

/// A guest can do either as often as it likes; the log need not follow.
const MOST_LOGGED: u64 = 10;

impl Vm {
    pub fn panicked(&mut self, cause: Option<&str>, step: &mut Step) {
        if self.is_ephemeral && self.base.guest.panics > 0 {
            return;
        }
        self.base.guest.panics += 1;
        if self.base.guest.panics <= MOST_LOGGED {
            step.error("the guest's kernel panicked; its serial console may say why");
        }
        if self.is_ephemeral {
            let cause = cause.map(|it| format!(": {it}")).unwrap_or_default();
            self.fail(format!("the guest's kernel panicked{cause}"), step);
        }
    }

    pub fn watchdog_expired(&mut self, action: &str, step: &mut Step) {
        self.base.guest.watchdog_expiries += 1;
        // For `poweroff` QEMU only pauses, as its own way to power off closes no disk.
        let is_fatal = action == "pause" && self.wanted.first.watchdog == Some(Watchdog::Poweroff);
        let consequence = match action {
            _ if is_fatal => "it is powered off",
            "reset" => "it is reset",
            "none" => "nothing is done about it",
            _ => "QEMU does what its extra arguments say",
        };
        if self.base.guest.watchdog_expiries <= MOST_LOGGED {
            step.error(format!("the guest's watchdog has expired; {consequence}"));
        }
        if is_fatal {
            let text = "the guest's watchdog expired, so it was powered off; its serial console \
                        may say why it hung";
            self.fail(text, step);
        }
    }
}
