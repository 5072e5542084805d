//! Finds what would stop a start with a disk, or surprise its owner. It changes nothing.

use std::path::Path;

use nix::unistd::{AccessFlags, access};

use super::disk::{about, can_be_made, describe, exists, growth, require_recipe, size_for};
use super::header::{Foreign, Format};
use super::image::{FileId, Image};
use super::inspection::{Inspected, inspect};
use super::staging::{self, folder_of};
use super::sums::Sums;
use super::{chain, qemu_img, room, sectors};
use crate::api::Failure;
use crate::host::Look;
use crate::spec::{Cdrom, Disk, DiskFormat, Location};
use crate::sys::account::{Account, as_qemu};

/// What a disk is to be started with.
#[derive(Default)]
pub struct Start<'a> {
    pub ephemeral: bool,
    pub account: Option<&'a Account>,
    pub disks: &'a [Disk],
    pub cdroms: &'a [Cdrom],
}

impl<'a> Start<'a> {
    pub fn of(look: &Look<'a>) -> Self {
        Self {
            ephemeral: look.is_ephemeral(),
            account: look.settings.account.as_ref(),
            disks: &look.spec.disks,
            cdroms: &look.spec.cdroms,
        }
    }

    fn writes(&self, disk: &Disk) -> bool {
        !self.ephemeral && !disk.read_only
    }

    fn makes(&self, path: &Path) -> bool {
        let is_it = |disk: &Disk| can_be_made(disk) && FileId::at(&disk.path) == FileId::at(path);
        !self.ephemeral && !path.exists() && self.disks.iter().any(is_it)
    }
}

/// Whether QEMU can use the disk, or it can be made. Returns warnings.
pub fn check(disk: &Disk, start: &Start) -> Result<Vec<String>, Failure> {
    let warnings = exists(disk).and_then(|exists| match exists {
        true => check_existing(disk, start),
        false => check_missing(disk, start),
    });
    let warnings = warnings.map_err(|failure| about(disk, failure))?;
    Ok(warnings.iter().map(|text| describe(disk, text)).collect())
}

fn check_existing(disk: &Disk, start: &Start) -> Result<Vec<String>, Failure> {
    let image = Image::open(&disk.path, disk.format)?;
    let writes = start.writes(disk);
    let backing = chain::backing_files(&image, writes, start.account, |path| start.makes(path))?;
    check_sharing(disk, &backing, start)?;
    match (growth(disk, &image), disk.format) {
        _ if start.ephemeral && !disk.read_only => qemu_img::require()?,
        (Some(_), DiskFormat::Qcow2) => qemu_img::require()?,
        (Some(size), DiskFormat::Raw) => room::check_length(&disk.path, size)?,
        (None, _) => {}
    }
    let warnings = [
        damage(&image, writes)?,
        surprise(disk, &image),
        sectors::warning(disk, &image, &backing),
    ];
    Ok(warnings.into_iter().flatten().collect())
}

/// QEMU still reads a corrupt image, which is a way to save its data.
fn damage(image: &Image, writes: bool) -> Result<Option<String>, Failure> {
    const CORRUPT: &str =
        "QEMU has marked it as corrupt; copy it, and repair it with `qemu-img check -r all`";
    const SHORT: &str = "it was cut short, and what is missing reads as zeros; restore it";
    match image.qcow2() {
        Some(qcow2) if qcow2.is_marked_corrupt() && writes => Err(Failure::host(CORRUPT)),
        Some(qcow2) if qcow2.is_marked_corrupt() => Ok(Some(CORRUPT.to_owned())),
        Some(qcow2) if qcow2.lacks_tables(image.length) => Ok(Some(SHORT.to_owned())),
        _ => Ok(None),
    }
}

/// Never a failure: a guest can write any header to its raw disk, and must still start.
fn surprise(disk: &Disk, image: &Image) -> Option<String> {
    let unmet = disk.size.filter(|size| size.0 > image.size);
    let is_fixed = disk.read_only || image.is_device;
    // A CD image is a sound raw disk, as long as nothing is added to it.
    let is_odd = |it: &Foreign| *it != Foreign::Iso || (unmet.is_some() && !is_fixed);
    let Some(foreign) = image.foreign.filter(is_odd) else {
        let reason = match disk.read_only {
            true => "read-only",
            false => "a device",
        };
        let size = unmet.filter(|_| is_fixed)?;
        return Some(format!("it is {reason}, so it does not grow to {size}"));
    };
    let (name, remedy) = (foreign.name(), foreign.remedy());
    let length = unmet.map_or_else(String::new, |size| {
        format!(". It does not grow to {size}; if it is a raw disk, grow it with `truncate`")
    });
    Some(format!(
        "it is used as a raw disk (`format`), but looks like {name}; if it is one, {remedy}{length}"
    ))
}

