//! Tells the service manager behind `NOTIFY_SOCKET` how far the VM is.

use sd_notify::{NotifyState, notify};

use crate::api::Handle;
use crate::api::status::State;

const EXTENSION_USEC: u32 = 120_000_000;

pub fn start(vm: &Handle) {
    if std::env::var_os("NOTIFY_SOCKET").is_some() {
        tokio::spawn(follow(vm.clone()));
    }
}

async fn follow(vm: Handle) {
    let mut changes = vm.watch();
    let (mut ready, mut told) = (false, None);
    loop {
        let (state, reason, has_job) = {
            let status = changes.borrow_and_update();
            (
                status.state,
                status.state_reason.clone(),
                status.job.is_some(),
            )
        };
        let reason = reason.map(|reason| reason.replace('\n', " "));
        let is_new = told.replace(state) != Some(state);
        match state {
            // A disk that takes long to copy is no reason to time the start out, as long as the
            // job gives signs of life.
            State::Starting if has_job => {
                let progress = NotifyState::Status(reason.as_deref().unwrap_or_default());
                let _ = notify(&[progress, NotifyState::ExtendTimeoutUsec(EXTENSION_USEC)]);
            }
            // A QEMU that ends during the start may get a second try, and systemd would then
            // never stop a unit that has said that it is stopping.
            State::Stopping if ready && is_new => drop(notify(&[NotifyState::Stopping])),
            State::Running | State::Paused if !std::mem::replace(&mut ready, true) => {
                let _ = notify(&[NotifyState::Ready]);
            }
            _ => {}
        }
        if is_new && state != State::Starting {
            let reason = reason
                .map(|reason| format!(": {reason}"))
                .unwrap_or_default();
            let _ = notify(&[NotifyState::Status(&format!("{}{reason}", state.name()))]);
        }
        if changes.changed().await.is_err() {
            return;
        }
    }
}
