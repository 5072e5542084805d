//! Folders of the host in the guest.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::support::*;

const MOUNT: &str =
    "modprobe virtiofs; mkdir /w /r && mount -t virtiofs work /w && mount -t virtiofs docs /r";

/// The comma and the backslash mean something in an option of virtiofsd.
const DOCS: &str = r"the,d\ocs";

fn spec(vm: Value) -> Value {
    let shares = json!([
        {"name": "work", "path": "work"},
        {"name": "docs", "path": DOCS, "readOnly": true},
    ]);
    manifest(merged(json!({"shares": shares}), vm))
}

fn host() -> Result<Host, skip::Lack> {
    let host = Host::new()?;
    host.guest_disk(BOOT_DISK, "");
    host.write("work/in", "from the host");
    host.write(&format!("{DOCS}/manual"), "first");
    host.write("secret", "not shared");
    Ok(host)
}

fn check_both(host: &Host, vm: &mut Runner) {
    vm.sh(MOUNT);
    assert_eq!(
        vm.sh("cat /w/in; echo -n from the guest >/w/out"),
        "from the host"
    );
    assert_eq!(host.read("work/out"), b"from the guest");
    assert!(vm.try_sh("mknod /w/disk b 7 0").is_err());
    // The guest has mounted it for writing, so these refusals are the host's.
    assert_contains(&vm.sh("grep docs /proc/mounts"), " rw,");
    for change in [
        "touch /r/new",
        "echo >/r/manual",
        "rm /r/manual",
        "chmod 777 /r/manual",
    ] {
        let refusal = vm.try_sh(&format!("({change})")).unwrap_err();
        assert_contains(&refusal, "Read-only file system");
    }
    host.write(&format!("{DOCS}/manual"), "second");
    vm.wait_sh("cat /r/manual", "second");

    symlink(host.path("secret"), host.path("work/absolute")).unwrap();
    symlink("../secret", host.path("work/relative")).unwrap();
    assert!(vm.try_sh("cat /w/absolute || cat /w/relative").is_err());
    // A guest's kernel could ask for anything, so the folder must be all that the server has.
    let inode = |path: String| fs::metadata(path).map(|it| it.ino()).ok();
    let roots = Vec::from_iter(
        servers(host)
            .iter()
            .map(|it| inode(format!("/proc/{it}/root"))),
    );
    assert_eq!(roots.len(), 2);
    assert!(
        ["work", DOCS]
            .iter()
            .all(|it| roots.contains(&inode(host.path(it))))
    );
}

/// Those that have mapped the guest's RAM. Some are in network namespaces of their own.
fn servers(host: &Host) -> Vec<Pid> {
    let is_ours = |pid: &i32| {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        read("comm") == "virtiofsd\n"
            && read("cmdline").contains(&host.path(""))
            && read("maps").contains("memory-backend-memfd")
    };
    let names = fs::read_dir("/proc").unwrap().flatten();
    let pids = names.filter_map(|it| it.file_name().to_str()?.parse().ok());
    pids.filter(is_ours).map(Pid::from_raw).collect()
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_guest_reads_and_writes_as_far_as_the_host_allows() {
    let host = need!(host());
    let size = json!({"minimumRam": "384Mi", "currentRam": "512Mi"});
    host.write_spec(&spec(size.clone()));
    let mut vm = host.boot_with(&["--virtiofsd", &need!(fixtures::helper("virtiofsd"))]);
    check_both(&host, &mut vm);

    // Memory that is plugged later is shared too.
    vm.sh("modprobe virtio_mem");
    vm.wait_status("/ram/current", 512 * MIB);
    let sum = vm.sh("head -c 8m /dev/urandom | tee /w/large | md5sum");
    assert_eq!(run(&["md5sum", &host.path("work/large")])[..32], sum[..32]);

    vm.client(&["save"])
        .assert_failure(1, &["the share `work`"]);
    let snapshot = |more: &[&str]| vm.client(&[&["snapshot", &host.path("shot")], more].concat());
    snapshot(&["--memory"]).assert_failure(1, &["the share `work`", "leave out --memory"]);
    snapshot(&[]).success();
    let status = vm.apply(&spec(merged(size, json!({"shares": []}))));
    assert_eq!(status["restartRequired"], json!(["spec.vm.shares"]));

    vm.sh("umount /w /r");
    let servers = servers(&host);
    kill(servers[0], Signal::SIGKILL).unwrap();
    vm.wait_status("/ailments/0/kind", "shareLost");
    vm.shut_down();
    host.assert_nothing_left();
    wait_until("the other to end", || {
        fs::read(format!("/proc/{}/cmdline", servers[1]))
            .unwrap_or_default()
            .is_empty()
    });
}

#[test]
#[ignore = "needs QEMU and root"]
fn under_another_user_and_an_older_revision_a_guest_writes_as_that_user() {
    let host = need!(host());
    run(&[
        "chown",
        "-R",
        "4711:4711",
        &host.path("work"),
        &host.path(DOCS),
        &host.path(BOOT_DISK),
    ]);
    host.write_spec(&spec(json!({"hardwareRevision": 1})));
    let mut vm = host.boot_with(&["--run-as", "4711"]);
    check_both(&host, &mut vm);
    assert_eq!(fs::metadata(host.path("work/out")).unwrap().uid(), 4711);
    vm.shut_down();
    host.assert_nothing_left();
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_share_that_cannot_work_is_refused_with_a_remedy() {
    let host = need!(Host::for_waiting());
    host.write("work", "a file");
    host.write_spec(&spec(json!({"disks": []})));
    let words = ["Not a directory", "No such file", "spec.vm.shares[1]"];
    host.run_to_end(&[]).assert_failure(3, &words);
    let refusal = host.run_to_end(&["--virtiofsd", "none"]);
    refusal.assert_failure(3, &["the package virtiofsd"]);

    let shares = json!([{"name": "all", "path": "."}]);
    host.write_spec(&spec(
        json!({"disks": [], "shares": shares, "onTermination": "save"}),
    ));
    let report = host.doctor_after("");
    assert_eq!(report.code, 2);
    assert_contains(&report.stdout, "`save` cannot work with the share `all`");
    assert_contains(
        &report.stdout,
        "FAIL  share     the guest could replace the VM's own",
    );
    host.write("outer/inner/file", "");
    let nested = json!([{"name": "a", "path": "outer"}, {"name": "b", "path": "outer/inner"}]);
    host.write_spec(&manifest(json!({"disks": [], "shares": nested})));
    host.run_to_end(&[])
        .assert_failure(2, &["outer/inner through the share `a`"]);
    // As in a container that may neither make namespaces nor chroot.
    let confine = "echo 0 >/proc/sys/user/max_user_namespaces; setpriv --bounding-set=-all";
    let report = host.doctor_after(confine);
    assert_contains(&report.stdout, "cannot lock itself into");
}
