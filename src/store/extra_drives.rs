//! The storage that a user's own QEMU arguments attach to an ephemeral run.

use crate::host::Look;
use crate::qemu::extra_args::Sorted;
use crate::spec::VmSpec;

/// QEMU's `-snapshot` gives a temporary overlay to the drives of these options, and to no others.
const DRIVE_OPTIONS: [&str; 11] = [
    "drive",
    "hda",
    "hdb",
    "hdc",
    "hdd",
    "fda",
    "fdb",
    "sd",
    "mtdblock",
    "pflash",
    "readconfig",
];

/// Each option with the word after it. QEMU takes one dash or two.
fn options(lists: [&[String]; 2]) -> impl Iterator<Item = (&str, &str)> {
    let words = lists.into_iter().flatten();
    (words.clone().zip(words.skip(1))).filter_map(|(option, value)| {
        let name = option.strip_prefix("--").or(option.strip_prefix('-'))?;
        Some((name, value.as_str()))
    })
}

pub fn need_snapshot(lists: [&[String]; 2]) -> bool {
    // A word that belongs to no option is short for `-hda`.
    let is_bare = |words: &&[String]| words.first().is_some_and(|it| !it.starts_with('-'));
    options(lists).any(|(name, _)| DRIVE_OPTIONS.contains(&name))
        || Sorted::new(&lists.concat()).left_out.iter().any(is_bare)
}

/// Whether they may give the guest something to write to.
pub fn attach_storage(lists: [&[String]; 2]) -> bool {
    need_snapshot(lists) || options(lists).any(|(name, value)| keeps_writes(name, value))
}

/// Whether anything that the guest writes outlasts an ephemeral run.
pub fn writes_past_overlays(spec: &VmSpec, arguments: &[String]) -> bool {
    spec.shares.iter().any(|share| !share.read_only)
        || !spec.devices.is_empty()
        || options([&spec.extra_args, arguments]).any(|(name, value)| keeps_writes(name, value))
}

/// Whether the guest can write through this option in spite of `-snapshot`.
fn keeps_writes(name: &str, value: &str) -> bool {
    // This brings JSON close enough to the form `key=value`.
    let value = value
        .replace(['{', '}', '"', ' ', '\n'], "")
        .replace(':', "=");
    let has = |wanted: &str| value.split(',').any(|property| property == wanted);
    let is = |key: &str, words: [&str; 4]| words.iter().any(|word| has(&format!("{key}={word}")));
    let is_on = |key: &str| has(key) || is(key, ["on", "yes", "true", "y"]);
    let is_off = |key: &str| is(key, ["off", "no", "false", "n"]);
    let is_any = |kinds: &[&str]| {
        let keys = ["", "driver=", "qom-type="];
        (kinds.iter()).any(|kind| keys.iter().any(|key| has(&format!("{key}{kind}"))))
    };
    let attaches = match name {
        "drive" => is_off("snapshot"),
        "blockdev" => !is_any(&["null-co", "null-aio"]),
        "virtfs" | "fsdev" => true,
        "object" => is_any(&["memory-backend-file"]) && is_on("share"),
        "device" => is_any(&[
            "vhost-user-blk-pci",
            "vhost-user-fs-pci",
            "vhost-user-scsi-pci",
            "vhost-scsi-pci",
            "vfio-pci",
            "usb-host",
        ]),
        _ => false,
    };
    attaches && !is_on("readonly") && !is_on("read-only")
}

/// It shows no values, as they may hold secrets.
pub fn check(look: &mut Look) {
    if !look.is_ephemeral() {
        return;
    }
    let lists = [&look.spec.extra_args[..], &look.settings.extras.arguments];
    let kept = options(lists).filter(|(name, value)| keeps_writes(name, value));
    let names: std::collections::BTreeSet<_> = kept.map(|(name, _)| name).collect();
    for name in names {
        let text = format!(
            "--ephemeral does NOT discard what the guest writes through `-{name}` in extraArgs or \
             after `--`; make that read-only, or list a disk under spec.vm.disks"
        );
        look.findings.warn("disk", text);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_attach_storage_is_discarded_or_warned_of() {
        for (line, snapshot, warning) in [
            ("-drive file=a,if=virtio", true, false),
            ("--hdb a", true, false),
            ("-cpu max a.raw", true, false),
            ("-readconfig a", true, false),
            ("-drive file=a,snapshot=off", true, true),
            ("-drive file=a,snapshot=off,readonly=on", true, false),
            ("-blockdev driver=file,filename=a", false, true),
            ("-blockdev driver=file,auto-read-only=on", false, true),
            ("-blockdev driver=file,read-only=on", false, false),
            (
                r#"-blockdev {"driver":"file","read-only":false}"#,
                false,
                true,
            ),
            (
                r#"-blockdev {"driver":"file","read-only":true}"#,
                false,
                false,
            ),
            ("-blockdev null-co,node-name=a", false, false),
            ("-virtfs local,path=a", false, true),
            ("-fsdev local,path=a,readonly", false, false),
            ("-object memory-backend-file,share=on", false, true),
            ("-object memory-backend-file,mem-path=a", false, false),
            ("-device vhost-user-blk-pci,chardev=a", false, true),
            ("-device virtio-rng-pci -name drive -d int", false, false),
        ] {
            let words: Vec<_> = line.split(' ').map(str::to_owned).collect();
            let lists = [&[], &words[..]];
            let warns = options(lists).any(|(name, value)| keeps_writes(name, value));
            assert_eq!((need_snapshot(lists), warns), (snapshot, warning), "{line}");
        }
    }
}
