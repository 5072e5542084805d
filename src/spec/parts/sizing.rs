//! CPUs and RAM.

use crate::spec::fields::{Field, Kind, field};
use crate::spec::limits;
use crate::spec::model::{Cpus, Ram, Topology};
use crate::spec::quantity::Bytes;
use crate::spec::reader::{Entry, Section};
use crate::spec::values::qemu_model;

const COUNT: Kind = Kind::Int(1, limits::CPUS);
const FACTOR: Kind = Kind::Int(0, limits::CPUS);

/// The API server fills this in by itself, so it may stand beside a topology without being meant.
const FILLED_IN_MAXIMUM: u32 = 4;

pub const MAXIMUM_CPUS: Field =
    field("maximumCpus", COUNT).about("The most CPUs that the VM can have without a restart.");
pub const CURRENT_CPUS: Field = field("currentCpus", COUNT)
    .about("The CPUs that the VM has now; followed live. Above maximumCpus, it raises that.");
pub const MAXIMUM_RAM: Field = field("maximumRam", Kind::Quantity)
    .about("The most RAM that the VM can have without a restart. 1G is 10^9 bytes, 1Gi is 2^30.");

pub const FIELDS: &[Field] = &[
    field("cpuModel", Kind::Text)
        .about("QEMU's -cpu value, which may carry properties.")
        .or("host"),
    field("currentRam", Kind::Quantity)
        .about("The RAM that the guest has now; followed live. The default is the maximum."),
];

pub const TOPOLOGY: &[Field] = &[
    field("sockets", FACTOR)
        .about("0 leaves it to QEMU.")
        .or("0")
        .also(&["cpuSockets"]),
    field("diesPerSocket", FACTOR)
        .about("0 leaves it to QEMU.")
        .or("0"),
    field("coresPerDie", FACTOR)
        .about("0 leaves it to QEMU.")
        .or("0")
        .also(&["coresPerSocket"]),
    field("threadsPerCore", FACTOR)
        .about("0 leaves it to QEMU.")
        .or("0")
        .also(&["threadsPerSocket"]),
];

pub fn topology(section: &Section<'_>) -> Option<Topology> {
    let factors = ["sockets", "diesPerSocket", "coresPerDie", "threadsPerCore"]
        .map(|name| section.get(name).int());
    let [sockets, dies, cores, threads] = factors;
    let topology = Topology {
        sockets: sockets?,
        dies: dies?,
        cores: cores?,
        threads: threads?,
    };
    let product = product(topology);
    if i64::from(product) > limits::CPUS {
        let limit = limits::CPUS;
        let message = format!("the topology has {product} CPUs: the limit is {limit}");
        return section.entry.refuse(message);
    }
    warn_of_gaps(topology, &section.entry);
    (factors != [Some(0); 4]).then_some(topology)
}

/// From the outermost in. A level that is left to QEMU counts as 1.
fn levels(topology: Topology) -> [u32; 4] {
    [
        topology.sockets,
        topology.dies,
        topology.cores,
        topology.threads,
    ]
    .map(|count| count.max(1))
}

fn warn_of_gaps(topology: Topology, entry: &Entry<'_>) {
    let most = limits::PLAIN_APIC_ID;
    if highest_apic_id(topology) > most && i64::from(product(topology)) <= most + 1 {
        entry.warn(
            "this topology has gaps in its CPU ids, which so pass 254: that needs hardware \
             revision 2 and KVM; else use powers of two for dies, cores and threads",
        );
    }
}

/// Each level has its own bits in the id.
fn highest_apic_id(topology: Topology) -> i64 {
    levels(topology).into_iter().fold(0, |id, count| {
        id * i64::from(count.next_power_of_two()) + i64::from(count - 1)
    })
}

fn product(topology: Topology) -> u32 {
    levels(topology).into_iter().fold(1, u32::saturating_mul)
}

/// What QEMU makes of a topology to reach `maximum`, if it can. It never fills in dies.
fn filled(mut topology: Topology, maximum: u32) -> Option<Topology> {
    let product = product(topology);
    let in_qemus_order = [
        &mut topology.cores,
        &mut topology.sockets,
        &mut topology.threads,
    ];
    *in_qemus_order.into_iter().find(|count| **count == 0)? = maximum / product;
    maximum.is_multiple_of(product).then_some(topology)
}

