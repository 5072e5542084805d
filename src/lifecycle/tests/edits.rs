//! What an edit must leave alone.

use super::world::{World, manifest};
use crate::api::Change;
use crate::lifecycle::{Action, Call, Event};

const MIB: u64 = 1 << 20;

#[test]
fn a_missing_reset_counter_is_not_a_lowered_one() {
    let mut world = World::running("");
    for counter in ["1", "", "1", "", "2", "0", "", "1"] {
        let field = format!("resetCounter: {counter} ");
        world.feed(Event::Spec(Box::new(manifest("", &field))));
        world.pass(1);
    }
    assert_eq!(world.times_of(Action::Call(Call::Reset)), [0, 4, 7]);
}

#[test]
fn a_resize_outlasts_a_new_maximum_and_a_live_change_is_capped_by_the_running_one() {
    let mut world = World::running("");
    let mut after = |change: Option<Change>, fields: &str| {
        change.into_iter().for_each(|change| world.ask(change));
        let text = format!(
            "{{apiVersion: vmoperator.jdrupes.org/v1, kind: VirtualMachine, \
             metadata: {{name: a}}, spec: {{vm: {{{fields}}}}}}}"
        );
        world.feed(Event::Spec(Box::new(Ok(
            crate::spec::from_text(&text).unwrap()
        ))));
        world.pass(1);
        (world.cpu_count(), world.ram.0 / MIB)
    };
    assert_eq!(after(None, "maximumRam: 1Gi, currentRam: 512Mi"), (2, 512));
    let resize = Change::Resize {
        cpus: Some(3),
        ram: Some(768 * MIB),
    };
    let lower = "maximumCpus: 1, maximumRam: 128Mi, currentRam: 512Mi";
    assert_eq!(after(Some(resize), lower), (3, 768));
    assert_eq!(after(None, "maximumRam: 1Gi, currentRam: 512Mi"), (3, 768));
    assert_eq!(
        after(None, "maximumRam: 128Mi, currentRam: 640Mi"),
        (3, 640)
    );
    assert_eq!(after(None, "currentCpus: 8, currentRam: 4Gi"), (4, 1024));
}
