//! Gives each disk, CD image and share a volume, and points the spec at it.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Volume};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields::label_from;
use super::findings::Findings;
use super::mobility::SAVE_VOLUME;
use super::options::Options;
use crate::spec::{Bytes, Disk, DiskKind, Location, OnTermination, Share, VmSpec};

pub const DATA_VOLUME: &str = "/var/lib/vmrunner";
const DISK_VOLUMES: &str = "/disks";
const SHARES: &str = "/shares";
const USB: &str = "/dev/bus/usb";
/// What is at `/x` on the node is at `/node/x` in the pod.
const NODE: &str = "/node";

const SHARED: &str = "ReadWriteMany";

const GIB: u64 = 1 << 30;
/// The data is under 1 MiB, but XFS refuses to format less than 300 MiB.
const DATA_SIZE: Bytes = Bytes(GIB);
const UNKNOWN_DISK_SIZE: Bytes = Bytes(10 * GIB);
/// A download lies beside the disk while it is converted.
const LARGEST_EXPECTED_DOWNLOAD: u64 = 4 * GIB;

#[derive(Default)]
pub struct Storage {
    pub claims: Vec<Value>,
    pub node_volumes: Vec<Value>,
    pub shared_volumes: Vec<Value>,
    pub mounts: Vec<Value>,
    pub devices: Vec<Value>,
    /// Only a privileged container may open these.
    pub uses_node_devices: bool,
}

pub fn relocate(spec: &mut VmSpec, options: &Options, findings: &mut Findings) -> Storage {
    let mut storage = Storage::default();
    storage.add_file_system("data", DATA_VOLUME.as_ref(), DATA_SIZE, options);
    if spec.on_termination != OnTermination::Powerdown {
        storage.add_file_system("saved", SAVE_VOLUME.as_ref(), room_for_state(spec), options);
    }
    for disk in &mut spec.disks {
        let added = match disk.kind.clone() {
            DiskKind::HostDevice => {
                disk.path = storage.add_node_path(&disk.path, disk.read_only);
                Ok(())
            }
            DiskKind::File => storage.add_image_file(disk, options, findings),
            DiskKind::Claim(template) => {
                storage.add_block_claim(disk, &template, options, findings)
            }
        };
        if let Err(problem) = added {
            findings.errors.push(format!("{}: {problem}", disk.field));
        }
    }
    for cdrom in &mut spec.cdroms {
        if let Some(Location::Path(path)) = &mut cdrom.image {
            findings.warnings.push(format!(
                "{}: {} must exist on the node; a URL would work on any",
                cdrom.field,
                path.display()
            ));
            *path = storage.add_node_path(path, true);
        }
    }
    if let Some(kernel) = &mut spec.kernel {
        for (field, path) in kernel.files() {
            let text = format!("{field}: {} must exist on the node", path.display());
            findings.warnings.push(text);
        }
        for path in [&mut kernel.path].into_iter().chain(&mut kernel.initrd) {
            *path = storage.add_node_path(path, true);
        }
    }
    for share in &mut spec.shares {
        if let Err(problem) = storage.add_share(share) {
            findings
                .errors
                .push(format!("{}.volume: {problem}", share.field));
        }
    }
    if spec.devices.iter().any(|it| it.usb().is_some()) {
        // The container's own /dev would not get the node of a device that comes later.
        storage.add_node_volume(USB.as_ref(), USB.as_ref(), "Directory", false);
    }
    let has_devices = spec.devices.iter().any(|it| it.claim().is_none());
    storage.uses_node_devices |= has_devices;
    let pod = &spec.pod;
    let placed = spec.host.is_some() || !pod.node_selector.is_empty() || pod.affinity.is_some();
    if options.live_migration && !storage.node_volumes.is_empty() {
        findings.warnings.push(
            "the VM uses paths of its node, so it can move only to a node that has the same storage \
             there"
                .into(),
        );
    } else if !placed && (has_devices || !storage.node_volumes.is_empty()) {
        findings.warnings.push(
            "the VM uses paths of its node, but may be started on any node; set spec.vm.host"
                .into(),
        );
    }
    storage
}

impl Storage {
    fn add_file_system(&mut self, name: &str, at: &Path, size: Bytes, options: &Options) {
        let claim = json!({"spec": {"resources": {"requests": {"storage": size.to_string()}}}});
        self.add_claim(name, claim, "Filesystem", options);
        self.mounts.push(mount(name, at, false));
    }

    fn add_claim(&mut self, name: &str, mut claim: Value, mode: &str, options: &Options) {
        let (labels, annotations) = (
            &claim["metadata"]["labels"],
            &claim["metadata"]["annotations"],
        );
        claim["metadata"] = json!({"name": name, "labels": labels, "annotations": annotations});
        claim["apiVersion"] = "v1".into();
        claim["kind"] = "PersistentVolumeClaim".into();
        let spec = &mut claim["spec"];
        spec["volumeMode"] = mode.into();
        if spec["accessModes"].is_null() {
            spec["accessModes"] = match options.live_migration {
                true => json!([SHARED]),
                false => json!(["ReadWriteOnce"]),
            };
        }
        if spec["storageClassName"].is_null() {
            spec["storageClassName"] = json!(options.storage_class);
        }
        self.claims.push(claim);
    }

    fn claim_name(&self, identity: &str) -> Result<String, String> {
        let name = label_from(&format!("disk-{identity}"), 63);
        let taken = |claim: &Value| claim["metadata"]["name"] == name;
        if self.claims.iter().any(taken) {
            return Err(format!(
                "two disks would share the claim `{name}`; give each a `name` of its own"
            ));
        }
        Ok(name)
    }

