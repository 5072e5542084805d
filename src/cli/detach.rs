//! `vmrunner run --detach`: the command waits for the start, and its child goes on as the runner.
//!
//! The child's one message is an exit code, and after a 0 the name by which its VM is listed.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{SIGINT, SIGTERM, kill};
use nix::unistd::{Pid, dup2_stderr};
use tokio::io::AsyncReadExt;
use tokio::sync::broadcast::error::RecvError;

use super::output;
use crate::api::board::Transition;
use crate::api::status::{Started, Status};
use crate::api::{Exit, Failure, Handle};
use crate::host::runtime_dir;
use crate::store::logs::Logs;
use crate::store::owner;
use crate::sys::background::{self, Side};
use crate::sys::files::open_device;
use crate::sys::signals::{Signal, Signals};
use crate::sys::{runtime, stderr};

/// It all passes only where this user's VMs cannot be listed.
const LISTING_PATIENCE: Duration = Duration::from_secs(10);

/// The child's line to the command that waits.
#[derive(Clone)]
pub struct Caller(Arc<UnixStream>);

pub enum Role {
    /// With the code to exit with. The child has said all there is to say.
    Command(u8),
    Runner(Caller),
}

pub fn detach() -> Result<Role, Failure> {
    if std::process::id() == 1 {
        let text =
            "a container ends with its first process, and the VM with it; leave out --detach";
        return Err(Failure::bad_input(text));
    }
    Logs::of_this_user()?.check()?;
    match background::split().map_err(unable)? {
        Side::Parent(child, line) => runtime::run(await_start(child, line)).map(Role::Command),
        Side::Child(line) => {
            stderr::expect_file();
            let line = Arc::new(line);
            // After a failure it ends with the process, and so after the last line of the log.
            std::mem::forget(Arc::clone(&line));
            Ok(Role::Runner(Caller(line)))
        }
    }
}

fn unable(error: io::Error) -> Failure {
    Failure::host(format!("cannot go into the background: {error}"))
}

async fn await_start(child: Pid, line: UnixStream) -> Result<u8, Failure> {
    let mut signals = Signals::catch()?;
    line.set_nonblocking(true).map_err(unable)?;
    let mut line = tokio::net::UnixStream::from_std(line).map_err(unable)?;
    let mut message = Vec::new();
    loop {
        tokio::select! {
            biased;
            read = line.read_buf(&mut message) => if !matches!(read, Ok(1..)) {
                break;
            },
            signal = signals.next() => match signal {
                Signal::Interrupt => _ = kill(child, SIGINT),
                Signal::Terminate => _ = kill(child, SIGTERM),
                Signal::Hangup => {}
            },
        }
    }
    match message.split_first() {
        Some((0, name)) => output::write(&mut io::stdout(), &[name, b"\n"].concat()).map(|()| 0),
        Some((code, _)) => Ok(*code),
        None => Err(Failure::failed(
            "the runner was killed before the guest ran; check the kernel log",
        )),
    }
}

impl Caller {
    /// It has no effect once the caller has been let go.
    pub fn tell_end(&self, result: &Result<(), Failure>) {
        // A stop before the guest has run is no start either.
        let exit = result.as_ref().map_or_else(|it| it.exit, |()| Exit::Failed);
        let _ = (&*self.0).write_all(&[exit as u8]);
    }

    /// The future ends once the guest's CPUs run and the caller is told, or else with `run_ends`.
    pub fn await_guest<End: Future>(
        self,
        vm: &Handle,
        directory: PathBuf,
        run_ends: End,
    ) -> impl Future<Output = ()> + use<End> {
        let (mut transitions, status) = (vm.transitions(), vm.watch());
        async move {
            let starts = async {
                while !matches!(
                    transitions.recv().await,
                    Ok(Transition::VmStarted) | Err(RecvError::Closed)
                ) {}
            };
            tokio::select! {
                biased;
                () = starts => {}
                _ = run_ends => return,
            }
            let status = status.borrow().clone();
            if let Ok(done) = runtime::beside(move || self.let_go(&status, &directory)) {
                let _ = done.await;
            }
        }
    }

    /// The guest runs by now, and nothing here is a reason to stop it.
    fn let_go(self, status: &Status, runtime_dir: &Path) {
        // After a hand-over, the guest runs before the runner has the holder's socket and name.
        let patience = match status.started {
            Started::TakenOver => LISTING_PATIENCE,
            _ => Duration::ZERO,
        };
        let listed = runtime::retry(patience, || runtime_dir::listed_name(runtime_dir).ok_or(()));
        let name = listed
            .as_deref()
            .unwrap_or(runtime_dir::link_name(&status.name));
        let data_dir = status.data_dir.as_deref().map(Path::new);
        let spec = owner::file_behind(status.config.as_ref());
        let folder = Logs::of_this_user()
            .map_err(io::Error::other)
            .and_then(|logs| logs.prepare(name, data_dir, spec.as_deref()));
        if let Err(error) = folder.and_then(|folder| stderr::move_to(&folder)) {
            tracing::warn!("this run has no log, as its file cannot be written: {error}");
            stderr::finish();
            let _ = open_device("/dev/null").map(dup2_stderr);
        }
        if let Err(error) = background::leave_caller(spec.as_deref()) {
            tracing::warn!("cannot let go of the caller's files: {error}");
        }
        let _ = (&*self.0).write_all(&[&[0], name.as_bytes()].concat());
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}
