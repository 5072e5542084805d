//! What `scripts/demo` asks of other distributions' package managers, which are stand-ins here.

use std::fs;
use std::process::Command;

use super::{in_repository, stderr};

/// On a host with no programs. The functions in `present` stand for some.
fn install(os_release: &str, present: &str) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("os-release"), os_release).unwrap();
    let script = format!(
        r#"set -euo pipefail
        . scripts/lib/fixtures.sh
        . scripts/lib/demo.sh
        as_root=(echo as root:) PATH=$1
        {present}
        install_host_packages "$1/os-release""#
    );
    let output = Command::new("bash")
        .current_dir(in_repository(""))
        .args(["-c", &script, "bash"])
        .arg(folder.path())
        .output()
        .unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(stderr(&output)),
    }
}

#[test]
fn the_demo_installs_what_is_missing_by_the_hosts_names() {
    let with_docker = "cc() { :; }; docker() { :; }";
    for (os_release, present, end) in [
        (
            "ID=ubuntu\nID_LIKE=debian",
            "",
            " sh gcc libc6-dev qemu-system-x86 podman\n",
        ),
        (
            "ID=fedora",
            with_docker,
            "as root: dnf install -y qemu-system-x86\n",
        ),
        (
            "ID=manjaro\nID_LIKE=arch",
            "",
            " qemu-hw-display-virtio-vga podman\n",
        ),
    ] {
        let output = install(os_release, present).unwrap();
        assert!(output.ends_with(end), "{output}");
    }
    let error = install("ID=gentoo", with_docker).unwrap_err();
    assert!(error.ends_with("try again: qemu-system-x86\n"), "{error}");
    let all = format!(r#"{with_docker}; qemu-system-x86_64() {{ echo 'name "virtio-vga"'; }}"#);
    assert_eq!(install("ID=gentoo", &all).unwrap(), "");
}
