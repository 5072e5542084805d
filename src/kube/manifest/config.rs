//! Writes a spec as a manifest that a person can edit, with its secrets in files beside it.
//!
//! A field that is missing here would be lost in the pod, so the tests read each one back.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde_json::{Value, json};

use super::fields::{drop_nulls, unless_empty};
use super::findings::Findings;
use super::{devices, yaml};
use crate::spec::{
    Cdrom, CloudInit, Disk, DiskKind, Display, Link, Location, Nic, OnTermination, Secret, Spice,
    Url, VmSpec,
};

const CONFIG: &str = "config.yaml";
/// What the API server takes in one object.
const SECRET_LIMIT: usize = 1 << 20;

/// The pod sees all of these in one folder.
#[derive(Default)]
pub struct Files {
    pub public: BTreeMap<String, String>,
    pub secret: BTreeMap<String, ByteString>,
}

pub fn write(spec: &VmSpec, findings: &mut Findings) -> Files {
    let mut files = Files::default();
    let mut manifest = json!({
        "apiVersion": "vmoperator.jdrupes.org/v1",
        "kind": "VirtualMachine",
        "metadata": {"name": spec.name},
        "spec": {
            "cloudInit": spec.cloud_init.as_ref().map(|data| files.cloud_init(data, spec)),
            "resetCounter": spec.reset_counter,
            "resourceClaims": devices::resource_claims(spec),
            "vm": vm(spec, files.display(&spec.display)),
        },
    });
    drop_nulls(&mut manifest);
    let text = yaml::document(&manifest);

    // A URL has no form that refers to a file.
    if let Some(url) = urls(spec).find(|url| url.to_string() != url.expose()) {
        findings.warnings.push(format!(
            "{url} has credentials or a query, so the whole spec is in the Secret, not the ConfigMap"
        ));
        files.hide(CONFIG, text.as_bytes());
    } else {
        files.public.insert(CONFIG.into(), text);
    }
    let size: usize = files.secret.values().map(|bytes| bytes.0.len()).sum();
    if size > SECRET_LIMIT {
        findings.errors.push(format!(
            "spec.cloudInit: {size} bytes do not fit in a Secret, which holds 1 MiB; let the \
             guest download what is large"
        ));
    }
    if spec.guest_shutdown_stops {
        findings.warnings.push(
            "guestShutdownStops needs VM-Operator; here a guest that powers off is started again"
                .into(),
        );
    }
    files
}

pub fn urls(spec: &VmSpec) -> impl Iterator<Item = &Url> {
    let sources = spec.disks.iter().filter_map(|disk| disk.source.as_ref());
    let images = spec.cdroms.iter().filter_map(|cdrom| cdrom.image.as_ref());
    let locations = sources.map(|source| &source.location).chain(images);
    locations.filter_map(|location| match location {
        Location::Url(url) => Some(url),
        Location::Path(_) => None,
    })
}

fn vm(spec: &VmSpec, display: Value) -> Value {
    let cpus = &spec.cpus;
    let disks = spec.disks.iter().map(disk);
    json!({
        "machineUuid": spec.machine_uuid,
        "accelerator": spec.accelerator,
        "hyperv": spec.hyperv.then_some(true),
        "machineType": spec.machine_type,
        "hardwareRevision": spec.hardware_revision,
        "iommu": spec.iommu,
        "firmware": spec.firmware,
        "useTpm": spec.use_tpm,
        "bootMenu": spec.boot_menu,
        "kernel": spec.kernel.as_ref().map(|kernel| json!({
            "path": kernel.path.to_string_lossy(),
            "initrd": kernel.initrd.as_ref().map(|it| it.to_string_lossy()),
            "cmdline": kernel.cmdline,
        })),
        "watchdog": spec.watchdog,
        "powerdownTimeout": spec.powerdown_timeout,
        "onTermination": (spec.on_termination != OnTermination::Powerdown).then_some(spec.on_termination),
        "cpuModel": cpus.model,
        "currentCpus": cpus.current,
        "maximumCpus": (!cpus.maximum_follows_from_topology()).then_some(cpus.maximum),
        "cpuTopology": cpus.topology.map(|topology| json!({
            "sockets": topology.sockets,
            "diesPerSocket": topology.dies,
            "coresPerDie": topology.cores,
            "threadsPerCore": topology.threads,
        })),
        "currentRam": spec.ram.current.unwrap_or(spec.ram.maximum).to_string(),
        "maximumRam": spec.ram.maximum.to_string(),
        "minimumRam": spec.ram.minimum.map(|size| size.to_string()),
        "rtcBase": spec.rtc_base,
        "rtcClock": spec.rtc_clock,
        "networks": spec.networks.iter().map(nic).collect::<Value>(),
        "disks": disks.chain(spec.cdroms.iter().map(cdrom)).collect::<Value>(),
        "shares": unless_empty(Vec::from_iter(spec.shares.iter().map(|it| json!({
            "name": it.name,
            "path": it.path.to_string_lossy(),
            "readOnly": it.read_only.then_some(true),
        })))),
        "devices": unless_empty(spec.devices.clone()),
        "display": display,
        "extraArgs": (!spec.extra_args.is_empty()).then_some(&spec.extra_args),
    })
}

