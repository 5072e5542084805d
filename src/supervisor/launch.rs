//! Starts swtpm and QEMU, and the tasks that turn all they say into events.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::sys::signal::{SIGKILL, SIGTERM};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, mpsc};

use super::run::Run;
use super::survey::Survey;
use super::vigil;
use crate::api::Failure;
use crate::api::status::Pids;
use crate::framing::{Line, Lines};
use crate::host::Verdict;
use crate::host::descriptors::Descriptors;
use crate::host::follower::Follower;
use crate::lifecycle::{Child, Event, Kept, Launch};
use crate::machine::{Channel, Descriptor};
use crate::qemu::{Command, Connection, GuestAgent, Qmp, VmopAgent, arguments};
use crate::store::data_dir::DataDir;
use crate::sys::reaper::Process;
use crate::sys::runtime::beside;
use crate::sys::spawn::{Helper, Started};
use crate::text::{printable, without_url_secrets};

const LONGEST_LINE: usize = 1024;

/// The loop's side of one launch.
pub(super) struct Link {
    pub qemu: Process,
    pub swtpm: Option<Process>,
    pub connection: Arc<Connection>,
    pub vmop_agent: VmopAgent,
    /// Until the loop serves it.
    pub serial: Option<(tokio::net::UnixStream, mpsc::Sender<Event>)>,
    /// Each tap's NIC, by its name or number, and the tap's own name.
    pub taps: Vec<(String, String)>,
    /// See [`Follower::follow`].
    pub spec_bell: UnixStream,
    pub events: mpsc::Receiver<Event>,
    pub sender: mpsc::Sender<Event>,
}

pub(super) fn launch(
    run: &Arc<Run>,
    survey: &mut Survey,
    data_dir: &DataDir,
) -> Result<(Link, Launch), Failure> {
    let machine = survey.machine(&run.loaded.spec)?;
    let qemu = arguments::qemu(&machine, &survey.facts, &run.settings.extras);
    let swtpm = arguments::swtpm(&machine, &survey.facts);
    let mut descriptors = Descriptors {
        spec: &run.loaded.spec,
        uuid: survey.facts.uuid.unwrap_or_default(),
        tap_maker: survey.tap_maker,
        data_lock: data_dir.lock.for_children.as_fd(),
        spares: Vec::new(),
        taps: Vec::new(),
    };
    let (sender, events) = mpsc::channel(32);

    let for_qemu = descriptors.for_child(&qemu)?;
    let screenshot = File::from(descriptors.spare(&Descriptor::Screenshot)?);
    let screenshot_path = qemu.path_of(&Descriptor::Screenshot).unwrap_or_default();
    let connection = Arc::new(Connection {
        qmp: Qmp::start(
            descriptors.socket(Channel::Qmp)?,
            sender.clone(),
            run.trace_qmp,
        ),
        agent: GuestAgent::start(descriptors.socket(Channel::GuestAgent)?),
        screenshot: Mutex::new((screenshot, screenshot_path)),
        disks: machine
            .disks()
            .into_iter()
            .map(|disk| (disk.node, disk.label))
            .collect(),
    });
    let vmop_agent = VmopAgent::start(descriptors.socket(Channel::VmopAgent)?, sender.clone());
    let serial = Some((descriptors.socket(Channel::Serial)?, sender.clone()));

    let start = |child, command: &Command, descriptors| {
        let helper = Helper {
            descriptors,
            directory: (child == Child::Swtpm).then_some(&data_dir.path),
            account: run.settings.account.as_ref(),
            keeps_ambient_capabilities: false,
            // swtpm ends with QEMU only once that has connected; before, it would wait for ever.
            // It saves with each command, and on SIGTERM finishes the one in hand.
            death_signal: Some(SIGTERM),
        };
        let started = helper
            .start(&command.argv)
            .and_then(|it| follow(child, it, &sender));
        started.map_err(|error| {
            let program = &command.argv[0];
            Failure::host(format!(
                "cannot start {program}: {error}; `vmrunner doctor` checks this host"
            ))
        })
    };
    let swtpm = swtpm.map(|swtpm| start(Child::Swtpm, &swtpm, descriptors.for_child(&swtpm)?));
    let swtpm = swtpm.transpose()?;
    // swtpm has written nothing yet.
    let end_swtpm = |_: &Failure| swtpm.into_iter().for_each(|swtpm| swtpm.signal(SIGKILL));
    let qemu = start(Child::Qemu, &qemu, for_qemu).inspect_err(end_swtpm)?;
    // Last, so that its first read is not in their way. The end of this thread would end them.
    let kept = vigil::kept_files(run, &machine);
    let spec_bell = follow_spec(run, kept.clone(), sender.clone())?;
    for uplink in &descriptors.taps {
        vigil::keep_attached(uplink.clone(), sender.clone());
    }

    let launch = Launch {
        machine,
        kept,
        host: survey.facts.clone(),
        record: survey.record.clone(),
        warnings: survey.findings.texts(Verdict::Warning).cloned().collect(),
        pids: Pids {
            runner: std::process::id(),
            qemu: Some(qemu.id()),
            swtpm: swtpm.map(Process::id),
        },
    };
    let taps = descriptors.taps.into_iter();
    let taps = taps.map(|it| (it.nic, it.tap)).collect();
    Ok((
        Link {
            qemu,
            swtpm,
            connection,
            vmop_agent,
            serial,
            taps,
            spec_bell,
            events,
            sender,
        },
        launch,
    ))
}

fn follow_spec(
    run: &Arc<Run>,
    kept: Vec<Kept>,
    events: mpsc::Sender<Event>,
) -> Result<UnixStream, Failure> {
    let pair = UnixStream::pair().and_then(|pair| pair.0.set_nonblocking(true).map(|()| pair));
    let (ours, theirs) =
        pair.map_err(|error| Failure::host(format!("cannot follow the spec: {error}")))?;
    let run = Arc::clone(run);
    beside(move || {
        let mut follower = Follower::new(&run.config, run.loaded.clone());
        kept.iter().for_each(|file| follower.keep(file.path()));
        follower.follow(theirs, |event| drop(events.blocking_send(event)));
    })?;
    Ok(ours)
}

fn follow(child: Child, mut started: Started, events: &mpsc::Sender<Event>) -> io::Result<Process> {
    let mut output = pipe::Receiver::from_owned_fd(started.output.into())?;
    let events = events.clone();
    tokio::spawn(async move {
        let changes = async {
            while let Some(event) = started.events.recv().await {
                let _ = events.send(Event::Child(child, event)).await;
            }
        };
        let said = |line: Line| Event::Output(child, without_url_secrets(&printable(line.bytes())));
        let words = async {
            let (mut lines, mut buffer) = (Lines::new(LONGEST_LINE), [0; LONGEST_LINE]);
            while let Ok(length @ 1..) = output.read(&mut buffer).await {
                for line in lines.push(&buffer[..length]) {
                    let _ = events.send(said(line)).await;
                }
            }
            for event in lines
                .take_rest()
                .map(said)
                .into_iter()
                .chain([Event::Drained])
            {
                let _ = events.send(event).await;
            }
        };
        tokio::join!(changes, words);
    });
    Ok(started.process)
}
