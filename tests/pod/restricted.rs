//! The pod of `vmrunner manifest --run-as`, on a real node.

use crate::cluster::{Cluster, NODE, STATE};
use crate::file_server::FileServer;
use crate::support::browser::{self, Browser};
use crate::support::network::ask_guest;
use crate::support::*;
use crate::workload::{objects, service_target};

const POD: &str = "pod/test-0";
const AS_USER: &[&str] = &["--run-as", "4711"];

fn scale_to_0(cluster: &Cluster) {
    cluster.kubectl(&["scale", "statefulset/test", "--replicas=0"]);
    cluster.wait_that("pods", |pods| pods["items"] == json!([]));
}

#[test]
#[ignore = "needs root, the image and Kubernetes"]
fn a_restricted_pod_on_a_tainted_node_carries_on_with_the_claims_of_a_root_pod() {
    let cluster = need!(Cluster::with_image());
    let host = &cluster.host;
    let server = FileServer::http(NODE, &fixtures::guest().unwrap());
    let extra = format!("{STATE}/extra.raw");
    host.write(&extra, vec![b'x'; 1 << 20]);
    cluster.provide("data-test-0", None);
    cluster.provide("disk-boot-test-0", None);
    cluster.provide("disk-extra-test-0", Some(&cluster.loop_device(&extra)));
    let claim = json!({"resources": {"requests": {"storage": "1Mi"}}});
    let spec = manifest(json!({
        "useTpm": true,
        "disks": [
            {"file": BOOT_DISK, "source": server.url, "size": "128Mi", "bootindex": 1},
            {"volumeClaimTemplate": {"metadata": {"name": "extra"}, "spec": claim}},
        ],
        "networks": [{"user": {"forwards": [{"hostPort": 80, "guestPort": 7000}]}}],
    }));
    cluster.apply(objects(&cluster, &spec, &[]));
    let mut guest = cluster.console(POD);
    let uuid = guest.sh("show uuid");
    guest.sh("tpm-nv write from-root");
    drop(server);

    let enforce = "pod-security.kubernetes.io/enforce=restricted";
    cluster.kubectl(&["label", "namespace", "default", enforce]);
    cluster.kubectl(&["taint", "node", "node", "vms=true:NoSchedule"]);
    cluster.kubectl(&["create", "priorityclass", "vms", "--value=1000"]);
    cluster.kubectl(&["delete", POD]);
    cluster.wait_that("events", |all| {
        all.to_string().contains("violates PodSecurity")
    });

    let placed = json!({
        "metadata": {"labels": {"team": "db"}, "annotations": {"example.org/note": "kept"}},
        "spec": {
            "tolerations": [{"key": "vms", "value": true, "effect": "NoSchedule"}],
            "priorityClassName": "vms",
            "imagePullSecrets": [{"name": "registry"}],
        },
    });
    cluster.apply(objects(&cluster, &merged(spec, placed), AS_USER));
    let mut guest = cluster.console(POD);
    assert_eq!(cluster.kubectl(&["exec", POD, "--", "id", "-u"]), "4711");
    let pod = cluster.get(POD);
    assert_eq!(pod["metadata"]["labels"]["team"], "db");
    assert_eq!(pod["metadata"]["annotations"]["example.org/note"], "kept");
    assert_eq!(pod["spec"]["priority"], 1000);
    assert_eq!(pod["spec"]["imagePullSecrets"][0]["name"], "registry");
    assert_eq!(guest.sh("tpm-nv read"), "from-root");
    assert_eq!(guest.sh("head -c3 /dev/vdb"), "xxx");
    guest.sh("ip route add default via 10.0.2.2");
    let (address, port) = service_target(&cluster);
    assert_contains(&ask_guest(&format!("{address}:{port}")), &uuid);
    guest.sh("tpm-nv write from-user");

    scale_to_0(&cluster);
    let mark = host.disk_mark("disk-boot-test-0/boot.raw");
    assert_eq!(mark, "CLEAN-SHUTDOWN");
    cluster.kubectl(&["scale", "statefulset/test", "--replicas=1"]);
    assert_eq!(cluster.console(POD).sh("tpm-nv read"), "from-user");
}

#[test]
#[ignore = "needs root, the image and Kubernetes"]
fn a_restricted_pod_fills_new_claims_resumes_its_saved_guest_and_shows_its_screen() {
    need!(skip::program(browser::PROGRAM));
    let cluster = need!(Cluster::with_image());
    let server = FileServer::http(NODE, &fixtures::guest().unwrap());
    let claims = ["data-test-0", "saved-test-0", "disk-boot-test-0"];
    for claim in claims {
        cluster.provide(claim, None);
        // As a new file system has it.
        run(&["chmod", "755", &cluster.host.path(claim)]);
    }
    let enforce = "pod-security.kubernetes.io/enforce=restricted";
    cluster.kubectl(&["label", "namespace", "default", enforce]);
    let disk = json!({"file": BOOT_DISK, "source": server.url, "size": "128Mi"});
    let spec = manifest(json!({"useTpm": true, "onTermination": "save", "disks": [disk]}));
    cluster.apply(objects(&cluster, &spec, AS_USER));
    let notes = "echo in-memory >/tmp/note; tpm-nv write key";
    cluster.console(POD).sh(notes);
    scale_to_0(&cluster);
    for claim in claims {
        // As if a root pod had saved it.
        run(&["chown", "-R", "0:0", &cluster.host.path(claim)]);
    }
    cluster.kubectl(&["scale", "statefulset/test", "--replicas=1"]);
    let mut guest = cluster.console(POD);
    assert_eq!(guest.sh("cat /tmp/note"), "in-memory");
    cluster.kubectl(&["exec", POD, "--", "vmrunner", "reset"]);
    guest.wait_ready();
    assert_eq!(guest.sh("tpm-nv read"), "key");

    let kubectl = |args: &[&str]| Process::spawn(&mut cluster.kubectl_command(args));
    let mut view = kubectl(&["exec", POD, "--", "vmrunner", "view", "--port", "6080"]);
    view.expect("\n");
    let mut forward = kubectl(&["port-forward", POD, "16080:6080"]);
    forward.expect("Forwarding from");
    let url = view.output().trim().replace(":6080", ":16080");
    Browser::open(&cluster.host, &url).wait_until(browser::IS_CONNECTED);
}
