//! Opens and closes one forward of a user network. Connections that it has carried stay open.

use std::time::Duration;

use super::qmp::Qmp;
use crate::lifecycle::CallError;
use crate::machine::network::rule;
use crate::spec::Forward;

/// For a forward whose port is known.
pub async fn open(qmp: &Qmp, network: &str, forward: Forward) -> Result<(), CallError> {
    let guest = forward.guest_address.map(|it| it.to_string());
    let rule = rule(&forward, &guest.unwrap_or_default());
    match qmp.human(&format!("hostfwd_add {network} {rule}")).await {
        Ok(said) if said.is_empty() => Ok(()),
        Ok(said) => Err(CallError::Refused(said.trim().to_owned())),
        Err(error) => {
            // QEMU may yet get to it, and will then get to this too.
            let (qmp, line) = (qmp.clone(), removal(network, forward));
            tokio::spawn(async move { qmp.human_within(&line, Duration::from_secs(3600)).await });
            Err(error)
        }
    }
}

/// One that is closed already is no error.
pub async fn close(qmp: &Qmp, network: &str, forward: Forward) -> Result<(), CallError> {
    qmp.human(&removal(network, forward)).await.map(drop)
}

fn removal(network: &str, forward: Forward) -> String {
    let (protocol, address, port) = (forward.protocol, forward.address, forward.host_port);
    format!("hostfwd_remove {network} {protocol}:{address}:{port}")
}
