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
const IMAGE_SECURITY_DATABASE: [u8; 16] = [
    0xcb, 0xb2, 0x19, 0xd7, 0x3a, 0x3d, 0x96, 0x45, 0xa3, 0xbc, 0xda, 0xd0, 0x0e, 0x67, 0x65, 0x6f,
];

/// Whether a platform key is enrolled. Without one, firmware enforces nothing.
pub fn has_platform_key(store: &[u8]) -> bool {
    find(store, EFI_GLOBAL_VARIABLE, b"P\0K\0\0\0").is_some()
}

/// Whether `db`, the list of who may sign a boot loader, has a certificate of this name.
pub fn trusts(store: &[u8], name: &str) -> bool {
    let db = find(store, IMAGE_SECURITY_DATABASE, b"d\0b\0\0\0").unwrap_or_default();
    String::from_utf8_lossy(db).contains(name)
}

/// The value of a variable. Its name is in UTF-16.
fn find<'a>(store: &'a [u8], vendor: [u8; 16], name: &[u8]) -> Option<&'a [u8]> {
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
            && header[44..] == vendor
            && body.get(..name_size)? == name
        {
            return body.get(name_size..)?.get(..data_size);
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
    fn only_the_live_db_says_who_is_trusted() {
        let trusts_key = |name, state| {
            let mut store = store(&[(name, state)]);
            store[144..160].copy_from_slice(&IMAGE_SECURITY_DATABASE);
            (trusts(&store, "key"), trusts(&store, "other"))
        };
        assert_eq!(trusts_key("db", 0x3f), (true, false));
        assert_eq!(trusts_key("db", 0x3c), (false, false));
        assert_eq!(trusts_key("dbx", 0x3f), (false, false));
    }

    #[test]
    fn a_store_that_is_cut_short_has_no_key() {
        let whole = store(&[("PK", 0x3f)]);
        assert!((0..169).all(|length| !has_platform_key(&whole[..length])));
    }
}
