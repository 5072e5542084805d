//! Makes one full snapshot of a chain.

use std::path::Path;

use super::taking::Report;
use crate::api::Failure;
use crate::spec::DiskFormat;
use crate::store::images::{Image, Job, qemu_img};
use crate::store::snapshots::manifest::Manifest;
use crate::store::snapshots::{Draft, Snapshot};
use crate::sys::sparse;

/// It keeps the id and the bitmaps, and so can take the place of `from` as a base.
pub fn merge(from: &Path, folder: &Path, job: &Job) -> Result<Report, Failure> {
    let snapshot = Snapshot::open(from)?;
    let mut draft = Draft::create(folder)?;
    snapshot.verify(job)?;
    draft.manifest = Manifest {
        base: None,
        ..snapshot.manifest.clone()
    };
    draft
        .manifest
        .disks
        .iter_mut()
        .for_each(|it| it.base_file = None);
    for name in snapshot.manifest.files.keys() {
        if snapshot.manifest.disks.iter().any(|it| it.file == *name) {
            let image = Image::open(&snapshot.folder.join(name), DiskFormat::Qcow2)?;
            qemu_img::convert(&image, &draft.reserve(name), DiskFormat::Qcow2, job)?;
        } else {
            let copied = sparse::copy(&snapshot.file(name)?, &draft.add(name)?);
            copied.map_err(|error| draft.unwritable(&error))?;
        }
    }
    Ok(Report {
        manifest: draft.close(job)?,
        warnings: Vec::new(),
    })
}
