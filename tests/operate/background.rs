//! `run --detach`, `--name`, `logs` and `list --all`.

use std::fs;
use std::net::TcpListener;

use crate::diskless;
use crate::pty::Pty;
use crate::shell::{Shell, with_shell};
use crate::support::{
    BOOT_DISK, Finished, Host, MIB, Process, Signal, Value, assert_contains, fixtures, json,
    manifest, merged, need, run, wait_until,
};

/// Each VM in `list --all`, as `NAME:STATE`.
pub fn states(shell: &Shell) -> Vec<String> {
    let list = shell.ask("list --all --json").json();
    let word = |value: &Value| value.as_str().unwrap().to_owned();
    let both = |vm: &Value| format!("{}:{}", word(&vm["name"]), word(&vm["state"]));
    list.as_array().unwrap().iter().map(both).collect()
}

#[test]
#[ignore = "boots a guest"]
fn a_detached_vm_outlives_its_terminal_and_is_listed_with_its_log_until_it_is_removed() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    host.write("boot.cfg", fixtures::direct_boot(host.path("").as_ref()));
    let extra = ["-readconfig", &host.path("boot.cfg")];
    host.write_spec(&manifest(json!({"extraArgs": extra})));
    with_shell(&host, |shell| {
        let mut terminal = Pty::spawn(&shell.vmrunner("-c config.yaml --detach --name web"));
        assert_eq!(terminal.wait_exit(), 0);
        assert_contains(&terminal.screen(), "started web");
        drop(terminal);
        assert_eq!(states(&shell), ["web:running"]);
        let mut follower = Process::spawn(&mut shell.vmrunner("logs --follow"));
        follower.expect("started web");

        // A second start fails as it would in the foreground, and leaves the log alone.
        let again = shell.ask("-c config.yaml --detach --name web");
        again.assert_failure(3, &["running already"]);
        shell
            .ask("rm --name web --yes")
            .assert_failure(1, &["is running"]);
        shell.ask("wait booted --name web").success();
        host.write_spec(&manifest(
            json!({"extraArgs": extra, "currentRam": "400Mi"}),
        ));
        shell.ask("wait applied --name web").success();
        let status = shell.ask("status --json").json();
        assert_eq!(status["restartRequired"], json!([]));
        assert_eq!(status["ram"]["desired"], 400 * MIB);

        shell.ask("save").success();
        assert_eq!(follower.wait_exit(), 0);
        let log = follower.output();
        assert_contains(&log, "ended: the guest was saved");
        assert!(
            !log.contains("running already") && !log.contains('\x1b'),
            "{log}"
        );
        assert_eq!(shell.ask("logs --name web").stdout, log);
        assert_eq!(states(&shell), ["web:saved"]);
        assert_eq!(shell.ask("list --json").json(), json!([]));

        // Another spec cannot take the directory, though its owner's own name is another.
        let other = merged(diskless(json!({})), json!({"metadata": {"name": "web"}}));
        host.write("other.yaml", other.to_string());
        shell
            .ask("-c other.yaml -d")
            .assert_failure(3, &["belongs to"]);

        assert_eq!(shell.ask("-c config.yaml -d --name web").success(), "web");
        shell.ask("wait booted").success();
        assert_eq!(shell.ask("exec -- echo back").success(), "back");

        // A detached standby keeps its caller waiting until it has the guest.
        let take_over = "-c config.yaml -d --name web --take-over";
        let boot_id = "exec --name web -- cat /proc/sys/kernel/random/boot_id";
        let boot = shell.ask(boot_id).success();
        let mut called_off = Process::spawn(&mut shell.vmrunner(take_over));
        called_off.expect_log("standing by");
        called_off.signal(Signal::SIGINT);
        assert_eq!((called_off.wait_exit(), &*called_off.output()), (1, ""));
        let mut standby = Process::spawn(&mut shell.vmrunner(take_over));
        standby.expect_log("standing by");
        standby.assert_alive("the hand-over");
        let mut handover = Process::spawn(&mut shell.vmrunner("handover --name web"));
        assert_eq!((standby.wait_exit(), &*standby.output()), (0, "web\n"));
        let status = shell.ask("status --name web --json").json();
        assert_eq!(status["started"], "takenOver");
        assert_eq!(handover.wait_exit(), 0);
        shell.ask("wait booted").success();
        assert_eq!(shell.ask(boot_id).success(), boot);
        shell.ask("stop").success();
        assert_eq!(host.disk_mark(BOOT_DISK), "CLEAN-SHUTDOWN");
        let log = shell.ask("logs --name web --follow").success();
        for line in ["started web", "resumed web", "ended: the guest powered off"] {
            assert_contains(&log, line);
        }
        assert_eq!(states(&shell), ["web:stopped"]);
        shell.ask("rm --name web --disks --yes").success();
        assert_eq!(states(&shell), [""; 0]);
        shell
            .ask("logs --name web")
            .assert_failure(1, &["--detach"]);
        assert!(host.exists(BOOT_DISK));
    });
    wait_until("the runner's exit", || host.command_lines().is_empty());
}

