//! The `"/Runner"` config that VM-Operator's manager mounts in a pod, and the files beside it.

use std::collections::HashSet;
use std::path::Path;

use super::fields::{Kind, Shape, field};
use super::limits;
use super::model::{
    Cluster, Directories, DiskFormat, DiskKind, Link, Nic, Spice, Topology, VmSpec,
};
use super::parts::{display, kernel, logging, machine, network, sizing, storage, template};
use super::quote::quote;
use super::reader::tolerance::Tolerance;
use super::reader::{Entry, Section};

pub const KEYS: [&str; 2] = ["/Runner", "_Runner"];

const NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

// No schema is printed for this format, so its own fields need no description.
pub const ROOT: Shape = Shape::new(&[&[field(KEYS[0], Kind::Map(&RUNNER)).also(&[KEYS[1]])]]);

const RUNNER: Shape = Shape::new(&[
    &[
        field("vm", Kind::Map(&VM)).required(),
        field("dataDir", Kind::Text),
        field("runtimeDir", Kind::Text),
        field("template", Kind::Text),
        field("updateTemplate", Kind::Bool).or("false"),
        field("namespace", Kind::Text),
        field("monitorSocket", Kind::Ignored),
        field("swtpmSocket", Kind::Ignored),
        field("firmwareRom", Kind::Ignored),
        field("firmwareVars", Kind::Ignored),
    ],
    machine::BESIDE_VM,
]);

const VM: Shape = Shape::new(&[
    &[
        machine::NAME,
        field("uuid", Kind::Text),
        sizing::MAXIMUM_CPUS.or("1"),
        sizing::CURRENT_CPUS.or("1"),
        sizing::MAXIMUM_RAM.or("1Gi"),
        field("accelerator", Kind::Choice(&["auto", "kvm", "tcg", "none"])).also(&["accelertor"]),
        field("network", Kind::List(&Kind::Map(&NIC), limits::PCI_SLOTS)),
        field(
            "drives",
            Kind::List(&Kind::Map(&DRIVE), storage::MOST_DRIVES),
        ),
        field("display", Kind::Map(&DISPLAY)),
    ],
    sizing::FIELDS,
    sizing::TOPOLOGY,
    machine::FIELDS,
    machine::ADDITIONS,
]);

const NIC: Shape = Shape::new(&[
    &[
        field("type", Kind::Text).or("tap"),
        network::NAME,
        storage::BOOTINDEX,
    ],
    network::CARD,
    network::TAP,
    network::USER,
]);

const DRIVE: Shape = Shape::new(&[
    &[
        field("type", Kind::Text).or("raw"),
        storage::FILE,
        field("device", Kind::Text),
        field("resource", Kind::Text),
    ],
    storage::SETTINGS,
])
.one_of(&["file", "device", "resource"]);

const DISPLAY: Shape = Shape::new(&[display::FIELDS, &[field("spice", Kind::Map(&SPICE))]]);
const SPICE: Shape = Shape::new(&[display::SPICE, display::SPICE_ADDITIONS]);

pub fn read(root: &Section<'_>) -> VmSpec {
    let runner = root.section(KEYS[0]);
    let vm = runner.section("vm");

    let (name, uuid) = (vm.get("name"), vm.get("uuid"));
    let display_section = vm.section("display");
    let spice_section = display_section.section("spice");
    let spice = has_listener(&spice_section).then(|| spice(&spice_section));
    let display = display::read(&display_section, spice, "spec.vm.display");
    let mut spec = machine::read(&name, &uuid, &runner, &vm, topology(&vm), display);
    spec.networks = nics(&vm.get("network"));
    for drive in vm.get("drives").items() {
        add_drive(&Section::open(drive), &mut spec);
    }
    spec.cluster = cluster(&runner.get("namespace"));
    spec.directories = Directories {
        data: runner.get("dataDir").file_path(),
        runtime: runner.get("runtimeDir").file_path(),
        data_in_home: true,
    };
    let properties = optional_text(&runner.entry, "logging.properties");
    spec.log_level = properties.as_deref().and_then(logging::level);
    spec.keeps_saved_template = !runner.get("updateTemplate").flag();
    template::apply(&runner.get("template"), &mut spec);

    for typo in vm
        .all("accelerator")
        .filter(|entry| entry.path.ends_with("accelertor"))
    {
        typo.warn("read as `accelerator`; mend the spelling");
    }
    if let Some(spice) = &spec.display.spice {
        display::check_listener(spice, &spice_section);
    }
    machine::check_device_counts(&spec, &vm.entry);
    kernel::check(&spec, &vm.entry);
    spec
}

