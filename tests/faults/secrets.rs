//! No secret shows in anything that others can read.

use std::fs;

use crate::common::*;
use crate::support::*;
use crate::{LISTEN, http_get};

/// A part of every secret here.
const MARK: &str = "s3cr3t";

#[track_caller]
fn assert_no_secret(what: &str, text: &str) {
    assert!(!text.trim().is_empty(), "{what} is empty");
    assert!(!text.contains(MARK), "{what} shows a secret:\n{text}");
}

/// Nothing listens at the URL, so QEMU complains of it.
fn spec(ticket: &str) -> Value {
    let url = format!("http://me:{MARK}-login@127.0.0.1:1/a.iso?sig={MARK}-query");
    let vm = empty_vm(json!({
        "display": {"spice": {"ticket": ticket}},
        "disks": [{"cdrom": {"image": url}}],
    }));
    let cloud_init = json!({
        "userData": {"password": format!("{MARK}-user")},
        "metaData": {"token": format!("{MARK}-meta")},
        "networkConfig": {"psk": format!("{MARK}-wifi")},
    });
    merged(vm, json!({"spec": {"cloudInit": cloud_init}}))
}

/// What the commands that read a spec print.
fn assert_no_command_shows_one(host: &Host) {
    for args in [
        &["check"][..],
        &["check", "--json"],
        &["plan"],
        &["plan", "--json"],
        &["doctor"],
    ] {
        let done = Finished::of(host.vmrunner().args(args).args(["-c", &host.path(SPEC)]));
        assert_no_secret(args[0], &(done.stdout + &done.stderr));
    }
}

#[test]
#[ignore = "needs QEMU and root"]
fn no_command_line_log_status_metric_or_error_shows_a_secret() {
    let host = need!(host());
    host.write_spec(&spec(&format!("{MARK}-first")));
    assert_no_command_shows_one(&host);
    let mut vm = start_paused(
        &host,
        &["--trace-qmp", "--log-level", "trace", "--listen", LISTEN],
    );
    let look_everywhere = |vm: &Runner| {
        assert_no_secret("a command line", &host.command_lines().join("\n"));
        assert_no_secret("the JSON status", &vm.status().to_string());
        assert_no_secret("the status", &vm.client(&["status"]).success());
        assert_no_secret("the metrics", &http_get("/metrics"));
        assert_no_secret("the log", &vm.log());
    };

    // They did arrive.
    let qemu = process_named(&host, QEMU);
    let (seed, _) = descriptors(qemu)
        .into_iter()
        .find(|(_, file)| file.contains("seed"))
        .unwrap();
    let seed = fs::read(format!("/proc/{qemu}/fd/{seed}")).unwrap();
    assert!(String::from_utf8_lossy(&seed).contains(&format!("{MARK}-user")));
    vm.expect_log("blockdev-change-medium");
    let other_data =
        json!({"spec": {"cloudInit": {"userData": {"password": format!("{MARK}-new")}}}});
    vm.apply(&merged(spec(&format!("{MARK}-second")), other_data));
    vm.wait_status("/spice/passwordsSet", 2);
    look_everywhere(&vm);

    let good = format!("{:#}", spec(MARK));
    let ticket = format!("\"{MARK}\"");
    for mistake in [
        spec(&MARK.repeat(20)).to_string(),
        good.replace(&ticket, &format!("[{ticket}]")),
        good.replace(&ticket, &format!("*{MARK}")),
        good.replace(&ticket, &format!("!{MARK}")),
        good.replace(&ticket, &format!("\"{MARK}\\q\"")),
        good.replace("\"ticket\"", "\"tiket\""),
        good.replace("http://", "ht tp://") + &format!("\n{MARK}"),
        good.replace("http://", "http//"),
        merged(spec(MARK), json!({"spec": {"cloudInit": MARK}})).to_string(),
    ] {
        vm.apply(&spec(MARK));
        host.write(SPEC, &mistake);
        vm.wait_status_that("a refusal", |status| status["specError"].is_string());
        look_everywhere(&vm);
        assert_no_command_shows_one(&host);
    }

    let files = try_run(&[
        "grep",
        "-r",
        MARK,
        &host.path(DATA_DIR),
        &host.path(RUNTIME_DIR),
    ]);
    assert_eq!(files.code, 1, "{files:?}");
    signal_named(&host, QEMU, Signal::SIGKILL);
    assert_eq!(vm.wait_exit(), 1);
    assert_no_secret("the last error", &vm.log());
}
