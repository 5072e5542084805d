//! What the first bytes of an image say about it.

use crate::spec::DiskFormat;

/// Enough for every signature below.
pub const LENGTH: usize = 512;

const QCOW_MAGIC: &[u8] = b"QFI\xfb";
const EXTERNAL_DATA_FILE: u64 = 1 << 2;

const ARCHIVES: &[(usize, &[u8], &str)] = &[
    (0, b"\xfd7zXZ\0", "xz"),
    (0, b"\x1f\x8b\x08", "gzip"),
    (0, b"\x28\xb5\x2f\xfd", "zstd"),
    (0, b"\x04\x22\x4d\x18", "lz4"),
    (4, b"1AY&SY", "bzip2"),
    (0, b"PK\x03\x04", "zip"),
    (0, b"7z\xbc\xaf\x27\x1c", "7z"),
    (257, b"ustar", "tar"),
];

const OTHER_IMAGES: &[(usize, &[u8], &str)] = &[
    (0, b"KDMV", "VMDK"),
    (0, b"# Disk DescriptorFile", "VMDK"),
    (0, b"vhdxfile", "VHDX"),
    (0, b"conectix", "VHD"),
    (64, b"\x7f\x10\xda\xbe", "VDI"),
    (0, b"QED\0", "QED"),
    (0, b"QFI\xfb\0\0\0\x01", "qcow (version 1)"),
];

pub struct Qcow2 {
    pub size: u64,
    has_backing_file: bool,
    has_data_file: bool,
    encrypted: bool,
}

impl Qcow2 {
    pub fn parse(head: &[u8]) -> Option<Self> {
        let word = |at: usize| Some(u32::from_be_bytes(*head.get(at..)?.first_chunk()?));
        let long = |at: usize| Some(u64::from_be_bytes(*head.get(at..)?.first_chunk()?));
        if !head.starts_with(QCOW_MAGIC) {
            return None;
        }
        let incompatible_features = match word(4)? {
            2 => 0,
            3 => long(72)?,
            _ => return None,
        };
        Some(Self {
            size: long(24)?,
            has_backing_file: long(8)? != 0,
            has_data_file: incompatible_features & EXTERNAL_DATA_FILE != 0,
            encrypted: word(32)? != 0,
        })
    }
}

/// The format of a source that starts with `head`, or the rest of a sentence on why it is refused.
///
/// An image that names other files would have qemu-img or QEMU read any file of the host into the
/// guest's disk, so neither may see it.
pub fn source_format(head: &[u8]) -> Result<DiskFormat, String> {
    const FLATTEN: &str = "if you trust it, make it whole with `qemu-img convert`";
    let find = |signatures: &[(usize, &[u8], &'static str)]| {
        signatures
            .iter()
            .find(|(at, magic, _)| head.get(*at..).is_some_and(|rest| rest.starts_with(magic)))
            .map(|(_, _, name)| *name)
    };
    if let Some(qcow2) = Qcow2::parse(head) {
        return if qcow2.has_backing_file {
            Err(format!("refers to a backing file; {FLATTEN}"))
        } else if qcow2.has_data_file {
            Err(format!("refers to an external data file; {FLATTEN}"))
        } else if qcow2.encrypted {
            Err("is encrypted; decrypt it with `qemu-img convert`".to_owned())
        } else {
            Ok(DiskFormat::Qcow2)
        };
    }
    if let Some(name) = find(ARCHIVES) {
        Err(format!(
            "is an archive ({name}), not a disk image; unpack it, and name the raw or qcow2 image"
        ))
    } else if let Some(name) = find(OTHER_IMAGES) {
        Err(format!(
            "is a {name} image; convert it with `qemu-img convert -O qcow2`"
        ))
    } else if head.starts_with(QCOW_MAGIC) {
        Err("has a damaged qcow2 header; fetch it again".to_owned())
    } else if is_web_page(head) {
        Err("is a web page, not a disk image; name the raw or qcow2 file itself".to_owned())
    } else if head.len() < LENGTH {
        Err(format!(
            "has only {} bytes, so it is no disk image; name a raw or qcow2 file",
            head.len()
        ))
    } else {
        Ok(DiskFormat::Raw)
    }
}

fn is_web_page(head: &[u8]) -> bool {
    let text = head.trim_ascii_start().to_ascii_lowercase();
    ["<!doctype html", "<html", "<?xml"]
        .iter()
        .any(|start| text.starts_with(start.as_bytes()))
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;

    fn head(parts: &[(usize, &[u8])]) -> Vec<u8> {
        let mut head = vec![0; LENGTH];
        for (at, bytes) in parts {
            head[*at..at + bytes.len()].copy_from_slice(bytes);
        }
        head
    }

    /// The header of an image of 1 MiB, with one byte changed.
    pub fn qcow2(at: usize, byte: u8) -> Vec<u8> {
        head(&[(0, b"QFI\xfb\0\0\0\x03"), (29, &[0x10]), (at, &[byte])])
    }

    #[test]
    fn the_content_decides_the_format() {
        assert_eq!(source_format(&qcow2(7, 3)), Ok(DiskFormat::Qcow2));
        assert_eq!(source_format(&qcow2(7, 2)), Ok(DiskFormat::Qcow2));
        let boot_sector = head(&[(510, b"\x55\xaa")]);
        assert_eq!(source_format(&boot_sector), Ok(DiskFormat::Raw));
        assert_eq!(Qcow2::parse(&qcow2(7, 3)).unwrap().size, 1 << 20);
    }

    #[test]
    fn what_is_no_whole_image_is_refused() {
        for (head, reason) in [
            (qcow2(14, 2), "backing file"),
            (qcow2(79, 4), "data file"),
            (qcow2(35, 2), "encrypted"),
            (qcow2(7, 1), "version 1"),
            (qcow2(7, 9), "damaged"),
            (qcow2(7, 3)[..40].to_vec(), "damaged"),
            (head(&[(0, b"\xfd7zXZ\0")]), "archive (xz)"),
            (head(&[(0, b"BZh91AY&SY")]), "archive (bzip2)"),
            (head(&[(0, b"disk.raw"), (257, b"ustar")]), "archive (tar)"),
            (head(&[(0, b"KDMV")]), "VMDK"),
            (b"\n<!DOCTYPE HTML PUBLIC".to_vec(), "web page"),
            (Vec::new(), "only 0 bytes"),
        ] {
            let refusal = source_format(&head).unwrap_err();
            assert!(refusal.contains(reason), "{refusal}");
        }
    }

    proptest! {
        #[test]
        fn no_header_with_a_backing_file_passes(
            rest in prop::collection::vec(any::<u8>(), 0..LENGTH),
            version in 0..5u32,
            offset in 1..u64::MAX,
        ) {
            let head = [QCOW_MAGIC, &version.to_be_bytes(), &offset.to_be_bytes(), &rest].concat();
            prop_assert!(source_format(&head).is_err());
        }
    }
}
