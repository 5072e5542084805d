use proptest::prelude::*;

use super::super::qcow2::tests::image as qcow2;
use super::*;

const MIB: u64 = Bytes::MIB;

fn head(parts: &[(usize, &[u8])]) -> Vec<u8> {
    let mut head = vec![0; layout::HEAD];
    for (at, bytes) in parts {
        head[*at..at + bytes.len()].copy_from_slice(bytes);
    }
    head
}

fn of_length(length: u64) -> Evidence {
    Evidence {
        length,
        ..Evidence::default()
    }
}

/// With a volume of 2 MiB.
fn iso() -> Vec<u8> {
    head(&[(32768, b"\x01CD001"), (32768 + 81, &[4])])
}

#[test]
fn the_content_decides_the_format() {
    assert_eq!(
        source_format(&qcow2(7, 3)),
        Ok(Format::Disk(DiskFormat::Qcow2))
    );
    assert_eq!(
        source_format(&qcow2(7, 2)),
        Ok(Format::Disk(DiskFormat::Qcow2))
    );
    let boot_sector = head(&[(510, b"\x55\xaa")]);
    assert_eq!(source_format(&boot_sector), Ok(Format::RAW));
    assert_eq!(Qcow2::parse(&qcow2(7, 3)).unwrap().size, MIB);
}

#[test]
fn what_is_no_whole_image_is_refused() {
    for (head, reason) in [
        (qcow2(14, 2), "backing file"),
        (qcow2(79, 4), "data file"),
        (qcow2(79, 2), "corrupt"),
        (qcow2(35, 2), "encrypted"),
        (qcow2(7, 1), "version 1"),
        (qcow2(7, 9), "damaged"),
        (qcow2(23, 40), "damaged"),
        (qcow2(39, 1), "damaged"),
        (qcow2(7, 3)[..40].to_vec(), "damaged"),
        (head(&[(0, b"\xfd7zXZ\0")]), "archive (xz)"),
        (head(&[(0, b"BZh91AY&SY")]), "archive (bzip2)"),
        (head(&[(0, b"disk.raw"), (257, b"ustar")]), "archive (tar)"),
        (head(&[(0, b"PK\x03\x04")]), "archive (zip)"),
        (head(&[(0, b"COWD")]), "refers to others"),
        (head(&[(0, b"# Disk DescriptorFile")]), "refers to others"),
        (head(&[(0, b"QED\0")]), "a QED image"),
    ] {
        let refusal = source_format(&head).unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn text_is_refused_by_its_kind() {
    let sum = "0f".repeat(32);
    let utf16: Vec<_> = "\u{feff}<p>"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for (text, reason) in [
        (b"\n<!DOCTYPE HTML PUBLIC".to_vec(), "web page"),
        (
            b"\xef\xbb\xbf<!-- Anmeldung n\xf6tig -->".to_vec(),
            "web page",
        ),
        (utf16, "web page"),
        (br#"{"error": "denied"}"#.to_vec(), "JSON"),
        (format!("{sum}{sum}  a.qcow2\n").into(), "checksums"),
        (format!("# a\nSHA256 (a) = {sum}\n").into(), "checksums"),
        (
            b"version https://git-lfs.github.com/spec/v1".to_vec(),
            "LFS",
        ),
        (b"Access denied.\n".to_vec(), "is text"),
    ] {
        let refusal = vet_raw(&text.repeat(512), of_length(8191)).unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
    assert!(vet_raw(b"", of_length(0)).unwrap_err().contains("only 0"));
}

#[test]
fn a_content_type_counts_only_against_what_is_unlike_a_disk() {
    let served = |length| Evidence {
        served_as_page: true,
        ..of_length(length)
    };
    assert!(vet_raw(&[b'x'; 512], of_length(MIB)).is_ok());
    assert!(vet_raw(&[b'x'; 512], served(MIB)).is_err());
    assert!(vet_raw(&head(&[]), served(40_001)).is_err());
    assert!(vet_raw(&head(&[(510, b"\x55\xaa")]), served(40_001)).is_ok());
    for disk in [head(&[(0, b"<")]), vec![0xff; 512]] {
        assert!(vet_raw(&disk, served(MIB)).is_ok());
    }
}

#[test]
fn a_raw_image_must_hold_its_partitions_unless_it_has_a_checksum() {
    let mbr = head(&[(450, &[0x83]), (455, &[8]), (459, &[8]), (510, b"\x55\xaa")]);
    let gpt = |sector: usize| {
        let last_block = (2 * MIB / sector as u64 - 1).to_le_bytes();
        head(&[
            (sector, b"EFI PART"),
            (sector + 72, &[2]),
            (sector + 80, &[128, 0, 0, 0, 128]),
            (2 * sector, &[1]),
            (2 * sector + 40, &last_block),
        ])
    };
    for image in [mbr, gpt(512), gpt(4096), iso()] {
        assert_eq!(vet_raw(&image, of_length(2 * MIB)), Ok(()));
        let mut short = of_length(2 * MIB - 512);
        assert!(vet_raw(&image, short).unwrap_err().contains("need 2Mi"));
        short.has_checksum = true;
        assert_eq!(vet_raw(&image, short), Ok(()));
    }
}

#[test]
fn a_large_disk_that_once_held_a_cd_image_is_a_raw_one() {
    assert_eq!(Foreign::of(&iso(), &[], 2 * MIB), Some(Foreign::Iso));
    assert_eq!(Foreign::of(&iso(), &[], 1024 * MIB), None);
}

proptest! {
    #[test]
    fn no_header_with_a_backing_file_passes(version in 0..5u8, offset in prop_oneof![1..513u64, 1..u64::MAX]) {
        let mut head = qcow2(7, version);
        head[8..16].copy_from_slice(&offset.to_be_bytes());
        prop_assert!(source_format(&head).is_err());
    }

    #[test]
    fn no_partition_table_causes_a_panic(table in prop::collection::vec(any::<u8>(), 600)) {
        let (magic, entries) = ((512, &b"EFI PART"[..]), (584, &[2, 0, 0, 0, 0, 0, 0, 0][..]));
        layout::least_length(&head(&[(446, &table), (510, b"\x55\xaa"), magic]));
        layout::least_length(&head(&[(520, &table), magic, entries, (596, &[128, 0, 0, 0])]));
    }
}

#[test]
fn a_binary_file_from_beside_the_image_is_refused() {
    for (start, kind) in [
        (&b"\x89\x02\x33\x04"[..], "a signature"),
        (b"d8:announce", "a torrent"),
    ] {
        let file = [start, &[0x01, 0xff].repeat(281)].concat();
        let evidence = Evidence {
            length: file.len() as u64,
            ..Evidence::default()
        };
        assert!(vet_raw(&file, evidence).unwrap_err().contains(kind));
    }
}
