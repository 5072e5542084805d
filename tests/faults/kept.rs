//! What a release has written opens, whole, in every later one.
//!
//! Each archive in `kept/` is a part of `/var/lib` as a release left it, and `kept/write` tells how
//! it came about. Never change one: for a new format, add another.

use std::fs;
use std::os::unix::fs::symlink;

use crate::common::*;
use crate::shell::{Shell, with_shell};
use crate::support::*;

const DATA: &str = "/var/lib/vmrunner";
const VMS: &str = "/var/lib/vms";
const WEB_UUID: &str = "297dc472-9938-4a34-9b9c-c118e9cc42bc";
/// The format of each one's machine, and its UUID. Their guest is `kept/parrot.s`.
const PARROTS: [(u32, &str); 2] = [
    (1, "6399813f-ccc9-4d3b-95a2-383152ea00c3"),
    (2, "3232edad-4530-4e47-8416-7fbac3d55a57"),
];

/// In the same places and with the files' times, as the manual moves a VM to another host.
fn unpack(archive: &str) {
    let archive = format!("{}/tests/faults/kept/{archive}.tar.xz", fixtures::PROJECT);
    run(&["rm", "-rf", DATA, VMS]);
    run(&["tar", "-C", "/var/lib", "-xf", &archive]);
    for name in ["vmlinuz", "initrd"] {
        let file = fixtures::fixture(&format!("guest/{name}"), "scripts/build-guest");
        symlink(file.unwrap(), format!("{VMS}/{name}")).unwrap();
    }
}

/// The option that names a VM's own spec.
fn spec(name: &str) -> String {
    format!("-c {VMS}/{name}/vm.yaml")
}

#[track_caller]
fn start<'a>(shell: &Shell<'a>, options: &str, state: &str) -> Runner<'a> {
    let arguments = format!("run --console --runtime-dir {RUNTIME_DIR} {options}");
    let mut vm = shell.0.start(&mut shell.vmrunner(&arguments));
    vm.wait_status("/state", state);
    vm
}

#[track_caller]
fn switch_off(mut vm: Runner) {
    vm.client(&["stop", "--force"]);
    vm.wait_exit();
}

fn json_in(path: &str) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// As `yes LINE | head -c LENGTH` prints it.
fn lines(line: &str, length: usize) -> Vec<u8> {
    Vec::from_iter(format!("{line}\n").bytes().cycle().take(length))
}

#[track_caller]
fn assert_holds(host: &Host, disk: &str, wanted: &[u8]) {
    let path = format!("{VMS}/{disk}");
    let content = match disk.ends_with(".qcow2") {
        true => qcow2_content(host, &path),
        false => fs::read(path).unwrap(),
    };
    assert!(content == wanted, "{disk} has other content");
}

