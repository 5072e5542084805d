//! Compressed sources and the formats of other hypervisors, made by their own tools.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use crate::server::Server;
use crate::support::{Finished, Host, MIB, SPEC, Value, json, manifest, need, run, skip};
use crate::{names_in, start_and_stop};

/// With the name of each for `qemu-img convert -O`.
const FORMATS: [(&str, &str); 8] = [
    ("vmdk", "vmdk"),
    ("stream.vmdk", "vmdk -o subformat=streamOptimized"),
    ("vdi", "vdi"),
    ("fixed.vdi", "vdi -o static=on"),
    ("vhdx", "vhdx -o block_size=1M"),
    ("vhd", "vpc -o force_size=on"),
    ("fixed.vhd", "vpc -o subformat=fixed,force_size=on"),
    ("qcow2", "qcow2"),
];

fn sh(host: &Host, script: &str) -> String {
    run(&["sh", "-ec", &format!("cd {}\n{script}", host.path(""))])
}

/// `a.raw` has 8 MiB, with data at its start and its end; and beside it the same in each format.
fn make_images(host: &Host) {
    sh(
        host,
        "mkdir disks; truncate -s 8M a.raw
         qemu-io -f raw -c 'write -P 7 0 4k' a.raw
         seq 99999 | head -c 64k | dd of=a.raw bs=64k seek=127 iflag=fullblock",
    );
    for (ending, format) in FORMATS {
        sh(
            host,
            &format!("qemu-img convert -O {format} a.raw a.{ending}"),
        );
    }
}

fn patch(host: &Host, name: &str, at: u64, bytes: &[u8]) {
    let file = File::options().write(true).open(host.path(name));
    file.unwrap().write_all_at(bytes, at).unwrap();
}

#[test]
#[ignore = "needs QEMU and root"]
fn every_packing_and_format_becomes_the_same_sparse_disk() {
    let host = need!(Host::new());
    need!(skip::program("bzip2"));
    make_images(&host);
    sh(
        &host,
        r#"for tool in gzip xz zstd bzip2; do
             { head -c 3M a.raw | $tool -1; tail -c 5M a.raw | $tool -1; } >members.$tool
           done
           pzstd -q a.raw -o parallel.zst
           { gzip <a.raw; printf '\0\0\0\0\0\0\0\0{"metadata_version": "1.1"}FWx0'; } >openwrt.gz
           xz -1k a.qcow2 a.fixed.vhd; gzip -k a.vmdk; zstd -q a.vhdx; bzip2 -k a.vdi"#,
    );
    // As VirtualBox makes it: QEMU would go by the geometry, which here stands for 4 MiB.
    let mut footer = host.read("a.fixed.vhd").split_off(8 << 20);
    footer[28..32].copy_from_slice(b"vbox");
    footer[56..60].copy_from_slice(&[0, 32, 16, 16]);
    footer[64..68].fill(0);
    let sum = !footer.iter().map(|byte| u32::from(*byte)).sum::<u32>();
    footer[64..68].copy_from_slice(&sum.to_be_bytes());
    host.write("vbox.vhd", [host.read("a.raw"), footer].concat());

    // As VMware exports it: the header that counts comes last, between two markers.
    let mut stream = host.read("a.stream.vmdk");
    stream.resize(stream.len().next_multiple_of(512), 0);
    let mut footer = [&[0; 512], &stream[..512], &[0; 512]].concat();
    (footer[0], footer[12]) = (1, 3);
    stream[56..64].fill(0xff);
    host.write("vmware.vmdk", [stream, footer].concat());

    let mut sources = names_in(&host, "");
    sources.retain(|name| !["disks", "a.raw", "a.qcow2"].contains(&name.as_str()));
    assert_eq!(sources.len(), 20);
    let servers = Vec::from_iter(sources.iter().map(|name| Server::http(&host.path(name))));
    for is_remote in [false, true] {
        let disk = |(index, name): (usize, &String)| {
            let format = ["raw", "qcow2"][(index + usize::from(is_remote)) % 2];
            let source = match is_remote {
                true => servers[index].url("/image"),
                false => name.clone(),
            };
            let sum = &run(&["sha512sum", &host.path(name)])[..128];
            json!({"file": format!("disks/{name}.{format}"), "source": source, "sha512": sum})
        };
        let disks = Vec::from_iter(sources.iter().enumerate().map(disk));
        host.write_spec(&manifest(json!({"disks": disks})));
        let mut command = host.run_command();
        if is_remote {
            command.args(["--run-as", "nobody"]);
        }
        start_and_stop(&host, command);
    }

    let made = names_in(&host, "disks");
    assert_eq!(made.len(), 2 * sources.len());
    for name in made {
        let (path, format) = (format!("disks/{name}"), name.rsplit('.').next().unwrap());
        sh(&host, &format!("qemu-img convert -f {format} {path} back"));
        assert!(host.read("back") == host.read("a.raw"), "{name} differs");
        let blocks = fs::metadata(host.path(&path)).unwrap().blocks();
        assert!(blocks * 512 < MIB, "{name} is not sparse");
    }
}