/// The Java runner passes no topology for a VM of one CPU, so such a file must still start.
fn topology(vm: &Section<'_>) -> Option<Topology> {
    let topology = sizing::topology(vm)?;
    let maximum = vm.get("maximumCpus");
    if maximum.is_written() && maximum.int() == Some(1) && vm.get("currentCpus").int() == Some(1) {
        maximum.warn("is 1, so the CPU topology is not used");
        return None;
    }
    Some(topology)
}

fn nics(list: &Entry<'_>) -> Vec<Nic> {
    let items = match list.is_present() {
        true => list.items(),
        false => vec![list.item_of_defaults()],
    };
    let read = |item: Section<'_>| {
        let kind = known_type(&item, ["tap", "user"])?;
        let nic = network::nic(kind, &item, &item);
        let is_usable = match &nic.link {
            Link::Tap { bridge, .. } => !bridge.is_empty(),
            Link::Pod {} => true,
            Link::User { net, .. } => net.is_some() || !item.get("net").is_written(),
        };
        is_usable.then_some(nic)
    };
    let mut nics: Vec<_> = items
        .into_iter()
        .map(Section::open)
        .filter_map(read)
        .collect();
    // A MAC tells which NIC is which, so only the first keeps one that several have.
    let mut seen = HashSet::new();
    for nic in &mut nics {
        nic.mac = nic.mac.filter(|mac| seen.insert(mac.0));
    }
    nics
}

fn add_drive(drive: &Section<'_>, spec: &mut VmSpec) {
    match known_type(drive, ["raw", "ide-cd"]) {
        Some("ide-cd") => {
            let image = drive
                .get("file")
                .tolerating(Tolerance::Costs("the drive is empty"));
            spec.cdroms.push(storage::cdrom(drive, &image));
        }
        Some(_) => spec.disks.extend(drive.choice().map(|(key, place)| {
            let kind = match key {
                "file" => DiskKind::File,
                _ => DiskKind::HostDevice,
            };
            let mut disk = storage::disk(drive, &place, kind);
            // `type: raw` has always meant raw, whatever the file is called.
            if !drive.get("format").is_written() {
                disk.format = DiskFormat::Raw;
            }
            disk
        })),
        None => {}
    }
}

/// A device of a type that a newer manager knows is skipped.
fn known_type(item: &Section<'_>, known: [&'static str; 2]) -> Option<&'static str> {
    let entry = item.get("type");
    let text = entry.text()?;
    let found = known
        .into_iter()
        .find(|name| name.eq_ignore_ascii_case(text));
    if found.is_none() {
        let [first, second] = known;
        entry.warn(format!(
            "{} is neither `{first}` nor `{second}`, so the device is left out",
            quote(text)
        ));
    }
    found
}

/// QEMU starts with port 0, and then listens nowhere.
fn has_listener(spice: &Section<'_>) -> bool {
    let port = spice.get("port");
    let is_zero = port.is_scalar() && port.verbatim() == Some("0");
    if is_zero {
        port.warn("is 0, so the VM has no SPICE server; use 1 to 65535");
    }
    spice.entry.is_written() && !is_zero
}

fn spice(section: &Section<'_>) -> Spice {
    let mut spice = display::spice(section);
    if spice.password.is_none() {
        display::apply_secret(&mut spice, &section.entry);
    }
    let mut has_ticket = false;
    for ticket in section.all("ticket") {
        let text = ticket.verbatim();
        if let Some(mode) = text.filter(|text| display::STREAMING_MODES.contains(text)) {
            ticket.warn(
                "holds a `streamingVideo` value, as old managers wrote it, and is no password",
            );
            spice.streaming_video.get_or_insert_with(|| mode.to_owned());
        } else {
            if std::mem::replace(&mut has_ticket, true) {
                ticket.warn("duplicate key; keep one; the last counts");
            }
            display::apply_ticket(&mut spice, &ticket);
        }
    }
    spice
}

fn cluster(entry: &Entry<'_>) -> Option<Cluster> {
    let from_file = || Some(optional_text(entry, NAMESPACE_FILE)?.trim().to_owned());
    let namespace = match entry.is_written() {
        true => entry.string(),
        false => from_file().filter(|name| !name.is_empty()),
    }?;
    // It becomes part of a URL.
    let fits = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if namespace.len() > 63 || !namespace.chars().all(fits) {
        let problem = "cannot name a namespace; use lower-case letters, digits and `-`";
        return entry.refuse_value(&namespace, problem);
    }
    Some(Cluster { namespace })
}

/// A file that the VM can run without.
fn optional_text(entry: &Entry<'_>, path: impl AsRef<Path>) -> Option<String> {
    let path = entry.context().resolve(path);
    let bytes = entry
        .context()
        .read_if_present(&path)
        .unwrap_or_else(|error| {
            entry.warn(format!("going on without {}: {error}", path.display()));
            None
        })?;
    Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
