//! A snapshot from someone else leads nowhere but to itself and its bases.

use std::fs;
use std::os::unix::fs::symlink;

use crate::common::*;
use crate::copies::copy_command;
use crate::support::*;
use crate::*;

/// A copy of the snapshot `theirs`, as `forged`.
fn forge(host: &Host, change: impl FnOnce()) {
    let _ = fs::remove_dir_all(host.path("forged"));
    run(&["cp", "-r", &host.path("theirs"), &host.path("forged")]);
    change();
    // Its author can make the checksums fit.
    let mut manifest = manifest_of(host, "forged");
    for (name, digest) in manifest["files"].as_object_mut().unwrap() {
        if name.ends_with(".json") || name.ends_with(".qcow2") {
            let content = fs::read(host.path(&format!("forged/{name}"))).unwrap_or_default();
            let mut checksum = crc32fast::Hasher::new();
            for (index, page) in (0_u64..).zip(content.chunks(4096)) {
                if page.iter().any(|byte| *byte != 0) {
                    checksum.update(&(index * 4096).to_be_bytes());
                    checksum.update(page);
                }
            }
            *digest = json!({"length": content.len(), "checksum": checksum.finalize()});
        }
    }
    host.write("forged/snapshot.json", manifest.to_string());
}

fn edit(host: &Host, file: &str, pointer: &str, value: Value) {
    let name = format!("forged/{file}");
    let mut json: Value = serde_json::from_slice(&host.read(&name)).unwrap();
    *json.pointer_mut(pointer).unwrap() = value;
    host.write(&name, json.to_string());
}

fn plan(host: &Host, options: &[&str]) -> Finished {
    Finished::of(copy_command(host, "forged", RUNTIME_DIR, options).arg("--dry-run"))
}

fn prepared(more: Value) -> Result<Host, skip::Lack> {
    let host = Host::for_waiting()?;
    host.network.add_bridge("private0", 1500);
    host.write("private.raw", [7; 4096]);
    host.write("private.txt", "password");
    let vm = json!({"disks": [{"file": "a.raw", "size": "1Mi"}], "networks": [{"user": {}}]});
    host.write_spec(&empty_vm(merged(vm, more)));
    let mut vm = host.start(&mut host.run_command());
    vm.wait_status("/state", "running");
    snapshot(&host, &["theirs", "--memory"]).success();
    snapshot(&host, &["cold"]).success();
    vm.client(&["stop", "--force"]).success();
    vm.wait_exit();
    drop(vm);
    Ok(host)
}

#[test]
#[ignore = "needs QEMU and root"]
fn links_names_and_options_that_lead_outside_are_refused() {
    let host = need!(prepared(json!({})));
    let (private, image) = (host.path("private.raw"), host.path("forged/disk0.qcow2"));
    let before = fingerprint(&host, &[DATA_DIR, "a.raw", "private.raw"]);
    let refused = |word: &str, change: &dyn Fn()| {
        forge(&host, change);
        for refusal in [restore(&host, &["forged", "--replace"]), plan(&host, &[])] {
            assert!([2, 3].contains(&refusal.code), "{refusal:?}");
            assert_contains(&refusal.stderr, word);
        }
    };
    let link = |name: &str, to: &str| {
        let path = host.path(&format!("forged/{name}"));
        run(&["rm", "-rf", &path]);
        symlink(host.path(to), path).unwrap();
    };
    refused("link", &|| link("disk0.qcow2", "theirs/disk0.qcow2"));
    refused("link", &|| link("memory.raw", "theirs/memory.raw"));
    refused("link", &|| link("identity", DATA_DIR));
    refused("not part", &|| {
        link("identity/tpm2-00.permall", "private.txt")
    });
    refused("not its base's", &|| {
        _ = run(&[
            "qemu-img", "rebase", "-u", "-F", "raw", "-b", &private, &image,
        ])
    });
    let data_file = format!("data_file={}", host.path("outside.raw"));
    refused("not its base's", &|| {
        _ = run(&[
            "qemu-img", "create", "-f", "qcow2", "-o", &data_file, &image, "1M",
        ])
    });
    let listed = |pointer, value| edit(&host, "snapshot.json", pointer, value);
    refused("not ours", &|| {
        listed("/disks/0/file", json!("../theirs/disk0.qcow2"))
    });
    refused("no usable path", &|| {
        listed("/base", json!({"id": "x", "folder": "nbd:localhost"}))
    });
    refused("no usable path", &|| {
        listed(
            "/base",
            json!({"id": manifest_of(&host, "theirs")["id"], "folder": "../forged"}),
        )
    });
    let described = |pointer: &str, value| {
        edit(
            &host,
            "hardware.json",
            &format!("/machine/{pointer}"),
            value,
        )
    };
    for (pointer, value) in [
        (
            "particulars/otherCpus",
            json!([format!("loader,file={private}")]),
        ),
        (
            "particulars/otherCpus",
            json!(["max-x86_64-cpu,driver=loader,file=private.raw"]),
        ),
        (
            "record/machineType",
            json!(format!("q35,firmware={private}")),
        ),
        ("hardware/maximumCpus", json!(u32::MAX)),
        ("hardware/maximumRam", json!(u64::MAX)),
    ] {
        refused("no spec can ask for", &|| described(pointer, value.clone()));
    }
    refused("romfile", &|| {
        described(
            "nics/0/device",
            json!(format!("virtio-net,romfile={private}")),
        )
    });
    assert_eq!(
        fingerprint(&host, &[DATA_DIR, "a.raw", "private.raw"]),
        before
    );

    // These are passed over.
    forge(&host, || {
        described("disks/0/path", json!(private));
        described("hardware/extraArgs", json!(["-pidfile", private]));
        described("particulars/files", json!([private]));
        described("cdroms", json!([{"image": private, "field": ""}]));
    });
    assert!(!plan(&host, &[]).success().contains("private"));
    restore(&host, &["forged", "--replace"]).success();
    let resumed = command(&host, &["plan", "-c", SPEC, "--data-dir", DATA_DIR])
        .output()
        .unwrap();
    let resumed = String::from_utf8(resumed.stdout).unwrap();
    assert!(
        resumed.contains("-incoming") && !resumed.contains("private"),
        "{resumed}"
    );
    assert_eq!(host.read("private.raw"), [7; 4096]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn what_reaches_outside_comes_only_from_a_spec_of_ones_own() {
    let host = need!(prepared(json!({
        "disks": [{"file": "a.raw", "size": "1Mi"}, {"file": "private.raw", "readOnly": true}, {"cdrom": {"image": "private.txt"}}],
        "networks": [{"tap": {"bridge": "private0"}}],
        "display": {"spice": {"passwordFile": "private.txt"}},
        "extraArgs": ["-name", "private"],
    })));
    forge(&host, || {});
    plan(&host, &[]).assert_failure(2, &["private.raw", "-c"]);
    let own = plan(&host, &["-c", SPEC]).success();
    assert!(
        ["private.raw", "private.txt", "-name private", "tap,"]
            .iter()
            .all(|it| own.contains(it)),
        "{own}"
    );
    let cold = Finished::of(copy_command(&host, "cold", RUNTIME_DIR, &[]).arg("--dry-run"));
    cold.assert_failure(0, &["private.raw", "CD", "private0", "extraArgs"]);
    assert!(
        !cold.stdout.contains("private") && !cold.stdout.contains("tap,"),
        "{}",
        cold.stdout
    );
}
