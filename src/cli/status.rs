//! `vmrunner status`

use clap::Args;

use super::output::{self, aside, time_span};
use super::target::Target;
use crate::api::status::{GuestStatus, Level, Started, Status};
use crate::api::{DeviceState, DeviceStatus, Failure};
use crate::control::protocol::Request;
use crate::spec::Bytes;

#[derive(Args)]
pub struct StatusArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

pub fn status(args: &StatusArgs) -> Result<(), Failure> {
    let runner = args.target.find()?;
    if args.json {
        // As it came, with any keys that this release does not know.
        return output::print_json(&runner.ask::<serde_json::Value>(&Request::Status)?);
    }
    let rows = rows(&runner.ask(&Request::Status)?, output::epoch_seconds());
    output::print(&output::table(&rows))
}

/// Whatever does not apply is left out.
fn rows(status: &Status, now: u64) -> Vec<[String; 2]> {
    let mut rows = Vec::new();
    let mut add = |label: &str, text: &str| {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        let lines = labels.zip(text.lines());
        rows.extend(lines.map(|(label, line)| [label.to_owned(), line.to_owned()]));
    };
    add("Name", &status.name);
    add("State", &state(status, now));
    let origin = match status.started {
        Started::Resumed => Some("since it was resumed"),
        Started::TakenOver => Some("since it was taken over"),
        _ => None,
    };
    add(
        "Uptime",
        &(time_span(now.saturating_sub(status.start_time)) + &aside(origin)),
    );
    if !status.machine_type.is_empty() {
        let (machine, accelerator) = (&status.machine_type, &status.accelerator);
        add("Machine", &format!("{machine} with {accelerator}"));
    }
    add("UUID", &status.uuid);
    add("CPUs", &level(&status.cpus, |count| count.to_string()));
    add("RAM", &level(&status.ram, output::ram));
    if let Some(spice) = &status.spice {
        let client = spice.client.as_ref().map(|at| format!("{at} is connected"));
        add("Display", &(spice.url() + &aside(client)));
    }
    if let Some(vnc) = &status.vnc {
        add("Display", &vnc.url());
    }
    for device in &status.devices {
        let label = if device.kind == "disk" {
            "Disk"
        } else {
            "Network"
        };
        add(label, &self::device(device));
    }
    for forward in &status.forwards {
        add("Forward", &forward.to_string());
    }
    for cdrom in &status.cdroms {
        let image = cdrom.image.as_deref().unwrap_or("empty");
        let pending = cdrom.pending.as_ref().map(|why| format!("pending: {why}"));
        let desired = (cdrom.desired.as_ref())
            .filter(|_| cdrom.desired != cdrom.image)
            .map(|image| format!("{image} was taken out"));
        add("CD", &(image.to_owned() + &aside(pending.or(desired))));
    }
    let guest = &status.guest;
    add("Guest", system(guest));
    if guest.resets > 0 {
        add("Resets", &guest.resets.to_string());
    }
    add("Addresses", &guest.addresses.join(", "));
    add("Logged in", guest.logged_in_user.as_deref().unwrap_or(""));
    add("Spec", &output::short_path(&status.config));
    add("Last move", status.move_error.as_deref().unwrap_or(""));
    add("Spec error", status.spec_error.as_deref().unwrap_or(""));
    add("Needs restart", &status.restart_required.join(", "));
    for warning in &status.warnings {
        add("Warning", warning);
    }
    rows
}

fn device(device: &DeviceStatus) -> String {
    let size = device.size.map(|size| Bytes(size).to_string());
    let place = device.address.as_ref().map(|it| format!("at {it}"));
    let facts = [Some(device.name.clone()), size, device.mac.clone(), place];
    let facts = Vec::from_iter(facts.into_iter().flatten()).join(", ");
    // A failure stands among the warnings.
    let reason = device
        .reason
        .as_ref()
        .filter(|_| device.state != DeviceState::Failed);
    match device.state {
        DeviceState::Attached => facts,
        state => format!("{facts}; {}{}", state.name(), aside(reason)),
    }
}

fn state(status: &Status, now: u64) -> String {
    let left = |deadline: u64| format!(", forced in {}", time_span(deadline.saturating_sub(now)));
    let left = status
        .stop_deadline
        .filter(|_| !status.forced_off)
        .map(left);
    let (name, reason) = (status.state.name(), aside(status.state_reason.as_ref()));
    format!("{name}{reason}{}", left.unwrap_or_default())
}

fn system(guest: &GuestStatus) -> &str {
    if !guest.booted {
        return "no agent answers";
    }
    let field = |key: &str| guest.osinfo.as_ref()?[key].as_str();
    (field("pretty-name").or(field("name"))).unwrap_or("its agent answers")
}

pub fn level(level: &Level, show: fn(u64) -> String) -> String {
    let unmet = level
        .reason
        .as_ref()
        .map(|reason| format!("; wanted {}: {reason}", show(level.desired)));
    format!(
        "{} of {}{}",
        show(level.current),
        show(level.maximum),
        unmet.unwrap_or_default()
    )
}
