//! A guest that outlives its pods, on a real node.

use crate::cluster::Cluster;
use crate::support::network::ask_guest;
use crate::support::*;
use crate::workload::{objects, service_target};

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

/// Waits until the only pod is a ready one other than `old`. Returns it, once its guest has said
/// that it is the one of `boot`, and was `started` so.
#[track_caller]
fn next_pod(cluster: &Cluster, old: &Value, boot: &str, started: &str) -> Value {
    let is_next = |list: &Value| match &list["items"].as_array().unwrap()[..] {
        [pod] => {
            pod["metadata"]["uid"] != old["metadata"]["uid"]
                && pod["status"]["containerStatuses"][0]["ready"] == true
        }
        _ => false,
    };
    let pod = cluster.wait_that("pods", is_next)["items"][0].take();
    assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
    let name = pod["metadata"]["name"].as_str().unwrap();
    let answer = cluster.console(name).sh(&format!("{BOOT_ID}; tpm-nv read"));
    assert_eq!(answer, format!("{boot}\nsealed"));
    let status = cluster.kubectl(&["exec", name, "--", "vmrunner", "status", "--json"]);
    assert_contains(&status, &format!("\"started\": \"{started}\""));
    pod
}

#[test]
#[ignore = "needs root, the image and Kubernetes"]
fn a_guest_is_saved_in_a_stateful_set_and_then_moves_in_a_deployment() {
    let cluster = need!(Cluster::with_image());
    for claim in ["data-test-0", "saved-test-0", "disk-boot-test-0"] {
        cluster.provide(claim, None);
    }
    cluster.host.bootable_disk("disk-boot-test-0/boot.raw", "");
    let spec = manifest(json!({
        "useTpm": true, "maximumRam": "256Mi", "onTermination": "save", "powerdownTimeout": 60,
        "networks": [{"user": {"forwards": [{"hostPort": 7000, "guestPort": 7000}]}}],
    }));
    cluster.apply(objects(&cluster, &spec, &[]));
    let mut guest = cluster.console("test-0");
    guest.sh("tpm-nv write sealed; ip route add default via 10.0.2.2");
    let (boot, pod) = (guest.sh(BOOT_ID), cluster.get("pod/test-0"));
    cluster.kubectl(&["delete", "pod", "test-0"]);
    let pod = next_pod(&cluster, &pod, &boot, "resumed");

    let file = cluster.apply(objects(&cluster, &spec, &["--live-migration"]));
    cluster.wait_that("pods", |list| list.to_string().contains("anti-affinity"));
    cluster.kubectl(&["delete", "statefulset", "test"]);
    let pod = next_pod(&cluster, &pod, &boot, "resumed");

    cluster.kubectl(&["rollout", "restart", "deployment/test"]);
    let pod = next_pod(&cluster, &pod, &boot, "takenOver");
    let name = pod["metadata"]["name"].as_str().unwrap();
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    cluster.host.write("eviction.json", eviction.to_string());
    let path = format!("/api/v1/namespaces/default/pods/{name}/eviction");
    cluster.kubectl(&[
        "create",
        "--raw",
        &path,
        "-f",
        &cluster.host.path("eviction.json"),
    ]);
    let pod = next_pod(&cluster, &pod, &boot, "takenOver");
    let (address, port) = service_target(&cluster);
    assert_eq!(pod["status"]["podIP"], address);
    ask_guest(&format!("{address}:{port}"));

    // It is named so that no registry is asked for it.
    let broken = json!({"name": "vmrunner", "image": "localhost/none", "imagePullPolicy": "Never"});
    let patch = json!({"spec": {"template": {"spec": {"containers": [broken]}}}});
    cluster.kubectl(&["patch", "deployment/test", "-p", &patch.to_string()]);
    let uid = pod["metadata"]["uid"].as_str().unwrap();
    cluster.wait_that("pods", |list| !list.to_string().contains(uid));
    cluster.kubectl(&["rollout", "undo", "deployment/test"]);
    next_pod(&cluster, &pod, &boot, "resumed");

    cluster.kubectl(&["delete", "-f", &file]);
    assert_eq!(cluster.get("pvc")["items"].as_array().unwrap().len(), 3);
}
