//! Graphics, input, sound, SPICE and VNC.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use sha2::{Digest, Sha256};

use super::context::Context;
use super::device::{Device, Setting};
use super::part::{Descriptor, Part, Value};
use super::ports::port;
use crate::spec::{Secret, Spice, Vnc};

pub(super) const USB: &str = "usb";
pub const SPICE: &str = "spice";
pub const VNC: &str = "vnc";
const HOST_MEMORY_PER_OUTPUT_MIB: u32 = 256;
/// Twice what the distributions' ROMs need.
const ROM_SIZE: u32 = 128 << 10;

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let display = &cx.spec.display;
    let vga = Part::device("virtio-vga")
        .set("max_outputs", display.outputs)
        .set(
            "max_hostmem",
            format!("{}M", display.outputs * HOST_MEMORY_PER_OUTPUT_MIB),
        )
        .set_some("romsize", cx.revision().is_portable.then_some(ROM_SIZE));
    let mut graphics = Device::new("vga", &format!("{}.outputs", display.field))
        .backend([Part::new("display", "none")])
        .on_bus(cx, vga);
    graphics.backend.descriptors.push(Descriptor::Screenshot);
    let usb = Part::device("qemu-xhci")
        .set("id", USB)
        .set("p2", 15)
        .set("p3", 15);
    let sound = Part::device("ich9-intel-hda").set("id", "sound");
    let mut devices = vec![
        graphics,
        Device::built_in(USB)
            .on_bus(cx, usb)
            .guest([Part::device("usb-tablet").set("bus", "usb.0")]),
        Device::built_in("sound").on_bus(cx, sound),
    ];
    if let Some(spice) = &display.spice {
        let field = format!("{}.spice", display.field);
        devices.extend([server(cx, spice, &field), audio(&field)]);
        devices.extend((0..spice.usb_redirects).map(|index| usb_redirect(index, &field)));
    }
    let field = format!("{}.vnc", display.field);
    devices.extend(display.vnc.iter().map(|vnc| vnc_server(cx, vnc, &field)));
    if display.vnc.is_none() && !cx.host.extra_args.choose_display {
        // For `vmrunner view`. It listens nowhere.
        devices.push(Device::new(VNC, &field).backend([Part::new("vnc", "none")]));
    }
    devices
}

fn file(purpose: &'static str, text: &Secret) -> Value {
    Value::PathOf(Descriptor::Secret(purpose, text.clone()))
}

/// Tells a change without holding the secret.
fn fingerprint(text: &Secret) -> Vec<u8> {
    Sha256::digest(text.expose()).to_vec()
}

fn vnc_server(cx: &Context, vnc: &Vnc, field: &str) -> Device {
    const PASSWORD: &str = "vmr-vnc-password";
    let number = (cx.host.vnc_port.unwrap_or(vnc.port)).saturating_sub(Vnc::FIRST_PORT);
    let password = vnc.password.as_ref();
    let secret = password.map(|text| {
        let secret = Part::new("object", "secret").set("id", PASSWORD);
        secret.set("file", file("VNC's password", text))
    });
    let server = Part::new("vnc", &SocketAddr::new(vnc.address, number).to_string())
        .set_some("password-secret", password.map(|_| PASSWORD));
    Device::new(VNC, field)
        .wish("port", vnc.port)
        .wish("address", vnc.address)
        .wish("passwordFile", password.map(fingerprint))
        .backend(secret.into_iter().chain([server]))
}

fn server(cx: &Context, spice: &Spice, field: &str) -> Device {
    // SPICE resolves even a number only in a family that the host has an address of.
    let address = spice.address.map(|address| match address {
        IpAddr::V4(address) if cx.host.lacks_ipv4 => address.to_ipv6_mapped().to_string(),
        address => address.to_string(),
    });
    let is_open = spice.password.is_none();
    let number = u32::from(cx.host.spice_port.unwrap_or(spice.port));
    let listener = match &spice.tls {
        None => Part::of("spice").set("port", number),
        Some(tls) => Part::of("spice")
            .set("tls-port", number)
            .set(
                "x509-cert-file",
                file("SPICE's certificate", &tls.certificate),
            )
            .set("x509-key-file", file("SPICE's key", &tls.key))
            .set(
                "x509-cacert-file",
                file("SPICE's authority", &tls.authority),
            ),
    };
    // The password follows over QMP. Until then, ticketing lets nobody in.
    let server = listener
        .set_some("addr", address)
        .on_if("disable-ticketing", is_open)
        .set_some("streaming-video", spice.streaming_video.as_ref());
    let agent = Part::new("chardev", "spicevmc")
        .set("id", "spice-agent")
        .set("name", "vdagent");
    // The default address follows from the password, and is then no change of its own.
    let is_default = |address: &IpAddr| is_open && *address == Ipv4Addr::LOCALHOST;
    Device::new(SPICE, field)
        .wish("port", spice.port)
        .wish(
            "address",
            spice.address.filter(|address| !is_default(address)),
        )
        .wish(spice.password_field, (!is_open).then_some(true))
        .wish(
            "tls",
            spice.tls.as_ref().map(|it| fingerprint(&it.certificate)),
        )
        .wish("streamingVideo", &spice.streaming_video)
        .backend([server, agent])
        .guest([port(3, "spice-agent", "com.redhat.spice.0")])
        .live(spice.password.clone().map(Setting::Password))
}

fn audio(field: &str) -> Device {
    let codec = Part::device("hda-duplex")
        .set("bus", "sound.0")
        .set("audiodev", "audio");
    Device::new("audio", field)
        .backend([Part::new("audiodev", "spice").set("id", "audio")])
        .guest([codec])
}

fn usb_redirect(index: u32, field: &str) -> Device {
    let id = format!("usb-redirect{index}");
    Device::new(&id, &format!("{field}.usbRedirects"))
        .backend([Part::new("chardev", "spicevmc")
            .set("name", "usbredir")
            .set("id", &id)])
        .guest([Part::device("usb-redir")
            .set("bus", "usb.0")
            .set("chardev", &id)])
}
