//! The files that a qcow2 image depends on, found as QEMU finds them.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::image::{FileId, Image};
use super::qcow2::{Qcow2, read_up_to};
use super::staging::folder_of;
use crate::api::Failure;
use crate::spec::DiskFormat;
use crate::sys::account::{Account, as_qemu};
use crate::sys::locks::{QEMU_WRITES, is_locked};
use crate::text::printable;

/// The image at `path`, and then its backing files.
pub fn whole_chain(path: &Path, format: DiskFormat) -> Result<Vec<Image>, Failure> {
    let top = Image::open(path, format)?;
    let backing = backing_files(&top, false, None, |_| false)?;
    Ok([top].into_iter().chain(backing).collect())
}

/// The file at `path`, and the backing and data files that it names, as far as they can be read. An
/// image that cannot run for the moment, or only with a key, needs them all the same.
pub fn with_named_files(path: &Path) -> Vec<PathBuf> {
    let (mut files, mut seen) = (vec![path.to_owned()], Vec::new());
    let mut next = Image::open_raw(path).ok();
    while let Some(image) = next.filter(|it| !seen.contains(&it.id)) {
        let names = Qcow2::parse(&image.head).and_then(|it| it.references(&image.file).ok());
        let names = names.unwrap_or_default();
        let [backing, data] = [names.backing_file, names.data_file]
            .map(|name| Some(folder_of(&image.path).join(local(&name?)?)));
        next = backing.as_deref().and_then(|it| Image::open_raw(it).ok());
        files.extend(backing.into_iter().chain(data));
        seen.push(image.id);
    }
    files
}

/// Whether a qcow2 image has this size, and names no file but this `backing` one.
pub fn check_confined(file: &File, size: u64, backing: Option<&Path>) -> Result<(), &'static str> {
    let head = read_up_to(file, 0, 512)
        .ok()
        .and_then(|head| Qcow2::parse(&head));
    let head = head.filter(|it| it.size == size && !it.encrypted && !it.is_marked_corrupt());
    let head = head.ok_or("it is no sound qcow2 image of the disk's size")?;
    let names = head.references(file).map_err(|_| "it cannot be read")?;
    let is_as_told = match backing {
        Some(path) => {
            names.backing_file.is_some_and(|it| it.as_os_str() == path)
                && names.backing_format.as_deref() == Some(b"qcow2")
        }
        None => !head.has_backing_file(),
    };
    (is_as_told && !head.has_data_file())
        .then_some(())
        .ok_or("it refers to a file that is not its base's")
}

/// The backing files of `top`, nearest first, each of which QEMU can use. The list ends early at one
/// that is no local file, or that `is_coming`. `writes` is whether QEMU writes to `top`.
pub fn backing_files(
    top: &Image,
    writes: bool,
    account: Option<&Account>,
    is_coming: impl Fn(&Path) -> bool,
) -> Result<Vec<Image>, Failure> {
    let mut chain: Vec<Image> = Vec::new();
    loop {
        let image = chain.last().unwrap_or(top);
        let Some(qcow2) = image.qcow2() else {
            return Ok(chain);
        };
        let owner = match chain.last() {
            None => "it".to_owned(),
            Some(image) => format!("its backing file {}", shown(&image.path)),
        };
        let refuse = |problem: String| Failure::host(format!("{owner} {problem}"));
        if qcow2.encrypted {
            let remedy = "the runner has no key; decrypt it with `qemu-img convert`";
            return Err(refuse(format!("is encrypted, and {remedy}")));
        }
        let references = qcow2.references(&image.file);
        let references = references.map_err(|error| refuse(format!("cannot be read: {error}")))?;
        let data_file = references.data_file.as_deref();
        check_data_file(&qcow2, data_file, writes && chain.is_empty(), account).map_err(refuse)?;

        let path = references.backing_file.as_deref().and_then(local);
        let path = path.map(|path| folder_of(&image.path).join(path));
        let Some(path) = path.filter(|path| !is_coming(path)) else {
            return Ok(chain);
        };
        let format = references.backing_format.as_deref();
        let seen = Vec::from_iter(chain.iter().chain([top]).map(|image| &image.id));
        let next = open_backing_file(&path, format, &seen, account).map_err(|problem| {
            refuse(format!(
                "needs the backing file {}, which {problem}",
                shown(&path)
            ))
        })?;
        chain.push(next);
    }
}

fn open_backing_file(
    path: &Path,
    format: Option<&[u8]>,
    seen: &[&FileId],
    account: Option<&Account>,
) -> Result<Image, String> {
    const REBASE: &str = "`qemu-img rebase -u -b FILE -F FORMAT`";
    let image = as_qemu(account, || Image::open_raw(path)).map_err(|error| {
        let remedy = remedy(&error, account);
        format!("does not open: {error}; {remedy}, or name its new place with {REBASE}")
    })?;
    if seen.contains(&&image.id) {
        return Err(format!(
            "leads in a circle; name the right one with {REBASE}"
        ));
    }
    if is_locked(&image.file, QEMU_WRITES) {
        return Err("another VM writes to; stop that VM first".to_owned());
    }
    // Where the image above names no format, QEMU probes.
    if !format.map_or_else(|| Qcow2::parse(&image.head).is_some(), |it| it == b"qcow2") {
        return Ok(image);
    }
    image.read_as(DiskFormat::Qcow2).map_err(|_| {
        format!("is no sound qcow2 image; restore it, or correct its format with {REBASE}")
    })
}

/// QEMU takes a relative name from its working directory, which is the runner's.
fn check_data_file(
    qcow2: &Qcow2,
    name: Option<&Path>,
    writes: bool,
    account: Option<&Account>,
) -> Result<(), String> {
    const AMEND: &str = "give its full path with `qemu-img amend -o data_file=FILE`";
    if qcow2.has_data_file() && name.is_none() {
        return Err(format!("needs a data file, but names none; {AMEND}"));
    }
    let Some(path) = name.and_then(local) else {
        return Ok(());
    };
    let open = || {
        Image::open_raw(&path)?;
        File::options().read(true).write(writes).open(&path)
    };
    as_qemu(account, open).map(drop).map_err(|error| {
        let (path, remedy) = (shown(&path), remedy(&error, account));
        format!("needs the data file {path}, which does not open: {error}; {remedy}, or {AMEND}")
    })
}

/// `None` for a name with a protocol, such as `nbd:` or `json:`.
fn local(name: &Path) -> Option<PathBuf> {
    let mut marks = name.as_os_str().as_bytes().iter();
    (marks.find(|byte| b":/".contains(byte)) != Some(&b':')).then(|| name.to_owned())
}

fn remedy(error: &io::Error, account: Option<&Account>) -> String {
    match (error.kind(), account) {
        (io::ErrorKind::PermissionDenied, None) => "give this user access to it".to_owned(),
        (io::ErrorKind::PermissionDenied, Some(it)) => format!("give user `{}` access", it.name),
        _ => "put it there".to_owned(),
    }
}

/// The name comes out of an image.
pub fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_bytes())
}
