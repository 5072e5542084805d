//! Counts the chores that are under way, in QEMU and on the host.

use super::chore::Chore;
use crate::lifecycle::event::{Action, Step};

#[derive(Clone, Debug, Default)]
pub struct Lanes {
    in_qemu: u32,
    on_host: u32,
}

impl Lanes {
    pub fn begin(&mut self, chore: Chore, step: &mut Step) {
        *self.of(&chore) += 1;
        step.act(Action::Chore(chore));
    }

    /// For a question, of which one at a time is enough.
    pub fn begin_if_free(&mut self, chore: Chore, step: &mut Step) {
        if *self.of(&chore) == 0 {
            self.begin(chore, step);
        }
    }

    pub fn finished(&mut self, chore: &Chore) {
        let count = self.of(chore);
        *count = count.saturating_sub(1);
    }

    fn of(&mut self, chore: &Chore) -> &mut u32 {
        match chore.is_for_qemu() {
            true => &mut self.in_qemu,
            false => &mut self.on_host,
        }
    }

    pub fn qemu_is_free(&self) -> bool {
        self.in_qemu == 0
    }

    pub fn host_is_free(&self) -> bool {
        self.on_host == 0
    }

    /// No late reply can be taken for that of another try.
    pub fn are_free(&self) -> bool {
        self.in_qemu == 0 && self.on_host == 0
    }
}
