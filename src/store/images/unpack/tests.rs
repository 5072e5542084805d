use std::io::Read;

use proptest::prelude::*;

use super::*;

const ALL: [Packing; 4] = [Packing::Gzip, Packing::Xz, Packing::Zstd, Packing::Bzip2];

pub fn pack(packing: Packing, content: &[u8]) -> Vec<u8> {
    let mut encoder: Box<dyn Read> = match packing {
        Packing::Gzip => Box::new(flate2::read::GzEncoder::new(content, Default::default())),
        Packing::Xz => Box::new(liblzma::read::XzEncoder::new(content, 0)),
        Packing::Bzip2 => Box::new(bzip2::read::BzEncoder::new(content, Default::default())),
        Packing::Zstd => {
            let mut encoder = zstd::stream::read::Encoder::new(content, 1).unwrap();
            encoder.include_checksum(true).unwrap();
            Box::new(encoder)
        }
    };
    let mut packed = Vec::new();
    encoder.read_to_end(&mut packed).unwrap();
    packed
}

fn unpack(packing: Packing, stream: &[u8], piece: usize) -> Result<Vec<u8>, Fault> {
    let (mut unpacker, mut content) = (Unpacker::new(packing), Vec::new());
    for mut input in stream.chunks(piece) {
        while let Some(bytes) = unpacker.next(&mut input)? {
            content.extend_from_slice(bytes);
        }
    }
    unpacker.check_end().map(|()| content)
}

#[test]
fn members_and_padding_arrive_in_pieces_of_any_size() {
    let parts = [vec![7; 3 * PIECE], Vec::new(), b"the end".to_vec()];
    for packing in ALL {
        let [first, empty, last] = parts.each_ref().map(|part| pack(packing, part));
        let stream = [first, vec![0; 8], empty, last, vec![0; 512]].concat();
        assert_eq!(Packing::of(&stream[..SIGNATURE]), Some(packing));
        for piece in [1, 7, stream.len()] {
            let content = unpack(packing, &stream, piece);
            assert!(content == Ok(parts.concat()), "{packing:?} by {piece}");
        }
    }
}

#[test]
fn no_cut_within_a_member_and_no_changed_byte_passes() {
    let content = b"some content, and some more content".repeat(3);
    for packing in ALL {
        let member = pack(packing, &content);
        let stream = member.repeat(2);
        for at in 1..stream.len() {
            if at != member.len() {
                let cut = unpack(packing, &stream[..at], 64);
                assert_eq!(cut, Err(Fault::Cut), "{packing:?} at {at}");
            }
            let mut changed = stream.clone();
            changed[at] ^= 0x10;
            // Some bytes, such as a date, have no bearing on the content.
            if let Ok(found) = unpack(packing, &changed, 64) {
                assert!(found == content.repeat(2), "{packing:?} at {at}");
            }
        }
    }
}

#[test]
fn only_gzip_may_have_a_trailer_and_only_a_short_one() {
    let openwrt = b"\0\0\0\0\0\0\0\0{ \"metadata_version\": \"1.1\" }\n\x1f\x8bFWx0";
    for packing in ALL {
        let with = |trailer: &[u8]| {
            let stream = [&pack(packing, b"content"), trailer].concat();
            unpack(packing, &stream, 5)
        };
        match packing {
            Packing::Gzip => assert_eq!(with(openwrt), Ok(b"content".to_vec())),
            _ => assert_eq!(with(openwrt), Err(Fault::Damaged)),
        }
        for byte in [0, 1] {
            assert_eq!(with(&vec![byte; LONGEST_TRAILER + 1]), Err(Fault::Damaged));
        }
    }
}

#[test]
fn a_stream_cannot_ask_for_any_amount_of_memory() {
    let zstd = b"\x28\xb5\x2f\xfd\x00\xa0\x01\x00\x00";
    assert_eq!(unpack(Packing::Zstd, zstd, 9), Err(Fault::WindowTooLarge));
    let mut xz = pack(Packing::Xz, b"content");
    // The first block's header: a dictionary of 1 GiB, and its checksum.
    xz[16] = 36;
    let sum = crc32fast::hash(&xz[12..20]);
    xz[20..24].copy_from_slice(&sum.to_le_bytes());
    assert_eq!(unpack(Packing::Xz, &xz, 64), Err(Fault::WindowTooLarge));
}

proptest! {
    #[test]
    fn no_bytes_cause_a_panic_or_a_loop(
        which in 0..4usize,
        kept in 4..24usize,
        rest in prop::collection::vec(any::<u8>(), 0..200),
    ) {
        let start = pack(ALL[which], b"some content that is long enough");
        let _ = unpack(ALL[which], &[&start[..kept], &rest].concat(), 16);
    }
}
