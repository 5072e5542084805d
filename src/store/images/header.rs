//! What kind of file an image is, by its signatures.

use super::qcow2::{self, Qcow2};
use super::unpack::Packing;
use super::{document, layout};
use crate::spec::{Bytes, DiskFormat};

pub const SECTOR: usize = 512;
/// A file that is shorter is unlike a disk, whatever its length.
const SMALLEST_DISK: u64 = 64 << 10;
/// A disk that is longer than its CD volume by more than this only held a CD image once.
const ISO_PADDING: u64 = 16 << 20;

pub const FLATTEN: &str = "if you trust it, make it whole with `qemu-img convert`";
pub const IN_PARTS: &str = "is one file of a VMDK image that refers to others";

const ARCHIVES: &[(usize, &[u8], &str)] = &[
    (0, b"\x04\x22\x4d\x18", "lz4"),
    (0, b"LZIP\x01", "lzip"),
    (0, b"\x89LZO\0", "lzop"),
    (0, b"PK\x03\x04", "zip"),
    (0, b"7z\xbc\xaf\x27\x1c", "7z"),
    (0, b"Rar!\x1a\x07", "rar"),
    (257, b"ustar", "tar"),
];

const OTHER_IMAGES: &[(usize, &[u8], &str)] = &[
    (0, b"KDMV", "VMDK"),
    (0, b"COWD", "VMDK"),
    (0, b"# Disk DescriptorFile", "VMDK"),
    (0, b"vhdxfile", "VHDX"),
    (0, b"conectix", "VHD"),
    (64, b"\x7f\x10\xda\xbe", "VDI"),
    (0, b"QED\0", "QED"),
    (0, b"WithoutFreeSpace", "Parallels"),
    (0, b"WithouFreSpacExt", "Parallels"),
    (0, b"QFI\xfb\0\0\0\x01", "qcow (version 1)"),
];

/// In the last sector.
const FOOTERS: &[(usize, &[u8], &str)] = &[(0, b"conectix", "VHD"), (0, b"koly\0\0\0\x04", "DMG")];

/// What a source may be, once it is unpacked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Disk(DiskFormat),
    Imported(Imported),
}

/// The formats of other hypervisors, which are always converted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Imported {
    Vmdk,
    Vdi,
    Vhdx,
    Vhd,
}

impl Format {
    pub const RAW: Self = Self::Disk(DiskFormat::Raw);

    pub fn name(self) -> &'static str {
        match self {
            Self::Disk(format) => format.name(),
            Self::Imported(Imported::Vmdk) => "VMDK",
            Self::Imported(Imported::Vdi) => "VDI",
            Self::Imported(Imported::Vhdx) => "VHDX",
            Self::Imported(Imported::Vhd) => "VHD",
        }
    }
}

