//! A runner that reports to a real API server, over TLS and with the rights that a pod has.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use crate::cluster::{Cluster, NODE, STATE};
use crate::edits::swap;
use crate::figures::{Samples, Table};
use crate::machine::MOST_CPUS;
use crate::operator;
use crate::probe::now;
use crate::support::{BOOT_DISK, Host, SPEC, Signal, json, merged, runner_config};

const PASSWORDS: usize = 41;

/// The cluster brings a host of its own.
fn set_up(outer: &Host) -> Cluster {
    let mut cluster = Cluster::up().unwrap();
    cluster.host.binary.clone_from(&outer.binary);
    let host = &cluster.host;
    operator::install(&cluster);
    let authority = host.path(&format!("{STATE}/cert.pem"));
    let server = json!({"server": format!("https://{NODE}"), "certificate-authority": authority});
    let token = cluster.kubectl(&["create", "token", "vm-runner"]);
    let kubeconfig = json!({
        "clusters": [{"name": "bench", "cluster": server}],
        "users": [{"name": "bench", "user": {"token": token}}],
        "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
        "current-context": "bench",
    });
    host.write("kubeconfig", kubeconfig.to_string());
    set_password(host, 0);
    cluster
}

/// Returns the time of the swap.
fn set_password(host: &Host, number: usize) -> f64 {
    let config = runner_config(json!({
        "firmware": "uefi", "useTpm": true, "maximumCpus": MOST_CPUS, "display": {"spice": {}},
    }));
    let config = merged(config, json!({"/Runner": {"namespace": "default"}})).to_string();
    let password = format!("password-{number}");
    swap(host, &[(SPEC, &config), ("display-password", &password)])
}

fn run_command(host: &Host) -> Command {
    let mut command = host.run_command();
    command.env("KUBECONFIG", host.path("kubeconfig"));
    command
}

pub fn footprint(host: &Host, table: &mut Table) {
    let cluster = set_up(host);
    let host = &cluster.host;
    // After each change the runner checks a few times that the manager has not undone it.
    let calm = Duration::from_secs(45);
    crate::footprint::measure(host, table, 3.0, calm, || {
        let mut runner = host.start(&mut run_command(host));
        runner.wait_ready();
        operator::wait_status(&cluster, json!({"Booted": "True/VmBooted"}));
        runner
    });
}

pub fn password(host: &Host, table: &mut Table) {
    let cluster = set_up(host);
    let host = &cluster.host;
    host.bootable_disk(BOOT_DISK, "");
    let mut runner = host.start(run_command(host).arg("--paused"));
    operator::wait_status(&cluster, json!({"Running": "True/VmStarted"}));

    let serial = "-ojsonpath={.status.displayPasswordSerial}{\"\\n\"}";
    let mut watch = cluster.kubectl_command(&["get", operator::VM, "--watch", serial]);
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut serials = lines.map(|line| line.unwrap().parse::<i64>().unwrap());
    let mut last = serials.next().unwrap();

    let mut times = Samples::default();
    let mut slowest = 0.0_f64;
    for number in 1..=PASSWORDS {
        sleep(Duration::from_millis(300));
        let swapped = set_password(host, number);
        last = serials.find(|serial| *serial > last).unwrap();
        let time = now() - swapped;
        times.add(time);
        slowest = slowest.max(time);
    }
    watch.kill().unwrap();
    watch.wait().unwrap();
    runner.signal(Signal::SIGTERM);
    assert_eq!(runner.wait_exit(), 0);

    table.row("new password to its serial in a watch", &times, "ms");
    table.at_most("ms, the median", times.median(), 100.0);
    table.at_most("ms, the slowest", slowest, 1500.0);
}
