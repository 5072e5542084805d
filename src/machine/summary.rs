//! The machine in a few words.

use crate::spec::VmSpec;

pub fn summary(spec: &VmSpec) -> String {
    let count = |count: usize, noun: &str| match count {
        0 => None,
        1 => Some(format!("1 {noun}")),
        _ => Some(format!("{count} {noun}s")),
    };
    let ram = spec.ram.current.unwrap_or(spec.ram.maximum);
    let parts = [
        Some(spec.firmware.name().to_owned()),
        spec.use_tpm.then(|| "TPM".to_owned()),
        Some(format!(
            "{} of {} CPUs",
            spec.cpus.current, spec.cpus.maximum
        )),
        Some(format!("{ram} of {} RAM", spec.ram.maximum)),
        spec.kernel.as_ref().map(|_| "direct boot".to_owned()),
        count(spec.disks.len(), "disk"),
        count(spec.cdroms.len(), "CD drive"),
        count(spec.networks.len(), "NIC"),
        spec.display.spice.as_ref().map(|_| "SPICE".to_owned()),
        spec.display.vnc.as_ref().map(|_| "VNC".to_owned()),
        spec.cloud_init.as_ref().map(|_| "cloud-init".to_owned()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
