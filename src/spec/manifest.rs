//! The manifest: VM-Operator's `VirtualMachine`, in its 2023 and 2026 forms, with our additions.

use std::net::Ipv4Addr;

use super::fields::{Field, Kind, Shape, field};
use super::model::{Display, VmSpec};
use super::parts::{
    devices, display, kernel, logging, machine, network, pod, shares, sizing, storage, template,
    vnc,
};
use super::reader::{Entry, Section};

pub const API_VERSION: &str = "vmoperator.jdrupes.org/v1";
pub const KIND: &str = "VirtualMachine";

const fn for_manager(name: &'static str) -> Field {
    field(name, Kind::Ignored).about("Read only by VM-Operator's manager.")
}

pub const ROOT: Shape = Shape::new(&[&[
    field("apiVersion", Kind::Choice(&[API_VERSION]))
        .about("VM-Operator's API group and version.")
        .required(),
    field("kind", Kind::Choice(&[KIND]))
        .about("The kind of object.")
        .required(),
    field("metadata", Kind::Map(&METADATA))
        .about("Kubernetes metadata; any further key is accepted.")
        .required(),
    field("spec", Kind::Map(&SPEC))
        .about("The VM and what surrounds it.")
        .required(),
    field("status", Kind::Ignored).about("Written by Kubernetes; ignored."),
    field("$schema", Kind::Ignored).about("Tells an editor where this schema is."),
]]);

const METADATA: Shape = Shape::new(&[&[machine::NAME], pod::METADATA]).open();

const SPEC: Shape = Shape::new(&[
    &[field("vm", Kind::Map(&VM)).about("The machine.").required()],
    machine::BESIDE_VM,
    pod::BESIDE_VM,
    &[
        devices::RESOURCE_CLAIMS,
        field("nodeName", Kind::Text).about("Another spelling of vm.host."),
        field("runnerTemplate", Kind::Map(&RUNNER_TEMPLATE)).about("A file with further settings."),
        field("loggingProperties", Kind::Verbatim)
            .about("A java.util.logging configuration, which gives the log level."),
        for_manager("permissions"),
        for_manager("pools"),
        for_manager("loadBalancerService"),
    ],
]);

const RUNNER_TEMPLATE: Shape = Shape::new(&[&[
    field("source", Kind::Text)
        .about("A plain YAML file with additions to vm. FreeMarker is not rendered."),
    field("update", Kind::Bool)
        .about("If false, the Java runner would have kept its saved template.")
        .or("true"),
]]);

const VM: Shape = Shape::new(&[
    &[
        sizing::MAXIMUM_CPUS.or("4"),
        sizing::CURRENT_CPUS.or("2"),
        field("cpuTopology", Kind::Map(&Shape::new(&[sizing::TOPOLOGY])))
            .about("The layout of the CPUs, whose product is the maximum."),
        sizing::MAXIMUM_RAM.or("1G"),
    ],
    sizing::FIELDS,
    machine::FIELDS,
    &[
        network::NETWORKS,
        storage::DISKS,
        shares::SHARES,
        devices::DEVICES,
        field("display", Kind::Map(&DISPLAY))
            .about("The monitors, SPICE and VNC. Without it, the VM has no remote display."),
        field("displays", Kind::List(&Kind::Map(&DISPLAY), 16))
            .about("The older form of display: a list, with one SPICE display at most."),
        field("machineUuid", Kind::Text)
            .about("The default is made at the first start and kept in the data directory."),
        field("host", Kind::Text)
            .about("The node for `vmrunner manifest`. On another machine, `run` warns."),
        machine::ACCELERATOR,
        for_manager("state"),
    ],
    machine::ADDITIONS,
]);

const DISPLAY: Shape = Shape::new(&[
    display::FIELDS,
    &[
        field("spice", Kind::Map(&SPICE)).about("A SPICE server, with sound and USB redirection."),
        field("vnc", Kind::Map(&vnc::SHAPE)).about("A VNC server."),
    ],
]);

const SPICE: Shape = Shape::new(&[
    display::SPICE,
    display::SPICE_ADDITIONS,
    &[
        for_manager("generateSecret"),
        for_manager("server"),
        for_manager("proxyUrl"),
    ],
]);

pub fn read(root: &Section<'_>) -> VmSpec {
    root.get("apiVersion").text();
    root.get("kind").text();
    let metadata = root.section("metadata");
    let outer = root.section("spec");
    let vm = outer.section("vm");

    let (name, uuid) = (metadata.get("name"), vm.get("machineUuid"));
    let topology = sizing::topology(&vm.section("cpuTopology"));
    let (display, spice_section) = read_display(&vm);
    let mut spec = machine::read(&name, &uuid, &outer, &vm, topology, display);
    spec.ram.current.get_or_insert(spec.ram.maximum);
    spec.host = host(&vm.get("host"), &outer.get("nodeName"));
    spec.networks = network::read_list(&vm.get("networks"));
    storage::read_list(&vm.get("disks"), &mut spec);
    spec.shares = shares::read_list(&vm.get("shares"));
    spec.devices = devices::read_list(&vm.get("devices"));
    spec.log_level = outer
        .get("loggingProperties")
        .verbatim()
        .and_then(logging::level);
    spec.pod = pod::read(&metadata, &outer);

    let runner_template = outer.section("runnerTemplate");
    spec.keeps_saved_template = !runner_template.get("update").flag();
    template::apply(&runner_template.get("source"), &mut spec);

    if let Some(spice) = &mut spec.display.spice {
        if spice.password.is_none() {
            spice.address.get_or_insert(Ipv4Addr::LOCALHOST.into());
        }
        display::check_listener(spice, &spice_section);
    }
    machine::check_device_counts(&spec, &vm.entry);
    kernel::check(&spec, &vm.entry);
    devices::check(&spec, &vm);
    spec
}

/// Also gives the section of `spice`.
fn read_display<'a>(vm: &Section<'a>) -> (Display, Section<'a>) {
    let single = vm.get("display");
    let mut entries = vm.get("displays").items();
    if single.is_written() || entries.is_empty() {
        entries.push(single.clone());
    }
    let mut sections: Vec<_> = entries.into_iter().map(Section::open).collect();
    let has_spice = |section: &Section<'_>| section.get("spice").is_present();
    sections.sort_by_key(|section| !has_spice(section));
    let mut sections = sections.into_iter();
    let chosen = sections.next().unwrap_or_else(|| Section::open(single));
    for other in sections {
        let first = &chosen.entry.path;
        if has_spice(&other) {
            other.entry.error(format!(
                "QEMU has one SPICE server, and {first} is one already; \
                 for more monitors, set `outputs`"
            ));
        } else if other.get("vnc").is_present()
            || display::FIELDS
                .iter()
                .any(|field| other.get(field.name).is_written())
        {
            other.entry.error(format!(
                "the VM has one display; move these settings to {first}"
            ));
        }
    }
    let section = chosen.section("spice");
    let spice = has_spice(&chosen).then(|| {
        let mut spice = display::spice(&section);
        display::apply_ticket(&mut spice, &section.get("ticket"));
        spice
    });
    let display = Display {
        vnc: (chosen.get("vnc").is_present()).then(|| vnc::read(&chosen.section("vnc"))),
        ..display::read(&chosen, spice, &chosen.entry.path)
    };
    (display, section)
}

fn host(host: &Entry<'_>, node_name: &Entry<'_>) -> Option<String> {
    match (host.string(), node_name.string()) {
        (Some(first), Some(second)) if first != second => node_name.refuse(format!(
            "names another machine than {}; keep one",
            host.path
        )),
        (first, second) => first.or(second),
    }
}
