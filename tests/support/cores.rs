//! An emulated guest keeps a core busy, so tests take turns. One that only waits for a timer of the
//! runner gives its core to the next.

use std::fs::File;
use std::io::Write;
use std::sync::{Condvar, Mutex};
use std::time::Instant;

static IN_USE: Mutex<usize> = Mutex::new(0);
static FREED: Condvar = Condvar::new();

pub struct Core(Instant);

impl Core {
    pub fn take() -> Self {
        let cores = std::env::var("VMRUNNER_TEST_CORES").map_or(2, |it| it.parse().unwrap());
        let in_use = FREED.wait_while(IN_USE.lock().unwrap(), |in_use| *in_use >= cores);
        *in_use.unwrap() += 1;
        Self(Instant::now())
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        *IN_USE.lock().unwrap() -= 1;
        FREED.notify_one();
        if let Some(times) = std::env::var_os("VMRUNNER_TEST_TIMES")
            && let Ok(mut times) = File::options().append(true).create(true).open(times)
        {
            let (seconds, test) = (self.0.elapsed().as_secs(), std::thread::current());
            let line = format!("{seconds} {}\n", test.name().unwrap_or_default());
            let _ = times.write_all(line.as_bytes());
        }
    }
}
