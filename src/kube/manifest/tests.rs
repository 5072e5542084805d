use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolumeClaim, Secret, Service, ServiceAccount,
};
use k8s_openapi::api::rbac::v1 as rbac;
use serde_json::{Value, from_value, json};

use super::findings::Findings;
use super::*;
use crate::spec::{self, Bytes, Files, SpecErrors, VmSpec};

struct Folder(BTreeMap<String, Vec<u8>>);

impl Files for Folder {
    fn read(&self, path: &Path, _: usize) -> io::Result<Vec<u8>> {
        let name = path.file_name().unwrap().to_str().unwrap();
        let content = self.0.get(name).cloned();
        content.ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}

impl Folder {
    fn load(&self) -> VmSpec {
        let loaded = spec::load("config.yaml".as_ref(), "/home/kim".as_ref(), self);
        loaded.unwrap().spec
    }
}

/// Only its form counts here.
const PEM: &str = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n\
                   -----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n";

fn named(name: &str, spec: &str) -> VmSpec {
    let head = "apiVersion: vmoperator.jdrupes.org/v1\nkind: VirtualMachine";
    let text = format!("{head}\nmetadata: {{name: {name}}}\nspec: {spec}");
    let files = [
        ("config.yaml", text.as_str()),
        ("password", "hush"),
        ("password-expiry", "+60"),
        ("tls.pem", PEM),
    ];
    Folder(files.map(|(name, text)| (name.into(), text.into())).into()).load()
}

fn with_image() -> Options {
    Options {
        image: Some("registry.example/vmrunner:1".into()),
        ..Options::default()
    }
}

fn in_namespace() -> Options {
    Options {
        namespace: Some("team".into()),
        ..with_image()
    }
}

fn build(spec: &str, options: &Options) -> Result<Workload, SpecErrors> {
    let workload = Workload::new(&named("web", spec), Bytes(3 << 30), options)?;
    for object in &workload.objects {
        assert_eq!(as_kubernetes_reads(object.clone()), *object);
    }
    Ok(workload)
}

/// Without any key that is misspelt.
fn as_kubernetes_reads(object: Value) -> Value {
    match object["kind"].as_str().unwrap() {
        "ConfigMap" => json!(from_value::<ConfigMap>(object).unwrap()),
        "Secret" => json!(from_value::<Secret>(object).unwrap()),
        "Service" => json!(from_value::<Service>(object).unwrap()),
        "ServiceAccount" => json!(from_value::<ServiceAccount>(object).unwrap()),
        "Role" => json!(from_value::<rbac::Role>(object).unwrap()),
        "RoleBinding" => json!(from_value::<rbac::RoleBinding>(object).unwrap()),
        "ClusterRole" => json!(from_value::<rbac::ClusterRole>(object).unwrap()),
        "ClusterRoleBinding" => json!(from_value::<rbac::ClusterRoleBinding>(object).unwrap()),
        "Deployment" => json!(from_value::<Deployment>(object).unwrap()),
        "PersistentVolumeClaim" => json!(from_value::<PersistentVolumeClaim>(object).unwrap()),
        _ => json!(from_value::<StatefulSet>(object).unwrap()),
    }
}

impl Workload {
    fn object(&self, kind: &str) -> &Value {
        let found = self.objects.iter().find(|object| object["kind"] == kind);
        found.unwrap_or(&Value::Null)
    }

    fn container(&self) -> &Value {
        &self.object("StatefulSet")["spec"]["template"]["spec"]["containers"][0]
    }

