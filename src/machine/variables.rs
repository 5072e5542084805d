//! Reads a UEFI variable store, as EDK II lays it out. The guest has written it.

const VOLUME_HEADER_LENGTH_AT: usize = 48;
const STORE_HEADER: usize = 28;
const VARIABLE_HEADER: usize = 60;
const START_MARK: [u8; 2] = [0xaa, 0x55];
/// Added, or added and about to be replaced.
const LIVE_STATES: [u8; 2] = [0x3f, 0x3e];
const EFI_GLOBAL_VARIABLE: [u8; 16] = [
    0x61, 0xdf, 0xe4, 0x8b, 0xca, 0x93, 0xd2, 0x11, 0xaa, 0x0d, 0x00, 0xe0, 0x98, 0x03, 0x2b, 0x8c,
];

/// Whether a platform key is enrolled. Without one, firmware enforces nothing.
pub fn has_platform_key(store: &[u8]) -> bool {
    find_platform_key(store).is_some()
}

fn find_platform_key(store: &[u8]) -> Option<()> {
    let volume_header = store.get(VOLUME_HEADER_LENGTH_AT..)?.first_chunk()?;
    let mut at = usize::from(u16::from_le_bytes(*volume_header)) + STORE_HEADER;
    loop {
        let (header, body) = store.get(at..)?.split_first_chunk::<VARIABLE_HEADER>()?;
        if header[..2] != START_MARK {
            return None;
        }
        let size =
            |at: usize| usize::try_from(u32::from_le_bytes(*header[at..].first_chunk()?)).ok();
        let (name_size, data_size) = (size(36)?, size(40)?);
        if LIVE_STATES.contains(&header[2])
            && header[44..] == EFI_GLOBAL_VARIABLE
            && body.get(..name_size)? == b"P\0K\0\0\0"
        {
            return Some(());
        }
        let length = VARIABLE_HEADER
            .checked_add(name_size)?
            .checked_add(data_size)?;
        at = at.checked_add(length)?.checked_next_multiple_of(4)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(variables: &[(&str, u8)]) -> Vec<u8> {
        let mut store = vec![0; 72 + STORE_HEADER];
        store[VOLUME_HEADER_LENGTH_AT] = 72;
        for (name, state) in variables {
            let name: Vec<u8> = name.bytes().chain([0]).flat_map(|byte| [byte, 0]).collect();
            store.extend([0xaa, 0x55, *state]);
            store.extend([0; 33]);
            store.extend(u32::try_from(name.len()).unwrap().to_le_bytes());
            store.extend(3u32.to_le_bytes());
            store.extend(EFI_GLOBAL_VARIABLE.iter().chain(&name).chain(b"key"));
            store.resize(store.len().next_multiple_of(4), 0xff);
        }
        store
    }

    #[test]
    fn only_a_live_platform_key_counts() {
        assert!(has_platform_key(&store(&[
            ("KEK", 0x3f),
            ("PK", 0x3c),
            ("PK", 0x3f)
        ])));
        assert!(!has_platform_key(&store(&[
            ("KEK", 0x3f),
            ("PK", 0x3c),
            ("PKx", 0x3f)
        ])));
    }

    #[test]
    fn a_store_that_is_cut_short_has_no_key() {
        let whole = store(&[("PK", 0x3f)]);
        assert!((0..165).all(|length| !has_platform_key(&whole[..length])));
    }
}
