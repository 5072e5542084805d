//! What `vmrunner manifest` prints, on a real node.

use std::fs;

use crate::cluster::{Cluster, NODE, STATE};
use crate::file_server::FileServer;
use crate::podman::image;
use crate::support::network::{GUEST_ON_BRIDGE, ask_guest};
use crate::support::wait::wait_within;
use crate::support::*;

const POD: &str = "pod/test-0";

/// Returns the file with the objects.
fn deploy(cluster: &Cluster, spec: &Value) -> String {
    cluster.apply(objects(cluster, spec, &[]))
}

pub fn objects(cluster: &Cluster, spec: &Value, options: &[&str]) -> String {
    let accelerator = json!({"spec": {"vm": {"accelerator": fixtures::accelerator()}}});
    let host = &cluster.host;
    host.write_spec(&merged(spec.clone(), accelerator));
    let mut command = host.vmrunner();
    command.args(["manifest", "-c", &host.path(host::SPEC)]);
    Finished::of(command.args(["--image", &image().unwrap()]).args(options)).success()
}

/// Where the Service sends its first port, once the pod is ready.
pub fn service_target(cluster: &Cluster) -> (String, String) {
    let slices = cluster.wait_that("endpointslices", |list| ready_endpoint(list).is_some());
    ready_endpoint(&slices).unwrap()
}

fn ready_endpoint(slices: &Value) -> Option<(String, String)> {
    let is_ours = |slice: &&Value| slice["metadata"]["generateName"] == "test-";
    let slice = slices["items"].as_array()?.iter().find(is_ours)?;
    let mut endpoints = slice["endpoints"].as_array()?.iter();
    let endpoint = endpoints.find(|it| it["conditions"]["ready"] == true)?;
    let address = endpoint["addresses"][0].as_str()?.to_owned();
    Some((address, slice["ports"][0]["port"].to_string()))
}

#[test]
#[ignore = "needs root, the image and Kubernetes"]
fn a_vm_boots_follows_edits_and_outlives_its_pod_and_its_objects() {
    let cluster = need!(Cluster::with_image());
    let host = &cluster.host;
    let server = FileServer::http(NODE, &fixtures::guest().unwrap());
    cluster.provide("data-test-0", None);
    cluster.provide("disk-boot-test-0", None);
    let vm = json!({
        "useTpm": true,
        "disks": [{"file": BOOT_DISK, "source": server.url, "size": "128Mi"}],
        "networks": [{"user": {
            "mac": "52:54:00:12:34:56",
            "forwards": [{"hostPort": 0, "guestPort": 7000}],
        }}],
    });
    let cloud_init = json!({"userData": "#cloud-config\n", "metaData": {"answer": "no"}});
    let spec = merged(manifest(vm), json!({"spec": {"cloudInit": cloud_init}}));
    deploy(&cluster, &spec);

    let mut guest = cluster.console(POD);
    let uuid = guest.sh("show uuid");
    guest.sh("tpm-nv write disk-key");
    assert_contains(&guest.sh("show nics"), "52:54:00:12:34:56");
    assert_contains(&guest.sh("show seed meta-data"), "\"no\"");
    // The guest sees the client's own address, and this one has no DHCP to give it a route.
    guest.sh("ip route add default via 10.0.2.2");
    let (address, port) = service_target(&cluster);
    assert_contains(&ask_guest(&format!("{address}:{port}")), &uuid);
    cluster.kubectl(&["exec", POD, "--", "vmrunner", "probe", "live"]);
    // As the guide has it.
    let backup = "vmrunner snapshot /tmp/backup >&2 && tar -C /tmp -cf - backup | tar -tf -";
    let files = cluster.kubectl(&["exec", POD, "--", "sh", "-c", backup]);
    for name in ["snapshot.json", "disk0.qcow2", "identity/tpm2-00.permall"] {
        assert_contains(&files, name);
    }

    let mut config_map = cluster.get("configmap/test");
    let text = &mut config_map["data"]["config.yaml"];
    *text = (text
        .as_str()
        .unwrap()
        .replace("currentCpus: 1", "currentCpus: 2"))
    .into();
    cluster.apply(config_map);
    guest.wait_sh("show cpus", "2");

    // Applying a spec that changes the pod's template must not restart the guest.
    let edit = json!({"spec": {"vm": {"currentCpus": 3, "powerdownTimeout": 170}}});
    let objects = deploy(&cluster, &merged(spec, edit));
    guest.wait_sh("show cpus", "3");

    drop(server);
    cluster.kubectl(&["delete", "-f", &objects, "--cascade=foreground"]);
    assert_eq!(
        host.disk_mark("disk-boot-test-0/boot.raw"),
        "CLEAN-SHUTDOWN"
    );
    cluster.kubectl(&["apply", "-f", &objects]);
    let mut guest = cluster.console(POD);
    assert_eq!(guest.sh("show uuid"), uuid);
    assert_eq!(guest.sh("tpm-nv read"), "disk-key");
}

