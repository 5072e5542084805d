//! Tests wait for conditions, never for a time.

use std::thread;
use std::time::{Duration, Instant};

use super::fixtures;

/// Only a failing test waits this long. An emulated guest on a busy machine is very slow.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// Polls until `probe` gives a value. Its last error, what it saw instead, goes into the failure.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Result<T, String>) -> T {
    // KVM may be that of the emulated host, which is slower still.
    let slowness = if fixtures::under_kvm() { 2 } else { 1 };
    let chosen = std::env::var("VMRUNNER_TEST_PATIENCE").ok();
    let patience = chosen.map_or(PATIENCE, |it| Duration::from_secs(it.parse().unwrap()));
    wait_within(patience * slowness, what, probe)
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()).ok_or_else(String::new));
}

#[track_caller]
pub fn wait_within<T>(
    patience: Duration,
    what: &str,
    mut probe: impl FnMut() -> Result<T, String>,
) -> T {
    let start = Instant::now();
    let mut pause = Duration::from_millis(5);
    loop {
        match probe() {
            Ok(value) => return value,
            Err(seen) if start.elapsed() > patience => {
                panic!("waited {patience:?} in vain for {what}\n{seen}")
            }
            Err(_) => thread::sleep(pause),
        }
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}