fn nic(nic: &Nic) -> Value {
    let (kind, mut link) = match &nic.link {
        Link::Tap { bridge, mtu } => ("tap", json!({"bridge": bridge, "mtu": mtu})),
        Link::Pod {} => ("pod", json!({})),
        Link::User {
            net,
            forwards,
            restrict,
            guest_address,
        } => (
            "user",
            json!({
                "net": net,
                "forwards": forwards,
                "restrict": restrict.then_some(true),
                "guestAddress": guest_address,
            }),
        ),
    };
    link["device"] = json!(nic.device);
    link["mac"] = json!(nic.mac);
    json!({"name": nic.name, "bootindex": nic.bootindex, kind: link})
}

fn disk(disk: &Disk) -> Value {
    let kind = match disk.kind {
        DiskKind::File => "file",
        DiskKind::HostDevice | DiskKind::Claim(_) => "hostDevice",
    };
    let source = disk.source.as_ref();
    json!({
        "name": disk.name,
        kind: disk.path.to_string_lossy(),
        "format": disk.format,
        "bus": (!disk.bus.is_virtio()).then_some(disk.bus),
        "readOnly": disk.read_only.then_some(true),
        "sectorSize": (disk.sector_size != Default::default()).then_some(disk.sector_size),
        "bootindex": disk.bootindex,
        "size": disk.size.map(|size| size.to_string()),
        "source": source.map(|source| source.location.expose()),
        "sha256": source.map(|source| &source.sha256),
        "sha512": source.map(|source| &source.sha512),
    })
}

fn cdrom(cdrom: &Cdrom) -> Value {
    let image = cdrom.image.as_ref().map(Location::expose);
    json!({"cdrom": {"image": image.unwrap_or_default()}, "bootindex": cdrom.bootindex})
}

impl Files {
    /// Returns the name by which the manifest refers to the file.
    fn hide(&mut self, name: &'static str, content: &[u8]) -> &'static str {
        self.secret.insert(name.into(), ByteString(content.into()));
        name
    }

    fn hide_text(&mut self, name: &'static str, text: &Secret) -> &'static str {
        self.hide(name, text.expose().as_bytes())
    }

    fn display(&mut self, display: &Display) -> Value {
        json!({
            "outputs": display.outputs,
            "loggedInUser": display.logged_in_user,
            "spice": display.spice.as_ref().map(|spice| self.spice(spice)),
            "vnc": display.vnc.as_ref().map(|vnc| json!({
                "port": vnc.port,
                "address": vnc.address,
                "passwordFile": vnc.password.as_ref().map(|it| self.hide_text("vnc-password", it)),
            })),
        })
    }

    fn spice(&mut self, spice: &Spice) -> Value {
        let password = spice.password.as_ref();
        if let Some(expiry) = password.and_then(|password| password.expiry.as_ref()) {
            self.hide("password-expiry", expiry.as_bytes());
        }
        let password = password.map(|password| password.secret.expose().as_bytes());
        json!({
            "port": spice.port,
            "address": spice.address,
            "passwordFile": password.map(|bytes| self.hide("display-password", bytes)),
            "tls": spice.tls.as_ref().map(|tls| json!({
                "certFile": self.hide_text("tls.crt", &tls.certificate),
                "keyFile": self.hide_text("tls.key", &tls.key),
                "caFile": self.hide_text("ca.crt", &tls.authority),
            })),
            "streamingVideo": spice.streaming_video,
            "usbRedirects": spice.usb_redirects,
        })
    }

    fn cloud_init(&mut self, data: &CloudInit, spec: &VmSpec) -> Value {
        let meta_data = json!(data.meta_data);
        let is_default = meta_data == json!({"local-hostname": spec.name});
        let meta_data = (!is_default).then(|| meta_data.to_string());
        let network = data.network_config.as_ref().map(Secret::expose);
        json!({
            "userDataFile": self.hide("user-data", data.user_data.expose()),
            "metaDataFile": meta_data.map(|text| self.hide("meta-data", text.as_bytes())),
            "networkConfigFile": network.map(|bytes| self.hide("network-config", bytes)),
        })
    }
}