    fn add_image_file(
        &mut self,
        disk: &mut Disk,
        options: &Options,
        findings: &mut Findings,
    ) -> Result<(), String> {
        if let Some(Location::Path(path)) = disk.source.as_ref().map(|source| &source.location) {
            return Err(format!(
                "its source {} is a file on this machine, which a pod cannot read; serve it over \
                 http(s) and name that URL",
                path.display()
            ));
        }
        let stem = disk.path.file_stem().unwrap_or_default().to_string_lossy();
        let name = self.claim_name(disk.name.as_deref().unwrap_or(&stem))?;
        let folder = Path::new(DISK_VOLUMES).join(&name);
        let in_pod = folder.join(disk.path.file_name().unwrap_or_default());
        if disk.source.is_none() {
            let until_then = match disk.size {
                Some(_) => "the VM gets an empty disk",
                None => "the VM cannot start until the image is there",
            };
            findings.warnings.push(format!(
                "{}: nothing is copied from this machine to {}, so {until_then}; a `source` URL \
                 would fill it",
                disk.field,
                in_pod.display()
            ));
        }
        if disk.size.is_none() {
            findings.warnings.push(format!(
                "{}: without a `size`, its claim has room for {UNKNOWN_DISK_SIZE}",
                disk.field
            ));
        }
        self.add_file_system(&name, &folder, room_for(disk), options);
        disk.path = in_pod;
        Ok(())
    }

    fn add_block_claim(
        &mut self,
        disk: &Disk,
        template: &Value,
        options: &Options,
        findings: &mut Findings,
    ) -> Result<(), String> {
        let claim = PersistentVolumeClaim::deserialize(template)
            .map_err(|error| format!("this is not a claim: {error}"))?;
        let modes = claim.spec.as_ref().and_then(|it| it.access_modes.as_ref());
        if options.live_migration && modes.is_some_and(|it| !it.contains(&SHARED.to_owned())) {
            return Err(format!(
                "two pods use it during a move, so its `accessModes` must have {SHARED}"
            ));
        }
        let device = disk.path.to_string_lossy();
        let identity = disk.name.as_deref().or(claim.metadata.name.as_deref());
        let name = self.claim_name(identity.unwrap_or(device.trim_start_matches("/dev/disk-")))?;
        if identity.is_none() {
            let rank = name.trim_start_matches("disk-");
            findings.warnings.push(format!(
                "{}: its claim is named by its place, so removing or moving a disk can give it \
                 another's data; `name: \"{rank}\"` pins this claim",
                disk.field
            ));
        }
        self.add_claim(&name, json!(claim), "Block", options);
        self.devices
            .push(json!({"name": name, "devicePath": device}));
        Ok(())
    }

    fn add_node_path(&mut self, path: &Path, read_only: bool) -> PathBuf {
        let in_pod = Path::new(NODE).join(path.strip_prefix("/").unwrap_or(path));
        let is_there = |mount: &Value| mount["mountPath"].as_str().map(Path::new) == Some(&in_pod);
        if self.mounts.iter().any(is_there) {
            return in_pod;
        }
        let is_device = path.starts_with("/dev");
        self.uses_node_devices |= is_device;
        let kind = if is_device { "BlockDevice" } else { "File" };
        self.add_node_volume(path, &in_pod, kind, read_only);
        in_pod
    }

    /// Without its `kind`, a missing path would be created, as a folder.
    fn add_node_volume(&mut self, path: &Path, in_pod: &Path, kind: &str, read_only: bool) {
        let name = format!("node-{}", self.node_volumes.len());
        self.mounts.push(mount(&name, in_pod, read_only));
        let source = json!({"path": path.to_string_lossy(), "type": kind});
        self.node_volumes
            .push(json!({"name": name, "hostPath": source}));
    }

    fn add_share(&mut self, share: &mut Share) -> Result<(), String> {
        let in_pod = Path::new(SHARES).join(&share.name);
        let on_node = std::mem::replace(&mut share.path, in_pod.clone());
        let Some(mut source) = share.volume.take() else {
            self.add_node_volume(&on_node, &in_pod, "Directory", share.read_only);
            return Ok(());
        };
        let name = format!("share-{}", self.shared_volumes.len());
        source["name"] = json!(name);
        let volume = Volume::deserialize(&source).map_err(|error| error.to_string())?;
        if json!(volume).as_object().map(|it| it.len()) != Some(2) || json!(volume) != source {
            return Err(
                "this is not one source of a pod's volume, such as `configMap: {name: N}` \
                        or `persistentVolumeClaim: {claimName: N}`"
                    .into(),
            );
        }
        self.mounts.push(mount(&name, &in_pod, share.read_only));
        self.shared_volumes.push(source);
        Ok(())
    }
}

/// A full disk must fit, with the file system's and qcow2's own tables.
fn room_for(disk: &Disk) -> Bytes {
    let Bytes(size) = disk.size.unwrap_or(UNKNOWN_DISK_SIZE);
    let download = disk
        .source
        .as_ref()
        .map_or(0, |_| size.min(LARGEST_EXPECTED_DOWNLOAD));
    let total = size.saturating_add(size / 10).saturating_add(download);
    Bytes(total.div_ceil(GIB).saturating_mul(GIB))
}

/// All of the RAM must fit, with the devices' state and the file system's own tables.
fn room_for_state(spec: &VmSpec) -> Bytes {
    let Bytes(ram) = spec.ram.maximum;
    Bytes((ram + ram / 10 + GIB / 4).div_ceil(GIB) * GIB)
}

pub fn mount(name: &str, at: &Path, read_only: bool) -> Value {
    json!({"name": name, "mountPath": at.to_string_lossy(), "readOnly": read_only.then_some(true)})
}
