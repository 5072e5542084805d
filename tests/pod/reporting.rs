//! A runner outside the cluster that reports through `KUBECONFIG`, when things go wrong.

use std::net::TcpListener;

use crate::cluster::{Cluster, NODE, STATE};
use crate::operator::{self, wait_status};
use crate::support::*;

fn write_kubeconfig(host: &Host, cluster: Value, token: &str) -> String {
    let config = json!({
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    });
    host.write("kubeconfig", config.to_string());
    host.path("kubeconfig")
}

/// The kubeconfig of this service account, and its token.
pub fn log_in(host: &Host, cluster: &Cluster, account: &str) -> (String, String) {
    let authority = host.path(&format!("{STATE}/cert.pem"));
    let server = json!({"server": format!("https://{NODE}"), "certificate-authority": authority});
    let token = cluster.kubectl(&["create", "token", account]);
    (write_kubeconfig(host, server, &token), token)
}

fn write_config(host: &Host, vm: Value) {
    let vm = merged(json!({"drives": [], "display": {"spice": {}}}), vm);
    host.write("ports.yaml", "hardwareRevision: 2");
    let namespace = json!({"/Runner": {"namespace": "default", "template": "ports.yaml"}});
    host.write_spec(&merged(runner_config(vm), namespace));
}

fn start_paused<'host>(host: &'host Host, kubeconfig: &str) -> Runner<'host> {
    host.start(
        host.run_command()
            .arg("--paused")
            .env("KUBECONFIG", kubeconfig),
    )
}

#[test]
#[ignore = "needs root and Kubernetes"]
fn failures_are_told_and_what_could_not_be_told_is_made_up_for() {
    let cluster = need!(Cluster::up());
    let host = &cluster.host;
    operator::install(&cluster);
    let (kubeconfig, token) = log_in(host, &cluster, "vm-runner");

    write_config(host, json!({"network": [{"bridge": "br-none"}]}));
    assert_eq!(start_paused(host, &kubeconfig).wait_exit(), 3);
    let events = operator::events_up_to(&cluster, "VmStopped");
    let warning = events.iter().find(|e| e["type"] == "Warning").unwrap();
    assert_contains(warning["note"].as_str().unwrap(), "br-none");
    wait_status(&cluster, json!({"Running": "False/VmStopped"}));

    write_config(host, json!({}));
    let doctor = |kubeconfig: &str| {
        let mut doctor = host.vmrunner();
        doctor.args([
            "doctor",
            "--accel=tcg",
            "--ephemeral",
            "-c",
            &host.path(SPEC),
        ]);
        Finished::of(doctor.env("KUBECONFIG", kubeconfig)).success()
    };
    let report = doctor(&log_in(host, &cluster, "default").0);
    assert_contains(
        &report,
        "may not patch vms/status `test` in namespace default",
    );
    log_in(host, &cluster, "vm-runner");
    assert_eq!(
        doctor(&kubeconfig).matches("ok    access    may ").count(),
        3
    );
    let mut runner = start_paused(host, &kubeconfig);
    wait_status(
        &cluster,
        json!({"Running": "True/VmStarted", "displayPasswordSerial": -1}),
    );

    let nics = [json!({"type": "user"}), json!({"bridge": "br-none"})];
    for (count, reason, words) in [
        (1, "DeviceAdded", "01:00.0"),
        (2, "DeviceFailed", "br-none"),
    ] {
        write_config(host, json!({"network": nics[..count]}));
        let events = operator::events_up_to(&cluster, reason);
        let event = events.iter().find(|it| it["reason"] == reason).unwrap();
        assert_contains(event["note"].as_str().unwrap(), words);
    }
    write_config(host, json!({}));

    // A second runner that gives up says nothing.
    assert_eq!(start_paused(host, &kubeconfig).wait_exit(), 3);
    assert_eq!(
        operator::condition(&cluster.get(operator::VM)["status"], "Running")["status"],
        "True"
    );
    runner.signal(Signal::SIGTERM);
    assert_eq!(runner.wait_exit(), 0);

    cluster.kubectl(&["delete", "rolebinding/vm-runner"]);
    let may = ["auth", "can-i", "get", "vms", "--token", &token];
    wait_until("the right to go", || {
        Finished::of(&mut cluster.kubectl_command(&may)).code == 1
    });
    host.write("display-password", "one");
    let mut runner = start_paused(host, &kubeconfig);
    runner.expect_log("forbidden");
    runner.wait_status("/spice/passwordsSet", 1);
    host.write("display-password", "two");
    runner.wait_status("/spice/passwordsSet", 2);
    operator::install(&cluster);
    wait_status(
        &cluster,
        json!({"Running": "True/VmStarted", "displayPasswordSerial": 1}),
    );
    let reasons = operator::reasons(&operator::events_up_to(&cluster, "VmStarted"));
    assert_eq!(reasons.matches("RunnerStarted").count(), 3, "{reasons}");
}

