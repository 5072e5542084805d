//! Specs that share a name: whose data directory is whose, and which VM a command reaches.

use std::fs;
use std::os::unix::fs::symlink;

use crate::diskless;
use crate::shell::{Shell, with_shell};
use crate::support::{
    Finished, Host, Process, Signal, Value, assert_contains, json, merged, need, run,
    runner_config, wait_for,
};

const DATA: &str = "/var/lib/vmrunner/test";
const OWNER: &str = "/var/lib/vmrunner/test/owner.json";

impl Shell<'_> {
    /// Returns with its entry in the list, once QEMU is up.
    #[track_caller]
    fn start(&self, arguments: &str) -> (Process, Value) {
        let mut vm = Process::spawn(&mut self.vmrunner(&format!("--paused {arguments}")));
        let entry = wait_for("QEMU", || {
            vm.assert_alive("QEMU was up");
            let list = self.ask("list --json").json();
            let is_it =
                |it: &&Value| it["pids"]["runner"] == vm.pid().as_raw() && it["state"] == "paused";
            let entry = list.as_array().unwrap().iter().find(is_it);
            entry.cloned().ok_or(list.to_string())
        });
        (vm, entry)
    }

    /// Starts the VM and stops it again.
    #[track_caller]
    fn uuid(&self, arguments: &str) -> Value {
        let (mut vm, mut entry) = self.start(arguments);
        end(&mut vm);
        entry["uuid"].take()
    }

    #[track_caller]
    fn assert_reaches(&self, way: &str, vm: &Process) {
        let status = self.ask(&format!("status --json {way}")).json();
        assert_eq!(status["pids"]["runner"], vm.pid().as_raw(), "{way}");
    }

    #[track_caller]
    fn assert_reaches_none(&self, way: &str) {
        for command in ["stop", "wait paused --timeout 0"] {
            let refused = self.ask(&format!("{command} {way}"));
            refused.assert_failure(1, &["no VM is running"]);
        }
        self.ask(&format!("wait stopped --timeout 0 {way}"))
            .success();
    }

    #[track_caller]
    fn assert_refused(&self, arguments: &str, words: &[&str]) {
        let refused = self.ask(arguments);
        refused.assert_failure(3, words);
        let doctor = self.ask(&format!("doctor {arguments}"));
        assert_eq!(doctor.code, 3);
        let (_, reason) = refused.stderr.rsplit_once("error: ").unwrap();
        assert_contains(&doctor.stdout, reason.trim());
    }

    fn write(&self, file: &str, name: &str, ram: &str) {
        let spec = diskless(json!({"maximumRam": ram}));
        let spec = merged(spec, json!({"metadata": {"name": name}}));
        self.0.write(file, spec.to_string());
    }

    fn link(&self, name: &str, target: &str) {
        symlink(target, self.0.path(".link")).unwrap();
        self.rename(".link", name);
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.0.path(from), self.0.path(to)).unwrap();
    }
}

#[track_caller]
fn end(vm: &mut Process) {
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait_exit(), 0);
}