/// What a file looks like that is no plain raw disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Foreign {
    Qcow2,
    Image(&'static str),
    Archive(&'static str),
    Iso,
}

impl Foreign {
    pub fn of(head: &[u8], last_sector: &[u8], length: u64) -> Option<Self> {
        let is_iso = layout::iso_length(head).is_some_and(|iso| length <= iso + ISO_PADDING);
        Self::by_head(head)
            .or_else(|| find(FOOTERS, last_sector).map(Self::Image))
            .or(is_iso.then_some(Self::Iso))
    }

    fn by_head(head: &[u8]) -> Option<Self> {
        (Packing::of(head).map(Packing::name))
            .or_else(|| find(ARCHIVES, head))
            .map(Self::Archive)
            .or_else(|| find(OTHER_IMAGES, head).map(Self::Image))
            .or(head.starts_with(qcow2::MAGIC).then_some(Self::Qcow2))
    }

    pub fn name(self) -> String {
        match self {
            Self::Qcow2 => "a qcow2 image".to_owned(),
            Self::Image(name) => format!("a {name} image"),
            Self::Archive(name) => format!("an archive ({name})"),
            Self::Iso => "an ISO image".to_owned(),
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Qcow2 => "set `format: qcow2`",
            Self::Image("VMDK" | "VDI" | "VHDX" | "VHD") => {
                "make it the `source` of a disk, or convert it with `qemu-img convert -O qcow2`"
            }
            Self::Image(_) => "convert it with `qemu-img convert -O qcow2`",
            Self::Archive(_) => "unpack it, and name the raw or qcow2 image",
            Self::Iso => "attach it as a `cdrom`, or make it the `source` of a disk",
        }
    }
}

fn find(signatures: &[(usize, &[u8], &'static str)], bytes: &[u8]) -> Option<&'static str> {
    signatures
        .iter()
        .find(|(at, magic, _)| bytes.get(*at..).is_some_and(|rest| rest.starts_with(magic)))
        .map(|(_, _, name)| *name)
}

/// The format of a source that starts with `head`, or the rest of a sentence on why it is refused.
/// The first sector is enough.
///
/// An image that names other files would have qemu-img or QEMU read any file of the host into the
/// guest's disk, so neither may see it.
pub fn source_format(head: &[u8]) -> Result<Format, String> {
    let imported = |format| Ok(Format::Imported(format));
    match Foreign::by_head(head) {
        Some(Foreign::Qcow2) => match Qcow2::parse(head) {
            None => Err("has a damaged qcow2 header; fetch it again".to_owned()),
            Some(it) if it.has_backing_file() => {
                Err(format!("refers to a backing file; {FLATTEN}"))
            }
            Some(it) if it.has_data_file() => {
                Err(format!("refers to an external data file; {FLATTEN}"))
            }
            Some(it) if it.encrypted => {
                Err("is encrypted; decrypt it with `qemu-img convert`".to_owned())
            }
            Some(it) if it.is_marked_corrupt() => Err(
                "is marked as corrupt; fetch it again, or repair it with `qemu-img check -r all`"
                    .to_owned(),
            ),
            Some(_) => Ok(Format::Disk(DiskFormat::Qcow2)),
        },
        Some(Foreign::Image("VMDK")) if head.starts_with(b"KDMV") => imported(Imported::Vmdk),
        Some(Foreign::Image("VMDK")) => Err(format!("{IN_PARTS}; {FLATTEN}")),
        Some(Foreign::Image("VDI")) => imported(Imported::Vdi),
        Some(Foreign::Image("VHDX")) => imported(Imported::Vhdx),
        Some(Foreign::Image("VHD")) => imported(Imported::Vhd),
        Some(Foreign::Archive(name)) => {
            let ova = if name == "tar" { ", as an OVA is" } else { "" };
            Err(format!(
                "is an archive ({name}){ova}; unpack it, and name the disk image that it holds"
            ))
        }
        Some(other) => Err(format!("is {}; {}", other.name(), other.remedy())),
        None => Ok(Format::RAW),
    }
}

/// Once the end is known too: only its last sector shows a VHD of fixed size.
pub fn whole_format(head: &[u8], foreign: Option<Foreign>) -> Result<Format, String> {
    match (source_format(head)?, foreign) {
        (Format::RAW, Some(Foreign::Image("VHD"))) => Ok(Format::Imported(Imported::Vhd)),
        (format, _) => Ok(format),
    }
}

/// What else is known of a source, once all of it is there.
#[derive(Clone, Copy, Default)]
pub struct Evidence {
    pub length: u64,
    pub served_as_page: bool,
    /// A checksum says what the user wants, and so overrules what is only likely.
    pub has_checksum: bool,
}

/// Any bytes are a raw image, so this looks for signs that they are not the ones that were meant.
pub fn vet_raw(head: &[u8], evidence: Evidence) -> Result<(), String> {
    let length = evidence.length;
    let text = document::as_text(head);
    let has_disk_length = length >= SMALLEST_DISK && length.is_multiple_of(SECTOR as u64);
    let is_disk_like = text.is_none() && (has_disk_length || layout::has_boot_sector(head));
    let least = layout::least_length(head);
    let kind = text.as_deref().and_then(document::kind);
    let companion = companion(head, length).filter(|_| !is_disk_like);
    let companion = companion.unwrap_or_default();
    match kind {
        Some(kind) if kind == document::WEB_PAGE || !evidence.has_checksum => {
            Err(format!("is {kind}"))
        }
        _ if length < SECTOR as u64 => Err(format!(
            "has only {length} bytes, so it is no disk image; name the image itself"
        )),
        _ if evidence.has_checksum => Ok(()),
        _ if evidence.served_as_page && !is_disk_like => Err(format!("is {}", document::WEB_PAGE)),
        _ if !companion.is_empty() => Err(format!(
            "is {companion}, not a disk image; name the image that it belongs to"
        )),
        // Whole sectors are no accident, and tests use such markers.
        _ if text.is_some() && !length.is_multiple_of(SECTOR as u64) => {
            Err("is text, not a disk image; name the image itself".to_owned())
        }
        _ if length < least => Err(format!(
            "is incomplete: it has {}, but its partitions or its volume need {}; fetch it again, \
             or give its `sha256` if it is meant to be so short",
            Bytes(length),
            Bytes(least)
        )),
        _ => Ok(()),
    }
}

/// The files that are no text, and are published beside an image.
fn companion(head: &[u8], length: u64) -> Option<&'static str> {
    const KINDS: &[(usize, &[u8], &str)] = &[
        (0, b"d8:announce", "a torrent"),
        (0, b"d7:comment", "a torrent"),
        (0, b"d10:created by", "a torrent"),
        (0, b"zsync: ", "a zsync file"),
    ];
    // An OpenPGP packet of type 2 with its length, and version 4.
    let is_signature = matches!(*head, [0x89, high, low, 4, ..]
        if u64::from(u16::from_be_bytes([high, low])) + 3 <= length);
    find(KINDS, head).or(is_signature.then_some("a signature"))
}

#[cfg(test)]
mod tests;
