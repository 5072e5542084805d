//! A snapshot of a running VM. The runner's QEMU sends the disks to our storage daemon, and the
//! memory to us.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter};
use std::os::unix::fs::{MetadataExt, lchown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::daemon::{self, Daemon};
use super::taking::{Report, Taking, Wish};
use crate::api::Failure;
use crate::api::snapshot::Taken;
use crate::api::status::Status;
use crate::control::client::{ClientError, Conversation, Runner};
use crate::control::protocol::Request;
use crate::host::runtime_dir::short_socket_path;
use crate::qemu::snapshot::pages;
use crate::store::images::{Job, TICK, room};
use crate::store::snapshots::manifest::{DEVICES_FILE, RAM_FILE};
use crate::sys::runtime::beside;
use crate::sys::spawn::FIRST_DESCRIPTOR;

const PIECE: usize = 256 << 10;
/// For the runner to clean up after a snapshot that was called off.
const LAST_WORK: Duration = Duration::from_secs(3);
/// With less, a volume counts as full.
const LEAST_ROOM: u64 = 4 << 20;

type Split = io::Result<Option<u64>>;

pub fn take(runner: &Runner, wish: &Wish, job: &Job) -> Result<Report, Failure> {
    let mut taking = Taking::begin(wish)?;
    taking.plan(runner.ask(&Request::Outline)?, job)?;
    let (_disks, listener) = Socket::listen(&runner.0, &taking.order.disk_socket())?;
    let daemon = Daemon::start(&exports(&taking), vec![listener.into()])?;
    let memory = wish
        .with_memory
        .then(|| receive_memory(runner, &mut taking))
        .transpose()?;
    let split = memory.as_ref().map(|(_, split)| split);
    let taken = match follow(runner, &taking, job) {
        Ok(taken) => taken,
        Err(failure) => {
            return Err(job
                .go_on()
                .err()
                .unwrap_or_else(|| explain(failure, &taking, split, daemon)));
        }
    };
    let ram_place = split
        .map(|it| await_split(it, job))
        .transpose()?
        .transpose();
    let ram_place = ram_place.map_err(|error| taking.draft.unwritable(&error))?;
    match taking.order.tasks.is_empty() {
        // It may not have got as far as to catch the signal.
        true => drop(daemon),
        false => daemon.finish(job)?,
    }
    taking.finish(taken, ram_place.flatten(), job)
}

fn exports(taking: &Taking) -> Vec<String> {
    let server = format!("addr.type=fd,addr.str={FIRST_DESCRIPTOR}");
    let mut arguments = vec!["--nbd-server".into(), server];
    for (task, image) in taking.order.tasks.iter().zip(&taking.images) {
        let node = &task.node;
        arguments.extend(["--blockdev".into(), daemon::target(node, image).to_string()]);
        arguments.extend([
            "--export".into(),
            format!("nbd,id={node},node-name={node},writable=on"),
        ]);
    }
    arguments
}

fn receive_memory(
    runner: &Runner,
    taking: &mut Taking,
) -> Result<(Socket, Receiver<Split>), Failure> {
    let (socket, listener) = Socket::listen(&runner.0, &taking.order.memory_socket())?;
    let (ram, rest) = (taking.draft.add(RAM_FILE)?, taking.draft.add(DEVICES_FILE)?);
    let (sender, split) = mpsc::channel();
    beside(move || {
        let Ok((stream, _)) = listener.accept() else {
            return;
        };
        let reader = BufReader::with_capacity(PIECE, &stream);
        // Before the stream closes, and so before the runner tells of the failure.
        let _ = sender.send(pages::split(
            reader,
            &ram,
            BufWriter::with_capacity(PIECE, rest),
        ));
    })?;
    Ok((socket, split))
}

fn await_split(split: &Receiver<Split>, job: &Job) -> Result<Split, Failure> {
    loop {
        match split.recv_timeout(TICK) {
            Err(RecvTimeoutError::Timeout) => job.go_on()?,
            result => {
                return result.map_err(|_| Failure::failed("the guest's memory has not arrived"));
            }
        }
    }
}

/// The runner has a deadline for every step.
fn follow(runner: &Runner, taking: &Taking, job: &Job) -> Result<Taken, Failure> {
    let mut changes = runner.send(&Request::Watch)?;
    let mut answer = runner.send(&Request::Snapshot {
        order: taking.order.clone(),
    })?;
    loop {
        match answer.next(Some(Instant::now() + TICK)) {
            Err(ClientError::Timeout) => {}
            result => return Ok(result?),
        }
        if let Err(failure) = job.go_on() {
            drop(answer);
            await_rest(runner);
            return Err(failure);
        }
        if let Some(status) = latest(&mut changes)
            && let Some(running) = status.job
        {
            let text = if running.progress.total.is_some() {
                "copying"
            } else {
                "preparing"
            };
            (job.progress)(running.progress, text);
        }
    }
}

fn latest(changes: &mut Conversation) -> Option<Status> {
    let until = Instant::now() + TICK;
    let next = || changes.next(Some(Instant::now())).ok();
    std::iter::from_fn(next)
        .take_while(|_| Instant::now() < until)
        .last()
}

/// So that the guest is thawed when the command returns, and another can follow it.
fn await_rest(runner: &Runner) {
    let deadline = Instant::now() + LAST_WORK;
    let is_busy = |it: Status| it.job.is_some_and(|job| job.progress.kind == "snapshot");
    if let Ok(mut changes) = runner.send(&Request::Watch) {
        while Instant::now() < deadline && changes.next(Some(deadline)).is_ok_and(is_busy) {}
    }
}

/// The runner sees only that a socket has failed.
fn explain(
    failure: Failure,
    taking: &Taking,
    split: Option<&Receiver<Split>>,
    daemon: Daemon,
) -> Failure {
    let draft = &taking.draft;
    match split.and_then(|it| it.try_recv().ok()) {
        Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => Failure::failed(error),
        Some(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => {
            draft.unwritable(&error)
        }
        _ if failure.message.contains(" full")
            && room::free(&draft.folder).is_some_and(|it| it.0 < LEAST_ROOM) =>
        {
            draft.unwritable(&nix::Error::ENOSPC.into())
        }
        _ => daemon.explain(failure),
    }
}

/// In the runner's own directory, which only its user can enter. Removed when it is dropped.
struct Socket(PathBuf);

impl Socket {
    fn listen(runtime_dir: &Path, name: &str) -> Result<(Self, UnixListener), Failure> {
        let socket = Self(runtime_dir.join(name));
        let listen = || {
            let directory = File::open(runtime_dir)?;
            let path = short_socket_path(&directory, name);
            let listener = UnixListener::bind(&path)?;
            // Root may be asking another user's runner.
            lchown(path, Some(directory.metadata()?.uid()), None).map(|()| listener)
        };
        match listen() {
            Ok(listener) => Ok((socket, listener)),
            Err(error) => Err(Failure::failed(format!(
                "cannot make a socket in {}: {error}; the runner's directory must be writable",
                runtime_dir.display()
            ))),
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
