//! Devices of the host in the guest, and the pod's claims for them.

use std::collections::BTreeMap;

use crate::spec::fields::{Field, Kind, Shape, field};
use crate::spec::limits;
use crate::spec::model::VmSpec;
use crate::spec::of_host::{Claim, ClaimSource, HostDevice, HostDeviceKind, UsbId, Vfio};
use crate::spec::reader::{Entry, Section};

const CLAIM: Shape = Shape::new(&[&[
    field("name", Kind::Text)
        .about("One of the pod's resourceClaims.")
        .required(),
    field("request", Kind::Text).about("One of that claim's requests. The default is all of them."),
]]);

const ITEM: Shape = Shape::new(&[&[
    field("pci", Kind::Text)
        .about("The address of a device that is bound to vfio-pci, such as 0000:03:00.0."),
    field("mdev", Kind::Text).about("The UUID of a mediated device."),
    field("usb", Kind::Text).about("The vendor and product of a USB device, such as 046d:c52b."),
    field("claim", Kind::Map(&CLAIM))
        .about("The PCI or mediated devices that Kubernetes has allocated to the pod."),
]])
.one_of(&["pci", "mdev", "usb", "claim"]);

pub const DEVICES: Field = field("devices", Kind::List(&Kind::Map(&ITEM), limits::PCI_SLOTS))
    .about("Devices of the host for the guest, each one of pci, mdev, usb and claim.");

const POD_CLAIM: Shape = Shape::new(&[&[
    field("name", Kind::Text)
        .about("What vm.devices calls it.")
        .required(),
    field("resourceClaimName", Kind::Text).about("A ResourceClaim in the pod's namespace."),
    field("resourceClaimTemplateName", Kind::Text)
        .about("A ResourceClaimTemplate, from which each pod gets a claim of its own."),
]])
.one_of(&["resourceClaimName", "resourceClaimTemplateName"]);

pub const RESOURCE_CLAIMS: Field = field(
    "resourceClaims",
    Kind::List(&Kind::Map(&POD_CLAIM), limits::PCI_SLOTS),
)
.about("Where the claims of vm.devices come from, as in a pod.");

pub fn read_list(list: &Entry<'_>) -> Vec<HostDevice> {
    let items = list.items().into_iter();
    items.map(Section::open).filter_map(device).collect()
}

fn device(item: Section<'_>) -> Option<HostDevice> {
    let (kind, entry) = item.choice()?;
    let field = entry.path.clone();
    let vfio = |parser: fn(&str) -> Option<Vfio>, problem| {
        let device = entry.convert(parser, problem)?;
        entry.claim("the", &device);
        Some(HostDeviceKind::Vfio(device))
    };
    let kind = match kind {
        "pci" => vfio(
            Vfio::pci,
            "is not a PCI address such as 0000:03:00.0; `lspci -D` lists them",
        )?,
        "mdev" => vfio(Vfio::mdev, "is not a UUID; `mdevctl list` shows them")?,
        "usb" => HostDeviceKind::Usb(entry.convert(
            UsbId::parse,
            "is not a vendor and a product such as 046d:c52b; `lsusb` lists them",
        )?),
        _ => HostDeviceKind::Claim(claim(entry)?),
    };
    Some(HostDevice { kind, field })
}

fn claim(entry: Entry<'_>) -> Option<Claim> {
    if !entry.is_written() {
        return entry.refuse("needs a `name`");
    }
    let section = Section::open(entry);
    let claim = Claim {
        request: label(&section.get("request")),
        name: label(&section.get("name"))?,
    };
    section.entry.claim("the claim", &claim);
    Some(claim)
}

fn is_label(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    !text.is_empty() && text.chars().all(is_plain) && text.trim_matches('-') == text
}

/// These two become part of a path and of a URL.
fn label(entry: &Entry<'_>) -> Option<String> {
    let problem =
        "is not a name in a pod: use up to 63 lower-case letters, digits and inner dashes";
    entry.string_if(|it| it.len() <= 63 && is_label(it), problem)
}

fn object_name(entry: &Entry<'_>) -> Option<String> {
    let problem = "is not a name in Kubernetes: use lower-case letters, digits, `-` and `.`";
    entry.string_if(|it| it.split('.').all(is_label), problem)
}

pub fn read_resource_claims(list: &Entry<'_>) -> BTreeMap<String, ClaimSource> {
    let read = |item: Section<'_>| {
        let (kind, entry) = item.choice()?;
        let source = match kind {
            "resourceClaimName" => ClaimSource::Named(object_name(&entry)?),
            _ => ClaimSource::Template(object_name(&entry)?),
        };
        let name = label(&item.get("name"))?;
        item.get("name").claim("the claim name", &name);
        Some((name, source))
    };
    let items = list.items().into_iter();
    items.map(Section::open).filter_map(read).collect()
}

/// What concerns the devices and the rest of the machine.
pub fn check(spec: &VmSpec, vm: &Section<'_>) {
    let usb = spec.devices.iter().filter_map(HostDevice::usb).count();
    let redirects = spec.display.spice.as_ref().map_or(0, |it| it.usb_redirects);
    let limit = limits::USB_REDIRECTS;
    if usb > 0 && i64::try_from(usb).map_or(true, |it| it + i64::from(redirects) > limit) {
        vm.get("devices").error(format!(
            "{usb} USB devices and SPICE's {redirects} usbRedirects are too many: the limit is \
             {limit} together"
        ));
    }
    let claims = || spec.devices.iter().filter_map(HostDevice::claim);
    let is_whole = |name: &str| claims().any(|it| it.name == name && it.request.is_none());
    if let Some(part) = claims().find(|it| it.request.is_some() && is_whole(&it.name)) {
        vm.get("devices").error(format!(
            "the claim `{}` is named both whole and as `{part}`; keep one of the two",
            part.name
        ));
    }
    let least = spec.ram.minimum.unwrap_or(spec.ram.exact_maximum);
    if spec.has_vfio() && spec.ram.current.is_some_and(|it| it < least) {
        vm.get("currentRam").warn(format!(
            "the guest keeps {least}, as a PCI device of the host keeps the balloon from freeing \
             anything; a lower minimumRam lets it have less"
        ));
    }
}
