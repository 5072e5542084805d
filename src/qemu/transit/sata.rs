//! Stops the SATA ports that the firmware has left running, in a guest that has an IOMMU and no
//! driver for them.
//!
//! Such a port points at memory that the IOMMU no longer lets it reach, and QEMU refuses to load it.
//! A driver that comes later begins by stopping it anyway.

use qapi::{Command, qmp};
use serde_json::{Value, json};

use super::stream::ask;
use crate::lifecycle::CallError;
use crate::qemu::qmp::Qmp;

const IOMMU_STATUS: u64 = 0xfed9_001c;
const TRANSLATES: u32 = 1 << 31;
const INTEL: u64 = 0x8086;
const ICH9_AHCI: u64 = 0x2922;
/// These are from the AHCI specification.
const HOST_CONTROL: u64 = 0x04;
const INTERRUPTS: u32 = 1 << 1;
const PORTS: u64 = 6;
const RUNS_OR_RECEIVES: u32 = 1 | 1 << 4;
/// The monitor cannot write to memory, but these two I/O ports reach every register.
const INDEX: u64 = 0x10;
const DATA: u64 = 0x14;

pub(super) async fn stop_orphaned_ports(qmp: &Qmp) -> Result<(), CallError> {
    if read(qmp, IOMMU_STATUS).await? & TRANSLATES == 0 {
        return Ok(());
    }
    let buses = ask(qmp, qmp::query_pci::NAME, json!({})).await?;
    for (io, registers) in controllers(&buses[0]["devices"]) {
        stop_ports(qmp, io, registers).await?;
    }
    Ok(())
}

async fn stop_ports(qmp: &Qmp, io: u64, registers: u64) -> Result<(), CallError> {
    // Firmware polls, and drivers take interrupts.
    if read(qmp, registers + HOST_CONTROL).await? & INTERRUPTS != 0 {
        return Ok(());
    }
    for command in (0..PORTS).map(|port| 0x118 + 0x80 * port) {
        let value = read(qmp, registers + command).await?;
        if value & RUNS_OR_RECEIVES != 0 {
            let stopped = value & !RUNS_OR_RECEIVES;
            qmp.human(&format!("o /w {:#x} {command:#x}", io + INDEX))
                .await?;
            qmp.human(&format!("o /w {:#x} {stopped:#x}", io + DATA))
                .await?;
        }
    }
    Ok(())
}

/// The I/O ports and the registers of each that is among these devices, or behind one.
fn controllers(devices: &Value) -> Vec<(u64, u64)> {
    let mut found = Vec::new();
    for device in devices.as_array().into_iter().flatten() {
        let address = |bar: u64| {
            let mut regions = device["regions"].as_array()?.iter();
            regions.find(|it| it["bar"] == bar)?["address"].as_u64()
        };
        if device["id"]["vendor"] == INTEL && device["id"]["device"] == ICH9_AHCI {
            found.extend(address(4).zip(address(5)));
        }
        found.extend(controllers(&device["pci_bridge"]["devices"]));
    }
    found
}

/// 0 where there is nothing.
async fn read(qmp: &Qmp, address: u64) -> Result<u32, CallError> {
    let reply = qmp.human(&format!("xp /1wx {address:#x}")).await?;
    let digits = reply.trim().rsplit("0x").next().unwrap_or_default();
    Ok(u32::from_str_radix(digits, 16).unwrap_or_default())
}