#[test]
#[ignore = "boots a guest"]
fn an_ephemeral_guest_boots_from_a_source_that_was_unpacked_and_converted() {
    let host = need!(Host::new());
    host.guest_disk("guest.raw", "");
    sh(
        &host,
        "mkdir tmp; qemu-img convert -O vmdk guest.raw guest.vmdk; zstd -q guest.vmdk",
    );
    let disk = json!({"file": "disk.raw", "source": "guest.vmdk.zst", "size": "1Gi"});
    host.write_spec(&manifest(json!({"disks": [disk]})));
    let mut command = host.run_command();
    let mut vm = host.start(command.arg("--ephemeral").env("TMPDIR", host.path("tmp")));
    vm.wait_ready();
    assert_eq!(vm.sh("blockdev --getsize64 /dev/vda"), "1073741824");
    let sum = "dd if=guest.raw bs=1M skip=4 count=4 | md5sum";
    let seen = vm.sh(&sum.replace("guest.raw", "/dev/vda 2>/dev/null"));
    assert_eq!(seen, sh(&host, sum));
    vm.shut_down();
    assert!(!host.exists("disk.raw") && names_in(&host, "tmp").is_empty());
}

fn use_source(host: &Host, source: impl Into<Value>) {
    let disk = json!({"file": "disks/disk.raw", "source": source.into()});
    host.write_spec(&manifest(json!({"disks": [disk]})));
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_cut_or_damaged_source_and_an_archive_leave_no_disk() {
    let host = need!(Host::new());
    need!(skip::program("bzip2"));
    make_images(&host);
    let server = Server::tagged(&host.path("bad"));
    let assert_refused = |script: &str, words: &str| {
        sh(&host, script);
        for source in [host.path("bad"), server.url("/bad")] {
            use_source(&host, source.as_str());
            host.run_to_end(&[]).assert_failure(2, &[&source, words]);
            assert_eq!(names_in(&host, "disks"), [""; 0], "{script}");
        }
    };
    let spoil = |from_end: u32| {
        format!(
            "printf spoilt | dd of=bad bs=1 conv=notrunc seek=$(($(stat -c%s bad) - {from_end}))"
        )
    };
    for tool in ["gzip", "xz", "zstd", "bzip2"] {
        let cut = format!("{tool} -1 <a.raw | head -c -3 >bad");
        assert_refused(&cut, &format!("{tool} stream is cut short"));
        let spoilt = format!("{tool} -1 <a.raw >bad; {}", spoil(2000));
        assert_refused(&spoilt, "damaged or incomplete");
    }
    for ending in ["vmdk", "vdi", "fixed.vdi", "vhdx", "vhd"] {
        let cut = format!("head -c -512 a.{ending} >bad");
        assert_refused(&cut, "damaged or incomplete");
    }
    assert_refused("head -c -60k a.stream.vmdk >bad", "damaged or incomplete");
    assert_refused("head -c -512 a.vdi | gzip >bad", "damaged or incomplete");
    assert_refused("tar -cf bad a.vmdk", "as an OVA is; unpack it");
    assert_refused("xz -1 <a.raw | gzip >bad", "archive (xz)");
    assert_refused("seq 999 | gzip >bad", "is text");
    assert_eq!(names_in(&host, "cache/sources"), [""; 0]);
}

#[test]
#[ignore = "needs QEMU and root"]
fn no_file_that_a_source_names_is_touched() {
    let host = need!(Host::new());
    need!(skip::program("strace"));
    make_images(&host);
    sh(
        &host,
        "cp a.vmdk other.vmdk; mkdir bad
         qemu-img create -f vmdk -F vmdk -b $PWD/other.vmdk bad/child
         qemu-img create -f vmdk -o subformat=twoGbMaxExtentSparse other-split.vmdk 8M
         sed \"s|other-split|$PWD/&|\" other-split.vmdk | tr -d '\\0' >bad/descriptor
         cp other-split-s001.vmdk bad/extent
         cp a.vmdk bad/list; dd if=bad/descriptor of=bad/list seek=1 conv=notrunc,sync
         cp a.vdi bad/vdi; cp a.vhd bad/vhd; cp a.vhdx bad/vhdx; gzip -k bad/child",
    );
    // No capacity; then the marks of a differencing image.
    patch(&host, "bad/list", 12, &[0; 8]);
    patch(&host, "bad/vdi", 0x4c, &[4]);
    patch(&host, "bad/vhd", 63, &[4]);
    let vhdx = host.read("bad/vhdx");
    let table = vhdx.windows(8).position(|it| it == b"metadata").unwrap();
    patch(&host, "bad/vhdx", table as u64 + (64 << 10) + 4, &[2]);

    let trace = host.path("trace");
    for name in names_in(&host, "bad") {
        let path = host.path(&format!("bad/{name}"));
        let server = Server::http(&path);
        for source in [server.url("/image"), path] {
            use_source(&host, source.as_str());
            let runner = host.run_command();
            let mut traced = Command::new("strace");
            traced
                .args(["-f", "--seccomp-bpf", "-e", "trace=%file", "-o", &trace])
                .arg(runner.get_program())
                .args(runner.get_args())
                .env_clear()
                .envs(runner.get_envs().map(|(name, it)| (name, it.unwrap())));
            Finished::of(&mut traced).assert_failure(2, &[&source, "refers to"]);
            let calls = fs::read_to_string(&trace).unwrap();
            assert!(calls.contains(SPEC) && !calls.contains("other"), "{calls}");
            assert_eq!(names_in(&host, "disks"), [""; 0]);
        }
        if !name.ends_with(".gz") {
            let mut doctor = host.client(&["doctor", "-c", &host.path(SPEC)]);
            let found = Finished::of(doctor.args(["--data-dir", &host.path("data")]));
            assert!(
                found.code != 0 && found.stdout.contains("refers to"),
                "{found:?}"
            );
        }
    }
}