/// swtpm and UEFI both store what the guest has written as it is.
#[track_caller]
fn assert_stores(file: &str, text: &str) {
    let content = fs::read(format!("{DATA}/{file}")).unwrap();
    let is_there = String::from_utf8_lossy(&content).contains(text);
    assert!(is_there, "no {text:?} in {file}");
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_data_directory_of_revision_2_is_the_same_machine() {
    let host = need!(host());
    with_shell(&host, |shell| {
        unpack("revision-2");
        let (web, record) = (spec("web"), format!("{DATA}/web/machine.json"));
        let before = json_in(&record);

        host.write(SPEC, fs::read(format!("{VMS}/web/vm.yaml")).unwrap());
        let namesake = shell.ask(&format!("run -c {SPEC}"));
        namesake.assert_failure(3, &[&format!("belongs to {VMS}/web/vm.yaml")]);

        let mut vm = start(&shell, &web, "running");
        vm.wait_ready();
        assert_eq!(vm.sh("show uuid"), WEB_UUID);
        assert_eq!(vm.sh("tpm-nv read"), "sealed on Tuesday");
        assert_eq!(vm.sh("efi-variable read"), "set on Tuesday");
        assert_eq!(vm.sh("cat /sys/class/dmi/id/product_version"), "pc-q35-7.2");
        // The spec has them in another order, so only the record puts them here.
        assert_eq!(
            vm.sh("show nics"),
            "01:00.0 52:83:d2:03:09:a4 mtu=1500\n04:00.0 52:de:18:ab:bc:84 mtu=1500"
        );
        assert_eq!(
            vm.sh("show disks"),
            "03:00.0 vda bytes=2097152 ro=0 serial=data\n05:00.0 vdb bytes=1048576 ro=0 serial=logs"
        );
        assert_eq!(
            vm.sh("show pci | grep -v 1b36:000c | xargs"),
            "00.0 8086:29c0 01.0 1af4:1002 02.0 1af4:1003 03.0 1b36:000d 04.0 1af4:1005 \
             05.0 1af4:1050 06.0 8086:293e 14.0 8086:25ab 1f.0 8086:2918 1f.2 8086:2922 \
             1f.3 8086:2930 01:00.0 1af4:1041 02:00.0 1af4:1048 03:00.0 1af4:1042 \
             04:00.0 1af4:1041 05:00.0 1af4:1042"
        );
        assert_eq!(
            vm.sh("show pci | grep 1b36:000c | cut -d' ' -f1 | xargs"),
            "15.0 15.1 15.2 15.3 15.4 15.5 15.6 15.7 16.0 16.1 16.2 16.3 16.4"
        );
        vm.shut_down();
        // The record may gain keys, but none is lost or changed.
        let after = json_in(&record);
        assert_eq!(
            merged(after.clone(), before.clone()),
            merged(json!({}), after)
        );

        // It knows the disks that the runner has made, and that these are only copies of them.
        let removal = shell.ask(&format!("rm --disks --yes {web}"));
        assert_eq!(removal.code, 0, "{removal:?}");
        let said = removal.stdout + &removal.stderr;
        for disk in ["system.qcow2", "data.qcow2", "logs.raw"] {
            let path = format!("{VMS}/web/{disk}");
            let line = said.lines().find(|it| it.contains(&path));
            assert_contains(line.expect(&said), "no longer the file that the runner");
            assert!(fs::exists(path).unwrap());
        }
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_chain_of_snapshots_is_continued_restored_and_copied() {
    let host = need!(host());
    with_shell(&host, |shell| {
        unpack("revision-2");
        let (web, folder) = (spec("web"), format!("{VMS}/web"));
        let next = format!("snapshot {folder}/wed --base {folder}/tue --json {web}");
        let next = shell.ask(&next).json();
        // A raw disk keeps no bitmap.
        let is_incremental = |disk: usize| next["disks"][disk]["baseFile"].is_string();
        assert_eq!([0, 1, 2].map(is_incremental), [true, false, true], "{next}");

        let disks = [
            ("web/system.qcow2", "sda", 1 << 20),
            ("web/data.qcow2", "vda", 2 << 20),
            ("web/logs.raw", "vdb", 1 << 20),
        ];
        for (snapshot, day) in [("mon", "Monday"), ("tue", "Tuesday"), ("wed", "Tuesday")] {
            fs::remove_dir_all(DATA).unwrap();
            for (disk, ..) in disks {
                fs::remove_file(format!("{VMS}/{disk}")).unwrap();
            }
            (shell.ask(&format!("restore {folder}/{snapshot} {web}"))).success();

            for (disk, name, size) in disks {
                let mut wanted = lines(&format!("{name} on Monday"), 128 << 10);
                wanted[..64 << 10].copy_from_slice(&lines(&format!("{name} on {day}"), 64 << 10));
                wanted.resize(size, 0);
                assert_holds(&host, disk, &wanted);
            }
            for file in ["uuid.txt", "machine.json", "fw-vars.fd", "tpm2-00.permall"] {
                let kept = format!("{folder}/{snapshot}/identity/{file}");
                run(&["cmp", &kept, &format!("{DATA}/web/{file}")]);
            }
            assert_stores("web/tpm2-00.permall", &format!("sealed on {day}"));
            assert_stores("web/fw-vars.fd", &format!("set on {day}"));
        }

        for options in [web, format!("--ephemeral --from {folder}/tue")] {
            let vm = start(&shell, &format!("--paused {options}"), "paused");
            let status = vm.status();
            assert_eq!(status["uuid"], WEB_UUID);
            assert_eq!(status["machineType"], "pc-q35-7.2");
            assert_contains(&status.to_string(), "52:83:d2:03:09:a4");
            end(vm);
        }
    });
}

/// The guest must go on with all that it had `heard` in its RAM. It ran under TCG.
#[track_caller]
fn assert_goes_on(shell: &Shell, options: &str, uuid: &str, heard: &str) {
    let mut vm = start(shell, &format!("--accel tcg {options}"), "running");
    assert_eq!(vm.status()["uuid"], uuid);
    vm.send_line("today");
    assert_eq!(vm.expect("today\n"), heard);
    switch_off(vm);
}

#[track_caller]
fn assert_has_its_tpm_and_disk(host: &Host, format: u32) {
    let sealed = format!("sealed in format {format}");
    assert_stores("parrot/tpm2-00.permall", &sealed);
    let content = lines(&format!("disk of format {format}"), 1 << 20);
    assert_holds(host, "parrot/system.raw", &content);
}

fn both_qemus() -> Result<[String; 2], skip::Lack> {
    Ok([String::new(), format!("--qemu {}", fixtures::qemu10()?)])
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_saved_guest_of_each_format_is_resumed() {
    let (host, qemus) = (need!(host()), need!(both_qemus()));
    with_shell(&host, |shell| {
        for (format, uuid) in PARROTS {
            for qemu in &qemus {
                unpack(&format!("memory-{format}"));
                let options = format!("{} {qemu}", spec("parrot"));
                let heard = "before the snapshot\nbefore the save\n";
                assert_goes_on(&shell, &options, uuid, heard);
                assert_has_its_tpm_and_disk(&host, format);
            }
        }
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_snapshot_with_memory_of_each_format_is_copied_and_restored() {
    const HEARD: &str = "before the snapshot\n";
    let (host, qemus) = (need!(host()), need!(both_qemus()));
    with_shell(&host, |shell| {
        let (parrot, ready) = (spec("parrot"), format!("{VMS}/parrot/ready"));
        for (format, uuid) in PARROTS {
            unpack(&format!("memory-{format}"));
            // Only a spec gives a copy a kernel.
            let own_spec = if format == 1 { "" } else { &parrot };
            for qemu in &qemus {
                let options = format!("--ephemeral --from {ready} {own_spec} {qemu}");
                assert_goes_on(&shell, &options, uuid, HEARD);
            }

            fs::remove_dir_all(DATA).unwrap();
            for disk in ["system.raw", "data.qcow2"] {
                fs::remove_file(format!("{VMS}/parrot/{disk}")).unwrap();
            }
            shell.ask(&format!("restore {ready} {parrot}")).success();
            assert_goes_on(&shell, &parrot, uuid, HEARD);
            assert_has_its_tpm_and_disk(&host, format);
        }
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_killed_holder_and_a_killed_restore_are_still_known() {
    let host = need!(host());
    with_shell(&host, |shell| {
        unpack("interrupted");
        let uuid = |folder: &str| run(&["cat", &format!("{folder}/uuid.txt")]);
        let assert_starts_as = |options: &str, uuid: String| {
            let vm = start(&shell, &format!("--paused {options}"), "paused");
            assert_eq!(vm.status()["uuid"], uuid);
            switch_off(vm);
        };

        let held = spec("held");
        let refusal = shell.ask(&format!("run --node-name new-node {held}"));
        refusal.assert_failure(3, &["host old-node", "--holder-is-dead 91d39e786204"]);
        let at_home = format!("--node-name old-node {held}");
        assert_starts_as(&at_home, uuid(&format!("{DATA}/held")));

        let (halfway, backup) = (spec("halfway"), format!("{VMS}/halfway/backup"));
        let refusal = shell.ask(&format!("run {halfway}"));
        refusal.assert_failure(3, &[&format!("the restore of {backup} has not finished")]);
        (shell.ask(&format!("restore {backup} --replace {halfway}"))).success();
        assert_holds(&host, "halfway/system.raw", &lines("old", 1 << 20));
        assert_starts_as(&halfway, uuid(&format!("{backup}/identity")));
    });
}
