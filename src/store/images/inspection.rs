//! The checks of a source that need neither qemu-img nor all of its bytes.

use std::io::Read;
use std::path::Path;

use super::failures::{cannot, damaged, refusal, unpacking_failed};
use super::header::{self, Evidence, FLATTEN, Format, IN_PARTS};
use super::image::Image;
use super::imported::{self, Flaw};
use super::layout;
use super::unpack::{Packing, Unpacker};
use crate::api::Failure;
use crate::spec::DiskFormat;
use crate::sys::locks::{QEMU_WRITES, is_locked};

const ENDS_EARLY: &str = "the file ends before its content";

/// A source in a file. All but a qcow2 image is open as a raw one.
pub struct Inspected {
    pub image: Image,
    /// Of what it unpacks to, if it is packed.
    pub format: Format,
    pub is_packed: bool,
}

impl Inspected {
    /// The image, if a guest could use it as it is.
    pub fn plain(self) -> Option<Image> {
        (!self.is_packed && matches!(self.format, Format::Disk(_))).then_some(self.image)
    }
}

/// Opens a local source, if all that can be checked at once is acceptable.
pub fn inspect(path: &Path, has_checksum: bool) -> Result<Inspected, Failure> {
    let name = path.display().to_string();
    let raw = Image::open(path, DiskFormat::Raw)
        .map_err(|failure| Failure::host(format!("its source is not ready: {failure}")))?;
    let packing = Packing::of(&raw.head);
    let head = match packing {
        Some(packing) => unpacked_head(&raw, packing, &name)?,
        None => raw.head.clone(),
    };
    let format = header::source_format(&head).map_err(|reason| refusal(&name, &reason))?;
    if is_locked(&raw.file, QEMU_WRITES) {
        return Err(Failure::host(format!(
            "the source {name} is the disk of a running VM; stop that VM first"
        )));
    }
    let length = match packing {
        None => raw.length,
        Some(_) if head.len() < layout::HEAD => head.len() as u64,
        // Not known yet, so one that no check objects to.
        Some(_) => 1 << 63,
    };
    if format == Format::RAW {
        let evidence = Evidence {
            length,
            served_as_page: false,
            has_checksum,
        };
        header::vet_raw(&head, evidence).map_err(|reason| refusal(&name, &reason))?;
    }
    match packing {
        None => require_whole(raw, &name),
        Some(_) => Ok(Inspected {
            image: raw,
            format,
            is_packed: true,
        }),
    }
}

fn unpacked_head(image: &Image, packing: Packing, name: &str) -> Result<Vec<u8>, Failure> {
    let unreadable = |error| cannot("read", &image.path, &error);
    let failed = |fault| unpacking_failed(name, packing, &fault);
    let mut file = &image.file;
    std::io::Seek::rewind(&mut file).map_err(unreadable)?;
    let (mut unpacker, mut head, mut buffer) = (Unpacker::new(packing), Vec::new(), [0; 4096]);
    loop {
        let count = file.read(&mut buffer).map_err(unreadable)?;
        if count == 0 {
            return unpacker.check_end().map(|()| head).map_err(failed);
        }
        let mut input = &buffer[..count];
        while let Some(piece) = unpacker.next(&mut input).map_err(failed)? {
            head.extend(piece.iter().take(layout::HEAD - head.len()));
            if head.len() == layout::HEAD {
                return Ok(head);
            }
        }
    }
}

/// For a file that is not packed, and was opened as raw.
pub fn require_whole(raw: Image, name: &str) -> Result<Inspected, Failure> {
    let format = header::whole_format(&raw.head, raw.foreign);
    let format = format.map_err(|reason| refusal(name, &reason))?;
    let image = match format {
        Format::Disk(format) => raw.read_as(format)?,
        Format::Imported(format) => {
            imported::vet(format, &raw).map_err(|flaw| match flaw {
                Flaw::HasParent => refusal(name, &format!("refers to a parent image; {FLATTEN}")),
                Flaw::HasExtents => refusal(name, &format!("{IN_PARTS}; {FLATTEN}")),
                Flaw::Cut => damaged(name, ENDS_EARLY),
                Flaw::Damaged => damaged(name, "its header makes no sense"),
                Flaw::Unreadable(error) => cannot("read", &raw.path, &error),
            })?;
            raw
        }
    };
    let is_short = image
        .qcow2()
        .map(|it| it.is_cut_short(&image.file, image.length));
    match is_short {
        Some(Ok(true)) => Err(damaged(name, ENDS_EARLY)),
        Some(Err(error)) => Err(cannot("read", &image.path, &error)),
        _ => Ok(Inspected {
            image,
            format,
            is_packed: false,
        }),
    }
}