    /// What the runner makes of the folder that the kubelet lays out.
    fn spec_in_pod(&self) -> VmSpec {
        let files = |kind, decode: fn(&str) -> Vec<u8>| {
            let data = self.object(kind)["data"].as_object().into_iter().flatten();
            data.map(move |(name, text)| (name.clone(), decode(text.as_str().unwrap())))
        };
        let public = files("ConfigMap", |text| text.into());
        let secret = files("Secret", |text| BASE64_STANDARD.decode(text).unwrap());
        Folder(public.chain(secret).collect()).load()
    }
}

const EVERYTHING: &str = r#"
  cloudInit:
    metaData: {token: hush-meta}
    userData: {password: hush-user}
    networkConfig: {version: 2, wifis: {w: {password: hush-network}}}
  resources: {requests: {cpu: 2}}
  resetCounter: 4
  priorityClassName: high
  imagePullSecrets: [name: registry]
  tolerations: [{key: vms, value: true, effect: NoExecute, tolerationSeconds: 60}, operator: Exists]
  vm:
    host: node-3
    machineUuid: 6f1c2f0e-41d7-4a53-9a55-0c6a3f6f2b11
    machineType: pc-q35-7.2
    hyperv: true
    firmware: secure-4m
    useTpm: true
    bootMenu: true
    onTermination: save
    powerdownTimeout: 60
    cpuModel: host,+x
    cpuTopology: {sockets: 2, coresPerSocket: 2}
    currentCpus: 3
    maximumRam: 2Gi
    currentRam: 1G
    rtcBase: localtime
    rtcClock: vm
    extraArgs: [-name, "no"]
    networks:
    - {name: lan, tap: {bridge: br1, mac: "52:54:00:12:34:56", mtu: 1400, device: e1000e}}
    - user:
        net: 10.1.0.0/24
        guestAddress: 10.1.0.50
        restrict: true
        forwards: [{hostPort: 0, guestPort: 22}, {hostPort: 53, guestPort: 53, protocol: udp}]
    disks:
    - {file: root.qcow2, size: 20Gi, source: "https://images.example/a.img", bootindex: 1}
    - {hostDevice: /dev/vg0/web, name: logs, readOnly: true, sectorSize: 4096}
    - volumeClaimTemplate:
        metadata: {name: db}
        spec: {resources: {requests: {storage: 5Gi}}}
    - cdrom: {image: tools.iso}
      bootindex: 2
    - cdrom: {image: ""}
    display:
      outputs: 2
      loggedInUser: kim
      spice: {port: 5901, ticket: hush-ticket, streamingVideo: filter, usbRedirects: 1}
"#;

#[test]
fn the_objects_for_a_spec_with_everything() {
    let workload = build(EVERYTHING, &with_image()).unwrap();
    let text = workload.to_yaml();
    assert!(!text.contains("hush"));
    insta::assert_snapshot!(format!("# {}\n{text}", workload.warnings.join("\n# ")));
}

const CLAIMS: &str = "{resourceClaims: [{name: gpu, resourceClaimTemplateName: small}], \
    vm: {devices: [claim: {name: gpu, request: a}, claim: {name: nic}]}}";

/// Between them, these give each field of the spec two values.
const SAMPLES: [&str; 15] = [
    EVERYTHING,
    "{vm: {kernel: {path: a}, disks: [{file: a, bus: sata}], networks: [{user: {}, bootindex: 1}]}}",
    "{vm: {kernel: {path: b, initrd: c, cmdline: 'console=ttyS0,115200 no'}}}",
    "{vm: {}}",
    "{vm: {networks: [pod: {}], shares: [{name: a, path: a, volume: {configMap: {name: a}}}]}}",
    "{vm: {shares: [{name: b, path: b, readOnly: true}], devices: [pci: '03:00.0', pci: '03:00.1', \
     usb: '046d:c52b', usb: '046d:c52c', mdev: 6f1c2f0e-41d7-4a53-9a55-0c6a3f6f2b11, \
     mdev: 6f1c2f0e-41d7-4a53-9a55-0c6a3f6f2b12]}}",
    CLAIMS,
    "{vm: {hardwareRevision: 2, iommu: true, minimumRam: 512Mi, watchdog: none}}",
    "{vm: {displays: [spice: {passwordFile: password}]}}",
    "{vm: {display: {vnc: {port: 5901}, spice: {tls: {certFile: tls.pem, keyFile: tls.pem}}}}}",
    "{vm: {display: {vnc: {address: 192.0.2.1, passwordFile: password}}}}",
    "{vm: {display: {vnc: {}, spice: {address: 192.0.2.1, ticket: a}}}}",
    "{cloudInit: {}, vm: {displays: [spice: {}]}}",
    "{vm: {accelerator: tcg, cpuTopology: {sockets: 1, diesPerSocket: 2, coresPerDie: 3, \
     threadsPerCore: 2}, networks: [tap: {}, user: {}]}}",
    "{vm: {disks: [{file: b.img, source: 'https://images.example/b.img', sha256: \
     aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa, sha512: \
     bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb\
     bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb}]}}",
];

/// A field that `config.rs` forgets has its default in the pod. The next test sees that only if
/// some sample has another value there.
#[test]
fn the_samples_vary_every_field_of_the_spec() {
    const EXEMPT: [&str; 18] = [
        // Only a runner config has these, or they are used up by the objects around the spec.
        ".cluster",
        ".directories",
        ".guestShutdownStops",
        ".keepsSavedTemplate",
        ".logLevel",
        ".name",
        ".pod",
        ".disks[].kind.claim",
        ".shares[].volume",
        // It has no settings.
        ".networks[].pod",
        // A pod's forwards listen on all addresses.
        ".networks[].user.forwards[].address",
        // JSON hides these, so the next test compares them by themselves.
        ".cloudInit.metaData",
        ".cloudInit.networkConfig",
        ".cloudInit.userData",
        ".display.spice.password.secret",
        ".display.spice.tls.authority",
        ".display.spice.tls.certificate",
        ".display.spice.tls.key",
    ];
    fn collect(path: String, value: &Value, seen: &mut BTreeMap<String, BTreeSet<String>>) {
        if EXEMPT.contains(&path.as_str()) {
            return;
        }
        for (key, field) in value.as_object().into_iter().flatten() {
            collect(format!("{path}.{key}"), field, seen);
        }
        for item in value.as_array().into_iter().flatten() {
            collect(format!("{path}[]"), item, seen);
        }
        seen.entry(path).or_default().insert(value.to_string());
    }
    let mut seen = BTreeMap::new();
    for text in SAMPLES {
        collect(String::new(), &json!(named("web", text)), &mut seen);
    }
    seen.retain(|_, values| values.len() < 2);
    assert!(
        seen.is_empty(),
        "write these in config.rs, and give them another value in SAMPLES: {seen:#?}"
    );
}

#[test]
fn the_pod_reads_the_same_machine() {
    for text in SAMPLES {
        let (mut moved, mut findings) = (named("web", text), Findings::default());
        storage::relocate(&mut moved, &with_image(), &mut findings);
        ports::expose(&mut moved, &mut findings);
        let in_pod = build(text, &in_namespace()).unwrap().spec_in_pod();

        // What places the pod is used up, and a claim has become a device.
        (moved.host, moved.pod) = (None, in_pod.pod.clone());
        for disk in &mut moved.disks {
            if matches!(disk.kind, spec::DiskKind::Claim(_)) {
                disk.kind = spec::DiskKind::HostDevice;
            }
        }
        assert_eq!(json!(in_pod), json!(moved));
        assert_eq!(in_pod.cloud_init, moved.cloud_init);
        assert_eq!(in_pod.display.vnc, moved.display.vnc);
        let secrets = |spec: VmSpec| spec.display.spice.map(|spice| (spice.password, spice.tls));
        assert_eq!(secrets(in_pod), secrets(moved));
    }
}

#[test]
fn a_url_with_credentials_stays_out_of_the_config_map() {
    for url in [
        "https://kim:hush@images.example/a",
        "https://images.example/a?key=hush",
    ] {
        for disk in [
            format!("{{file: a, source: '{url}'}}"),
            format!("cdrom: {{image: '{url}'}}"),
        ] {
            let workload = build(&format!("{{vm: {{disks: [{disk}]}}}}"), &with_image()).unwrap();
            assert!(!format!("{workload:?}").contains("hush"));
            let in_pod = workload.spec_in_pod();
            assert_eq!(config::urls(&in_pod).next().unwrap().expose(), url);
        }
    }
}

#[test]
fn an_empty_secret_replaces_an_older_one() {
    let workload = build("{vm: {}}", &with_image()).unwrap();
    assert_eq!(workload.object("Secret")["data"], json!({}));
}

#[test]
fn a_claim_without_a_name_gets_a_warning_and_a_name_that_keeps_it() {
    let with_claim = |fields: &str| {
        let claim = "volumeClaimTemplate: {spec: {resources: {requests: {storage: 1Gi}}}}";
        let spec = format!("{{vm: {{disks: [{{{claim}, {fields}}}]}}}}");
        let workload = build(&spec, &with_image()).unwrap();
        let claims = workload.object("StatefulSet")["spec"]["volumeClaimTemplates"].clone();
        (claims, workload.warnings.concat())
    };
    let ((unnamed, warning), (named, none)) = (with_claim(""), with_claim("name: \"0\""));
    assert!(warning.contains("`name: \"0\"`"), "{warning}");
    assert_eq!((named, none.as_str()), (unnamed, ""));
}

#[test]
fn a_pod_is_privileged_only_for_a_device_that_no_plugin_gives() {
    let plugins = Options {
        kvm_resource: Some("plugin.example/kvm".into()),
        tun_resource: Some("plugin.example/tun".into()),
        ..with_image()
    };
    let bridged = "accelerator: tcg, networks: [tap: {}]";
    let (kvm, tun) = (
        json!({"plugin.example/kvm": "1"}),
        json!({"plugin.example/tun": "1"}),
    );
    for (vm, options, privileged, limits, added) in [
        ("", with_image(), true, json!(null), json!(null)),
        ("", plugins.clone(), false, kvm.clone(), json!(null)),
        (
            "accelerator: tcg",
            with_image(),
            false,
            json!(null),
            json!(null),
        ),
        (bridged, with_image(), true, json!(null), json!(null)),
        (bridged, plugins.clone(), false, tun, json!(["NET_ADMIN"])),
        (
            "disks: [hostDevice: /dev/sdb]",
            plugins.clone(),
            true,
            kvm,
            json!(null),
        ),
    ] {
        let workload = build(&format!("{{vm: {{{vm}}}}}"), &options).unwrap();
        let context = &workload.container()["securityContext"];
        assert_eq!(context["privileged"] == true, privileged, "{vm}");
        assert_eq!(context["capabilities"]["add"], added, "{vm}");
        assert_eq!(workload.container()["resources"]["limits"], limits, "{vm}");
    }
}

#[test]
fn ports_never_collide() {
    let forwards = "[{hostPort: 0, guestPort: 22}, {hostPort: 10022, guestPort: 22}]";
    let spec =
        format!("{{vm: {{networks: [user: {{forwards: {forwards}}}], displays: [spice: {{}}]}}}}");
    let workload = build(&spec, &with_image()).unwrap();
    let ports = workload.object("Service")["spec"]["ports"]
        .as_array()
        .unwrap();
    let pairs: Value = ports
        .iter()
        .map(|p| json!([p["port"], p["targetPort"]]))
        .collect();
    assert_eq!(pairs, json!([[22, 10022], [23, 10023]]));
}

#[test]
fn what_is_requested_follows_the_vm_and_never_outbids_a_limit() {
    for (limits, requests) in [
        ("{}", json!({"cpu": "300m", "memory": "3Gi"})),
        ("{memory: 2Gi}", json!({"cpu": "300m"})),
        ("{memory: 2Gi, cpu: 200m}", json!(null)),
    ] {
        let spec = format!("{{resources: {{limits: {limits}}}, vm: {{currentCpus: 3}}}}");
        let workload = build(&spec, &with_image()).unwrap();
        assert_eq!(workload.container()["resources"]["requests"], requests);
    }
}

#[test]
fn labels_and_annotations_go_where_they_can_be_edited_and_carry_no_copy_of_the_spec() {
    let metadata = "web, labels: {team: 007, bare: , odd: [1], app.kubernetes.io/name: x}, \
                    annotations: {a/b: yes, kapp.k14s.io/original: hush, \
                    kubectl.kubernetes.io/last-applied-configuration: hush}";
    let workload = Workload::new(&named(metadata, "{vm: {}}"), Bytes(1), &with_image()).unwrap();
    let own = json!({"app.kubernetes.io/name": "vmrunner", "app.kubernetes.io/instance": "web"});
    let mut labels = own.clone();
    (labels["team"], labels["bare"]) = (json!("007"), json!(""));
    let set = &workload.object("StatefulSet")["spec"];
    for object in workload.objects.iter().chain([&set["template"]]) {
        assert_eq!(object["metadata"]["labels"], labels);
        assert_eq!(object["metadata"]["annotations"], json!({"a/b": "yes"}));
    }
    assert_eq!(set["selector"]["matchLabels"], own);
    let claim = &set["volumeClaimTemplates"][0];
    assert_eq!(claim["metadata"], json!({"name": "data"}));
    let claims = Options {
        live_migration: true,
        claims: true,
        ..with_image()
    };
    let claims = Workload::new(&named(metadata, "{vm: {}}"), Bytes(1), &claims).unwrap();
    assert_eq!(claims.objects[0]["metadata"]["labels"], own);
    assert!(workload.warnings.concat().contains("stays \"vmrunner\""));
}

#[test]
fn each_field_that_needs_more_than_restricted_is_named_with_a_way_round() {
    let as_user = Options {
        run_as: Some(1000),
        tun_resource: Some("plugin.example/tun".into()),
        ..with_image()
    };
    let errors = build(EVERYTHING, &as_user).unwrap_err();
    let expected = [
        ("spec.vm.accelerator: ", "--kvm-resource"),
        ("spec.vm.networks[0]", "`forwards`"),
        ("spec.vm.disks[1]", "`volumeClaimTemplate`"),
        ("spec.vm.disks[3]", "URL"),
    ];
    assert_eq!(errors.0.len(), expected.len(), "{errors}");
    for (error, (field, remedy)) in errors.0.iter().zip(expected) {
        assert!(
            error.starts_with(field) && error.contains(remedy),
            "{error}"
        );
    }
    let with_plugin = Options {
        kvm_resource: Some("plugin.example/kvm".into()),
        ..as_user
    };
    let workload = build("{vm: {}}", &with_plugin).unwrap();
    assert!(workload.container()["securityContext"]["privileged"].is_null());
    assert!(workload.warnings.concat().contains("device_ownership"));
    let errors = build("{vm: {kernel: {path: a}}}", &with_plugin).unwrap_err();
    assert!(errors.0[0].starts_with("spec.vm.kernel: ") && errors.0[0].contains("`source`"));
}

#[test]
fn everything_that_cannot_work_in_a_pod_is_reported_at_once() {
    let disks = "[{file: a.img, source: base.img}, {file: x/b.img}, {file: y/b.img}]";
    let spec = named("Web_1", &format!("{{vm: {{disks: {disks}}}}}"));
    let errors = Workload::new(&spec, Bytes(1), &Options::default()).unwrap_err();
    let expected = [
        "`Web_1` cannot name a pod",
        "/home/kim/base.img is a file on this machine",
        "share the claim `disk-b`",
        "podman push",
    ];
    assert_eq!(errors.0.len(), expected.len(), "{errors}");
    for (error, expected) in errors.0.iter().zip(expected) {
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_deployment_uses_the_claims_of_the_stateful_set_and_prints_them_apart() {
    let spec =
        "{vm: {onTermination: save, maximumRam: 10Gi, disks: [{name: a, file: a, size: 1Gi}]}}";
    let moving = |claims| Options {
        live_migration: true,
        claims,
        ..with_image()
    };
    let texts = |list: &Value, pointer: &str| {
        let items = list.as_array().unwrap().iter();
        Vec::from_iter(items.filter_map(|it| Some(it.pointer(pointer)?.as_str()?.to_owned())))
    };
    let stateful = build(spec, &with_image()).unwrap();
    let templates = &stateful.object("StatefulSet")["spec"]["volumeClaimTemplates"];
    assert_eq!(
        texts(templates, "/metadata/name"),
        ["data", "saved", "disk-a"]
    );
    assert_eq!(
        templates[1]["spec"]["resources"]["requests"]["storage"],
        "12Gi"
    );

    let names = ["data-web-0", "saved-web-0", "disk-a-web-0"];
    let workload = build(spec, &moving(false)).unwrap();
    assert_eq!(
        texts(&json!(workload.objects), "/kind"),
        ["ConfigMap", "Secret", "Deployment"]
    );
    let volumes = &workload.object("Deployment")["spec"]["template"]["spec"]["volumes"];
    assert_eq!(texts(volumes, "/persistentVolumeClaim/claimName"), names);
    let claims = json!(build(spec, &moving(true)).unwrap().objects);
    assert_eq!(texts(&claims, "/metadata/name"), names);
    assert_eq!(texts(&claims, "/spec/accessModes/0"), ["ReadWriteMany"; 3]);
}

#[test]
fn what_cannot_move_is_refused_only_where_it_would_have_to() {
    let moving = Options {
        live_migration: true,
        ..with_image()
    };
    let nvme = "extraArgs: [-device, 'nvme,serial=1']";
    let claim = "disks: [volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce]}}]";
    for (vm, words) in [(nvme, "`nvme`"), (claim, "ReadWriteMany")] {
        let spec = format!("{{vm: {{{vm}}}}}");
        assert!(build(&spec, &with_image()).is_ok());
        assert!(
            build(&spec, &moving)
                .unwrap_err()
                .to_string()
                .contains(words)
        );
    }
    assert!(
        build(
            &format!("{{vm: {{onTermination: save, {nvme}}}}}"),
            &with_image()
        )
        .is_err()
    );
}

#[test]
fn claims_reach_the_pod_with_the_least_rights_to_read_them() {
    let errors = build(CLAIMS, &with_image()).unwrap_err().to_string();
    assert!(errors.contains("--namespace"), "{errors}");
    let workload = build(CLAIMS, &in_namespace()).unwrap();
    let sources = json!([
        {"name": "gpu", "resourceClaimTemplateName": "small"},
        {"name": "nic", "resourceClaimName": "nic"},
    ]);
    let pod = &workload.object("StatefulSet")["spec"]["template"]["spec"];
    assert_eq!(pod["resourceClaims"], sources);
    assert_eq!(workload.spec_in_pod().pod.resource_claims.len(), 2);
    let used = json!([{"name": "gpu", "request": "a"}, {"name": "nic"}]);
    assert_eq!(workload.container()["resources"]["claims"], used);

    let named = build("{vm: {devices: [claim: {name: nic}]}}", &in_namespace()).unwrap();
    let only_that = json!([{
        "apiGroups": ["resource.k8s.io"], "resources": ["resourceclaims"],
        "resourceNames": ["nic"], "verbs": ["get"],
    }]);
    assert_eq!(named.object("Role")["rules"], only_that);
}

#[test]
fn what_a_pod_cannot_have_of_its_node_is_refused_by_name() {
    let as_user = Options {
        run_as: Some(1000),
        ..with_image()
    };
    let moving = Options {
        live_migration: true,
        ..with_image()
    };
    let share = |volume| format!("shares: [{{name: a, path: a, volume: {volume}}}]");
    for (vm, options, words) in [
        ("networks: [pod: {}]".into(), &as_user, "--seccomp-profile"),
        (share("{emptyDir: {}}"), &as_user, "--seccomp-profile"),
        (share("null"), &as_user, "give it a `volume`"),
        (
            share("{nfs: {server: a, path: /}}"),
            &as_user,
            "a `nfs` volume",
        ),
        (
            "devices: [pci: '03:00.0']".into(),
            &as_user,
            "use a `claim`",
        ),
        (share("{configmap: {name: a}}"), &moving, "not one source"),
        (share("{emptyDir: {}}"), &moving, "the share `a`"),
        (
            "networks: [pod: {}, tap: {}]".into(),
            &moving,
            "node's ports",
        ),
    ] {
        let errors = build(&format!("{{vm: {{accelerator: tcg, {vm}}}}}"), options);
        let errors = errors.unwrap_err().to_string();
        assert!(errors.contains(words), "{vm}: {errors}");
    }
}
