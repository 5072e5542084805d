//! The TPM, which swtpm provides.

use super::context::Context;
use super::device::Device;
use super::part::{Channel, Part};

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let emulator = Part::new("tpmdev", "emulator")
        .set("id", "tpm")
        .set("chardev", "swtpm");
    let tpm = Device::new("tpm", "spec.vm.useTpm")
        .backend([Part::socket("swtpm", Channel::Tpm), emulator])
        .guest([Part::device("tpm-tis").set("tpmdev", "tpm")]);
    cx.spec.use_tpm.then_some(tpm).into_iter().collect()
}
