//! A bad value in a runner config leaves the console to those who should have it.

use crate::support::*;

const PORT: u16 = 5930;

#[test]
#[ignore = "needs QEMU and root"]
fn a_bad_value_costs_only_its_own_feature() {
    let config = |user: &str, more: Value| {
        let spice = json!({"port": PORT, "streaming-video": "yes"});
        let vm = json!({"display": {"loggedInUser": user, "spice": spice}, "currentRam": "0 B"});
        runner_config(merged(vm, more))
    };
    let host = need!(Host::new());
    need!(skip::program("spicy-screenshot"));
    let gets_in = |password| spice::gets_in(&host, "127.0.0.1", PORT, password);
    host.guest_disk(BOOT_DISK, "");
    host.write("display-password", "");
    host.write_spec(&config("first+vm@example.test", json!({})));
    let mut vm = host.boot();
    let status = vm.wait_status("/guest/loggedInUser", "first+vm@example.test");
    assert!(mentions(&status["warnings"], "SPICE lets nobody in"));
    assert!(!gets_in(None));

    // The user before leaves, and the console is not open to all.
    vm.apply(&config("kim\nlogin root", json!({"currentCpus": 2})));
    let status = vm.wait_status("/guest/loggedInUser", Value::Null);
    assert_eq!(status["guest"]["login"], "Processing");
    assert!(mentions(&status["warnings"], "nobody is logged in"));
    assert_eq!(
        vm.sh("cat /run/vmop.log"),
        "login first+vm@example.test\nlogout"
    );
    vm.wait_sh("show cpus", "2");
    host.write("display-password", "first");
    wait_until("the first password", || gets_in(Some("first")));

    // No runner could start with this. It changes nothing, but passwords still arrive.
    host.write_spec(&config("kim", json!({"uuid": "none", "currentCpus": 3})));
    vm.wait_status_that("the error", |status| status["specError"].is_string());
    host.write("display-password", "second");
    wait_until("the second password", || gets_in(Some("second")));
    assert!(!gets_in(Some("first")));
    let status = vm.status();
    assert_eq!(status["cpus"]["desired"], 2);
    assert!(status["specError"].is_string());
    vm.shut_down();
}
