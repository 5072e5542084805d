//! What a spec says of the hardware, apart from its lists of devices.

use std::net::Ipv4Addr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::spec::{
    Bytes, CloudInit, Firmware, Kernel, Password, Secret, Spice, Topology, VmSpec, Watchdog, limits,
};

/// All that a 64-bit PC can address.
const LARGEST_RAM: u64 = 1 << 52;

/// Of letters, digits, `-_.` and the `others`.
pub(super) fn is_word(text: &str, others: &str) -> bool {
    text.chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c) || others.contains(c))
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Hardware {
    machine_uuid: Option<Uuid>,
    machine_type: Option<String>,
    hyperv: bool,
    iommu: Option<bool>,
    firmware: Firmware,
    use_tpm: bool,
    boot_menu: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kernel: Option<Kernel>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watchdog: Option<Watchdog>,
    cpu_model: String,
    cpu_topology: Option<Topology>,
    maximum_cpus: u32,
    pub maximum_ram: Bytes,
    exact_maximum_ram: Bytes,
    minimum_ram: Option<Bytes>,
    rtc_base: String,
    rtc_clock: String,
    pub extra_args: Vec<String>,
    outputs: u32,
    /// `None` without SPICE.
    usb_redirects: Option<u32>,
    seed: Option<Seed>,
}

/// The two files are in base64.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Seed {
    meta_data: Map<String, Value>,
    user_data: String,
    network_config: Option<String>,
}

impl std::fmt::Debug for Seed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Seed").finish_non_exhaustive()
    }
}

impl Hardware {
    pub fn of(spec: &VmSpec) -> Self {
        let encode = |file: &Secret<Vec<u8>>| BASE64_STANDARD.encode(file.expose());
        Self {
            machine_uuid: spec.machine_uuid,
            machine_type: spec.machine_type.clone(),
            hyperv: spec.hyperv,
            iommu: spec.iommu,
            firmware: spec.firmware,
            use_tpm: spec.use_tpm,
            boot_menu: spec.boot_menu,
            kernel: spec.kernel.clone(),
            watchdog: spec.watchdog,
            cpu_model: spec.cpus.model.clone(),
            cpu_topology: spec.cpus.topology,
            maximum_cpus: spec.cpus.maximum,
            maximum_ram: spec.ram.maximum,
            exact_maximum_ram: spec.ram.exact_maximum,
            minimum_ram: spec.ram.minimum,
            rtc_base: spec.rtc_base.clone(),
            rtc_clock: spec.rtc_clock.clone(),
            extra_args: spec.extra_args.clone(),
            outputs: spec.display.outputs,
            usb_redirects: spec.display.spice.as_ref().map(|it| it.usb_redirects),
            seed: spec.cloud_init.as_ref().map(|it| Seed {
                meta_data: it.meta_data.clone(),
                user_data: encode(&it.user_data),
                network_config: it.network_config.as_ref().map(encode),
            }),
        }
    }

    /// Whether a spec can say all of this, and QEMU takes none of it for an option of its own.
    pub fn is_plausible(&self) -> bool {
        let cpus = 1..=limits::CPUS;
        let levels = self
            .cpu_topology
            .map(|it| [it.sockets, it.dies, it.cores, it.threads]);
        let places = levels
            .into_iter()
            .flatten()
            .try_fold(1, |product: u32, it| product.checked_mul(it.max(1)));
        let sizes = [
            Some(self.maximum_ram),
            Some(self.exact_maximum_ram),
            self.minimum_ram,
        ];
        is_word(&self.cpu_model, ",=+")
            && self.machine_type.iter().all(|it| is_word(it, ""))
            && cpus.contains(&self.maximum_cpus.into())
            && places.is_some_and(|it| cpus.contains(&it.into()))
            && sizes
                .iter()
                .flatten()
                .all(|it| (1..=self.maximum_ram.0.min(LARGEST_RAM)).contains(&it.0))
            && i64::from(self.outputs) <= limits::OUTPUTS
            && i64::from(self.usb_redirects.unwrap_or_default()) <= limits::USB_REDIRECTS
    }

    pub fn put_into(&self, spec: &mut VmSpec) {
        let decode = |text: &String| Secret::new(BASE64_STANDARD.decode(text).unwrap_or_default());
        let own = self.clone();
        spec.machine_uuid = own.machine_uuid;
        spec.machine_type = own.machine_type;
        spec.hardware_revision = None;
        spec.hyperv = own.hyperv;
        spec.iommu = own.iommu;
        spec.firmware = own.firmware;
        spec.use_tpm = own.use_tpm;
        spec.boot_menu = own.boot_menu;
        spec.kernel = own.kernel;
        spec.watchdog = own.watchdog;
        spec.cpus.model = own.cpu_model;
        spec.cpus.topology = own.cpu_topology;
        spec.cpus.maximum = own.maximum_cpus;
        spec.ram.maximum = own.maximum_ram;
        spec.ram.exact_maximum = own.exact_maximum_ram;
        spec.ram.minimum = own.minimum_ram;
        spec.rtc_base = own.rtc_base;
        spec.rtc_clock = own.rtc_clock;
        spec.extra_args = own.extra_args;
        spec.display.outputs = own.outputs;
        let server = spec.display.spice.take();
        spec.display.spice = own.usb_redirects.map(|usb_redirects| Spice {
            usb_redirects,
            ..server.unwrap_or_else(closed_server)
        });
        spec.cloud_init = own.seed.map(|it| CloudInit {
            user_data: decode(&it.user_data),
            network_config: it.network_config.as_ref().map(decode),
            meta_data: it.meta_data,
        });
    }
}

/// For a guest that has SPICE's devices, though the spec no longer has SPICE. It lets nobody in.
fn closed_server() -> Spice {
    Spice {
        port: 0,
        address: Some(Ipv4Addr::LOCALHOST.into()),
        password: Some(Password {
            secret: Secret::new(Uuid::new_v4().to_string()),
            expiry: Some("now".into()),
        }),
        password_field: "ticket",
        tls: None,
        streaming_video: None,
        usb_redirects: 0,
    }
}
