//! Prometheus metrics, collected for each request.
//!
//! The text format is written here: prometheus-client writes only OpenMetrics, whose counters
//! `promtool check metrics` rejects.

use std::collections::BTreeSet;
use std::fmt::Write;

use crate::api::status::{State, Status};
use crate::api::{AilmentKind, DeviceStatus, Handle, Question, Usage};

/// Name, help, and QEMU's key.
type Source = (&'static str, &'static str, &'static str);

#[rustfmt::skip]
const DISK: [Source; 5] = [
    ("disk_read_bytes_total", "Bytes that the guest has read.", "rd_bytes"),
    ("disk_written_bytes_total", "Bytes that the guest has written.", "wr_bytes"),
    ("disk_reads_total", "Read requests of the guest.", "rd_operations"),
    ("disk_writes_total", "Write requests of the guest.", "wr_operations"),
    ("disk_flushes_total", "Flush requests of the guest.", "flush_operations"),
];
#[rustfmt::skip]
const GUEST_MEMORY: [Source; 3] = [
    ("guest_memory_total_bytes", "Memory that the guest says it has.", "stat-total-memory"),
    ("guest_memory_available_bytes", "Memory that it could hand out.", "stat-available-memory"),
    ("guest_memory_free_bytes", "Memory that it uses for nothing.", "stat-free-memory"),
];

#[derive(Default)]
struct Page(String);

impl Page {
    /// A name that ends in `_total` is a counter's. A metric without samples is left out.
    fn add(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, u64)>) {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        for (index, (labels, value)) in samples.into_iter().enumerate() {
            if index == 0 {
                let _ = writeln!(
                    self.0,
                    "# HELP vmrunner_{name} {help}\n# TYPE vmrunner_{name} {kind}"
                );
            }
            let _ = match labels.as_str() {
                "" => writeln!(self.0, "vmrunner_{name} {value}"),
                _ => writeln!(self.0, "vmrunner_{name}{{{labels}}} {value}"),
            };
        }
    }

    fn single(&mut self, name: &str, help: &str, value: impl Into<Option<u64>>) {
        self.add(name, help, value.into().map(|value| (String::new(), value)));
    }
}

fn label(key: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"");
    format!("{key}=\"{}\"", value.replace('\n', r"\n"))
}

pub(super) async fn collect(vm: &Handle) -> String {
    let mut page = Page::default();
    vm.examine().await;
    add_status(&mut page, &vm.status());
    let usage = vm.ask(Question::Usage).await.unwrap_or_default();
    let usage = serde_json::from_value(usage).unwrap_or_default();
    add_usage(&mut page, &usage);
    page.0
}

