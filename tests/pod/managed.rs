//! A pod as VM-Operator's manager makes it, through a whole life.

use std::process::Command;

use crate::cluster::{Cluster, NODE, STATE};
use crate::operator::{self, History, VM, condition, wait_status};
use crate::podman::image;
use crate::support::*;

const POD: &str = "pod/test";

fn configure(cluster: &Cluster, vm: Value) {
    let base = json!({
        "useTpm": true,
        "accelerator": fixtures::accelerator(),
        "network": [{"type": "tap", "bridge": "br0"}],
        "drives": [{"type": "raw", "resource": "/dev/system-disk"}],
        "display": {"outputs": 1, "spice": {"port": 5910}},
    });
    let top = json!({"dataDir": "/var/local/vm-data", "guestShutdownStops": true});
    let config = merged(runner_config(merged(base, vm)), json!({"/Runner": top}));
    cluster.apply(json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "test"},
        "data": {"config.yaml": format!("{config:#}"), "logging.properties": ""},
    }));
}

fn set_password(cluster: &Cluster, password: &str, expiry: &str) {
    cluster.apply(json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "test"},
        "stringData": {"display-password": password, "password-expiry": expiry},
    }));
}

fn create_pod(cluster: &Cluster, disk: &str) {
    for (claim, mode, device) in [
        ("data", "Filesystem", None),
        ("system", "Block", Some(disk)),
    ] {
        cluster.provide(claim, device);
        cluster.apply(json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": claim},
            "spec": {"accessModes": ["ReadWriteOnce"], "volumeMode": mode,
                     "resources": {"requests": {"storage": "1Mi"}}},
        }));
    }
    let sources = json!([{"configMap": {"name": "test"}}, {"secret": {"name": "test"}}]);
    cluster.apply(json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "test"},
        "spec": {
            "serviceAccountName": "vm-runner",
            "hostNetwork": true,
            "terminationGracePeriodSeconds": 905,
            "containers": [{
                "name": "test",
                "image": image().unwrap(),
                "securityContext": {"privileged": true},
                "volumeMounts": [{"name": "config", "mountPath": "/etc/opt/vmrunner"},
                                 {"name": "data", "mountPath": "/var/local/vm-data"}],
                "volumeDevices": [{"name": "system", "devicePath": "/dev/system-disk"}],
            }],
            "volumes": [
                {"name": "config", "projected": {"sources": sources}},
                {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
                {"name": "system", "persistentVolumeClaim": {"claimName": "system"}},
            ],
        },
    }));
}

fn gets_in(host: &Host, password: &str) -> bool {
    spice::gets_in(host, NODE, 5910, Some(password))
}

fn stopped(reason: &str, cpus: u32, ram: &str) -> Value {
    let phase = format!("False/{reason}");
    json!({
        "Running": phase, "Booted": phase, "ConsoleConnected": "False/VmStopped",
        "VmopAgentConnected": "False/VmStopped", "UserLoggedIn": "False/VmStopped",
        "cpus": cpus, "ram": ram, "consoleClient": "", "osinfo": null, "loggedInUser": null,
        "runnerVersion": env!("CARGO_PKG_VERSION"),
    })
}

fn start(cluster: &Cluster, disk: &str) {
    let mut history = History::watch(cluster);
    configure(cluster, json!({}));
    set_password(cluster, "first", "now");
    create_pod(cluster, disk);
    history.expect(stopped("RunnerStarted", 1, "512Mi"));
    history.expect(json!({
        "Running": "True/VmStarted", "Booted": "False/VmStarted",
        "UserLoggedIn": "False/NotRequested", "displayPasswordSerial": 8,
    }));
    let status = history.expect(json!({
        "Running": "True/VmBooted", "Booted": "True/VmBooted",
        "VmopAgentConnected": "True/VmopAgentStarted",
    }));
    assert_eq!(status["osinfo"]["id"], "vmrunner-test");
}

fn open_the_console(cluster: &Cluster) {
    assert!(!gets_in(&cluster.host, "first"), "it has expired");
    set_password(cluster, "second", "never");
    wait_status(cluster, json!({"displayPasswordSerial": 9}));
    assert!(gets_in(&cluster.host, "second") && !gets_in(&cluster.host, "first"));
    let mut client = Process::spawn(
        Command::new("spicy-stats")
            .args(["-h", NODE, "-p", "5910", "-w", "second"])
            .envs([("SPICE_DEBUG", "1"), ("G_MESSAGES_DEBUG", "all")]),
    );
    // SPICE's server can crash QEMU if a client dies before it has been sent the screen.
    client.expect("Create primary canvas");
    wait_status(
        cluster,
        json!({"ConsoleConnected": "True/Connected", "consoleClient": NODE}),
    );
    drop(client);
    wait_status(
        cluster,
        json!({"ConsoleConnected": "False/Disconnected", "consoleClient": ""}),
    );
}

