//! Which disk the firmware boots, where no disk has a `bootindex`.

use std::fs;

use crate::ovmf;
use crate::support::*;

/// A boot sector that says `<LETTER>` on the serial port, and halts.
fn boot_sector(letter: u8) -> Vec<u8> {
    // mov dx, 0x3f8
    let mut code = vec![0xba, 0xf8, 0x03];
    for byte in [b'<', letter, b'>', b'\n'] {
        // mov al, byte; out dx, al
        code.extend([0xb0, byte, 0xee]);
    }
    // cli; hlt
    code.extend([0xfa, 0xf4]);
    code.resize(510, 0);
    code.extend([0x55, 0xaa]);
    // SeaBIOS reads no disk that has less than one cylinder.
    code.resize(1 << 20, 0);
    code
}

/// The console's output up to `last_words`.
fn console(host: &Host, spec: &Value, last_words: &str) -> String {
    host.write_spec(spec);
    let mut vm = host.start(&mut host.run_command());
    vm.expect(last_words);
    vm.client(&["qmp", "quit"]);
    vm.wait_exit();
    vm.output()
}

#[test]
#[ignore = "needs QEMU and root"]
fn bios_keeps_to_its_boot_disk_and_then_tries_the_cd() {
    let host = need!(Host::new());
    host.write("a", boot_sector(b'A'));
    host.write("b", boot_sector(b'B'));
    host.write("cd/boot", boot_sector(b'C'));
    let (image, files) = (host.path("cd.iso"), host.path("cd"));
    run(&[
        "genisoimage",
        "-quiet",
        "-b",
        "boot",
        "-no-emul-boot",
        "-boot-load-size",
        "4",
        "-o",
        &image,
        &files,
    ]);
    let boots = |spec: &Value, mark| assert_contains(&console(&host, spec, ">"), mark);
    let with = |disks| manifest(json!({"disks": disks}));
    let (a, b) = (json!({"file": "a"}), json!({"file": "b"}));
    let cd = json!({"cdrom": {"image": image}});

    let nics = json!([{"user": {}}, {"user": {"restrict": true}}]);
    boots(&manifest(json!({"networks": nics, "disks": [a]})), "<A>");
    let seed = json!({"spec": {"cloudInit": {}}});
    boots(&merged(with(json!([a])), seed), "<A>");
    boots(&with(json!([cd, a, b])), "<A>");
    let renamed = with(json!([b, {"name": "root", "file": "./a"}, cd]));
    boots(&renamed, "<A>");
    host.write("a", [0; 4096]);
    boots(&renamed, "<C>");
}

#[test]
#[ignore = "needs QEMU and root"]
fn uefi_keeps_to_its_boot_disk() {
    let host = need!(Host::new());
    need!(ovmf::smallest());
    // OVMF names each place that it tries, and these are all empty.
    let tries_first = |networks, disks: &[&str], slot| {
        let disks = disks
            .iter()
            .map(|file| json!({"file": file, "size": "1Mi"}));
        let vm =
            json!({"firmware": "uefi", "networks": networks, "disks": Value::from_iter(disks)});
        // From revision 2 on, no disk comes to a slot before the boot disk's.
        let vm = merged(vm, json!({"hardwareRevision": 1}));
        let said = console(&host, &manifest(vm), "Not Found");
        let first = said.split_once("Not Found").unwrap().0;
        assert_contains(first, &format!("Pci({slot:#x},0x0):"));
    };
    let nics = json!([{"name": "x", "user": {}}, {"name": "y", "user": {}}]);
    tries_first(nics, &["a"], 9);
    tries_first(json!([]), &["b", "./a"], 9);
    tries_first(json!([]), &["b", "replacement"], 8);
    fs::remove_file(host.path(ovmf::VARIABLES)).unwrap();
    tries_first(json!([]), &["b", "replacement"], 8);
}
