//! What in a spec is known to keep a guest from being saved or moved. QEMU has the last word, and
//! is asked before each try.

use crate::spec::{Bus, VmSpec};

/// By the start of their names.
const DEVICES: [&str; 6] = [
    "nvme",
    "vfio-",
    "vhost-user-fs",
    "vhost-scsi",
    "virtio-9p",
    "virtio-crypto",
];
const CPU_PROPERTIES: [&str; 3] = ["invtsc", "hv-passthrough", "hv-reenlightenment"];

/// Each by its name and place. `arguments` are those after `--`.
pub fn blockers(spec: &VmSpec, arguments: &[String]) -> Vec<String> {
    let mut found = of_host(spec);
    let on_nvme = spec.disks.iter().filter(|disk| disk.bus == Bus::Nvme);
    found.extend(on_nvme.map(|it| format!("`bus: nvme` ({})", it.field)));
    found.extend(cpu_blockers(&spec.cpus.model, "spec.vm.cpuModel"));
    let lists = [
        (&spec.extra_args[..], "spec.vm.extraArgs"),
        (arguments, "after `--`"),
    ];
    for (words, place) in lists {
        for (option, value) in words.iter().zip(words.iter().skip(1)) {
            match option
                .strip_prefix('-')
                .map(|it| it.trim_start_matches('-'))
            {
                Some("device") => {
                    let blocks = |word: &&str| DEVICES.iter().any(|it| word.starts_with(it));
                    let model = driver(value).filter(blocks);
                    found.extend(model.map(|it| format!("the device `{it}` ({place})")));
                }
                Some("virtfs") => found.push(format!("the device of `-virtfs` ({place})")),
                Some("cpu") => found.extend(cpu_blockers(value, place)),
                _ => {}
            }
        }
    }
    found
}

/// These have their state outside the guest. A newer QEMU would let some of them go without it.
pub fn of_host(spec: &VmSpec) -> Vec<String> {
    let shares = spec.shares.iter();
    let shares = shares.map(|it| format!("the share `{}` ({})", it.name, it.field));
    let devices = spec.devices.iter();
    let devices = devices.map(|it| format!("a device of the host ({})", it.field));
    shares.chain(devices).collect()
}

/// For a spec whose `onTermination` they stand in the way of.
pub fn refusal(blockers: &[String], way: &str) -> String {
    format!(
        "`{way}` cannot work with {}, whose state cannot be saved or moved; remove that, or set \
         `onTermination: powerdown`",
        blockers.join(" and ")
    )
}

/// Of a `-device` in either syntax.
fn driver(value: &str) -> Option<&str> {
    let is_separator = |c: char| "{}\":=, ".contains(c);
    let words = || value.split(is_separator).filter(|it| !it.is_empty());
    let named = words().skip_while(|it| *it != "driver").nth(1);
    named.or(words().next())
}

fn cpu_blockers(model: &str, place: &str) -> Vec<String> {
    let is_on = |name: &&str| {
        let mut properties = model.split(',').map(|it| it.replace('_', "-"));
        properties.any(|it| it.trim_start_matches('+').trim_end_matches("=on") == *name)
    };
    let found = CPU_PROPERTIES.into_iter().filter(is_on);
    Vec::from_iter(found.map(|it| format!("the CPU feature `{it}` ({place})")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::tests::manifest;

    #[test]
    fn each_is_named_however_it_is_written() {
        for (vm, names) in [
            ("extraArgs: [-device, 'nvme,drive=a']", &["`nvme`"][..]),
            (
                "extraArgs: [--device, 'id=a,driver=vfio-pci']",
                &["`vfio-pci`"],
            ),
            (
                "disks: [{file: a, bus: nvme}, {file: b, bus: sata}]",
                &["`bus: nvme` (spec.vm.disks[0]"],
            ),
            (r#"extraArgs: [-device, '{"driver": "nvme"}']"#, &["`nvme`"]),
            (
                "cpuModel: 'host,+invtsc,hv_passthrough=on'",
                &["invtsc", "hv-pass"],
            ),
            (
                "cpuModel: 'host,invtsc=off', extraArgs: [-device, 'edu,id=nvme']",
                &[],
            ),
        ] {
            let found = blockers(&manifest(vm), &[]);
            assert_eq!(found.len(), names.len(), "{vm}: {found:?}");
            assert!(found.iter().zip(names).all(|(it, name)| it.contains(name)));
        }
    }
}
