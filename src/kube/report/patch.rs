//! From a report and the object as read, to a JSON patch that changes only the runner's fields.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::observer::{Condition, Passwords, Report};
use crate::spec::Bytes;

/// The parts of a `VirtualMachine` that a patch depends on.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Vm {
    pub metadata: Metadata,
    pub status: Option<Map<String, Value>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
}

impl Vm {
    fn field(&self, name: &str) -> Option<&Value> {
        self.status.as_ref()?.get(name)
    }
}

/// What one run must remember between patches.
#[derive(Default)]
pub struct Ledger {
    serial: Serial,
    /// How many specs had been applied when the object had this generation.
    observed: Option<(u64, i64)>,
}

impl Ledger {
    /// Empty if the object is up to date. Otherwise it applies only to the version that was read.
    pub fn patch(&mut self, report: &Report, vm: &Vm, now: &str) -> Vec<Value> {
        let mut fields = vec![
            ("runnerVersion", Some(json!(report.runner_version))),
            ("cpus", Some(json!(report.cpus))),
            ("ram", Some(json!(Bytes(report.ram).to_string()))),
            ("osinfo", report.osinfo.clone()),
            ("consoleClient", Some(json!(report.console_client))),
            (
                "loggedInUser",
                report.logged_in_user.clone().map(Value::from),
            ),
            ("conditions", Some(self.conditions(report, vm, now))),
        ];
        let stored = vm.field("displayPasswordSerial").and_then(Value::as_i64);
        if let Some(serial) = self.serial.next(report.passwords, stored.unwrap_or(0)) {
            fields.push(("displayPasswordSerial", Some(json!(serial))));
        }

        fields.retain(|(name, wanted)| vm.field(name) != wanted.as_ref());
        let mut operations = Vec::new();
        for (name, wanted) in fields {
            let path = format!("/status/{name}");
            let value = wanted.clone().unwrap_or_else(|| json!(""));
            // Also before a removal: removing what another has just removed would get 422, and
            // hide the conflict.
            operations.push(json!({"op": "add", "path": path, "value": value}));
            if wanted.is_none() {
                operations.push(json!({"op": "remove", "path": path}));
            }
        }
        if operations.is_empty() {
            return operations;
        }
        if vm.status.is_none() {
            operations.insert(0, json!({"op": "add", "path": "/status", "value": {}}));
        }
        // A stale version gets 409 this way. A failed `test` would get 422, like a bad value.
        let version = &vm.metadata.resource_version;
        operations
            .push(json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version}));
        operations
    }

    /// A patch replaces the whole array, so the conditions of others are copied.
    fn conditions(&mut self, report: &Report, vm: &Vm, now: &str) -> Value {
        let generation = vm.metadata.generation;
        let applied_generation = match self.observed {
            Some((specs, generation)) if specs == report.specs_applied => generation,
            _ => self.observed.insert((report.specs_applied, generation)).1,
        };
        let stored = vm.field("conditions").and_then(Value::as_array);
        let mut all = stored.cloned().unwrap_or_default();
        for wanted in &report.conditions {
            let oldest = (wanted.kind == "Running").then_some(applied_generation);
            match all.iter_mut().find(|stored| stored["type"] == wanted.kind) {
                Some(stored) if is_current(stored, wanted, oldest) => {}
                Some(stored) => *stored = render(wanted, stored, generation, now),
                None => all.push(render(wanted, &Value::Null, generation, now)),
            }
        }
        all.into()
    }
}

fn truth(condition: &Condition) -> &'static str {
    if condition.holds { "True" } else { "False" }
}

fn is_current(stored: &Value, wanted: &Condition, oldest_generation: Option<i64>) -> bool {
    stored["status"] == truth(wanted)
        && stored["reason"] == wanted.reason
        && stored["message"] == wanted.message
        && stored["observedGeneration"].as_i64() >= oldest_generation
}

/// Pools keep a VM for its user from the console's `lastTransitionTime`, so that must not drift.
fn render(wanted: &Condition, stored: &Value, generation: i64, now: &str) -> Value {
    let since = stored["lastTransitionTime"]
        .as_str()
        .filter(|_| stored["status"] == truth(wanted));
    json!({
        "type": wanted.kind,
        "status": truth(wanted),
        "reason": wanted.reason,
        "message": wanted.message,
        "lastTransitionTime": since.unwrap_or(now),
        "observedGeneration": generation,
    })
}

/// The serial is what the object held before this run plus the passwords since, never "what it
/// holds now plus one". So a patch that is repeated after a lost reply counts nothing twice.
#[derive(Default)]
struct Serial {
    base: Option<i64>,
    /// The most passwords that any patch has counted.
    counted: i64,
}

