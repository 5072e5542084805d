//! Each mistake gives one error, which says where it is and what is wrong.

use super::{HEADER, assert_refused, from_text, with_spec, with_vm};
use crate::spec::VmName;

/// Each line of `table` is the fields of `spec.vm`, `=>`, and words of the error.
fn assert_all_refused(table: &str) {
    for line in table.trim().lines() {
        let (fields, words) = line.split_once("=>").unwrap();
        assert_refused(from_text(&with_vm(fields)), words.trim());
    }
}

#[test]
fn of_the_machine() {
    assert_all_refused(
        r#"
        firmware: efi                     => `efi` is not one of: bios, uefi
        useTpm: maybe                     => neither true nor false
        useTpm: ''                        => neither true nor false
        useTpm: [true]                    => expected a single value, found a list
        powerdownTimeout: -1              => out of range
        powerdownTimeout: 30s             => not a whole number
        machineUuid: 1234                 => not a UUID
        machineType: pc-i440fx-7.2        => not a q35 machine
        machineType: 'pc-q35-7.2,smm=off' => not a q35 machine
        rtcBase: 'utc,clock=vm'           => not `utc`, `localtime`
        rtcBase: 2030-13-01               => not `utc`, `localtime`
        rtcClock: wall                    => not one of: rt, host, vm
        accelerator: none                 => not one of: auto, kvm, tcg
        cpuModel: help                    => name of a QEMU model
        cpuModel: 'max,'                  => ends in a comma
        cpuModel: "a\0b"                  => control character \u{0}
        host: "a\nb"                      => control character \n
        extraArgs: -no-reboot             => expected a list
        extraArgs: ["a\0"]                => NUL
        extraArgs: [~]                    => argument is missing
        cloudInit: {}                     => it belongs under `spec`
        max_cpus: 2                       => did you mean `maximumCpus`?
        zzz: 2                            => the fields here are: maximumCpus
    "#,
    );
}

