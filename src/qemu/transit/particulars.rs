//! What only QEMU knows of a machine. It loads a guest onto a lesser CPU without a word.

use std::collections::BTreeSet;
use std::path::PathBuf;

use qapi::{Command, qmp};
use serde_json::{Value, json};

use super::stream::{self, ask};
use crate::lifecycle::{CallError, CpuSlot};
use crate::machine::carried::Particulars;
use crate::qemu::qmp::{Qmp, decode};

/// No CPU has it and no program uses it. QEMU 7.2 emulates it, and 10 does not.
const NEVER_BUILT: &str = "pcommit";
const KNOWN_STATES: [&str; 5] = ["running", "paused", "prelaunch", "debug", "io-error"];

pub(super) async fn inspect(qmp: &Qmp) -> Result<Particulars, CallError> {
    let status = ask(qmp, qmp::query_status::NAME, json!({})).await?;
    let state = status["status"].as_str().unwrap_or_default();
    let about = stream::about(qmp).await?;
    // A try that fails resumes the guest, which a migration over raw QMP may have copied.
    if !KNOWN_STATES.contains(&state) || !stream::is_over(&about) {
        let text = format!("it is in state `{state}`, or is busy with a migration of its own");
        return Err(CallError::Refused(text));
    }
    if let Some(reasons) = about["blocked-reasons"].as_array() {
        let reasons = Vec::from_iter(reasons.iter().filter_map(Value::as_str)).join("; ");
        let remedy = match reasons.contains("nvme") {
            true => {
                "; a guest with an NVMe disk cannot be saved or moved, so give that another `bus`"
            }
            false => "",
        };
        return Err(CallError::Refused(reasons + remedy));
    }
    let slots = slots(qmp).await?;
    let leading = slots.iter().take_while(|it| it.path.is_some()).count();
    let others = slots.iter().enumerate().skip(leading);
    let others = others.filter(|(_, it)| it.path.is_some());
    let generation = match ask(qmp, qmp::query_vm_generation_id::NAME, json!({})).await {
        Err(CallError::Refused(_)) => None,
        reply => decode(reply?["guid"].take())?,
    };
    let (cpu_vendor, cpu_features) = cpu(qmp, &slots).await?;
    Ok(Particulars {
        cpu_vendor,
        cpu_features,
        leading_cpus: leading.try_into().unwrap_or(u32::MAX),
        other_cpus: others.map(as_device).collect(),
        generation,
        files: written_files(qmp).await?,
    })
}

async fn written_files(qmp: &Qmp) -> Result<BTreeSet<PathBuf>, CallError> {
    let nodes = ask(
        qmp,
        qmp::query_named_block_nodes::NAME,
        json!({"flat": true}),
    )
    .await?;
    let is_written =
        |it: &&Value| (it["drv"] == "file" || it["drv"] == "host_device") && it["ro"] == false;
    let written = nodes.as_array().into_iter().flatten().filter(is_written);
    Ok(written
        .filter_map(|it| Some(it["file"].as_str()?.into()))
        .collect())
}

/// Returns what the guest would miss here.
pub async fn check_cpu(qmp: &Qmp, wanted: &Particulars) -> Result<Option<String>, CallError> {
    let (vendor, present) = cpu(qmp, &slots(qmp).await?).await?;
    if vendor != wanted.cpu_vendor {
        return Ok(Some(format!(
            "it runs on a CPU by {}, and this host's is by {vendor}",
            wanted.cpu_vendor
        )));
    }
    let lacking = Vec::from_iter(wanted.cpu_features.difference(&present).map(String::as_str));
    Ok((!lacking.is_empty()).then(|| {
        format!(
            "it uses CPU features that this host or its QEMU lacks: {}; a `cpuModel` that all hosts \
             have avoids that",
            lacking.join(", ")
        )
    }))
}

/// The lowest first.
async fn slots(qmp: &Qmp) -> Result<Vec<CpuSlot>, CallError> {
    let slots = ask(qmp, qmp::query_hotpluggable_cpus::NAME, json!({})).await?;
    decode(slots).map(|slots: Vec<_>| slots.into_iter().rev().collect())
}

fn as_device((index, slot): (usize, &CpuSlot)) -> String {
    let properties = slot.props.iter();
    let properties = properties.map(|(key, value)| format!(",{key}={value}"));
    let properties = String::from_iter(properties);
    format!("{},id=vmr-cpu{index}{properties}", slot.driver)
}

/// Its vendor and its features. QEMU applies the properties of `-cpu` to the expansion of that
/// model too, but only a real CPU knows which of them this host has had to leave out.
async fn cpu(qmp: &Qmp, slots: &[CpuSlot]) -> Result<(String, BTreeSet<String>), CallError> {
    let first = slots.iter().find(|it| it.path.is_some());
    let first = first.ok_or_else(|| CallError::Refused("it has no CPU".into()))?;
    let name = first.driver.trim_end_matches("-x86_64-cpu");
    let model = json!({"type": "static", "model": {"name": name}});
    let expanded = ask(qmp, qmp::query_cpu_model_expansion::NAME, model).await?;
    let property = async |name: &str| {
        ask(
            qmp,
            qmp::qom_get::NAME,
            json!({"path": first.path, "property": name}),
        )
        .await
    };
    let left_out: Vec<String> = decode(property("unavailable-features").await?)?;
    let properties = expanded["model"]["props"].as_object().into_iter().flatten();
    let features = properties
        .filter(|(_, value)| **value == true)
        .map(|it| it.0.clone());
    let features = features.filter(|name| name != NEVER_BUILT && !left_out.contains(name));
    Ok((decode(property("vendor").await?)?, features.collect()))
}
