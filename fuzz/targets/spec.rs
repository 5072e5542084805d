//! Any file gives a spec that keeps the model's promises, or errors that are safe to print.
#![no_main]

use std::io;
use std::path::Path;

use vmrunner_fuzz::spec::{self, Bytes, Files, Loaded, SpecErrors, VmSpec};

const SPEC: &str = "/vms/vm.yaml";
/// What follows this byte in the input is the content of every other file.
const SEPARATOR: u8 = 1;

struct Input<'a>(&'a [u8]);

impl Files for Input<'_> {
    fn read(&self, path: &Path, _limit: usize) -> io::Result<Vec<u8>> {
        let mut parts = self.0.splitn(2, |byte| *byte == SEPARATOR);
        let part = parts.nth(usize::from(path != Path::new(SPEC)));
        Ok(part.ok_or(io::ErrorKind::NotFound)?.to_vec())
    }
}

fn check_messages(messages: &[String]) {
    for message in messages {
        vmrunner_fuzz::assert_printable(message);
    }
}

fn check_spec(spec: &VmSpec) {
    assert!((1..=spec.cpus.maximum).contains(&spec.cpus.current));
    assert!(spec.ram.maximum.0 > 0 && spec.ram.maximum.0.is_multiple_of(Bytes::MIB));
    assert!(spec.ram.current <= Some(spec.ram.maximum) && spec.ram.current != Some(Bytes(0)));
    assert_eq!(
        Path::new(spec.name.as_str()).file_name().unwrap(),
        spec.name.as_str()
    );
    assert!(spec.disks.iter().all(|disk| disk.path.is_absolute()));
    assert!(spec.networks.len() + spec.disks.len() <= 72 && spec.cdroms.len() <= 6);
    assert!(!spec.cpus.model.is_empty() && !spec.rtc_base.is_empty());
    if let Some(spice) = &spec.display.spice {
        assert_ne!(spice.port, 0);
        assert!(
            spice
                .password
                .iter()
                .all(|password| !password.secret.expose().is_empty())
        );
    }
    serde_json::to_string(spec).unwrap();
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match spec::load(Path::new(SPEC), Path::new("/"), &Input(input)) {
        Ok(Loaded { spec, warnings }) => {
            check_spec(&spec);
            check_messages(&warnings);
        }
        Err(SpecErrors(errors, _)) => {
            assert!(!errors.is_empty());
            check_messages(&errors);
        }
    }
});
