//! The image's passt and virtiofsd, in the pods of `vmrunner manifest` on a real node.

use crate::cluster::{Cluster, NODE, STATE};
use crate::file_server::FileServer;
use crate::support::network::ask_guest;
use crate::support::*;
use crate::workload::objects;

const POD: &str = "pod/test-0";
/// What the manual says to allow beyond the runtime's default.
const FOR_SANDBOXES: [&str; 5] = ["chroot", "mount", "pivot_root", "umount2", "unshare"];

fn write_settings(cluster: &Cluster, value: &str) {
    let data = json!({"colour": value});
    cluster.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": data}));
}

fn check_guest(cluster: &Cluster, colours: [&str; 2]) {
    let mut guest = cluster.console(POD);
    let address = cluster.get(POD)["status"]["podIP"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_contains(
        &guest.sh("dhcp"),
        &format!("{address}/24 via {NODE} mtu 1500"),
    );
    guest.sh("nc -ll -p 80 -e echo low & :");
    assert_eq!(ask_guest(&format!("{address}:80")), "low");
    // The Service's name leads there.
    cluster.wait_that("endpointslices", |it| it.to_string().contains(&address));

    guest.sh("modprobe virtiofs; mkdir /s /w && mount -t virtiofs settings /s && mount -t virtiofs work /w");
    assert_eq!(guest.sh("cat /s/colour"), colours[0]);
    assert_contains(&guest.try_sh("touch /s/new").unwrap_err(), "Read-only");
    guest.sh(&format!("echo {address} >/w/note"));
    assert_eq!(
        cluster.kubectl(&["exec", POD, "--", "cat", "/shares/work/note"]),
        address
    );
    write_settings(cluster, colours[1]);
    guest.wait_sh("cat /s/colour", colours[1]);
}

/// The seccomp profile of the pod's container, with what the helpers need.
fn install_profile(cluster: &Cluster) {
    let pod = cluster.get(POD);
    let id = pod["status"]["containerStatuses"][0]["containerID"]
        .as_str()
        .unwrap();
    let info = [
        "exec",
        "ctr",
        "-n",
        "k8s.io",
        "containers",
        "info",
        "--spec",
    ];
    let info = cluster.script(&[&info[..], &[id.rsplit('/').next().unwrap()]].concat());
    let mut profile = serde_json::from_str::<Value>(&info).unwrap()["linux"]["seccomp"].take();
    let rule = json!({"names": FOR_SANDBOXES, "action": "SCMP_ACT_ALLOW"});
    profile["syscalls"].as_array_mut().unwrap().push(rule);
    let path = format!("{STATE}/kubelet/seccomp/helpers.json");
    cluster.host.write(&path, profile.to_string());
}

#[test]
#[ignore = "needs root, the image and Kubernetes"]
fn a_guest_has_its_pods_address_and_volumes_as_root_and_with_a_profile_under_restricted() {
    let cluster = need!(Cluster::with_image());
    let server = FileServer::http(NODE, &fixtures::guest().unwrap());
    cluster.provide("data-test-0", None);
    cluster.provide("disk-boot-test-0", None);
    write_settings(&cluster, "red");
    let spec = manifest(json!({
        "disks": [{"file": BOOT_DISK, "source": server.url, "size": "128Mi"}],
        "networks": [{"pod": {}}],
        "shares": [
            {"name": "settings", "path": "s", "readOnly": true, "volume": {"configMap": {"name": "settings"}}},
            {"name": "work", "path": "w", "volume": {"emptyDir": {}}},
        ],
    }));
    cluster.apply(objects(&cluster, &spec, &[]));
    check_guest(&cluster, ["red", "green"]);

    let enforce = "pod-security.kubernetes.io/enforce=restricted";
    cluster.kubectl(&["label", "namespace", "default", enforce]);
    let options = ["--run-as=4711", "--seccomp-profile=helpers.json"];
    let with_profile = objects(&cluster, &spec, &options);
    let lines = with_profile
        .lines()
        .filter(|it| !it.contains("helpers.json"));
    let plain = Vec::from_iter(lines)
        .join("\n")
        .replace("Localhost", "RuntimeDefault");
    cluster.apply(plain);
    cluster.kubectl(&["delete", POD]);
    let refused = cluster.wait_that(POD, |it| it.to_string().contains(r#""exitCode":3"#));
    for words in ["passt does not run here", "virtiofsd cannot lock itself"] {
        assert_contains(&refused["status"].to_string(), words);
    }

    install_profile(&cluster);
    cluster.apply(with_profile);
    cluster.kubectl(&["delete", POD]);
    check_guest(&cluster, ["green", "blue"]);
}
