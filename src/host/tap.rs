//! Makes a tap on a bridge. It is gone when its last descriptor is closed.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::bridge;
use crate::sys::files::open_device;
use crate::sys::limits::{CapabilitySet, may};
use crate::sys::raw;
use crate::sys::runtime::wait_for;
use crate::sys::spawn::{FIRST_DESCRIPTOR, Helper};
use crate::text::printable;

const TUN: &str = "/dev/net/tun";
/// Of Debian and Arch, and of Fedora.
const HELPERS: [&str; 2] = [
    "/usr/lib/qemu/qemu-bridge-helper",
    "/usr/libexec/qemu-bridge-helper",
];
pub(super) const HELPER_RULES: &str = "/etc/qemu/bridge.conf";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TapMaker {
    Runner,
    /// QEMU's sandbox forbids QEMU to call it.
    Helper(&'static Path),
}

pub struct Tap {
    pub name: String,
    pub queues: Vec<OwnedFd>,
}

impl TapMaker {
    pub fn find() -> Result<Self, String> {
        let no_tun = |error: io::Error| {
            format!(
                "{TUN} does not open: {error}; load the tun module, or give the container that device"
            )
        };
        if may(CapabilitySet::NET_ADMIN) {
            return open_device(TUN).map(|_| Self::Runner).map_err(no_tun);
        }
        std::fs::metadata(TUN).map_err(no_tun)?;
        match HELPERS
            .into_iter()
            .map(Path::new)
            .find(|helper| helper.exists())
        {
            Some(helper) if Path::new(HELPER_RULES).exists() => Ok(Self::Helper(helper)),
            _ => Err(format!(
                "making a tap needs CAP_NET_ADMIN; run as root, use a `user` network, or set up \
                 qemu-bridge-helper: setuid root, and `allow BRIDGE` in {HELPER_RULES}"
            )),
        }
    }

    pub fn make(self, bridge: &str, queues: usize) -> io::Result<Tap> {
        if let Self::Helper(helper) = self {
            let queue = ask_helper(helper, bridge)?;
            return Ok(Tap {
                name: raw::tap_name(queue.as_fd())?,
                queues: vec![queue],
            });
        }
        // The kernel replaces `%d` with a free number.
        let mut tap = Tap {
            name: "vmr%d".into(),
            queues: Vec::new(),
        };
        for _ in 0..queues {
            let queue = OwnedFd::from(open_device(TUN)?);
            raw::attach_tap(queue.as_fd(), &tap.name, queues > 1)?;
            tap.name = raw::tap_name(queue.as_fd())?;
            tap.queues.push(queue);
        }
        wait_for(bridge::attach(&tap.name, bridge))?;
        Ok(tap)
    }
}

fn ask_helper(helper: &Path, bridge: &str) -> io::Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair()?;
    let spawn = Helper {
        descriptors: vec![theirs.into()],
        keeps_ambient_capabilities: true,
        ..Helper::default()
    };
    let arguments = [
        "--use-vnet",
        &format!("--br={bridge}"),
        &format!("--fd={FIRST_DESCRIPTOR}"),
    ];
    let (_, said) = spawn.ask(helper, &arguments)?;
    receive_descriptor(&ours).ok_or_else(|| {
        io::Error::other(format!(
            "{} said: {}; it must be setuid root, and {HELPER_RULES} must have `allow {bridge}`",
            helper.display(),
            printable(said.trim().as_bytes())
        ))
    })
}

/// One that is already waiting on the socket.
fn receive_descriptor(socket: &UnixStream) -> Option<OwnedFd> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        flags,
    )
    .ok()?;
    match control.drain().next()? {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }
}