#[test]
#[ignore = "needs root, the image and Kubernetes"]
fn a_pod_names_what_its_node_lacks_and_then_uses_its_bridge_and_devices() {
    let cluster = need!(Cluster::with_image());
    let host = &cluster.host;
    let (boot, extra) = (format!("{STATE}/boot.raw"), format!("{STATE}/extra.raw"));
    host.bootable_disk(&boot, "");
    host.write(&extra, vec![b'x'; 1 << 20]);
    host.cd_image("tools.iso", "from-the-node");
    cluster.provide("data-test-0", None);
    cluster.provide("disk-extra-test-0", Some(&cluster.loop_device(&extra)));
    let claim = json!({"resources": {"requests": {"storage": "1Mi"}}});
    let spec = manifest(json!({
        "host": "node",
        "networks": [{"tap": {"bridge": "br-late"}}],
        "disks": [
            {"hostDevice": cluster.loop_device(&boot), "bootindex": 1},
            {"volumeClaimTemplate": {"metadata": {"name": "extra"}, "spec": claim}},
            {"cdrom": {"image": "tools.iso"}},
        ],
    }));
    deploy(&cluster, &spec);

    let last_state = "/status/containerStatuses/0/lastState/terminated";
    let pod = cluster.wait_that(POD, |pod| pod.pointer(last_state).is_some());
    let ended = pod.pointer(last_state).unwrap();
    assert_eq!(ended["exitCode"], 3);
    assert_contains(ended["message"].as_str().unwrap(), "br-late");

    host.network.add_bridge("br-late", 1500);
    cluster.kubectl(&["delete", POD]);
    let mut guest = cluster.console(POD);
    let uuid = guest.sh("show uuid");
    assert_contains(&ask_guest(GUEST_ON_BRIDGE), &uuid);
    assert_eq!(guest.sh("head -c3 /dev/vdb"), "xxx");
    assert_eq!(guest.sh("cdrom read label"), "from-the-node");
}

#[test]
#[ignore = "needs root, the image, Kubernetes and the cloud guest"]
fn a_cloud_image_fills_its_claim_and_ssh_gets_in_through_the_service() {
    let source = need!(fixtures::fixture(
        "cloud-guest/disk.qcow2",
        "scripts/build-cloud-guest"
    ));
    let cluster = need!(Cluster::with_image());
    let host = &cluster.host;
    let server = FileServer::http(NODE, &source);
    cluster.provide("data-test-0", None);
    cluster.provide("disk-root-test-0", None);
    let key = host.path("key");
    run(&["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", &key]);
    let public_key = fs::read_to_string(format!("{key}.pub")).unwrap();
    let user = json!({"name": "kim", "ssh_authorized_keys": [public_key.trim()]});
    let vm = json!({
        "disks": [{"file": "root.qcow2", "source": server.url, "size": "2Gi"}],
        "networks": [{"user": {"forwards": [{"hostPort": 2222, "guestPort": 22}]}}],
    });
    let cloud_init = json!({"spec": {"cloudInit": {"userData": {"users": [user]}}}});
    deploy(&cluster, &merged(manifest(vm), cloud_init));

    let known_hosts = format!("-oUserKnownHostsFile={}", host.path("known_hosts"));
    let ssh = |check_host_key: &str, command: &str| {
        let check = format!("-oStrictHostKeyChecking={check_host_key}");
        let options = "ssh -F/dev/null -oBatchMode=yes -oConnectTimeout=20 -oHostKeyAlias=vm -lkim";
        wait_within(PATIENCE * 3, "ssh to get in", || {
            let (address, port) = service_target(&cluster);
            let mut argv: Vec<_> = options.split(' ').collect();
            argv.extend([
                &known_hosts,
                &check,
                "-i",
                &key,
                "-p",
                &port,
                &address,
                command,
            ]);
            match try_run(&argv) {
                reply if reply.code == 0 => Ok(reply.success()),
                reply => Err(reply.stderr),
            }
        })
    };
    assert_eq!(ssh("accept-new", "echo $(id -un)@$(uname -n)"), "kim@test");
    let mebibytes = ssh("yes", "df -m --output=size / | tail -n1");
    assert!(mebibytes.parse::<u32>().unwrap() > 1800, "{mebibytes}");

    ssh("yes", "echo kept >note");
    drop(server);
    cluster.kubectl(&["delete", POD]);
    assert_eq!(ssh("yes", "cat note"), "kept");
}