#[test]
fn of_networks() {
    assert_all_refused("
        networks: [pod: {}, pod: {}]                       => only one NIC can have the pod's address
        shares: [{name: a b, path: a}]                     => cannot be a tag
        shares: [{name: a, path: a}, {name: a, path: b}]   => is already used by
        shares: [name: a]                                  => path
        devices: [pci: '3:0.0']                            => is not a PCI address
        devices: [pci: '0a:00.0', pci: '0000:0A:00.0']     => is already used by
        devices: [mdev: gpu]                               => is not a UUID
        devices: [usb: 046dc52b]                           => `lsusb` lists them
        devices: [claim: {name: ../a}]                     => is not a name in a pod
        devices: [claim: {name: a}, claim: {name: a, request: b}] => both whole and as `a/b`
        devices: [{claim: }]                               => needs a `name`
        networks: [{}]                                     => needs either `tap` or `user` or `pod`
        networks: [tap]                                    => expected a map
        networks: [{tap: {}, mac: x}]                      => belongs under `spec.vm.networks[].tap` or
        networks: [{tap: {bridge: a-very-long-bridge}}]    => cannot name a bridge
        networks: [{tap: {bridge: ../x}}]                  => cannot name a bridge
        networks: [{tap: {mtu: 20}}]                       => use 68 to 65535
        networks: [{tap: {mac: 52:54:00:12:34}}]           => not a MAC
        networks: [{tap: {mac: '+2:54:00:12:34:56'}}]      => not a MAC
        networks: [{tap: {mac: 01:00:5e:00:00:01}}]        => multicast
        networks: [{tap: {mac: 00:00:00:00:00:00}}]        => not a usable MAC
        networks: [{tap: {mac: 02:00:00:00:00:0a}}, {user: {mac: 02-00-00-00-00-0A}}] => already used by spec.vm.networks[0].tap.mac
        networks: [{name: a, tap: {}}, {name: a, tap: {}}] => already used by spec.vm.networks[0].name
        networks: [{user: {net: '10.0.2.0/24,smb=/'}}]     => not an IPv4 network
        networks: [{user: {net: 10.0.2.0/30}}]             => not an IPv4 network
        networks: [{user: {net: 10.0.2.0/255.0.255.0}}]    => not an IPv4 network
        networks: [{user: {forwards: [{hostPort: 1}]}}]    => `guestPort` is missing
        networks: [{user: {forwards: [{hostPort: 1, guestPort: 0}]}}] => use 1 to 65535
        networks: [{user: {forwards: [{hostPort: 1, guestPort: 1, address: '::'}]}}] => not an IPv4 address
        networks: [{user: {forwards: [{hostPort: 1, guestPort: 1}, {hostPort: 1, guestPort: 2}]}}] => tcp port 1 is already used
        networks: [{user: {forwards: [{hostPort: 1, guestPort: 1}, {hostPort: 1, guestPort: 2, address: 0.0.0.0}]}}] => tcp port 1 is already used
        networks: [{user: {forwards: [{hostPort: 5900, guestPort: 1}]}}], display: {spice: {}} => tcp port 5900 is already used
    ");
}

#[test]
fn of_disks() {
    assert_all_refused("
        disks: [{bootindex: 1}]                           => needs either `file` or `hostDevice`
        disks: [{file: a, hostDevice: b}]                 => has both `file` and `hostDevice`
        disks: [{file: a}, {hostDevice: /vms/./a}]        => already used by spec.vm.disks[0].file
        disks: [{file: a, name: x}, {file: b, name: x}]   => already used by spec.vm.disks[0].name
        disks: [{file: a, bootindex: 1}, {cdrom: {}, bootindex: 1}] => already used by spec.vm.disks[0].bootindex
        disks: [{file: a, name: twenty-one-bytes-long}]   => the limit is 20 bytes
        disks: [{file: a, format: vmdk}]                  => not one of: raw, qcow2
        disks: [{file: a, size: 20}]                      => did you mean `20Gi`?
        disks: [{file: 'https://h/a'}]                    => is a URL
        disks: [{hostDevice: a, size: 1Gi}]               => only a `file` disk
        disks: [{cdrom: {}, source: a}]                   => a CD drive does not have this
        disks: [{cdrom: {image: 'file://host/a'}}]        => file:///absolute/path
        disks: [{file: a, source: ./a}]                   => a source is never written
        disks: [{file: b}, {file: a, source: b}]          => a source is never written
        disks: [{file: a, source: 'ftp://h/a'}]           => neither a path nor an http(s) URL
        disks: [{file: a, source: 'https:///a'}]          => names no host
        disks: [{file: a, source: b, sha256: abc}]        => not 64 hex digits
        disks: [{file: a, source: b, sha256: ''}]         => is empty
        disks: [{file: a, source: b, sha512: abc}]        => not 128 hex digits
        disks: [{file: a, source: b, sha512: ''}]         => is empty
        disks: [{file: a, sha256: abc}]                   => there is no `source`
        disks: [{volumeClaimTemplate: {metadata: {name: ../a}}}] => cannot name a claim
    ");
}

#[test]
fn of_the_display() {
    assert_all_refused(
        "
        displays: [{spice: {}}, {spice: {port: 5901}}]  => one SPICE server
        displays: [{spice: {}}], display: {spice: {}}   => one SPICE server
        displays: [{spice: {}}], display: {outputs: 2}  => one display
        display: {outputs: 17}                          => use 1 to 16
        display: {loggedInUser: 'a; reboot'}            => not a user name
        display: {spice: {port: 65536}}                 => use 1 to 65535
        display: {spice: {usbRedirects: 15}}            => use 0 to 14
        display: {spice: {address: 'a,b'}}              => not an IP address
        display: {spice: {streamingVideo: 'all,x=y'}}   => not one of: off, all, filter
    ",
    );
}

#[test]
fn of_the_header() {
    let manifest = with_vm("");
    for (yaml, words) in [
        (
            manifest.replace("/v1", "/v2"),
            "apiVersion: `vmoperator.jdrupes.org/v2` is not one of",
        ),
        (
            manifest.replace("kind: VirtualMachine\n", ""),
            "`kind` is missing",
        ),
        (
            manifest.replace("VirtualMachine", "VM"),
            "kind: `VM` is not one of: VirtualMachine",
        ),
        (
            manifest.replace("name: web", ""),
            "metadata: `name` is missing",
        ),
        (format!("{HEADER}spec: {{vm: }}"), "`metadata` is missing"),
        (with_spec(""), "spec: `vm` is missing"),
        (
            with_spec("nodeName: a, vm: {host: b}"),
            "another machine than spec.vm.host",
        ),
        ("kind: Pod".into(), "no spec found"),
    ] {
        assert_refused(from_text(&yaml), words);
    }
}

#[test]
fn a_name_is_one_component_of_a_path() {
    for name in ["", ".", "..", "a/b", "a\0", "a\x1b[0m", &"a".repeat(254)] {
        let message = VmName::parse(name).unwrap_err();
        assert!(!message.contains(char::is_control), "{message}");
    }
}

#[test]
fn all_are_reported_at_once_in_the_order_of_the_file() {
    let yaml = format!(
        "{HEADER}metadata:\n  name: a/b\nspec:\n  vm:\n    useTPM: true\n    disks:\n    - file: a\n      bootindex: -1\n    maximumRam: 2048\n    firmware: \"efi\"\n"
    );
    let errors = from_text(&yaml).unwrap_err().0;
    let places = [
        "vm.yaml:4:9: metadata.name: ",
        "vm.yaml:7:5: spec.vm: ",
        "vm.yaml:10:18: spec.vm.disks[0].bootindex: ",
        "vm.yaml:11:17: spec.vm.maximumRam: ",
        "vm.yaml:12:15: spec.vm.firmware: ",
    ];
    assert_eq!(errors.len(), places.len(), "{errors:#?}");
    for (error, place) in errors.iter().zip(places) {
        assert!(error.starts_with(place), "{error}");
    }
}
