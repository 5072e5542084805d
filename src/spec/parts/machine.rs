//! Firmware, clock and the other settings of the machine as a whole.

use uuid::Uuid;

use crate::spec::fields::{Field, Kind, field};
use crate::spec::limits;
use crate::spec::model::{
    AcceleratorChoice, Directories, Display, Firmware, OnTermination, PodWishes, Topology, VmSpec,
};
use crate::spec::parts::{cloud_init, kernel, sizing};
use crate::spec::reader::{Entry, Section};
use crate::spec::values::{VmName, is_word};

pub const NAME: Field = field("name", Kind::Pattern(r"^([^/]*[^/.][^/]*|\.{3,})$"))
    .about("The VM's name, which also names its directories.")
    .required();

pub const ACCELERATOR: Field = field("accelerator", Kind::Choice(&["auto", "kvm", "tcg"]))
    .about("auto takes KVM where it is usable, else TCG. kvm fails rather than fall back.")
    .or("auto");

const RTC_BASE: &str = "utc";
const RTC_CLOCK: &str = "rt";

pub const FIELDS: &[Field] = &[
    field(
        "firmware",
        Kind::Choice(&["bios", "uefi", "uefi-4m", "secure", "secure-4m"]),
    )
    .about("The firmware. The secure ones enforce Secure Boot.")
    .or("uefi"),
    field("useTpm", Kind::Bool)
        .about("Gives the VM a TPM 2.0.")
        .or("false"),
    field("bootMenu", Kind::Bool)
        .about("Has the firmware offer its boot menu.")
        .or("false"),
    field("powerdownTimeout", Kind::Int(0, i32::MAX as i64))
        .about(
            "Seconds that the guest gets to power off before it is stopped by force; \
             followed live.",
        )
        .or("900"),
    field("rtcBase", Kind::Text)
        .about(
            "The clock's start: utc, localtime (for Windows), or a time such as \
         2030-01-31T12:00:00.",
        )
        .or(RTC_BASE),
    field("rtcClock", Kind::Choice(&["rt", "host", "vm"]))
        .about(
            "What drives the clock: the host's monotonic time, its wall clock, or the VM's run \
         time.",
        )
        .or(RTC_CLOCK),
];

/// With [`ACCELERATOR`], what a template may set as well.
pub const ADDITIONS: &[Field] = &[
    field("hyperv", Kind::Bool)
        .about("Hyper-V enlightenments for Windows guests, under KVM.")
        .or("false"),
    field("machineType", Kind::Text)
        .about("Overrides the recorded machine type, as in pc-q35-7.2."),
    field("hardwareRevision", Kind::Int(0, limits::HARDWARE_REVISION))
        .about("Moves the VM up to this revision of the virtual hardware at its next start."),
    field("iommu", Kind::Bool)
        .about("An IOMMU that the guest sees. The default is on before hardware revision 2."),
    field("minimumRam", Kind::Quantity)
        .about("The RAM that the guest boots with. The rest is plugged by virtio-mem."),
    field(
        "onTermination",
        Kind::Choice(&["powerdown", "save", "handover"]),
    )
    .about("What SIGTERM means for the guest; followed live.")
    .or("powerdown"),
    kernel::KERNEL,
    field("watchdog", Kind::Choice(&["reset", "poweroff", "none"]))
        .about("Gives the VM a watchdog, and says what happens when the guest stops feeding it."),
    field("extraArgs", Kind::List(&Kind::Verbatim, limits::EXTRA_ARGS))
        .about("Appended to QEMU's arguments, one item each."),
];

/// What stands beside `vm` in both formats.
pub const BESIDE_VM: &[Field] = &[
    field("guestShutdownStops", Kind::Bool)
        .about("Under VM-Operator, a guest that powers itself off stays off; followed live.")
        .or("false"),
    field("resetCounter", Kind::Int(i64::MIN, i64::MAX))
        .about("Raising it resets the running VM.")
        .or("0"),
    field("cloudInit", Kind::Map(&cloud_init::SHAPE))
        .about("Gives the guest a seed disk for cloud-init."),
];

/// What the formats write alike. The VM has no devices yet.
pub fn read(
    name: &Entry<'_>,
    uuid: &Entry<'_>,
    outer: &Section<'_>,
    vm: &Section<'_>,
    topology: Option<Topology>,
    display: Display,
) -> VmSpec {
    let name = name.parse(VmName::parse).unwrap_or_else(VmName::stand_in);
    let no_uuid = "is not a UUID; make one with `uuidgen`, or leave it out";
    let mut spec = VmSpec {
        machine_uuid: uuid.convert(|text| Uuid::parse_str(text).ok(), no_uuid),
        host: None,
        accelerator: AcceleratorChoice::Auto,
        hyperv: false,
        machine_type: None,
        hardware_revision: None,
        iommu: None,
        firmware: vm.get("firmware").variant().unwrap_or(Firmware::Uefi),
        use_tpm: vm.get("useTpm").flag(),
        boot_menu: vm.get("bootMenu").flag(),
        kernel: None,
        watchdog: None,
        powerdown_timeout: vm.get("powerdownTimeout").int().unwrap_or(0),
        has_powerdown_timeout: vm.get("powerdownTimeout").is_written(),
        on_termination: OnTermination::Powerdown,
        cpus: sizing::cpus(vm, topology),
        ram: sizing::ram(vm),
        rtc_base: rtc_base(&vm.get("rtcBase")).unwrap_or_else(|| RTC_BASE.into()),
        rtc_clock: vm.get("rtcClock").text().unwrap_or(RTC_CLOCK).into(),
        networks: Vec::new(),
        disks: Vec::new(),
        cdroms: Vec::new(),
        shares: Vec::new(),
        devices: Vec::new(),
        display,
        cloud_init: cloud_init::read(&outer.get("cloudInit"), &name),
        extra_args: Vec::new(),
        reset_counter: outer.get("resetCounter").int().unwrap_or(0),
        has_reset_counter: outer.get("resetCounter").is_written(),
        guest_shutdown_stops: outer.get("guestShutdownStops").flag(),
        cluster: None,
        directories: Directories::default(),
        log_level: None,
        keeps_saved_template: false,
        pod: PodWishes::default(),
        name,
    };
    apply_additions(&mut spec, vm);
    spec
}

