//! What both ends of QEMU's stream need.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use qapi::{Command, qmp};
use serde_json::{Value, json};

use crate::lifecycle::{CallError, Stream};
use crate::qemu::qmp::{Qmp, TIMEOUT};

/// What QEMU is to call our socket, and how it is told to use it.
const SOCKET: &str = "vmr-stream";
pub(super) const SOCKET_URI: &str = "fd:vmr-stream";
pub(super) const KEY: &str = "vmr-stream-key";
/// The listening end searches for a prime.
const KEY_TIMEOUT: Duration = Duration::from_secs(100);

pub async fn ask(qmp: &Qmp, name: &str, arguments: Value) -> Result<Value, CallError> {
    qmp.queue.execute(name, arguments, TIMEOUT).await
}

pub async fn give_descriptor(qmp: &Qmp, descriptor: OwnedFd) -> Result<(), CallError> {
    let name = json!({"fdname": SOCKET});
    let given = (qmp.queue).execute_with(qmp::getfd::NAME, name, Some(descriptor), TIMEOUT);
    given.await.map(drop)
}

/// `folder` has the key as `keys.psk`.
pub async fn give_key(qmp: &Qmp, folder: &Path, listens: bool) -> Result<(), CallError> {
    // That of an earlier move.
    let _ = ask(qmp, qmp::object_del::NAME, json!({"id": KEY})).await;
    let endpoint = if listens { "server" } else { "client" };
    let key = json!({"qom-type": "tls-creds-psk", "id": KEY, "dir": folder, "endpoint": endpoint});
    let added = qmp.queue.execute(qmp::object_add::NAME, key, KEY_TIMEOUT);
    added.await.map(drop)
}

/// It sets all that an earlier stream may have set otherwise. A `live` one is between two QEMUs.
pub(super) async fn set_up(qmp: &Qmp, is_live: bool) -> Result<(), CallError> {
    let capabilities = [
        ("events", true),
        // A copy that is never run must not lock the disks, or write to them.
        ("late-block-activate", true),
        // Without it, the sender reports success though the receiver has failed.
        ("return-path", is_live),
        ("auto-converge", is_live),
    ];
    let capabilities = capabilities.map(|(name, on)| json!({"capability": name, "state": on}));
    let capabilities = json!({"capabilities": capabilities});
    ask(qmp, qmp::migrate_set_capabilities::NAME, capabilities).await?;
    let parameters = json!({
        "max-bandwidth": 1_u64 << 40,
        "tls-creds": if is_live { KEY } else { "" },
        // A shared key needs no name, but QEMU 7.2 asks for one.
        "tls-hostname": "standby",
    });
    let set = ask(qmp, qmp::migrate_set_parameters::NAME, parameters);
    set.await.map(drop)
}

pub(super) async fn about(qmp: &Qmp) -> Result<Value, CallError> {
    ask(qmp, qmp::query_migrate::NAME, json!({})).await
}

pub(super) fn is_over(about: &Value) -> bool {
    let status = about["status"].as_str();
    matches!(
        status,
        None | Some("none" | "completed" | "failed" | "cancelled")
    )
}

pub(super) async fn query(qmp: &Qmp) -> Result<Stream, CallError> {
    let about = about(qmp).await?;
    let bytes = |key: &str| about["ram"][key].as_u64().unwrap_or_default();
    match about["status"].as_str() {
        None | Some("none" | "setup") => Ok(Stream::NotBegun),
        Some("completed") => Ok(Stream::Whole),
        Some(status @ ("failed" | "cancelling" | "cancelled")) => {
            let why = about["error-desc"].as_str().unwrap_or(status);
            Err(CallError::Refused(format!("its stream has broken: {why}")))
        }
        Some(_) => Ok(Stream::Flowing {
            done: bytes("total").saturating_sub(bytes("remaining")),
            total: bytes("total"),
        }),
    }
}

/// Both go out at once, so that no lost reply can leave the guest running.
pub(super) async fn blink(qmp: &Qmp) -> Result<(), CallError> {
    let (ran, stopped) = tokio::join!(
        biased;
        ask(qmp, qmp::cont::NAME, json!({})),
        ask(qmp, qmp::stop::NAME, json!({}))
    );
    ran.and(stopped).map(drop)
}

/// QEMU's own announcement comes while the guest is still paused, and so is lost.
pub async fn announce(qmp: &Qmp) -> Result<Value, CallError> {
    let rounds = json!({"initial": 50, "max": 550, "rounds": 5, "step": 100});
    ask(qmp, qmp::announce_self::NAME, rounds).await
}

pub fn explain(error: CallError) -> String {
    match error {
        CallError::Closed => "QEMU has ended".into(),
        CallError::Timeout => "QEMU does not answer".into(),
        CallError::Refused(why) => format!("QEMU: {why}"),
    }
}