fn resize_and_log_in(cluster: &Cluster) {
    let mut guest = cluster.console(POD);
    guest.sh("vmop absent && touch /run/vmop-hold");
    operator::patch(cluster, json!({"spec": {"vm": {"currentCpus": 2}}}));
    let edit =
        json!({"currentCpus": 2, "currentRam": "384 MiB", "display": {"loggedInUser": "kim"}});
    configure(cluster, edit);
    let waiting = json!({"cpus": 2, "ram": "384Mi", "UserLoggedIn": "False/VmopAgentDisconnected"});
    let status = wait_status(cluster, waiting);
    assert_eq!(condition(&status, "Running")["observedGeneration"], 2);
    guest.sh("vmop real");
    wait_status(
        cluster,
        json!({"UserLoggedIn": "False/Processing", "loggedInUser": null}),
    );
    guest.sh("rm /run/vmop-hold");
    wait_status(
        cluster,
        json!({"UserLoggedIn": "True/LoggedIn", "loggedInUser": "kim"}),
    );

    // The manager writes back a copy from before all this.
    operator::patch(
        cluster,
        json!({"status": {"cpus": 1, "displayPasswordSerial": 8}}),
    );
    wait_status(cluster, json!({"cpus": 2, "displayPasswordSerial": 9}));
}

fn resize_without_the_api_server(cluster: &Cluster) {
    let pod = cluster.get(POD);
    let id = pod["status"]["containerStatuses"][0]["containerID"].as_str();
    let id = id.unwrap().trim_start_matches("containerd://");
    cluster.script(&["api", "stop"]);
    let resize =
        format!("exec ctr -n k8s.io task exec --exec-id=x {id} vmrunner resize --cpus=3 --wait");
    cluster.script(&resize.split(' ').collect::<Vec<_>>());
    cluster.script(&["api", "start"]);
    wait_status(cluster, json!({"cpus": 3, "displayPasswordSerial": 9}));
}

fn power_off_from_inside(cluster: &Cluster) {
    let mut history = History::watch(cluster);
    cluster
        .console(POD)
        .sh("(sleep 1; poweroff -f) >/dev/null &");
    history.expect(json!({"Running": "True/VmTerminating", "Booted": "False/VmTerminating"}));
    history.expect(stopped("VmStopped", 0, "0"));
    cluster.wait_that(VM, |vm| vm["spec"]["vm"]["state"] == "Stopped");
    // No manager deletes the pod here, so the kubelet starts the runner again.
    history.expect(json!({"Running": "True/VmBooted", "displayPasswordSerial": 10}));
}

#[test]
#[ignore = "needs root, the image and Kubernetes"]
fn the_manager_sees_a_whole_life_and_keeps_its_own_fields() {
    let cluster = need!(Cluster::with_image());
    let host = &cluster.host;
    let disk = format!("{STATE}/boot.raw");
    host.bootable_disk(&disk, "");
    host.network.add_bridge("br0", 1500);
    operator::install(&cluster);
    let backup = json!({"type": "Backup", "status": "True", "reason": "Done", "message": "",
                        "lastTransitionTime": "2020-01-01T00:00:00Z"});
    let left_by_a_crash = merged(backup.clone(), json!({"type": "ConsoleConnected"}));
    let theirs = json!({"consoleUser": "kim", "assignment": {"pool": "desks"}});
    let ours = json!({"displayPasswordSerial": 7, "loggedInUser": "old", "osinfo": {"id": "old"},
                      "conditions": [backup, left_by_a_crash]});
    operator::patch(&cluster, json!({"status": merged(theirs.clone(), ours)}));

    start(&cluster, &cluster.loop_device(&disk));
    open_the_console(&cluster);
    resize_and_log_in(&cluster);
    resize_without_the_api_server(&cluster);
    power_off_from_inside(&cluster);

    // A pod that is evicted must leave the VM wanted.
    operator::patch(&cluster, json!({"spec": {"vm": {"state": "Running"}}}));
    cluster.kubectl(&["delete", POD]);
    assert_eq!(host.disk_mark(&disk), "CLEAN-SHUTDOWN");
    let status = wait_status(&cluster, merged(stopped("VmStopped", 0, "0"), theirs));
    assert_eq!(*condition(&status, "Backup"), backup);
    let vm = cluster.get(VM);
    assert_eq!(vm["spec"]["vm"]["state"], "Running");

    let events = operator::events_up_to(&cluster, "VmStopped");
    assert!(
        events
            .iter()
            .all(|e| e["regarding"]["uid"] == vm["metadata"]["uid"])
    );
    let (phases, console): (Vec<_>, _) = events
        .into_iter()
        .partition(|e| e["action"] == "StatusUpdate");
    let life = "RunnerStarted, VmStarted, VmBooted, VmTerminating, VmStopped";
    assert_eq!(operator::reasons(&phases), [life, life].join(", "));
    let visit = format!("Connected from {NODE}, Disconnected from {NODE}");
    assert_contains(&operator::reasons(&console), &visit);
}
