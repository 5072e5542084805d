//! Starts swtpm, QEMU and the devices' helpers, and the tasks that turn all they say into events.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use nix::sys::signal::{SIGKILL, SIGTERM};
use tokio::sync::{Mutex, mpsc};

use super::claim::Claim;
use super::errands::Errands;
use super::helper::{Charge, Keeper};
use super::run::Run;
use super::usb::UsbDevices;
use super::vigil;
use super::words::Words;
use crate::api::Failure;
use crate::api::status::Pids;
use crate::host::Verdict;
use crate::host::bell::{Bell, Ring};
use crate::host::descriptors::Descriptors;
use crate::host::follower::Follower;
use crate::lifecycle::{Child, Event, Kept, Launch};
use crate::machine::{Channel, Descriptor, Device, passthrough};
use crate::qemu::{Command, Connection, GuestAgent, Qmp, VmopAgent};
use crate::spec::Loaded;
use crate::sys::reaper::Process;
use crate::sys::runtime::beside;
use crate::sys::spawn::{Helper, Started};

/// The loop's side of one launch.
pub(super) struct Link {
    pub qemu: Process,
    pub swtpm: Option<Process>,
    pub connection: Arc<Connection>,
    pub vmop_agent: VmopAgent,
    /// Until the loop serves it.
    pub serial: Option<(tokio::net::UnixStream, mpsc::Sender<Event>)>,
    pub errands: Errands,
    pub spec_bell: Bell,
    pub events: mpsc::Receiver<Event>,
    pub sender: mpsc::Sender<Event>,
}

pub(super) fn launch(run: &Arc<Run>, claim: &mut Claim) -> Result<(Link, Launch), Failure> {
    claim.await_helpers();
    let alive;
    (alive, claim.helpers) = std::sync::mpsc::channel();
    let (survey, data_dir) = (&mut claim.survey, &claim.data_dir);
    let (machine, qemu, swtpm) = survey.plan(&run.settings)?;
    let swtpm_directory = (claim.quarters.as_ref()).map_or(&data_dir.path, |it| &it.anchor);
    let mut descriptors = Descriptors {
        seed: (survey.spec.cloud_init.as_ref())
            .map(|it| (it, survey.facts.uuid.unwrap_or_default())),
        tap_maker: survey.tap_maker,
        runtime_dir: Some(&run.settings.runtime_dir),
        data_lock: Some(data_dir.lock.for_children.as_fd()),
        ..Descriptors::default()
    };
    let (sender, events) = mpsc::channel(32);
    let mut errands = Errands::default();
    // Copies, as this launch may not be the last.
    let leases = |device: &Device| {
        let leases = survey.leases.get(&device.id).into_iter().flatten();
        let leases = leases.map(OwnedFd::try_clone).collect::<io::Result<_>>();
        leases.map_err(|error| Failure::host(format!("cannot hold {}: {error}", device.title())))
    };
    for disk in machine.devices.iter().filter(|it| it.disk().is_some()) {
        let holding = errands.holdings.entry(disk.id.clone()).or_default();
        holding.taken.leases = leases(disk)?;
    }

    let for_qemu = descriptors.open(&qemu.descriptors)?;
    for device in &machine.devices {
        let Some(command) = device.backend.helper.clone() else {
            continue;
        };
        let socket = descriptors.spare(&command.socket)?;
        let charge = Charge {
            run: Arc::clone(run),
            command,
            label: device.label.clone().unwrap_or_default(),
            events: sender.clone(),
            _leases: leases(device)?,
            _alive: alive.clone(),
        };
        let holding = errands.holdings.entry(device.id.clone()).or_default();
        holding.helper = Some(Keeper::start(charge, socket));
    }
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
        streams: Default::default(),
    });
    let vmop_agent = VmopAgent::start(descriptors.socket(Channel::VmopAgent)?, sender.clone());
    let serial = Some((descriptors.socket(Channel::Serial)?, sender.clone()));

    let start = |child, command: &Command, descriptors| {
        let helper = Helper {
            descriptors,
            directory: (child == Child::Swtpm).then_some(swtpm_directory),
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
    let swtpm =
        swtpm.map(|swtpm| start(Child::Swtpm, &swtpm, descriptors.open(&swtpm.descriptors)?));
    let swtpm = swtpm.transpose()?;
    // swtpm has written nothing yet.
    let end_swtpm = |_: &Failure| swtpm.into_iter().for_each(|swtpm| swtpm.signal(SIGKILL));
    let qemu = start(Child::Qemu, &qemu, for_qemu).inspect_err(end_swtpm)?;
    // Last, so that its first read is not in their way. The end of this thread would end them.
    let kept = vigil::kept_files(&run.settings, &survey.spec);
    let spec_bell = follow_spec(run, claim.loaded.clone(), &kept, sender.clone())?;
    let has_tap = |it: &&Device| {
        it.descriptors()
            .any(|it| matches!(it, Descriptor::Tap { .. }))
    };
    for (nic, uplink) in machine.devices.iter().filter(has_tap).zip(descriptors.taps) {
        let task = vigil::keep_attached(uplink.clone(), sender.clone());
        errands.holdings.entry(nic.id.clone()).or_default().tap = Some((uplink, task));
    }

    if !survey.facts.usb.is_empty() {
        let devices = UsbDevices {
            run: Arc::clone(run),
            qemu: Arc::clone(&connection),
            events: sender.clone(),
            wanted: passthrough::usb_ids(&survey.spec),
            attached: survey.facts.usb.clone(),
        };
        tokio::spawn(devices.follow());
    }

    let launch = Launch {
        machine,
        kept,
        reread: run.takes_over.then(|| claim.loaded.clone()),
        incoming: survey.guest.as_ref().map(|it| it.incoming.clone()),
        host: survey.facts.clone(),
        warnings: survey.findings.texts(Verdict::Warning).cloned().collect(),
        pids: Pids {
            runner: std::process::id(),
            qemu: Some(qemu.id()),
            swtpm: swtpm.map(Process::id),
        },
    };
    Ok((
        Link {
            qemu,
            swtpm,
            connection,
            vmop_agent,
            serial,
            errands,
            spec_bell,
            events,
            sender,
        },
        launch,
    ))
}

fn follow_spec(
    run: &Arc<Run>,
    loaded: Loaded,
    kept: &[Kept],
    events: mpsc::Sender<Event>,
) -> Result<Bell, Failure> {
    let (bell, wire) =
        Bell::new().map_err(|error| Failure::host(format!("cannot follow the spec: {error}")))?;
    bell.ring(Ring::Keep(
        kept.iter().map(|it| it.path().to_owned()).collect(),
    ));
    let run = Arc::clone(run);
    beside(move || {
        let follower = Follower::new(&run.config, loaded);
        follower.follow(wire, |event| {
            let event = match event {
                Event::Spec(result) => {
                    Event::Spec(Box::new(result.map(|it| run.settings.adapt(it))))
                }
                event => event,
            };
            drop(events.blocking_send(event));
        });
    })?;
    Ok(bell)
}

fn follow(child: Child, mut started: Started, events: &mpsc::Sender<Event>) -> io::Result<Process> {
    let mut output = Words::new(started.output)?;
    let events = events.clone();
    tokio::spawn(async move {
        let changes = async {
            while let Some(event) = started.events.recv().await {
                let _ = events.send(Event::Child(child, event)).await;
            }
        };
        let words = async {
            while let Some(line) = output.next().await {
                let _ = events.send(Event::Output(child, line)).await;
            }
            let _ = events.send(Event::Drained).await;
        };
        tokio::join!(changes, words);
    });
    Ok(started.process)
}
