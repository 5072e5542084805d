//! Shared folders: a virtio-fs device for each, and the command line of its virtiofsd.

use super::context::Context;
use super::device::{Device, HelperCommand, SHARES};
use super::part::{Descriptor, Part};
use crate::spec::Share;

/// What a virtiofsd says of itself.
#[derive(Clone, Debug)]
pub struct Virtiofsd {
    pub path: String,
    /// The one that came with QEMU until 7.2, which has other options.
    pub is_qemus: bool,
    pub has_read_only: bool,
}

/// What keeps virtiofsd in the folder. Without any, a guest's kernel could ask it for `..`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sandbox {
    Namespaces,
    /// For root in a container.
    Chroot,
    /// For another user in a container, where the first cannot mount a new /proc.
    ChrootInUserNamespace,
}

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let device = |(index, share): (usize, &Share)| {
        let (id, socket) = (
            format!("vmr-share{index}"),
            Descriptor::ToVirtiofsd(share.name.clone()),
        );
        let chardev = Part::new("chardev", "socket").set("id", &id);
        let card = Part::device("vhost-user-fs-pci")
            .set("id", &id)
            .set("chardev", &id)
            .set("tag", &share.name)
            // Large requests take many entries each.
            .set("queue-size", 1024);
        let helper = |argv: &Vec<String>| HelperCommand {
            name: "virtiofsd",
            argv: argv.clone(),
            socket: socket.clone(),
        };
        Device::new(format!("share {}", share.name), SHARES)
            .wish("", share)
            .helper(cx.host.shares.get(&share.name).map(helper))
            .backend([chardev.set("fd", socket.clone())])
            .on_bus(cx, card)
    };
    cx.spec.shares.iter().enumerate().map(device).collect()
}

pub fn arguments(
    program: &Virtiofsd,
    share: &Share,
    sandbox: Sandbox,
    open_files: u64,
) -> Vec<String> {
    const MOUNT_READ_ONLY: &str = r#"mount --bind -o ro "$0" "$0" && exec "$@""#;
    let folder = share.path.to_string_lossy();
    let needs_mount = share.read_only && !program.has_read_only;
    let mut argv = Vec::new();
    if sandbox == Sandbox::ChrootInUserNamespace {
        argv.extend(["unshare", "--map-root-user"]);
    }
    if needs_mount {
        argv.extend(["unshare", "--mount", "sh", "-c", MOUNT_READ_ONLY, &folder]);
    }
    argv.extend([&program.path, "--fd=3"]);
    let mut argv = Vec::from_iter(argv.into_iter().map(str::to_owned));
    // It holds one for each file that the guest has in its cache.
    argv.push(format!("--rlimit-nofile={open_files}"));
    let sandbox = match sandbox {
        Sandbox::Namespaces => "namespace",
        Sandbox::Chroot | Sandbox::ChrootInUserNamespace => "chroot",
    };
    // A device node that the guest makes would lead to the host's device.
    let common = [("sandbox", sandbox), ("modcaps", "-mknod")];
    if program.is_qemus {
        let source = folder.replace('\\', r"\\").replace(',', r"\,");
        let own = [("source", source.as_str()), ("log_level", "warn")];
        let options = own.into_iter().chain(common);
        argv.extend(options.flat_map(|(key, value)| ["-o".into(), format!("{key}={value}")]));
    } else {
        let own = [("shared-dir", &*folder), ("log-level", "error")];
        let options = own.into_iter().chain(common);
        argv.extend(options.map(|(key, value)| format!("--{key}={value}")));
        argv.extend((share.read_only && !needs_mount).then(|| "--readonly".into()));
    }
    argv
}
