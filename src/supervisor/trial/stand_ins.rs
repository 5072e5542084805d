//! Takes from a machine all that would write to the host, or keep others off something of it.

use crate::machine::{Machine, Part, Value};

/// The guest's half stays as it is. The firmware's variables and the TPM follow the data directory.
pub(super) fn put_into(machine: &mut Machine) {
    // To open a device of the host resets it. The survey has tried each share's helper.
    machine.devices.retain(|it| !it.is_of_host());
    for (hub, device) in (0u32..).zip(&mut machine.devices) {
        for part in &mut device.backend.parts {
            match (part.class, part.driver.as_str()) {
                ("blockdev", _) => {
                    *part = Part::new("blockdev", "null-co")
                        .set_some("node-name", part.text("node-name"))
                        .set("read-zeroes", true);
                }
                ("netdev", "user") => part.properties.retain(|(key, _)| *key != "hostfwd"),
                ("netdev", _) => {
                    *part = Part::new("netdev", "hubport")
                        .set("hubid", hub)
                        .set_some("id", part.text("id"));
                }
                // With this port it listens nowhere.
                ("spice", _) => {
                    part.properties
                        .retain(|(key, _)| !["port", "tls-port", "addr"].contains(key));
                    part.properties.push(("port", Value::Number(0)));
                }
                ("vnc", _) => part.driver = "none".into(),
                _ => {}
            }
        }
    }
}