#[test]
#[ignore = "starts QEMU"]
fn a_default_data_directory_is_kept_for_its_spec() {
    let host = need!(Host::new());
    with_shell(&host, |shell| {
        shell.write("a/vm.yaml", "test", "512Mi");
        shell.write("b/vm.yaml", "test", "256Mi");
        let (a, b) = (host.path("a/vm.yaml"), host.path("b/vm.yaml"));
        let (mut vm, entry) = shell.start("-c b/../a/vm.yaml");
        let uuid = &entry["uuid"];
        let refusal = ["a/vm.yaml", "another name", "--data-dir", OWNER];
        shell.assert_refused("-c b/vm.yaml", &refusal);
        end(&mut vm);

        let files = || run(&["find", DATA, "-printf", "%p %T@\n"]);
        let before = files();
        for way in ["b/vm.yaml", "/dev/stdin <b/vm.yaml", "<(cat b/vm.yaml)"] {
            shell.assert_refused(&format!("-c {way}"), &refusal);
        }
        host.write("a/vm.yaml", "{");
        shell.assert_refused("-c b/vm.yaml", &refusal);
        shell.write("a/vm.yaml", "test", "512Mi");
        assert_ne!(&shell.uuid("-c b/vm.yaml --ephemeral"), uuid);
        assert_eq!(files(), before);

        assert_eq!(&shell.uuid(&format!("-c {b} --data-dir {DATA}")), uuid);
        shell.link("link.yaml", &a);
        for way in ["<(cat a/vm.yaml)", "/dev/stdin <a/vm.yaml", "link.yaml"] {
            assert_eq!(&shell.uuid(&format!("-c {way}")), uuid);
            shell.assert_refused("-c /dev/stdin <b/vm.yaml", &[OWNER]);
        }
        fs::remove_file(host.path("link.yaml")).unwrap();
        shell.assert_refused("-c b/vm.yaml", &[&a]);

        // It moves into a ConfigMap, whose old version outlasts a swap.
        shell.rename("a", "..1");
        shell.write("..2/vm.yaml", "test", "512Mi");
        shell.link("vm.yaml", "..data/vm.yaml");
        for version in ["..1", "..2"] {
            shell.link("..data", version);
            assert_eq!(&shell.uuid("-c vm.yaml"), uuid);
        }
        shell.assert_refused("-c b/vm.yaml", &[&host.path("vm.yaml")]);
        shell.write("..2/vm.yaml", "renamed", "512Mi");
        assert_eq!(&shell.uuid("-c b/vm.yaml"), uuid);

        for (content, why) in [("{", "damaged"), (r#"{"format": 2}"#, "newer")] {
            fs::write(OWNER, content).unwrap();
            shell.assert_refused("-c b/vm.yaml", &[OWNER, why, "remove"]);
        }

        // As an earlier release has left it, on a volume that is full.
        fs::remove_file(OWNER).unwrap();
        run(&["mount", "-o", "remount,size=64k", "/var/lib"]);
        fs::write("/var/lib/ballast", [1; 64 << 10]).unwrap_err();
        let (mut vm, _) = shell.start("-c ..1/vm.yaml");
        end(&mut vm);
        assert_contains(&vm.log(), &format!("cannot write {OWNER}"));
        fs::remove_file("/var/lib/ballast").unwrap();
        assert_eq!(&shell.uuid("-c ..1/vm.yaml"), uuid);
        shell.assert_refused("-c b/vm.yaml", &["..1/vm.yaml"]);
    });
}

#[test]
#[ignore = "starts QEMU"]
fn a_spec_never_leads_to_the_vm_of_another_file() {
    let host = need!(Host::new());
    with_shell(&host, |shell| {
        shell.write("a.yaml", "test", "512Mi");
        shell.write("b.yaml", "test", "512Mi");
        let shared = json!({"/Runner": {"runtimeDir": "/run/vmrunner/test"}});
        let config = merged(runner_config(json!({"drives": []})), shared);
        host.write("shared.yaml", config.to_string());
        shell.link("link.yaml", "b.yaml");
        let mut waiter = Process::spawn(&mut shell.vmrunner("wait paused -c a.yaml"));

        for way in ["b.yaml", "/dev/stdin <b.yaml", "link.yaml"] {
            let (mut b, _) = shell.start(&format!("-c {way} --data-dir b"));
            if way == "link.yaml" {
                fs::remove_file(host.path(way)).unwrap();
            }
            for other in [
                "-c a.yaml",
                "-c /dev/stdin <a.yaml",
                "-c shared.yaml",
                "-c a.yaml --name test",
                "-c a.yaml --runtime-dir /run/vmrunner/test",
            ] {
                shell.assert_reaches_none(other);
            }
            let mut by_variables = shell.vmrunner("stop");
            by_variables.env("VMRUNNER_CONFIG", "a.yaml");
            by_variables.env("VMRUNNER_RUNTIME_DIR", "/run/vmrunner/test");
            Finished::of(&mut by_variables).assert_failure(1, &["from a.yaml"]);
            shell.assert_reaches("-c b.yaml", &b);
            shell.assert_reaches("-c b.yaml --name test", &b);
            end(&mut b);
        }
        waiter.assert_alive("its own VM ran");

        let mut piped = Process::spawn(&mut shell.vmrunner("wait paused -c <(cat a.yaml)"));
        let (mut a, _) = shell.start("-c a.yaml");
        assert_eq!(waiter.wait_exit(), 0);
        // It would carry out a `stop` when it wakes.
        a.signal(Signal::SIGSTOP);
        let refused = shell.ask("stop -c b.yaml");
        refused.assert_failure(1, &["no VM is running"]);
        a.signal(Signal::SIGCONT);

        shell.rename("a.yaml", "moved.yaml");
        shell.assert_reaches("-c a.yaml", &a);
        shell.assert_reaches("-c moved.yaml", &a);
        assert_eq!(piped.wait_exit(), 0);
        end(&mut a);
    });
}

#[test]
#[ignore = "starts QEMU"]
fn numbered_names_and_stale_links_lead_to_no_other_vm() {
    let host = need!(Host::new());
    with_shell(&host, |shell| {
        for name in ["web", "web-1"] {
            shell.write(&format!("{name}.yaml"), name, "512Mi");
        }
        let (mut copy, _) = shell.start("-c web.yaml --ephemeral --runtime-dir r");
        shell.assert_reaches("--name web", &copy);
        shell.assert_reaches("--name web-1", &copy);
        shell.assert_reaches_none("-c web-1.yaml");

        symlink(host.path("r"), "/run/vmrunner/@db").unwrap();
        shell.assert_reaches_none("--name db");
        shell.assert_reaches("", &copy);

        let (mut own, _) = shell.start("-c web-1.yaml");
        let unclear = shell.ask("stop --name web-1");
        unclear.assert_failure(1, &["several", &host.path("r"), "--runtime-dir"]);
        shell.assert_reaches("--name web-1-1", &own);

        let (mut second, _) = shell.start("-c web.yaml --ephemeral");
        let mut job = shell.vmrunner("stop -c web.yaml");
        Finished::of(job.env("VMRUNNER_RUNTIME_DIR", "r")).success();
        assert_eq!(copy.wait_exit(), 0);
        end(&mut second);
        end(&mut own);
    });
}

#[test]
#[ignore = "starts QEMU"]
fn only_a_lost_record_makes_a_data_directory_not_new() {
    let host = need!(Host::new());
    with_shell(&host, |shell| {
        host.write("vm.yaml", diskless(json!({"firmware": "uefi"})).to_string());
        let fail = || {
            let failed = shell.ask("-c vm.yaml -- -no-such-option");
            failed.assert_failure(1, &["no-such-option"]);
            failed.stderr
        };
        let start = || {
            let (mut vm, _) = shell.start("-c vm.yaml");
            end(&mut vm);
            vm.log()
        };
        for text in [
            fail(),
            fail(),
            shell.ask("doctor -c vm.yaml").success(),
            start(),
        ] {
            assert!(
                !text.contains("not new") && !text.contains("run before"),
                "{text}"
            );
        }
        fs::remove_file(format!("{DATA}/machine.json")).unwrap();
        for text in [fail(), start()] {
            assert_contains(&text, "not new");
        }
    });
}
