//! Guests that outlive their runner: saved and resumed, or handed over. `scripts/test transit` runs
//! these.

// A failure in a helper is a failed test.
#![allow(clippy::panic, clippy::unwrap_used)]

#[path = "../faults/common.rs"]
mod common;
#[path = "../faults/ledger.rs"]
mod ledger;
#[path = "../support/mod.rs"]
mod support;

mod failed_moves;
mod failed_saves;
mod moves;
mod refusals;
mod saves;

use support::*;

/// It is lost in a boot, and nowhere on a disk.
const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

#[track_caller]
fn save(mut vm: Runner) {
    vm.client(&["save"]).success();
    assert_eq!(vm.wait_exit(), 0);
}

#[track_caller]
fn resume<'a>(host: &'a Host, options: &[&str]) -> Runner<'a> {
    arrived(host.start(host.run_command().args(options)), "resumed")
}

#[track_caller]
fn arrived<'a>(mut vm: Runner<'a>, how: &str) -> Runner<'a> {
    let pid = vm.pid().as_raw();
    let status = vm.wait_status_that("the guest to arrive", |it| {
        it["pids"]["runner"] == pid && it["state"] != "starting"
    });
    assert_eq!(status["started"], how);
    vm
}

#[track_caller]
fn standby<'a>(host: &'a Host, options: &[&str]) -> Runner<'a> {
    let standby = host.start(host.run_command().arg("--take-over").args(options));
    standby.expect_log("standing by");
    standby
}

#[track_caller]
fn hand_over<'a>(mut holder: Runner<'a>, standby: Runner<'a>) -> Runner<'a> {
    holder.client(&["handover"]).success();
    assert_eq!(holder.wait_exit(), 0);
    // No wait: the command returns when the standby has the guest.
    let status = standby.status();
    assert_eq!(status["pids"]["runner"], standby.pid().as_raw());
    assert_eq!(status["started"], "takenOver");
    standby
}

/// For a machine without a guest.
#[track_caller]
fn switch_off(mut vm: Runner) {
    vm.client(&["stop", "--force"]).success();
    vm.wait_exit();
}

/// The names in a folder of the test, in order.
fn names(host: &Host, folder: &str) -> Vec<String> {
    let entries = std::fs::read_dir(host.path(folder)).into_iter().flatten();
    let mut names =
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

/// The word after `flag` in a refusal.
#[track_caller]
fn offered(refusal: &Finished, flag: &str) -> String {
    let (_, rest) = refusal.stderr.split_once(&format!("{flag} ")).unwrap();
    rest.chars()
        .take_while(char::is_ascii_alphanumeric)
        .collect()
}
