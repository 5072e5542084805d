//! The QMP events that the lifecycle has a use for.

use serde_json::Value;

use crate::lifecycle::{QemuEvent, SpiceClient};
use crate::machine::disk::FILTER_PREFIX;
use crate::spec::Bytes;

const SPICE_MAIN_CHANNEL: u64 = 1;

pub(super) fn decode(name: &str, data: &Value) -> Option<QemuEvent> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let client = || SpiceClient {
        host: text(&data["client"]["host"]),
        port: text(&data["client"]["port"]),
    };
    Some(match name {
        // A KVM failure is a bare STOP, too: only a query tells.
        "STOP" => QemuEvent::Stopped,
        "RESUME" => QemuEvent::Resumed,
        "SUSPEND" | "WAKEUP" => QemuEvent::RunStateChanged,
        "RESET" => QemuEvent::Reset {
            by_guest: data["guest"] == true,
        },
        "ACPI_DEVICE_OST" => QemuEvent::CpusChanged,
        "DEVICE_DELETED" => QemuEvent::DeviceDeleted(text(&data["device"])),
        "MEMORY_DEVICE_SIZE_CHANGE" => QemuEvent::PluggedRamChanged,
        "MIGRATION" => QemuEvent::StreamChanged,
        "BALLOON_CHANGE" => QemuEvent::BalloonChanged(Bytes(data["actual"].as_u64()?)),
        "BLOCK_IO_ERROR" => QemuEvent::IoError {
            node: text(&data["node-name"]).replace(FILTER_PREFIX, ""),
            pauses: data["action"] == "stop",
            no_space: data["nospace"] == true,
            why: text(&data["reason"]),
        },
        "BLOCK_IMAGE_CORRUPTED" => QemuEvent::ImageCorrupted {
            node: text(&data["node-name"]),
            why: text(&data["msg"]),
        },
        "DEVICE_TRAY_MOVED" => QemuEvent::TrayMoved {
            id: text(&data["id"]),
            open: data["tray-open"] == true,
        },
        "VSERPORT_CHANGE" => QemuEvent::Port {
            id: text(&data["id"]),
            open: data["open"] == true,
        },
        "SPICE_INITIALIZED" if data["client"]["channel-type"] == SPICE_MAIN_CHANNEL => {
            QemuEvent::SpiceConnected(client())
        }
        "SPICE_DISCONNECTED" => QemuEvent::SpiceDisconnected(client()),
        "GUEST_PANICKED" | "GUEST_CRASHLOADED" => QemuEvent::Panicked,
        "WATCHDOG" => QemuEvent::WatchdogExpired(text(&data["action"])),
        "SHUTDOWN" => QemuEvent::ShuttingDown {
            by_guest: data["guest"] == true,
            reason: text(&data["reason"]),
        },
        _ => return None,
    })
}