impl Cpus {
    pub fn needs_x2apic(&self) -> bool {
        let whole = (self.topology).map(|it| filled(it, self.maximum).unwrap_or(it));
        whole.map_or(i64::from(self.maximum) - 1, highest_apic_id) > limits::PLAIN_APIC_ID
    }

    pub fn maximum_follows_from_topology(&self) -> bool {
        self.topology.map(product) == Some(self.maximum)
    }
}

pub fn cpus(vm: &Section<'_>, topology: Option<Topology>) -> Cpus {
    let (maximum_entry, current_entry) = (vm.get("maximumCpus"), vm.get("currentCpus"));
    let maximum = maximum_entry.int().unwrap_or(1);
    let asked = current_entry.int().unwrap_or(1);
    let maximum = match topology {
        Some(topology) => maximum_with(topology, &maximum_entry, &current_entry),
        None if current_entry.is_written() => maximum.max(asked),
        None => maximum,
    };
    Cpus {
        model: vm.get("cpuModel").parse(qemu_model).unwrap_or_default(),
        current: asked.min(maximum),
        maximum,
        topology,
        asked,
    }
}

fn maximum_with(topology: Topology, maximum_entry: &Entry<'_>, current_entry: &Entry<'_>) -> u32 {
    let written = |entry: &Entry<'_>| entry.int::<u32>().filter(|_| entry.is_written());
    let asked = written(maximum_entry).filter(|asked| *asked != FILLED_IN_MAXIMUM);
    let current = written(current_entry);
    let product = product(topology);
    let fits = |count: &u32| filled(topology, *count).is_some();
    let maximum = asked
        .into_iter()
        .chain(current)
        .filter(fits)
        .fold(product, u32::max);
    let remedy = |otherwise: &str| match fits(&product) {
        true => format!("use a multiple of {product}, from which QEMU fills the open level"),
        false => otherwise.to_owned(),
    };
    if let Some(asked) = asked.filter(|asked| *asked != maximum) {
        let is_raised = current == Some(maximum) && maximum > asked.max(product);
        if !is_raised && asked != product {
            maximum_entry.error(format!(
                "`maximumCpus` is {asked}, but `cpuTopology` multiplies to {product}; {}",
                remedy("remove one or make them agree")
            ));
        }
    }
    if let Some(current) = current.filter(|current| *current > maximum) {
        current_entry.error(format!(
            "{current} is more than the {maximum} CPUs of `cpuTopology`; {}",
            remedy("lower it or widen the topology")
        ));
    }
    if let Some(filled) = filled(topology, maximum).filter(|_| maximum > product) {
        let source = if asked == Some(maximum) {
            maximum_entry
        } else {
            current_entry
        };
        warn_of_gaps(filled, source);
    }
    maximum
}

/// `current` is `None` where `currentRam` is left out.
pub fn ram(vm: &Section<'_>) -> Ram {
    let (maximum_entry, current_entry) = (vm.get("maximumRam"), vm.get("currentRam"));
    let current = current_entry.parse(Bytes::parse_ram);
    let asked = maximum_entry.parse(Bytes::parse_ram);
    let exact = match asked {
        Some(asked) if maximum_entry.is_written() => asked,
        default => default.max(current).unwrap_or(Bytes(0)),
    };
    let maximum = Bytes(exact.0.next_multiple_of(Bytes::MIB));
    if let Some(current) = current.filter(|current| *current > maximum) {
        current_entry.warn(format!(
            "{current} is above `maximumRam`, so the VM starts with {maximum}"
        ));
    }
    Ram {
        // Who asks for all of it also gets what the rounding added.
        current: current.map(|current| if current >= exact { maximum } else { current }),
        maximum,
        minimum: None,
        asked: current,
        exact_maximum: exact,
    }
}

pub fn minimum_ram(entry: &Entry<'_>, maximum: Bytes) -> Option<Bytes> {
    let minimum = Bytes(
        entry
            .parse(Bytes::parse_ram)?
            .0
            .next_multiple_of(Bytes::MIB),
    );
    // A maximum of 0 has had its own error.
    if minimum > maximum && maximum.0 > 0 {
        return entry.refuse(format!(
            "{minimum} is above the `maximumRam` of {maximum}; lower it, or raise that"
        ));
    }
    Some(minimum)
}