impl Serial {
    fn next(&mut self, passwords: Passwords, stored: i64) -> Option<i64> {
        let count = match passwords {
            Passwords::NotKnownYet => return None,
            Passwords::Unprotected => return Some(-1),
            Passwords::Accepted(count) => i64::try_from(count).unwrap_or(i64::MAX),
        };
        // A value above ours is someone else's, and the manager will wait for one above that.
        let implied = stored.saturating_sub(self.counted);
        let base = self.base.map_or(implied, |base| base.max(implied));
        self.base = Some(base);
        self.counted = self.counted.max(count);
        Some(base.saturating_add(self.counted))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::observer::tests::{busy_vm, report_of};
    use super::*;

    fn vm(status: Value) -> Vm {
        let metadata = json!({"uid": "u", "resourceVersion": "41", "generation": 3});
        serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap()
    }

    /// Does what the API server does with the operations that we use.
    fn write(ledger: &mut Ledger, report: &Report, vm: &mut Vm, now: &str) -> usize {
        let operations = ledger.patch(report, vm, now);
        for operation in &operations {
            let value = operation.get("value").cloned();
            match operation["path"].as_str().unwrap() {
                "/metadata/resourceVersion" => assert_eq!(value.unwrap(), "41"),
                "/status" => vm.status = Some(Map::new()),
                path => {
                    let status = vm.status.as_mut().unwrap();
                    let name = path.strip_prefix("/status/").unwrap();
                    match value {
                        Some(value) => drop(status.insert(name.into(), value)),
                        None => drop(status.remove(name).unwrap()),
                    }
                }
            }
        }
        operations.len()
    }

    fn running(vm: &Vm) -> &Value {
        let all = vm.field("conditions").unwrap().as_array().unwrap();
        all.iter().find(|one| one["type"] == "Running").unwrap()
    }

    #[test]
    fn writes_our_fields_once_and_leaves_those_of_others() {
        let theirs = json!({"type": "Backup", "status": "Unknown", "reason": "Theirs"});
        let mut vm = vm(json!({
            "consoleUser": "kim", "assignment": {"pool": "desks"}, "conditions": [theirs],
            "displayPasswordSerial": 7, "osinfo": {"id": "old", "variant": "stale"},
        }));
        let (mut ledger, report) = (Ledger::default(), report_of(&busy_vm()));
        let guard = ledger.patch(&report, &vm, "t1").pop().unwrap();
        assert_eq!(guard["path"], "/metadata/resourceVersion");
        write(&mut ledger, &report, &mut vm, "t1");
        assert_eq!(write(&mut ledger, &report, &mut vm, "t2"), 0);

        let mut status = vm.status.unwrap();
        let conditions = status.remove("conditions").unwrap();
        assert_eq!(conditions[0], theirs);
        assert_eq!(conditions.as_array().unwrap().len(), 6);
        let expected = json!({
            "consoleUser": "kim", "assignment": {"pool": "desks"}, "displayPasswordSerial": 8,
            "osinfo": {"id": "debian"}, "runnerVersion": "1.2.3", "cpus": 2, "ram": "512Mi",
            "consoleClient": "192.0.2.7", "loggedInUser": "kim",
        });
        assert_eq!(Value::from(status), expected);
    }

    #[test]
    fn a_transition_time_moves_only_with_the_truth_of_its_condition() {
        let (mut ledger, mut vm, mut status) = (Ledger::default(), vm(Value::Null), busy_vm());
        write(&mut ledger, &report_of(&status), &mut vm, "t1");
        status.guest = Default::default();
        write(&mut ledger, &report_of(&status), &mut vm, "t2");
        assert_eq!(running(&vm)["reason"], "VmStarted");
        assert_eq!(running(&vm)["lastTransitionTime"], "t1");
        assert_eq!(
            vm.field("conditions").unwrap()[1]["lastTransitionTime"],
            "t2"
        );
        assert_eq!((vm.field("osinfo"), vm.field("loggedInUser")), (None, None));
    }

    #[test]
    fn a_generation_is_observed_when_a_spec_is_applied_and_not_before() {
        let (mut ledger, mut vm, mut status) = (Ledger::default(), vm(json!({})), busy_vm());
        write(&mut ledger, &report_of(&status), &mut vm, "t1");
        vm.metadata.generation = 4;
        assert_eq!(write(&mut ledger, &report_of(&status), &mut vm, "t2"), 0);
        status.specs_applied += 1;
        write(&mut ledger, &report_of(&status), &mut vm, "t3");
        assert_eq!(running(&vm)["observedGeneration"], 4);
        assert_eq!(running(&vm)["lastTransitionTime"], "t1");
    }

    #[test]
    fn the_serial_goes_on_from_a_higher_value_of_someone_else() {
        let mut serial = Serial::default();
        assert_eq!(serial.next(Passwords::NotKnownYet, 5), None);
        assert_eq!(serial.next(Passwords::Accepted(1), 5), Some(6));
        assert_eq!(serial.next(Passwords::Accepted(1), 20), Some(20));
        assert_eq!(serial.next(Passwords::Accepted(2), 20), Some(21));
        assert_eq!(Serial::default().next(Passwords::Unprotected, 5), Some(-1));
    }

    proptest! {
        /// Any patch may be lost, and the manager may write back any value that it once saw.
        #[test]
        fn each_password_counts_exactly_once(
            first in -1_i64..1000,
            steps in prop::collection::vec((0_u32..3, any::<bool>(), any::<Option<usize>>()), 0..30),
        ) {
            let (mut serial, mut count, mut history) = (Serial::default(), 0, vec![first]);
            for (new_passwords, arrives, stale) in steps {
                count += new_passwords;
                let stored = history[stale.map_or(history.len() - 1, |n| n % history.len())];
                let next = serial.next(Passwords::Accepted(count.into()), stored).unwrap();
                prop_assert_eq!(next, first + i64::from(count));
                if arrives {
                    history.push(next);
                }
            }
        }
    }
}