#[test]
#[ignore = "starts QEMU"]
fn ephemeral_runs_have_names_of_their_own_and_bounded_logs() {
    let host = need!(Host::new());
    host.write_spec(&diskless(json!({})));
    with_shell(&host, |shell| {
        let start = |options: &str| shell.ask(&format!("--ephemeral --paused -d {options}"));
        assert_eq!(start("-c config.yaml").success(), "test-1");
        // Nothing of the caller's stays open: `cat` would wait for the VM's end.
        let piped = r#"cat config.yaml | flock lock "$0" -c /dev/stdin -d --ephemeral --paused --name job \
                       --trace-qmp 2>&1 3>&1 | cat"#;
        let mut command = std::process::Command::new("bash");
        command
            .args(["-c", piped, &host.binary])
            .current_dir(host.path(""));
        command
            .env("VMRUNNER_ACCEL", fixtures::accelerator())
            .env("TMPDIR", host.path(""));
        assert!(Finished::of(&mut command).success().ends_with("\njob"));
        run(&["flock", "--nonblock", &host.path("lock"), "true"]);
        start("-c config.yaml --name job").assert_failure(3, &["`job` is running already"]);
        assert_eq!(states(&shell), ["job:paused", "test-1:paused"]);
        let mut by_variable = shell.vmrunner("status --json");
        let status = Finished::of(by_variable.env("VMRUNNER_NAME", "job")).json();
        assert_eq!(
            (&status["name"], &status["specError"]),
            (&json!("job"), &Value::Null)
        );

        let size = |name: &str| {
            let file = format!("/var/log/vmrunner/@ephemeral/job/{name}");
            fs::metadata(file).map_or(0, |about| about.len())
        };
        let is_first = || shell.ask("logs --name job").stdout.contains("started job");
        assert!(is_first());
        wait_until("the first lines to make way", || {
            shell
                .ask("qmp --name job query-qmp-schema >/dev/null")
                .success();
            !is_first()
        });
        assert!(size("log.1") >= MIB && size("log") + size("log.1") < 3 * MIB);

        for name in ["job", "test-1"] {
            shell.ask(&format!("stop --name {name}")).success();
            assert_contains(
                &shell.ask(&format!("logs -f --name {name}")).success(),
                "ended:",
            );
        }
        assert_eq!(states(&shell), [""; 0]);
        assert_contains(&shell.ask("logs -c config.yaml").success(), "started test");
        shell.ask("logs").assert_failure(1, &["use --name or -c"]);
    });
}

#[test]
#[ignore = "needs root"]
fn a_detached_start_that_fails_or_is_interrupted_says_so() {
    let host = need!(Host::for_waiting());
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let source = format!("http://{}/image", silent.local_addr().unwrap());
    with_shell(&host, |shell| {
        for (vm, options, code, words) in [
            (json!({"useTPM": true}), "", 2, "useTpm"),
            (json!({}), "--console", 2, "vmrunner console"),
            (json!({}), "--name a/b", 2, "without `/`"),
            (
                json!({"disks": [{"file": "missing"}]}),
                "",
                3,
                "does not exist",
            ),
            (json!({"extraArgs": ["-no-such"]}), "", 1, "-no-such"),
        ] {
            host.write_spec(&diskless(vm));
            let failed = shell.ask(&format!("-c config.yaml --detach {options}"));
            failed.assert_failure(code, &[words]);
            assert_eq!(failed.stdout, "");
        }

        host.write_spec(&diskless(
            json!({"disks": [{"file": "new", "source": source}]}),
        ));
        let mut waiting = Process::spawn(&mut shell.vmrunner("-c config.yaml --detach"));
        waiting.expect_log("download");
        waiting.signal(Signal::SIGINT);
        assert_eq!(waiting.wait_exit(), 1);
        assert_contains(
            &waiting.log(),
            "stopped before the guest's first instruction",
        );

        run(&["mount", "-o", "remount,ro", "/var/log"]);
        shell
            .ask("-c config.yaml -d")
            .assert_failure(3, &["cannot keep a log in /var/log"]);
    });
    wait_until("the runner's exit", || host.command_lines().is_empty());
}
