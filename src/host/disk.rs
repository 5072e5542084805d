//! Checks that QEMU can open the disks and CDs, and that no other VM writes to a disk.

mod aio;
mod holders;

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::libc::{O_DIRECT, O_EXCL, O_NONBLOCK};

pub use self::holders::{folder as device_folder, is_read_only};
use super::look::Look;
use crate::machine::disk::id;
use crate::machine::facts::DiskFacts;
use crate::spec::{Disk, DiskFormat, Firmware, Location, SectorSize};
use crate::sys::account::{Account, as_qemu};
use crate::sys::locks::{QEMU_FORBIDS_WRITING, QEMU_WRITES, is_locked};

const SECTOR: u64 = 512;

struct OpenDisk {
    block_device: bool,
    /// Keeps others off a block device, whichever device node they use.
    claim: Option<File>,
    why_cached: Option<String>,
    alignment: u64,
}

/// For a disk that exists. It corrects `facts`, which hold what was assumed.
pub fn take(look: &mut Look, disk: &Disk, facts: &mut DiskFacts) {
    let writes = !disk.read_only && !look.is_ephemeral();
    let open = match open(
        disk,
        writes,
        look.is_standby,
        look.settings.account.as_ref(),
    ) {
        Ok(open) => open,
        Err(text) => return look.findings.fail("disk", text),
    };
    (facts.block_device, facts.direct) = (open.block_device, open.why_cached.is_none());
    facts.alignment = open.alignment;
    match open.why_cached.filter(|_| facts.overlay.is_none()) {
        Some(why) => look
            .findings
            .warn("disk", why + "; using cached I/O for it"),
        None => look.findings.fine("disk", disk.path.display().to_string()),
    }
    look.lease(&id(disk), open.claim);
    check_bootable(look, disk);
}

/// What a standby has had to leave out. `None` if the disk is no block device.
pub fn claim(disk: &Disk, account: Option<&Account>) -> io::Result<Option<File>> {
    let is_device = disk.path.metadata()?.file_type().is_block_device();
    let open = || as_qemu(account, || open_with(&disk.path, true, O_EXCL));
    (is_device && !disk.read_only).then(open).transpose()
}

fn check_bootable(look: &mut Look, disk: &Disk) {
    let spec = look.spec;
    let is_for_booting = disk.bootindex.is_some() || spec.disks.len() + spec.cdroms.len() == 1;
    if is_for_booting && spec.firmware == Firmware::Bios && disk.sector_size != SectorSize::Small {
        let text = format!(
            "disk {} ({}): BIOS cannot boot from a disk with `sectorSize: 4096`; use UEFI",
            disk.path.display(),
            disk.field
        );
        look.findings.warn("disk", text);
    }
}

/// Whether the disks with O_DIRECT get native AIO. If not, they get threads.
pub fn native_aio<'a>(look: &mut Look, mut disks: impl Iterator<Item = &'a DiskFacts>) -> bool {
    let Some(obstacle) = aio::obstacle() else {
        return true;
    };
    if disks.any(|disk| disk.direct && disk.overlay.is_none()) {
        let text = format!("the disks use threads, which are slower than native AIO: {obstacle}");
        look.findings.warn("disk", text);
    }
    false
}

pub fn check_cds(look: &mut Look) {
    for cdrom in &look.spec.cdroms {
        let Some(Location::Path(path)) = &cdrom.image else {
            continue;
        };
        let (shown, field) = (path.display(), &cdrom.field);
        match check_readable(path, look.settings.account.as_ref()) {
            Ok(()) => look.findings.fine("cd", shown.to_string()),
            Err(error) => look.findings.fail(
                "cd",
                format!(
                    "CD image {shown} ({field}) does not open: {error}; provide it, or make it \"\" \
                     for an empty drive"
                ),
            ),
        }
    }
}

