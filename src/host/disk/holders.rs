//! Finds what on this host holds a block device, or one of its partitions.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};

use crate::sys::files::entries;
use crate::text::printable;

/// The device's folder in sysfs.
pub fn folder(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", major(device), minor(device)).into()
}

pub fn is_read_only(folder: &Path) -> bool {
    read(&folder.join("ro")) == "1"
}

/// Each with the way to release it. A process is not found, nor a mount in another namespace.
pub fn find(folder: &Path, proc: &Path) -> Vec<String> {
    let partitions = entries(folder).filter(|path| path.join("partition").exists());
    let (mounts, swaps) = (
        read(&proc.join("self/mountinfo")),
        read(&proc.join("swaps")),
    );
    let mut found = Vec::new();
    for part in [folder.to_owned()].into_iter().chain(partitions) {
        found.extend(entries(&part.join("holders")).map(|holder| stacked(&holder)));
        let number = read(&part.join("dev"));
        let node = format!("/dev/{}", name_of(&part.canonicalize().unwrap_or(part)));
        for line in mounts.lines() {
            // Btrfs gives a number of its own, and the device only as the source.
            let fields: Vec<_> = line.split(' ').collect();
            if let [_, _, device, _, place, .., source, _] = fields[..]
                && (device == number || source == node)
            {
                let place = printable(place.replace("\\040", " ").as_bytes());
                found.push(format!("it is mounted on {place}; unmount that"));
            }
        }
        if swaps.split_whitespace().any(|word| word == node) {
            found.push(format!("it is swap space; run `swapoff {node}`"));
        }
    }
    found.sort();
    found.dedup();
    found
}

/// A device that the kernel has built on top of ours.
fn stacked(holder: &Path) -> String {
    let device = name_of(holder);
    // A guest chose the names of its volumes.
    let name = printable(read(&holder.join("dm/name")).as_bytes());
    match read(&holder.join("dm/uuid")).split('-').next() {
        Some("LVM") => {
            let group = volume_group(&name);
            format!(
                "the host has activated the LVM volume group `{group}` on it; run `vgchange -an \
                 {group}` on the host, and exclude the device with `global_filter` in its lvm.conf"
            )
        }
        Some("mpath") => format!(
            "it is a path of /dev/mapper/{name}; use that device, or run `multipath -f {name}` on \
             the host and blacklist it in multipath.conf"
        ),
        Some("CRYPT") => format!("it is unlocked; run `cryptsetup close {name}` on the host"),
        _ if !name.is_empty() => {
            format!("it is mapped as {name}; run `dmsetup remove {name}` on the host")
        }
        _ if device.starts_with("md") => {
            format!("it is part of a RAID array; run `mdadm --stop /dev/{device}` on the host")
        }
        _ => format!("/dev/{device} is built on it; stop that device on the host"),
    }
}

/// LVM joins group and volume with a dash, and doubles those in either name.
fn volume_group(mapping: &str) -> String {
    let escaped = mapping.replace("--", "/");
    escaped
        .split('-')
        .next()
        .unwrap_or_default()
        .replace('/', "-")
}

fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

fn read(path: &Path) -> String {
    let bytes = fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_holder_of_a_disk_or_its_partitions_is_named_once() {
        let root = tempfile::tempdir().unwrap();
        let mounts = "1 0 8:17 / /my\\040data rw shared:1 - ext4 /dev/root rw\n\
                      2 0 0:40 / /pool rw - btrfs /dev/sdb3 rw\n\
                      3 0 8:1 / /other rw - ext4 /dev/sda1 rw";
        for (name, content) in [
            ("proc/self/mountinfo", mounts),
            ("proc/swaps", "Filename Type\n/dev/sdb4 partition"),
            ("sdb/dev", "8:16"),
            ("sdb/holders/md127/dev", "9:127"),
            ("sdb/sdb1/dev", "8:17"),
            ("sdb/sdb1/partition", "1"),
            ("sdb/sdb2/partition", "2"),
            ("sdb/sdb2/holders/dm-0/dm/name", "ubuntu--vg-ubuntu--lv"),
            ("sdb/sdb2/holders/dm-0/dm/uuid", "LVM-a"),
            ("sdb/sdb2/holders/dm-1/dm/name", "ubuntu--vg-swap"),
            ("sdb/sdb2/holders/dm-1/dm/uuid", "LVM-b"),
            ("sdb/sdb3/partition", "3"),
            ("sdb/sdb4/partition", "4"),
        ] {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{content}\n")).unwrap();
        }
        let found = find(&root.path().join("sdb"), &root.path().join("proc"));
        let wanted = [
            "on /my data;",
            "on /pool;",
            "`mdadm --stop /dev/md127`",
            "`swapoff /dev/sdb4`",
            "`vgchange -an ubuntu-vg`",
        ];
        assert_eq!(found.len(), wanted.len(), "{found:?}");
        for (found, wanted) in found.iter().zip(wanted) {
            assert!(found.contains(wanted), "{found}");
        }
    }
}
