//! What holds for a whole run, and what the devices are made to fit.

use serde::Serialize;
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::drives::Drives;
use super::ram_sizes::Bounds;
use super::record::Record;
use crate::spec::{AcceleratorChoice, Bytes, Firmware, Location, Topology, VmName, VmSpec};

/// Each field has its name under a manifest's `spec.vm`, by which a change of it is reported.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Board {
    pub machine_uuid: Option<Uuid>,
    pub host: Option<String>,
    pub accelerator: AcceleratorChoice,
    pub hyperv: bool,
    pub machine_type: Option<String>,
    pub hardware_revision: u32,
    pub iommu: bool,
    pub firmware: Firmware,
    pub boot_menu: bool,
    pub cpu_model: String,
    pub cpu_topology: Option<Topology>,
    pub maximum_cpus: u32,
    pub maximum_ram: Bytes,
    pub minimum_ram: Option<Bytes>,
    pub rtc_base: String,
    pub rtc_clock: String,
    pub extra_args: Vec<String>,
    #[serde(skip)]
    pub name: VmName,
    /// The CPUs and discs that the machine starts with. Later changes to these are live.
    #[serde(skip)]
    pub first_cpus: u32,
    #[serde(skip)]
    pub first_discs: Vec<Option<Location>>,
    /// Follows the spec's list of CD drives through its edits.
    #[serde(skip)]
    pub(super) drives: Drives,
    /// One for each root port.
    #[serde(skip)]
    pub(super) io_windows: Vec<bool>,
    #[serde(skip)]
    pub(super) needs_x2apic: bool,
    #[serde(skip)]
    pub(super) has_vfio: bool,
    #[serde(skip)]
    pub(super) has_shares: bool,
    #[serde(skip)]
    pub(super) exact_maximum_ram: Bytes,
    #[serde(skip)]
    pub(super) maximum_cpus_follows_from_topology: bool,
    /// What the spec says of the runner and its pod. No device depends on it.
    #[serde(skip)]
    surroundings: Value,
}

impl Board {
    pub(super) fn new(spec: &VmSpec, record: &Record) -> Self {
        let pod = &spec.pod;
        Self {
            machine_uuid: spec.machine_uuid,
            host: spec.host.clone(),
            accelerator: spec.accelerator,
            hyperv: spec.hyperv,
            machine_type: spec.machine_type.clone(),
            hardware_revision: record.revision_after(spec.hardware_revision).number,
            iommu: spec.iommu.unwrap_or(record.revision().plain_iommu),
            firmware: spec.firmware,
            boot_menu: spec.boot_menu,
            cpu_model: spec.cpus.model.clone(),
            cpu_topology: spec.cpus.topology,
            maximum_cpus: spec.cpus.maximum,
            maximum_ram: spec.ram.maximum,
            minimum_ram: spec.ram.minimum,
            rtc_base: spec.rtc_base.clone(),
            rtc_clock: spec.rtc_clock.clone(),
            extra_args: spec.extra_args.clone(),
            name: spec.name.clone(),
            first_cpus: spec.cpus.current,
            first_discs: spec.cdroms.iter().map(|cd| cd.image.clone()).collect(),
            drives: Drives::new(&spec.cdroms),
            io_windows: Vec::new(),
            needs_x2apic: spec.cpus.needs_x2apic(),
            has_vfio: spec.has_vfio(),
            has_shares: !spec.shares.is_empty(),
            exact_maximum_ram: spec.ram.exact_maximum,
            maximum_cpus_follows_from_topology: spec.cpus.maximum_follows_from_topology(),
            surroundings: json!({
                "metadata.name": spec.name,
                "metadata.namespace": [spec.cluster, pod.namespace],
                "spec.loggingProperties": spec.log_level,
                "spec.runnerTemplate.update": spec.keeps_saved_template,
                "spec.image": [pod.image, pod.pull_policy],
                "spec.nodeSelector": pod.node_selector,
                "spec.affinity": pod.affinity,
                "spec.resources": pod.resources,
                "spec.tolerations": pod.tolerations,
                "spec.priorityClassName": pod.priority_class,
                "spec.imagePullSecrets": pod.pull_secrets,
                "spec.resourceClaims": pod.resource_claims,
                // A manifest has no place for these two. A path need not be text.
                "dataDir": format!("{:?}", spec.directories.data),
                "runtimeDir": format!("{:?}", spec.directories.runtime),
            }),
        }
    }

    pub fn ram_bounds(&self) -> Bounds {
        Bounds::new(self.minimum_ram, self.maximum_ram, self.has_vfio)
    }

    /// By their paths in a manifest.
    pub(super) fn fields(&self) -> Map<String, Value> {
        let entries = |value: &Value| value.as_object().cloned().unwrap_or_default();
        let own = entries(&json!(self)).into_iter();
        let own = own.map(|(key, value)| (format!("spec.vm.{key}"), value));
        own.chain(entries(&self.surroundings)).collect()
    }
}
