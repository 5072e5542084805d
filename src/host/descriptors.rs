//! Opens or makes each descriptor that a child is to inherit.
//!
//! Both ends of each socket exist before either process does, so neither waits for the other.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use super::helper_sockets;
use super::tap::TapMaker;
use super::uplink::Uplink;
use crate::api::Failure;
use crate::machine::{Channel, Descriptor, seed};
use crate::spec::CloudInit;
use crate::sys::files::{memory_file, open_device};

#[derive(Default)]
pub struct Descriptors<'a> {
    pub seed: Option<(&'a CloudInit, uuid::Uuid)>,
    pub tap_maker: Option<TapMaker>,
    pub runtime_dir: Option<&'a Path>,
    pub data_lock: Option<BorrowedFd<'a>>,
    /// What is made together with a descriptor, for whoever asks next: a socket's other end, a
    /// tap's other queues, or our copy of a file.
    pub spares: Vec<(Descriptor, OwnedFd)>,
    pub taps: Vec<Uplink>,
}

impl Descriptors<'_> {
    pub fn open(&mut self, all: &[Descriptor]) -> Result<Vec<OwnedFd>, Failure> {
        let open = |wanted: &Descriptor| match self.spare(wanted) {
            Ok(spare) => Ok(spare),
            Err(_) => self.make(wanted, all).map_err(|error| match wanted {
                Descriptor::Tap { nic, bridge, .. } => Failure::host(format!(
                    "cannot make a tap on bridge `{bridge}` for network {nic}: {error}"
                )),
                _ => lacking(error),
            }),
        };
        all.iter().map(open).collect()
    }

    /// The runner's end, once the children have theirs.
    pub fn socket(&mut self, channel: Channel) -> Result<tokio::net::UnixStream, Failure> {
        let socket = UnixStream::from(self.spare(&Descriptor::Channel(channel))?);
        socket.set_nonblocking(true).map_err(lacking)?;
        tokio::net::UnixStream::from_std(socket).map_err(lacking)
    }

    pub fn spare(&mut self, wanted: &Descriptor) -> Result<OwnedFd, Failure> {
        let spare = self
            .spares
            .extract_if(.., |(kind, _)| kind == wanted)
            .next();
        spare
            .map(|(_, spare)| spare)
            .ok_or_else(|| lacking(io::ErrorKind::NotFound.into()))
    }

    fn make(&mut self, wanted: &Descriptor, all: &[Descriptor]) -> io::Result<OwnedFd> {
        let made: Vec<OwnedFd> = match wanted {
            Descriptor::DataLock => {
                return self
                    .data_lock
                    .ok_or(io::ErrorKind::NotFound)?
                    .try_clone_to_owned();
            }
            Descriptor::Node(path) => return open_device(path).map(OwnedFd::from),
            Descriptor::Secret(_, text) => {
                return memory_file("secret", text.expose().as_bytes()).map(OwnedFd::from);
            }
            Descriptor::Seed => {
                let (cloud_init, uuid) = self.seed.ok_or(io::ErrorKind::NotFound)?;
                return memory_file("seed", &seed::image(cloud_init, uuid)?).map(OwnedFd::from);
            }
            Descriptor::Channel(_) => <[_; 2]>::from(UnixStream::pair()?)
                .map(OwnedFd::from)
                .into(),
            Descriptor::ForPasst => {
                let folder = self.runtime_dir.ok_or(io::ErrorKind::NotFound)?;
                <[_; 2]>::from(helper_sockets::behind_a_door(folder)?).into()
            }
            Descriptor::ToVirtiofsd(_) => {
                let (listener, connection) = helper_sockets::for_one_client()?;
                vec![connection.into(), listener]
            }
            Descriptor::Screenshot => {
                let file: File = memory_file("screenshot", &[])?;
                vec![file.try_clone()?.into(), file.into()]
            }
            Descriptor::Tap { nic, bridge, .. } => {
                let queues = all.iter().filter(|other| *other == wanted);
                let maker = self.tap_maker.ok_or(io::ErrorKind::Unsupported)?;
                let tap = maker.make(bridge, queues.count())?;
                tracing::debug!("network {nic} is tap {} on {bridge}", tap.name);
                self.taps.push(Uplink {
                    nic: nic.clone(),
                    tap: tap.name,
                    bridge: bridge.clone(),
                });
                tap.queues
            }
        };
        self.spares
            .extend(made.into_iter().map(|made| (wanted.clone(), made)));
        self.spare(wanted).map_err(io::Error::other)
    }
}

fn lacking(error: io::Error) -> Failure {
    Failure::host(format!("cannot set up QEMU's descriptors: {error}"))
}