/// QEMU lets nothing else use a file that it writes to. Links hide that from the spec's reader.
fn check_sharing(disk: &Disk, backing_files: &[Image], start: &Start) -> Result<(), Failure> {
    let own = FileId::at(&disk.path);
    let twice = |field: &str| {
        Failure::host(format!(
            "it is the same file as {field}, and one of them is written to; remove one"
        ))
    };
    let mut is_earlier = true;
    for other in start.disks {
        is_earlier &= other.field != disk.field;
        if other.field == disk.field || !start.writes(other) {
            continue;
        }
        let written = FileId::at(&other.path);
        // Of two writers, the later one says so.
        if written == own && (is_earlier || !start.writes(disk)) {
            return Err(twice(&other.field));
        }
        if let Some(base) = backing_files.iter().find(|base| base.id == written) {
            let (base, field) = (chain::shown(&base.path), &other.field);
            return Err(Failure::host(format!(
                "its backing file {base} is written to as {field}; set `readOnly` there"
            )));
        }
    }
    let is_own = |cdrom: &&Cdrom| matches!(&cdrom.image, Some(Location::Path(path)) if FileId::at(path) == own);
    let cdrom = start
        .cdroms
        .iter()
        .filter(|_| start.writes(disk))
        .find(is_own);
    cdrom.map_or(Ok(()), |cdrom| Err(twice(&cdrom.field)))
}

fn check_missing(disk: &Disk, start: &Start) -> Result<Vec<String>, Failure> {
    require_recipe(disk)?;
    let folder = folder_of(&disk.path);
    if !start.ephemeral {
        check_folder(folder, start.account)?;
    }
    check_sharing(disk, &[], start)?;
    let (local, url) = match disk.source.as_ref().map(|it| (&it.location, Sums::of(it))) {
        Some((Location::Path(path), sums)) => (Some(inspect(path, !sums.is_empty())?), None),
        Some((Location::Url(url), _)) => (None, Some(url.to_string())),
        None => (None, None),
    };
    let mut warnings = Vec::new();
    let needs_qemu_img = start.ephemeral
        || disk.format == DiskFormat::Qcow2
        || local.as_ref().is_some_and(|it| it.format != Format::RAW)
        || url.as_deref().is_some_and(names_no_raw_image);
    if needs_qemu_img {
        qemu_img::require()?;
    } else if url.is_some()
        && let Err(lack) = qemu_img::require()
    {
        warnings.push(format!("unless its source is a raw image, {lack}"));
    }
    let local = local.and_then(Inspected::plain);
    if !start.ephemeral && disk.format == DiskFormat::Raw {
        room::check_length(
            folder,
            size_for(disk, local.as_ref().map_or(0, |it| it.size)),
        )?;
    }
    // What a killed runner left may fill the volume, and goes only when the disk is made.
    if !start.ephemeral && !staging::folder_for(&disk.path).exists() {
        warnings.extend(room::check(folder, disk.format, local.as_ref())?);
    }
    warnings.extend(local.and_then(|image| sectors::warning(disk, &image, &[])));
    Ok(warnings)
}

fn names_no_raw_image(url: &str) -> bool {
    let is_packing = |ending: &&str| ["gz", "xz", "zst", "bz2"].contains(ending);
    let ending = url.rsplit('.').find(|ending| !is_packing(ending));
    ending.is_some_and(|it| ["qcow2", "vmdk", "vdi", "vhdx", "vhd"].contains(&it))
}

fn check_folder(folder: &Path, account: Option<&Account>) -> Result<(), Failure> {
    let shown = folder.display();
    access(folder, AccessFlags::W_OK | AccessFlags::X_OK).map_err(|errno| {
        Failure::host(format!(
            "it cannot be made in {shown}: {}; create that folder, writable for this user",
            errno.desc()
        ))
    })?;
    let entered = as_qemu(account, || folder.join(".").metadata());
    entered.map(drop).map_err(|error| {
        Failure::host(format!(
            "QEMU could not reach it in {shown}: {error}; let the user of --run-as into that folder"
        ))
    })
}