fn add_status(page: &mut Page, status: &Status) {
    let about = [
        label("name", &status.name),
        label("version", &status.runner_version),
        label("accelerator", &status.accelerator),
    ];
    page.add("info", "What this runner runs.", [(about.join(","), 1)]);
    let states = [
        State::Starting,
        State::Running,
        State::Paused,
        State::Stopping,
    ];
    let states = states.map(|it| (label("state", it.name()), u64::from(it == status.state)));
    page.add("state", "1 for the state that the VM is in.", states);
    let (cpus, ram, guest) = (&status.cpus, &status.ram, &status.guest);
    let waiting = status.restart_required.len() as u64;
    #[rustfmt::skip]
    let singles = [
        ("start_time_seconds", "When the runner started, since the epoch.", status.start_time),
        ("qemu_responsive", "0 while QEMU does not answer.", status.responsive.into()),
        ("cpus_current", "CPUs that QEMU reports.", cpus.current),
        ("cpus_desired", "CPUs that are wanted.", cpus.desired),
        ("cpus_maximum", "CPUs that this run can have.", cpus.maximum),
        ("ram_current_bytes", "RAM that QEMU reports.", ram.current),
        ("ram_desired_bytes", "RAM that is wanted.", ram.desired),
        ("ram_maximum_bytes", "RAM that this run can have.", ram.maximum),
        ("spec_error", "1 while the spec file is invalid.", status.spec_error.is_some().into()),
        ("spec_errors_total", "Edits of the spec that were refused.", status.specs_refused),
        ("restart_required", "Changes that wait for a restart.", waiting),
        ("pending_changes", "Live changes that are under way.", status.pending.len() as u64),
        ("guest_agent_connected", "1 while the guest agent answers.", guest.booted.into()),
        ("guest_panics_total", "Panics of the guest's kernel.", guest.panics),
        ("guest_watchdog_expiries_total", "Expiries of the guest's watchdog.", guest.watchdog_expiries),
        ("guest_resets_total", "Resets of the guest, whoever caused them.", guest.resets),
        ("failed_moves_total", "Saves and hand-overs that have failed.", status.failed_moves),
        ("warnings", "Warnings in the status.", status.warnings.len() as u64),
    ];
    for (name, help, value) in singles {
        page.single(name, help, value);
    }
    let ailments = AilmentKind::ALL.map(|kind| {
        let count = status.ailments.iter().filter(|it| it.kind == kind).count();
        (label("kind", &kind.name()), count as u64)
    });
    page.add("ailments", "What is wrong with the running VM.", ailments);
    add_devices(page, &status.devices);
    if let Some(job) = status.job.as_ref().map(|it| &it.progress) {
        let sample = |bytes| (label("kind", &job.kind), bytes);
        let (done, total) = (Some(sample(job.done)), job.total.map(sample));
        page.add("job_done_bytes", "How far the job under way is.", done);
        page.add("job_size_bytes", "How far it has to go in all.", total);
    }
}

fn add_devices(page: &mut Page, devices: &[DeviceStatus]) {
    let which = |it: &DeviceStatus| [label("kind", &it.kind), label("device", &it.name)].join(",");
    type Measure = fn(&DeviceStatus) -> Option<u64>;
    #[rustfmt::skip]
    let measures: [(_, _, Measure); 4] = [
        ("device_wanted", "1 while the spec has this NIC or disk.", |it| Some(it.wanted.into())),
        ("device_present", "1 while QEMU has it.", |it| Some(it.present.into())),
        ("device_size_bytes", "The size that a disk has.", |it| it.size),
        ("device_desired_size_bytes", "The size that is wanted.", |it| it.desired_size),
    ];
    // Two can have one name while the second waits for the first to go.
    let mut seen = BTreeSet::new();
    let devices: Vec<_> = devices.iter().filter(|it| seen.insert(which(it))).collect();
    for (name, help, measure) in measures {
        page.add(
            name,
            help,
            devices
                .iter()
                .filter_map(|it| Some((which(it), measure(it)?))),
        );
    }
    let state = |it: &&DeviceStatus| {
        (
            format!("{},{}", which(it), label("state", &it.state.name())),
            1,
        )
    };
    page.add(
        "device_state",
        "1 for the state that it is in.",
        devices.iter().map(state),
    );
}

fn add_usage(page: &mut Page, usage: &Usage) {
    for (name, help, key) in DISK {
        let disks = usage.disks.iter();
        let samples =
            disks.filter_map(|(disk, stats)| Some((label("disk", disk), stats[key].as_u64()?)));
        page.add(name, help, samples);
    }
    for (name, help, key) in GUEST_MEMORY {
        let value = usage.memory[key].as_u64();
        page.single(name, help, value.filter(|value| *value != u64::MAX));
    }
    let taps = usage.taps.iter();
    page.add(
        "network_transmit_bytes_total",
        "Bytes that the guest has sent on a tap.",
        (taps.clone()).map(|(nic, sent, _)| (label("network", nic), *sent)),
    );
    page.add(
        "network_receive_bytes_total",
        "Bytes that the guest has received on a tap.",
        taps.map(|(nic, _, received)| (label("network", nic), *received)),
    );
}
