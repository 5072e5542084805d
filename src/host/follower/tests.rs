//! Real files and real inotify, with a clock that the test moves.

use std::fs::{self, File};
use std::io::Write;

use super::*;
use crate::host::spec_file::load;

const HEAD: &str = "apiVersion: vmoperator.jdrupes.org/v1\nkind: VirtualMachine\n\
                    metadata: {name: a}\nspec:\n  vm:\n    \
                    display: {spice: {passwordFile: password}}\n";
const TAIL: &str = "    currentCpus: 10\n";
const SPEC: &str = "vms/a/vm.yaml";
const PASSWORD: &str = "vms/a/password";

struct Bench {
    root: tempfile::TempDir,
    follower: Follower,
    now: Instant,
}

impl Bench {
    fn new() -> Self {
        // A child that another test is starting would keep our files open for a moment.
        let _ = nix::sched::unshare(nix::sched::CloneFlags::CLONE_FILES);
        let root = tempfile::tempdir().unwrap();
        Self::fill(root.path(), TAIL);
        let path = root.path().join(SPEC);
        let follower = Follower::new(&path, load(&path).unwrap());
        // Ahead of the real one, which the bell goes by.
        let now = Instant::now() + Duration::from_secs(3600);
        let mut bench = Self {
            root,
            follower,
            now,
        };
        assert_eq!(bench.pass(0), NOTHING);
        bench
    }

    fn fill(root: &Path, tail: &str) {
        fs::create_dir_all(root.join("vms/a")).unwrap();
        fs::write(root.join(SPEC), [HEAD, tail].concat()).unwrap();
        fs::write(root.join(PASSWORD), "secret").unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn append(&self, name: &str, text: &str) {
        let mut file = File::options().append(true).open(self.path(name)).unwrap();
        file.write_all(text.as_bytes()).unwrap();
    }

    fn replace(&self, name: &str, text: &str) {
        self.write("draft", text);
        fs::rename(self.path("draft"), self.path(name)).unwrap();
    }

    /// What is reported meanwhile: the CPUs and the password, or `invalid`.
    fn pass(&mut self, milliseconds: u64) -> Vec<String> {
        let end = self.now + Duration::from_millis(milliseconds);
        let mut reports = Vec::new();
        self.follower.take_events(self.now);
        while let Some(due) = self.follower.due.take_if(|due| *due <= end) {
            self.now = self.now.max(due);
            reports.extend(self.follower.reread(self.now));
        }
        self.now = end;
        let describe = |Loaded { spec, .. }| {
            let password = spec.display.spice.unwrap().password.unwrap();
            format!("{} {}", spec.cpus.current, password.secret.expose())
        };
        let reports = reports.into_iter();
        reports
            .map(|it| it.map_or("invalid".into(), describe))
            .collect()
    }
}

const NOTHING: [&str; 0] = [];

#[test]
fn a_spec_that_is_half_written_is_not_taken_even_if_it_is_valid() {
    let mut bench = Bench::new();
    let mut writer = File::create(bench.path(SPEC)).unwrap();
    writer.write_all(HEAD.as_bytes()).unwrap();
    assert_eq!(bench.pass(9000), NOTHING);
    writer.write_all(b"    currentCpus: 12\n").unwrap();
    drop(writer);
    assert_eq!(bench.pass(0), ["12 secret"]);
}

#[test]
fn a_spec_that_is_written_in_steps_changes_nothing_wherever_it_is_cut() {
    let mut bench = Bench::new();
    let whole = [HEAD, TAIL].concat();
    for round in 0..3 {
        // In the same file, in a new one, and in a new one beside a backup.
        match round {
            1 => fs::remove_file(bench.path(SPEC)).unwrap(),
            2 => fs::rename(bench.path(SPEC), bench.path("backup")).unwrap(),
            _ => {}
        }
        bench.write(SPEC, "");
        for letter in whole.chars() {
            assert_eq!(bench.pass(1900), NOTHING, "round {round}");
            bench.append(SPEC, &letter.to_string());
        }
        assert_eq!(bench.pass(60_000), NOTHING);
    }
}

#[test]
fn a_password_that_is_written_in_steps_is_taken_once() {
    let mut bench = Bench::new();
    bench.write(PASSWORD, "new-");
    assert_eq!(bench.pass(1900), NOTHING);
    bench.append(PASSWORD, "secret");
    assert_eq!(bench.pass(250), ["10 new-secret"]);
}

#[test]
fn a_shorter_spec_is_taken_after_a_quiet_and_at_once_by_rename_or_bell() {
    let mut bench = Bench::new();
    let restore = |bench: &mut Bench| {
        bench.write(SPEC, &[HEAD, TAIL].concat());
        assert_eq!(bench.pass(250), ["10 secret"]);
    };
    bench.write(SPEC, HEAD);
    assert_eq!(bench.pass(1999), NOTHING);
    assert_eq!(bench.pass(1), ["2 secret"]);

    restore(&mut bench);
    bench.write(SPEC, "spec: [");
    bench.replace(SPEC, HEAD);
    assert_eq!(bench.pass(0), ["2 secret"]);

    restore(&mut bench);
    bench.write(SPEC, HEAD);
    // The rename of one file says nothing of another.
    bench.replace(PASSWORD, "secret");
    assert_eq!(bench.pass(1000), NOTHING);
    bench.follower.ring();
    assert_eq!(bench.pass(0), ["2 secret"]);
}

#[test]
fn a_value_that_is_changed_in_place_is_taken_at_once() {
    let mut bench = Bench::new();
    bench.write(SPEC, &[HEAD, "    currentCpus: 1\n"].concat());
    assert_eq!(bench.pass(0), ["1 secret"]);
}

#[test]
fn a_writer_that_repeats_itself_is_heard_in_the_end() {
    let mut bench = Bench::new();
    for second in 1..=12 {
        bench.write(SPEC, HEAD);
        assert_eq!(bench.pass(1000).len(), usize::from(second == 10));
    }
}

#[test]
fn folders_that_go_and_come_back_are_followed() {
    let mut bench = Bench::new();
    let ways: [fn(&mut Bench); 3] = [
        |bench| fs::remove_dir_all(bench.path("vms")).unwrap(),
        |bench| fs::rename(bench.path("vms/a"), bench.path("old")).unwrap(),
        |bench| {
            fs::remove_file(bench.path(SPEC)).unwrap();
            assert_eq!(bench.pass(500), ["invalid"]);
            fs::remove_dir_all(bench.path("vms/a")).unwrap();
        },
    ];
    for (cpus, go) in (3..).zip(ways) {
        go(&mut bench);
        bench.pass(500);
        assert!(bench.follower.last.is_err());
        Bench::fill(bench.root.path(), &format!("    currentCpus: {cpus}\n"));
        assert_eq!(bench.pass(500), [format!("{cpus} secret")]);
    }
}
