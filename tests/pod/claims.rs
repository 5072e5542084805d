//! Dynamic Resource Allocation, against the real API server and scheduler. The node has no driver
//! and no device, so the runner is outside the pod, with the pod's service account.

use std::process::Command;

use crate::cluster::Cluster;
use crate::reporting::log_in;
use crate::support::mounts::with_private_mounts;
use crate::support::*;
use crate::workload::objects;

const DRIVER: &str = "gpu.example.org";
const PCI: &str = "resource.kubernetes.io/pciBusID";
const MDEV: &str = "6f1c2f0e-41d7-4a53-9a55-0c6a3f6f2b11";

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn slice(name: &str, pool: &str, generation: u32, devices: Value) -> Value {
    let pool = json!({"name": pool, "generation": generation, "resourceSliceCount": 1});
    let spec = json!({"driver": DRIVER, "nodeName": "node", "pool": pool, "devices": devices});
    object("ResourceSlice", name, spec)
}

fn card(name: &str, address: &str) -> Value {
    json!({"name": name, "attributes": {PCI: {"string": address}}})
}

fn spec(claim: Value, sources: Value) -> Value {
    let vm = manifest(json!({"disks": [], "devices": [{"claim": claim}]}));
    merged(vm, json!({"spec": {"resourceClaims": sources}}))
}

fn command(host: &Host, verb: &str) -> Command {
    let mut command = host.vmrunner();
    command
        .args([verb, "--ephemeral", "--accel=tcg", "-c", &host.path(SPEC)])
        .env("KUBECONFIG", host.path("kubeconfig"))
        .env("VMRUNNER_POD_NAME", "test-0");
    command
}

/// The devices that QEMU would get, and the warnings.
fn plan(host: &Host) -> (Vec<String>, String) {
    let plan = Finished::of(command(host, "plan").arg("--json"));
    let warnings = plan.stderr.clone();
    let argv: Vec<String> = serde_json::from_value(plan.json()["qemu"].take()).unwrap();
    let path = |it: &String| {
        Some(
            it.split_once("sysfsdev=/sys/bus/")?
                .1
                .split(',')
                .next()?
                .into(),
        )
    };
    (argv.iter().filter_map(path).collect(), warnings)
}

#[test]
#[ignore = "needs root, the image and Kubernetes"]
fn a_claim_gives_its_devices_to_a_runner_with_the_roles_of_its_manifest() {
    let cluster = need!(Cluster::up());
    need!(crate::podman::image());
    let host = &cluster.host;
    let request =
        |name, count| json!({"name": name, "exactly": {"deviceClassName": "gpu", "count": count}});
    let part = json!({"name": "part", "attributes": {"mdevUUID": {"string": MDEV}}});
    let bare = json!({"name": "bare", "attributes": {"model": {"string": "x"}}});
    let two = json!({"devices": {"requests": [request("pair", 2)]}});
    let requests = [request("cards", 2), request("part", 1), request("bare", 1)];
    let items = [
        object("DeviceClass", "gpu", json!({})),
        slice(
            "free",
            "free",
            1,
            json!([card("a", "0000:7e:00.0"), card("b", "0000:7f:00.0")]),
        ),
        object("ResourceClaimTemplate", "two", json!({"spec": two})),
        object(
            "ResourceClaim",
            "by-hand",
            json!({"devices": {"requests": requests}}),
        ),
    ];
    cluster.apply(json!({"apiVersion": "v1", "kind": "List", "items": items}));

    // The controller makes this claim, and the scheduler allocates it.
    cluster.provide("data-test-0", None);
    let sources = json!([{"name": "gpu", "resourceClaimTemplateName": "two"}]);
    let from_template = spec(json!({"name": "gpu", "request": "pair"}), sources);
    cluster.apply(objects(&cluster, &from_template, &["-n", "default"]));
    cluster.wait_that("pod/test-0", |it| it["spec"]["nodeName"] == "node");
    log_in(host, &cluster, "test");
    assert_eq!(
        plan(host).0,
        ["pci/devices/0000:7e:00.0", "pci/devices/0000:7f:00.0"]
    );
    let report = Finished::of(&mut command(host, "doctor")).stdout;
    assert_eq!(
        report.matches("ok    access    may ").count(),
        3,
        "{report}"
    );
    log_in(host, &cluster, "default");
    let report = Finished::of(&mut command(host, "doctor")).stdout;
    for lack in [
        "get pods `test-0`",
        "get resourceclaims in",
        "list resourceslices",
    ] {
        assert_contains(&report, &format!("FAIL  access    may not {lack}"));
    }
    Finished::of(&mut command(host, "run")).assert_failure(3, &["forbidden", "vmrunner manifest"]);

    let sources = json!([{"name": "gpu", "resourceClaimName": "by-hand"}]);
    let by_hand = |request| spec(json!({"name": "gpu", "request": request}), sources.clone());
    cluster.apply(objects(&cluster, &by_hand("cards"), &["-n", "default"]));
    log_in(host, &cluster, "test");
    let [mut stopped, mut waiting] = [(); 2].map(|()| Process::spawn(&mut command(host, "run")));
    stopped.expect_log("`by-hand` is not allocated yet");
    stopped.signal(Signal::SIGTERM);
    assert_eq!(stopped.wait_exit(), 0);
    waiting.expect_log("`by-hand` is not allocated yet");

    let now = json!([
        card("c", "0000:7c:00.0"),
        card("d", "0000:7d:00.0"),
        part,
        bare
    ]);
    cluster.apply(slice("a-newer", "kept", 2, now));
    cluster.apply(slice(
        "b-older",
        "kept",
        1,
        json!([card("c", "0000:01:00.0")]),
    ));
    let results = [
        ("cards", "c"),
        ("cards", "d"),
        ("part", "part"),
        ("bare", "bare"),
    ];
    let results = results.map(|(request, device)| {
        json!({"request": request, "driver": DRIVER, "pool": "kept", "device": device})
    });
    let status = json!({"status": {"allocation": {"devices": {"results": results}}}}).to_string();
    let patch = [
        "patch",
        "resourceclaim/by-hand",
        "--subresource=status",
        "--type=merge",
    ];
    cluster.kubectl(&[&patch[..], &["-p", &status]].concat());
    assert_eq!(waiting.wait_exit(), 3);
    for address in ["0000:7c:00.0", "0000:7d:00.0"] {
        assert_contains(
            &waiting.log(),
            &format!("{address} (spec.vm.devices[0].claim) is not on"),
        );
    }
    host.write_spec(&by_hand("part"));
    assert_eq!(plan(host).0, [format!("mdev/devices/{MDEV}")]);
    host.write_spec(&by_hand("bare"));
    assert_contains(&plan(host).1, "nor mdevUUID among its attributes [model]");
    host.write_spec(&by_hand("typo"));
    assert_contains(
        &plan(host).1,
        "name one of its requests [cards, part, bare]",
    );
}