#[test]
#[ignore = "needs root and Kubernetes"]
fn no_event_or_status_shows_a_secret() {
    const MARK: &str = "s3cr3t";
    let cluster = need!(Cluster::up());
    let host = &cluster.host;
    operator::install(&cluster);
    let (kubeconfig, token) = log_in(host, &cluster, "vm-runner");
    // Nothing listens there, so QEMU complains of it.
    let url = format!("http://me:{MARK}@127.0.0.1:1/a.iso?sig={MARK}");
    let write = |url: &str, cloud_init: Value| {
        let vm = json!({"drives": [{"type": "ide-cd", "file": url}], "display": {"spice": {}}});
        let rest = json!({"/Runner": {"namespace": "default", "cloudInit": cloud_init}});
        host.write_spec(&merged(runner_config(vm), rest));
    };
    host.write("display-password", MARK);
    write(&url, json!({"userData": {"password": MARK}}));
    let mut runner = start_paused(host, &kubeconfig);
    runner.wait_status("/spice/passwordsSet", 1);
    runner.expect_log("the change failed");

    write(&url.replace("://", "//"), json!(MARK));
    runner.wait_status_that("a refusal", |status| status["specError"].is_string());
    let qemu = runner.status()["pids"]["qemu"].to_string();
    run(&["kill", "-KILL", &qemu]);
    assert_eq!(runner.wait_exit(), 1);

    let events = operator::events_up_to(&cluster, "VmStopped");
    let told = json!([events, cluster.get(operator::VM)]).to_string();
    assert_contains(&told, "cloudInit: expected a map");
    assert_contains(&told, "SIGKILL");
    for text in [told, runner.log()] {
        assert!(!text.contains(MARK) && !text.contains(&token), "{text}");
    }
}

#[test]
#[ignore = "needs root"]
fn an_api_server_that_never_answers_holds_up_nothing() {
    let host = need!(Host::new());
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    mute.set_nonblocking(true).unwrap();
    let server = json!({"server": format!("http://{}", mute.local_addr().unwrap())});
    let kubeconfig = write_kubeconfig(&host, server, "token");

    host.write_spec(&manifest(json!({"disks": []})));
    let mut runner = start_paused(&host, &kubeconfig);
    runner.wait_status("/state", "paused");
    runner.signal(Signal::SIGTERM);
    assert_eq!(runner.wait_exit(), 0);
    assert!(mute.accept().is_err(), "a manifest must contact no cluster");

    write_config(&host, json!({}));
    let mut runner = start_paused(&host, &kubeconfig);
    runner.wait_status("/state", "paused");
    let _request = wait_for("a request", || mute.accept().map_err(|e| e.to_string()));
    write_config(&host, json!({"currentCpus": 2}));
    runner.wait_status("/cpus/desired", 2);
    runner.signal(Signal::SIGTERM);

    // A runner that starts while that one still tries its last report waits, and then reports too.
    runner.expect_log("ended:");
    let mut next = start_paused(&host, &kubeconfig);
    assert_eq!(runner.wait_exit(), 0);
    assert_contains(&runner.log(), "not told in time");
    next.wait_status("/state", "paused");
    next.signal(Signal::SIGTERM);
    assert_eq!(next.wait_exit(), 0);
    assert_contains(&next.log(), "not told in time");
}
