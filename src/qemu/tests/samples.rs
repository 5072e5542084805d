//! After a change on purpose, `INSTA_UPDATE=always cargo test` rewrites the snapshots. If a guest
//! can see the change, it needs a new hardware revision.

use super::*;

#[test]
fn every_sample_has_its_command_lines() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/config-samples");
    let paths: Vec<_> = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(paths.len() >= 3);
    for path in paths {
        let spec = spec::from_text(&std::fs::read_to_string(&path).unwrap())
            .unwrap()
            .spec;
        for (accelerator, revision) in [
            (Accelerator::Kvm, 1),
            (Accelerator::Tcg, 1),
            (Accelerator::Kvm, 2),
        ] {
            let plan = plan_on(&spec, &host(&spec, accelerator), &mut Record::new(revision));
            let text: Vec<_> = plan
                .swtpm
                .iter()
                .chain([&plan.qemu])
                .map(Command::readable)
                .collect();
            let name = format!(
                "{}-{}-{revision}",
                path.file_stem().unwrap().display(),
                accelerator.name()
            );
            insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
                insta::assert_snapshot!(name, text.join("\n\n"));
            });
        }
    }
}
