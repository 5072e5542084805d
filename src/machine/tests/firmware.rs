use super::manifest;
use crate::machine::firmware::{self, FirmwareImage, Variables};
use crate::machine::java;
use crate::machine::record::Record;
use crate::spec::Firmware::{self, *};

const SMALL: u64 = 131_072;
const LARGE: u64 = 540_672;

fn choose(
    wanted: Firmware,
    sizes: &[u64],
    stored: Option<(u64, bool)>,
    record: &Record,
) -> Result<(u64, String), String> {
    let image = |size: u64, secure: bool| FirmwareImage {
        code: "code".into(),
        secure,
        template: "template".into(),
        variables: Variables {
            size,
            has_keys: secure,
        },
    };
    let images: Vec<_> = sizes
        .iter()
        .flat_map(|size| [image(*size, true), image(*size, false)])
        .collect();
    let stored = stored.map(|(size, has_keys)| Variables { size, has_keys });
    firmware::choose(
        &super::manifest(&format!("firmware: {}", wanted.name())),
        &images,
        stored,
        record,
    )
    .map(|choice| {
        assert_eq!(choice.image.secure, wanted.is_secure());
        (
            choice.image.variables.size,
            choice.warning.unwrap_or_default(),
        )
    })
}

#[test]
fn a_new_vm_takes_the_size_that_it_names_or_that_there_is() {
    let size = |wanted, sizes: &[u64]| {
        choose(wanted, sizes, None, &Record::new(1))
            .map(|(size, _)| size)
            .ok()
    };
    for (any, large) in [(Uefi, Uefi4m), (Secure, Secure4m)] {
        assert_eq!(size(any, &[LARGE, SMALL]), Some(SMALL));
        assert_eq!(size(any, &[LARGE]), Some(LARGE));
        assert_eq!(size(large, &[SMALL, LARGE]), Some(LARGE));
        assert_eq!(size(large, &[SMALL]), None);
    }
}

#[test]
fn stored_variables_decide_the_size() {
    let record = Record::new(1);
    assert_eq!(
        choose(Uefi, &[SMALL, LARGE], Some((LARGE, false)), &record),
        Ok((LARGE, String::new()))
    );
    assert_eq!(
        choose(Uefi4m, &[SMALL, LARGE], Some((SMALL, false)), &record)
            .unwrap()
            .0,
        SMALL
    );
    assert!(
        choose(Uefi, &[LARGE], Some((SMALL, false)), &record)
            .unwrap_err()
            .contains("left alone")
    );
}

#[test]
fn secure_boot_is_never_claimed_without_keys() {
    let without_keys = |record: &Record| choose(Secure, &[SMALL], Some((SMALL, false)), record);
    assert!(
        without_keys(&Record::new(1))
            .unwrap_err()
            .contains("has no keys")
    );
    let mut cleared_by_guest = Record::new(1);
    cleared_by_guest.had_keys = true;
    for record in [cleared_by_guest, java::record(&manifest(""), "")] {
        assert!(without_keys(&record).unwrap().1.contains("NOT enforced"));
    }
    assert!(
        choose(Uefi, &[SMALL], Some((SMALL, true)), &Record::new(1))
            .unwrap()
            .1
            .contains("has Secure Boot keys")
    );
}