/// Changes only what is written.
pub fn apply_additions(spec: &mut VmSpec, vm: &Section<'_>) {
    let accelerator = vm.get("accelerator");
    if accelerator.is_written() {
        spec.accelerator = accelerator.variant().unwrap_or(spec.accelerator);
    }
    let way = vm.get("onTermination");
    if way.is_written() {
        spec.on_termination = way.variant().unwrap_or(spec.on_termination);
    }
    let hyperv = vm.get("hyperv");
    if hyperv.is_written() {
        spec.hyperv = hyperv.flag();
    }
    spec.machine_type = machine_type(&vm.get("machineType")).or(spec.machine_type.take());
    spec.hardware_revision = vm.get("hardwareRevision").int().or(spec.hardware_revision);
    let iommu = vm.get("iommu");
    spec.iommu = iommu.is_written().then(|| iommu.flag()).or(spec.iommu);
    let minimum = sizing::minimum_ram(&vm.get("minimumRam"), spec.ram.maximum);
    spec.ram.minimum = minimum.or(spec.ram.minimum);
    spec.kernel = kernel::read(vm.get("kernel")).or(spec.kernel.take());
    spec.watchdog = vm.get("watchdog").variant().or(spec.watchdog);
    let arguments = vm.get("extraArgs").items();
    spec.extra_args
        .extend(arguments.iter().filter_map(argument));
}

/// The limits that hold for all devices together.
pub fn check_device_counts(spec: &VmSpec, vm: &Entry<'_>) {
    let (nics, disks) = (spec.networks.len(), spec.disks.len());
    let of_host = spec.shares.len() + spec.devices.iter().filter(|it| it.usb().is_none()).count();
    let slots = nics + disks + of_host + usize::from(spec.cloud_init.is_some());
    if slots > limits::PCI_SLOTS {
        let seed = spec
            .cloud_init
            .as_ref()
            .map_or("", |_| " and the cloud-init seed");
        let others = match of_host {
            0 => String::new(),
            count => format!(", {count} shares or devices"),
        };
        vm.error(format!(
            "{nics} NICs{others} and {disks} disks{seed} need {slots} PCI slots: the limit is {}",
            limits::PCI_SLOTS
        ));
    }
    if spec.cdroms.len() > limits::CDROMS {
        let (count, limit) = (spec.cdroms.len(), limits::CDROMS);
        vm.error(format!(
            "{count} CD drives are too many: the limit is {limit}"
        ));
    }
}

fn argument(entry: &Entry<'_>) -> Option<String> {
    if !entry.is_written() {
        return entry.refuse("the argument is missing; write \"\" for an empty one");
    }
    match entry.verbatim()? {
        text if text.contains('\0') => entry.refuse("holds a NUL, which no argument can"),
        text => Some(text.to_owned()),
    }
}

fn machine_type(entry: &Entry<'_>) -> Option<String> {
    let is_q35 = |text: &str| {
        let name = text.to_ascii_lowercase();
        let version = name.strip_prefix("pc-q35-").unwrap_or_default();
        name == "q35" || !version.is_empty() && is_word(version)
    };
    let problem = "is not a q35 machine; use `q35` or a version such as `pc-q35-7.2`";
    Some(entry.string_if(is_q35, problem)?.to_ascii_lowercase())
}

fn rtc_base(entry: &Entry<'_>) -> Option<String> {
    let parser = |text: &str| match text.to_ascii_lowercase() {
        lower if lower == "utc" || lower == "localtime" => Some(lower),
        _ => is_time(text).then(|| text.to_owned()),
    };
    let problem = "is not `utc`, `localtime` or a time such as 2030-01-31T12:00:00";
    entry.convert(parser, problem)
}

fn is_time(text: &str) -> bool {
    let (date, time) = text.split_once('T').unwrap_or((text, "00:00:00"));
    let numbers = |part: &str, separator: char| -> Option<Vec<u16>> {
        let is_digits = |n: &&str| n.bytes().all(|byte| byte.is_ascii_digit());
        let number = |n: &str| Some(n).filter(is_digits)?.parse().ok();
        part.split(separator).map(number).collect()
    };
    matches!(
        numbers(date, '-').as_deref(),
        Some([1970..=9999, 1..=12, 1..=31])
    ) && matches!(
        numbers(time, ':').as_deref(),
        Some([0..=23, 0..=59, 0..=59])
    )
}
