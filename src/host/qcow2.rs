//! Unpacks a small, plain qcow2 image, as some distributions ship their UEFI variables in one.

/// Of a table's entry, the bits that are an offset in the file.
const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED: u64 = 1 << 62;
const READS_AS_ZEROS: u64 = 1;
/// More than any flash chip holds.
const LARGEST: usize = 16 << 20;

/// `None` for one that is damaged or compressed, or that needs a key or another file.
pub fn unpack(image: &[u8]) -> Option<Vec<u8>> {
    let word = |at: usize| Some(u32::from_be_bytes(*image.get(at..)?.first_chunk()?));
    let long = |at: usize| Some(u64::from_be_bytes(*image.get(at..)?.first_chunk()?));
    let offset = |entry: u64| usize::try_from(entry & OFFSET).ok();
    let features = match word(4)? {
        2 => 0,
        3 => long(72)?,
        _ => return None,
    };
    let (backing_file, cluster_bits, encryption) = (long(8)?, word(20)?, word(32)?);
    let is_plain = backing_file == 0 && encryption == 0 && features == 0;
    if !image.starts_with(b"QFI\xfb") || !is_plain || !(9..=21).contains(&cluster_bits) {
        return None;
    }
    let size = usize::try_from(long(24)?).ok();
    let mut content = vec![0; size.filter(|size| *size <= LARGEST)?];
    let (cluster_size, top_table) = (1 << cluster_bits, offset(long(40)?)?);
    let per_table = cluster_size / 8;
    for (index, cluster) in content.chunks_mut(cluster_size).enumerate() {
        let entry = match offset(long(top_table + index / per_table * 8)?)? {
            0 => continue,
            table => long(table + index % per_table * 8)?,
        };
        match offset(entry)? {
            _ if entry & COMPRESSED != 0 => return None,
            at if at == 0 || entry & READS_AS_ZEROS != 0 => {}
            at => cluster.copy_from_slice(image.get(at..)?.get(..cluster.len())?),
        }
    }
    Some(content)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Three clusters of 512 bytes: data, none, and data that is marked as zeros.
    fn image() -> Vec<u8> {
        let mut image = [vec![0; 1536], vec![7; 512]].concat();
        image[..8].copy_from_slice(b"QFI\xfb\0\0\0\x03");
        let tables = [(40, 512), (512, 1024), (1024, 1536), (1040, 1537)];
        for (at, value) in [(16, 9u64), (24, 1536)].into_iter().chain(tables) {
            image[at..at + 8].copy_from_slice(&value.to_be_bytes());
        }
        image
    }

    #[test]
    fn only_a_plain_and_whole_image_is_unpacked() {
        let content = [vec![7; 512], vec![0; 1024]].concat();
        assert_eq!(unpack(&image()), Some(content));
        assert_eq!(unpack(&image()[..2047]), None);
        for (at, byte) in [(15, 1), (35, 1), (79, 4), (1024, 0x40)] {
            let mut image = image();
            image[at] = byte;
            assert_eq!(unpack(&image), None, "{at}");
        }
    }

    proptest! {
        #[test]
        fn no_damage_is_a_panic(at in prop_oneof![0..80usize, 512..520usize, 1024..1048usize], byte: u8) {
            let mut image = image();
            image[at] = byte;
            prop_assert!(unpack(&image).is_none_or(|content| content.len() <= LARGEST));
        }
    }
}
