//! Buses, kernels and NICs that boot.

use super::{assert_refused, from_text, vm, with_vm};

#[test]
fn what_cannot_work_is_refused() {
    for (fields, words) in [
        ("disks: [{file: a, bus: ide}]", "virtio, scsi, sata, nvme"),
        (
            "disks: [{file: a, bus: sata, readOnly: true}]",
            "cannot be read-only",
        ),
        (
            "disks: [{file: a, bus: sata, sectorSize: 4096}]",
            "sectors of 512",
        ),
        ("disks: [{cdrom: {}, bus: scsi}]", "always on `sata`"),
        ("networks: [{pod: {}, bootindex: 1}]", "no boot server"),
        (
            "networks: [{user: {device: 'e1000,bootindex=2'}, bootindex: 1}]",
            "keep one",
        ),
        (
            "networks: [{user: {}, bootindex: 1}], disks: [{file: a, bootindex: 1}]",
            "already used",
        ),
        ("kernel: {initrd: a}", "path"),
        ("kernel: {path: 'https://a.test/b'}", "needs a path"),
        (
            "kernel: {path: a}, disks: [{file: a, bootindex: 0}]",
            "count from 1",
        ),
    ] {
        assert_refused(from_text(&with_vm(fields)), words);
    }
}

#[test]
fn a_kernels_files_are_found_as_all_others_are() {
    let kernel = vm("kernel: {path: a, initrd: ~/b}").kernel.unwrap();
    let files = Vec::from_iter(kernel.files().map(|it| it.1.to_str().unwrap()));
    assert_eq!(files, ["/vms/a", "/home/me/b"]);
}
