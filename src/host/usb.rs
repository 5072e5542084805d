//! The host's USB devices: which are plugged in, and when that changes.

use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use inotify::{Inotify, WatchMask};
use tokio::net::unix::pipe;

use super::findings::Verdict;
use super::look::Look;
use crate::machine::facts::UsbNode;
use crate::machine::passthrough::{assign_usb, usb_ids};
use crate::spec::UsbId;
use crate::sys::account::{Account, as_qemu};
use crate::sys::files::{entries, open_device};

const NODES: &str = "/dev/bus/usb";

/// In the order of their ports.
pub fn plugged_in() -> Vec<UsbNode> {
    let node = |folder: PathBuf| {
        let read = |name| {
            Some(
                fs::read_to_string(folder.join(name))
                    .ok()?
                    .trim()
                    .to_owned(),
            )
        };
        let id = UsbId::parse(&format!("{}:{}", read("idVendor")?, read("idProduct")?))?;
        let path = format!("{NODES}/{:0>3}/{:0>3}", read("busnum")?, read("devnum")?);
        let inode = fs::metadata(&path).ok()?.ino();
        let path = path.into();
        Some(UsbNode { id, path, inode })
    };
    let mut folders = Vec::from_iter(entries("/sys/bus/usb/devices".as_ref()));
    folders.sort();
    folders.into_iter().filter_map(node).collect()
}

pub fn check_access(node: &UsbNode, account: Option<&Account>) -> Result<(), String> {
    let opened = as_qemu(account, || open_device(&node.path));
    opened.map(drop).map_err(|error| {
        format!(
            "QEMU cannot open the USB device {} at {}: {error}; let its user read and write that, \
             as with a udev rule",
            node.id,
            node.path.display()
        )
    })
}

pub fn missing(id: UsbId) -> String {
    format!("the USB device {id} is not plugged in; the guest gets it when it comes")
}

pub fn check(look: &mut Look) -> Vec<Option<UsbNode>> {
    let wanted = usb_ids(look.spec);
    if wanted.is_empty() {
        return Vec::new();
    }
    if !Path::new(NODES).is_dir() {
        let text = format!(
            "spec.vm.devices has a USB device, and there is no {NODES}; in a container, mount the \
             host's there"
        );
        look.findings.fail("usb", text);
        return Vec::new();
    }
    let present = plugged_in();
    let nodes = assign_usb(&wanted, &[], &present);
    for (id, node) in wanted.iter().zip(&nodes) {
        let Some(node) = node else {
            // The status tells of it for as long as it lasts.
            look.findings.add("usb", Verdict::Note, missing(*id));
            continue;
        };
        let path = node.path.display();
        let is_spare = |it: &UsbNode| it.id == *id && !nodes.contains(&Some(it.clone()));
        match check_access(node, look.settings.account.as_ref()) {
            Err(text) => look.findings.fail("usb", text),
            Ok(()) if present.iter().any(is_spare) => {
                let text = format!("several USB devices are {id}; the guest gets {path}");
                look.findings.warn("usb", text);
            }
            Ok(()) => look.findings.fine("usb", format!("{id} is {path}")),
        }
    }
    nodes
}

/// With a way for the loop to read its events, of which only the fact matters.
pub struct Watch(Inotify, pipe::Receiver);

impl Watch {
    pub fn new() -> io::Result<Self> {
        let inotify = Inotify::init()?;
        let events = inotify.as_fd().try_clone_to_owned()?;
        Ok(Self(
            inotify,
            pipe::Receiver::from_owned_fd_unchecked(events)?,
        ))
    }

    /// Before each look. A bus's folder goes with its controller, and so may those above it.
    pub fn renew(&self) {
        let changes = WatchMask::CREATE | WatchMask::DELETE;
        let mut watches = self.0.watches();
        for folder in ["/dev", "/dev/bus", NODES] {
            let _ = watches.add(folder, changes);
        }
        for bus in entries(NODES.as_ref()) {
            // udev gives a node its owner a moment after the kernel has made it.
            let _ = watches.add(bus, changes | WatchMask::ATTRIB);
        }
    }

    pub async fn changed(&mut self) -> io::Result<()> {
        self.1.readable().await?;
        while self.1.try_read(&mut [0; 4096]).is_ok() {}
        Ok(())
    }
}