fn open(
    disk: &Disk,
    writes: bool,
    is_shared: bool,
    account: Option<&Account>,
) -> Result<OpenDisk, String> {
    let what = format!("disk {} ({})", disk.path.display(), disk.field);
    let open = |flags| as_qemu(account, || open_with(&disk.path, writes, flags));
    let file = open(0).map_err(|error| {
        let user = account.map_or("this user".into(), |account| {
            format!("user `{}`", account.name)
        });
        let (mode, other) = if writes {
            ("writing", ", or set readOnly")
        } else {
            ("reading", "")
        };
        format!("{what} does not open for {mode}: {error}; give {user} access to it{other}")
    })?;
    let is_in_use =
        is_locked(&file, QEMU_WRITES) || (writes && is_locked(&file, QEMU_FORBIDS_WRITING));
    if is_in_use && !is_shared {
        return Err(format!(
            "{what} is in use by another VM; stop that VM first"
        ));
    }
    let about = file.metadata().ok();
    let device = about.filter(|about| about.file_type().is_block_device());
    let device = device.map(|about| holders::folder(about.rdev()));
    let block_device = device.is_some();
    // Such a device still opens for writing.
    if writes && device.as_deref().is_some_and(holders::is_read_only) {
        return Err(format!(
            "{what} is a read-only device; set readOnly, or run `blockdev --setrw` on it"
        ));
    }
    let claim = match device
        .filter(|_| !is_shared)
        .map(|folder| (open(O_EXCL), folder))
    {
        Some((Err(error), folder)) if error.kind() == io::ErrorKind::ResourceBusy => {
            return Err(format!("{what} {}", why_busy(&folder)));
        }
        claim => claim.and_then(|(file, _)| file.ok()).filter(|_| writes),
    };
    let path = disk.path.display();
    // QEMU pads a qcow2 file as it needs, but a raw one must keep its length.
    let keeps_length = writes && !block_device && disk.format == DiskFormat::Raw;
    let length = file.metadata().map_or(0, |about| about.len());
    let unit = open(O_DIRECT).ok().as_ref().and_then(direct_alignment);
    let why_cached = match unit {
        None => Some(format!("the file system of {path} refuses O_DIRECT")),
        Some(unit) if keeps_length && !length.next_multiple_of(SECTOR).is_multiple_of(unit) => {
            Some(format!(
                "the size of {path} is no multiple of {unit} bytes, as O_DIRECT needs"
            ))
        }
        Some(_) => None,
    };
    Ok(OpenDisk {
        block_device,
        claim,
        alignment: unit.filter(|_| why_cached.is_none()).unwrap_or(SECTOR),
        why_cached,
    })
}

fn why_busy(device: &Path) -> String {
    match &holders::find(device, Path::new("/proc"))[..] {
        [] => "is in use by another VM, or mounted outside this container; stop or unmount that \
               first"
            .to_owned(),
        found => format!("is held by the host itself: {}", found.join(". Also, ")),
    }
}

/// As QEMU finds it: the shortest read that works, or a page where any does.
fn direct_alignment(file: &File) -> Option<u64> {
    #[repr(align(4096))]
    struct Page([u8; 4096]);
    let mut page = Page([0; 4096]);
    let works = |length: &u16| {
        let read = file.read_at(&mut page.0[..usize::from(*length)], 0);
        !read.is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput)
    };
    let shortest = [1, 512, 1024, 2048, 4096].into_iter().find(works)?;
    Some(if shortest == 1 { 4096 } else { shortest.into() })
}

fn check_readable(path: &Path, account: Option<&Account>) -> io::Result<()> {
    let file = as_qemu(account, || open_with(path, false, 0))?;
    let kind = file.metadata()?.file_type();
    if kind.is_dir() {
        Err(io::ErrorKind::IsADirectory.into())
    } else if kind.is_fifo() || kind.is_char_device() {
        Err(io::Error::other("not a regular file or a block device"))
    } else if is_locked(&file, QEMU_WRITES) {
        Err(io::Error::other("another VM writes to it"))
    } else {
        Ok(())
    }
}

fn open_with(path: &Path, writes: bool, flags: i32) -> io::Result<File> {
    File::options()
        .read(true)
        .write(writes)
        .custom_flags(flags | O_NONBLOCK)
        .open(path)
}
