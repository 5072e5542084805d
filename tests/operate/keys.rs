//! `send-keys`, as the guest's own terminal sees it.

use crate::ask;
use crate::support::{BOOT_DISK, Host, json, manifest, need};

#[test]
fn a_bad_key_is_refused_before_a_vm_is_looked_for() {
    ask(&["send-keys", "ret", "entr"]).assert_failure(2, &["`enter`"]);
    ask(&["send-keys", "--text", "grün"]).assert_failure(2, &["'ü'"]);
    ask(&["send-keys"]).assert_failure(2, &["KEY"]);
}

#[test]
#[ignore = "boots a guest"]
fn the_guest_gets_every_key() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({})));
    let mut vm = host.boot();
    vm.sh("setsid cat /dev/tty1 >/run/typed 2>&1 & until [ -e /proc/$!/fd/3 ]; do :; done");

    let text = String::from_iter(' '..='~');
    vm.client(&["send-keys", "--text", &text, "enter"])
        .success();
    vm.client(&["send-keys", "x", "no-such-key"])
        .assert_failure(2, &["no-such-key"]);
    let keys = "send-keys x ctrl-u a shift-b C space z backspace - ret";
    vm.client(&Vec::from_iter(keys.split(' '))).success();
    vm.wait_sh("cat /run/typed", &format!("{text}\naBC -"));

    vm.client(&["pause"]).success();
    vm.client(&["send-keys", "x"])
        .assert_failure(1, &["paused"]);
    vm.client(&["resume"]).success();
    vm.sh("echo 1 >/proc/sys/kernel/ctrl-alt-del");
    vm.client(&["send-keys", "ctrl-alt-delete"]).success();
    vm.expect("Restarting system");
}
