//! How the guest talks to the runner: the serial port, the panic signal, and the agents' ports.

use super::context::Context;
use super::device::{Device, Setting};
use super::part::{Channel, Part};

pub(super) const BUS: &str = "virtio-serial";
pub const GUEST_AGENT: &str = "guest-agent";
pub const VMOP_AGENT: &str = "vmop-agent";

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let user = cx.spec.display.logged_in_user.clone();
    let parallel = cx.revision().parallel_port.then(|| {
        Device::built_in("parallel")
            .backend([Part::new("chardev", "null").set("id", "parallel")])
            .guest([Part::device("isa-parallel").set("chardev", "parallel")])
    });
    let ports = [
        Device::built_in("serial")
            .backend([Part::socket("serial", Channel::Serial)])
            .guest([Part::device("isa-serial").set("chardev", "serial")]),
        Device::built_in("panic")
            // By default a panic would end QEMU with exit code 0.
            .backend([Part::of("action").set("panic", "none")])
            .guest(cx.revision().pvpanic.then(|| Part::device("pvpanic"))),
        Device::built_in(BUS).on_bus(cx, Part::device("virtio-serial-pci").set("id", "ports")),
        Device::built_in(GUEST_AGENT)
            .backend([Part::socket(GUEST_AGENT, Channel::GuestAgent)])
            .guest([port(1, GUEST_AGENT, "org.qemu.guest_agent.0")]),
        Device::built_in(VMOP_AGENT)
            .backend([Part::socket(VMOP_AGENT, Channel::VmopAgent)])
            .guest([port(2, VMOP_AGENT, "org.jdrupes.vmop_agent.0")])
            .live(Some(Setting::LoggedInUser(user))),
    ];
    ports.into_iter().chain(parallel).collect()
}

/// The port has the id of its character device.
pub(super) fn port(number: u32, id: &str, name: &str) -> Part {
    Part::device("virtserialport")
        .set("id", id)
        .set("bus", "ports.0")
        .set("nr", number)
        .set("chardev", id)
        .set("name", name)
}
