//! The record for a VM that VM-Operator's Java runner has made.

use super::network::{DEFAULT_NIC, identified};
use super::record::{Record, q35_version};
use super::revision;
use super::slots::ROOT_BUS;
use crate::spec::{Mac, VmSpec};

/// The machine that it made from `spec` and its saved template.
pub fn record(spec: &VmSpec, template: &str) -> Record {
    let mut record = Record::new(revision::JAVA.number);
    record.machine_type = Some(machine_type_in(template).unwrap_or("pc-q35-7.0").to_owned());
    if spec.networks.is_empty() {
        record
            .slots
            .insert(DEFAULT_NIC.to_owned(), *ROOT_BUS.start());
    }
    let mut taken = Vec::new();
    for (id, nic) in identified(&spec.networks) {
        let mut defaults = (0x56..0xff).map(|last| Mac([0x52, 0x54, 0, 0x12, 0x34, last]));
        let mac = nic
            .mac
            .or_else(|| defaults.find(|mac| !taken.contains(mac)));
        taken.extend(mac);
        if let (None, Some(mac)) = (nic.mac, mac) {
            record.macs.insert(id, mac.to_string());
        }
    }
    record
}

fn machine_type_in(template: &str) -> Option<&str> {
    let code = template
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    code.flat_map(|line| line.split(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c)))
        .find(|word| q35_version(word).is_some())
}