#[test]
#[ignore = "needs root"]
fn a_metadata_file_needs_no_api_server() {
    with_private_mounts(|| {
        let host = need!(Host::for_waiting());
        let folder = "run/kubernetes.io/dra-device-attributes";
        let write = |path: &str, devices: Value| {
            let known = json!({
                "apiVersion": "metadata.resource.k8s.io/v1alpha1", "kind": "DeviceMetadata",
                "requests": [{"name": "any", "devices": devices}],
            });
            let later = json!({"apiVersion": "metadata.resource.k8s.io/v9", "requests": 1});
            host.write(
                &format!("{folder}/{path}-metadata.json"),
                format!("{later}\n{known:#}"),
            );
        };
        let pair = json!([card("a", "0000:7a:00.0"), card("b", "0000:7b:00.0")]);
        write("resourceclaimtemplates/gpu/pair/one.test", pair);
        write(
            "resourceclaimtemplates/gpu/pair/two.test",
            json!([card("c", "0000:7c:00.0")]),
        );
        write(
            "resourceclaimtemplates/gpu/other/one.test",
            json!([card("d", "0000:7d:00.0")]),
        );
        write(
            "resourceclaims/mine/any/one.test",
            json!([card("e", "0000:7e:00.0")]),
        );
        run(&["mount", "--bind", &host.path("run"), "/var/run"]);

        host.write_spec(&spec(json!({"name": "gpu", "request": "pair"}), json!([])));
        let expected = ["7a", "7b", "7c"].map(|bus| format!("pci/devices/0000:{bus}:00.0"));
        assert_eq!(plan(&host).0, expected);
        assert!(
            !Finished::of(&mut command(&host, "doctor"))
                .stdout
                .contains("access")
        );
        let sources = json!([{"name": "gpu", "resourceClaimName": "mine"}]);
        host.write_spec(&spec(json!({"name": "gpu"}), sources));
        assert_eq!(plan(&host).0, ["pci/devices/0000:7e:00.0"]);
        host.write(
            &format!("{folder}/resourceclaims/mine/any/one.test-metadata.json"),
            "{",
        );
        let words = ["one.test-metadata.json: EOF"];
        Finished::of(&mut command(&host, "run")).assert_failure(3, &words);
    });
}
