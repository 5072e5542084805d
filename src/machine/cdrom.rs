//! CD drives.

use super::context::Context;
use super::device::{Device, Setting};
use super::disk::FIELD;
use super::part::Part;
use crate::spec::{Cdrom, Location};

pub fn id(drive: usize) -> String {
    format!("cd{drive}")
}

/// What QEMU starts with. A URL that holds a secret is inserted over QMP instead.
pub fn first_disc(image: Option<&Location>) -> Option<&Location> {
    image.filter(|image| image.expose() == image.to_string())
}

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    if cx.spec.cdroms.is_empty() && cx.revision().default_cd_drive {
        let drive = Part::device("ide-cd").set("bus", "ide.2");
        return vec![Device::new("default-cd", FIELD).guest([drive])];
    }
    let cdroms = cx.spec.cdroms.iter().enumerate();
    cdroms
        .map(|(drive, cdrom)| device(cx, drive, cdrom))
        .collect()
}

fn device(cx: &Context, drive: usize, cdrom: &Cdrom) -> Device {
    let disc_id = format!("{}-drive", id(drive));
    // Unlike `-blockdev`, `-drive` closes the image when it is taken out.
    let disc = first_disc(cx.board.first_discs.get(drive).and_then(Option::as_ref)).map(|image| {
        Part::of("drive")
            .set("id", &disc_id)
            .set("if", "none")
            .set("media", "cdrom")
            .set("format", "raw")
            .set("readonly", true)
            .set("file", image.expose())
    });
    let part = Part::device("ide-cd")
        .set("id", id(drive))
        .set("bus", format!("ide.{drive}"))
        .set_some("drive", disc.as_ref().map(|_| &disc_id))
        .set_some("bootindex", cdrom.bootindex);
    let image = cdrom.image.clone();
    Device::new(id(drive), FIELD)
        .backend(disc)
        .guest([part])
        .live(Some(Setting::Disc { drive, image }))
}
