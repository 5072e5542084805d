//! `rm` takes what the runner has made, and nothing else.

use std::fs;
use std::os::unix::fs::chown;
use std::path::Path;

use crate::background::states;
use crate::diskless;
use crate::pty::Pty;
use crate::shell::{Shell, with_shell};
use crate::support::{Host, Value, assert_contains, json, merged, need, run};

const DATA: &str = "/var/lib/vmrunner/web";

fn write_spec(host: &Host, file: &str, name: &str, vm: Value) {
    let spec = merged(diskless(vm), json!({"metadata": {"name": name}}));
    host.write(file, spec.to_string());
}

fn made(name: &str) -> Value {
    json!({"file": host_file(name), "size": "1Mi"})
}

fn host_file(name: &str) -> String {
    format!("disks/{name}")
}

fn start_and_stop(shell: &Shell, options: &str) {
    let name = shell.ask(&format!("-d --paused {options}")).success();
    shell.ask(&format!("stop --name {name}")).success();
    shell.ask(&format!("logs --follow --name {name}")).success();
}

#[test]
#[ignore = "starts QEMU"]
fn only_the_files_that_the_runner_made_and_nobody_else_uses_go() {
    let host = need!(Host::new());
    host.write("disks/brought", [0; 512]);
    let staying = [
        "base.qcow2",
        "brought",
        "in-use",
        "of-args",
        "of-broken",
        "of-spec",
        "of-vm",
        "replaced",
    ];
    let disks = staying.into_iter().chain(["own"]).map(made);
    let vm = json!({"useTpm": true, "disks": Vec::from_iter(disks)});
    write_spec(&host, "web.yaml", "web", vm);
    with_shell(&host, |shell| {
        start_and_stop(&shell, "-c web.yaml");
        let path = |name| host.path(&host_file(name));
        let read_only = |name| json!({"file": path(name), "readOnly": true});
        fs::remove_file(path("replaced")).unwrap();
        fs::write(path("replaced"), "mine").unwrap();
        fs::write(format!("{DATA}/notes"), "mine").unwrap();
        write_spec(
            &host,
            "beside.yaml",
            "new",
            json!({"disks": [read_only("of-spec")]}),
        );
        // A stopped VM with a data directory of its own, whose spec is gone.
        let (top, base) = (host.path("top.qcow2"), path("base.qcow2"));
        run(&[
            "qemu-img", "create", "-fqcow2", "-Fqcow2", "-b", &base, &top,
        ]);
        host.write("broken.yml", "spec: {vm: {disk: [disks/of-broken");
        let raw = [
            "-drive",
            &format!("if=none,format=raw,file={}", path("of-args")),
        ];
        let disks = json!({"disks": [read_only("of-vm"), {"file": top}], "extraArgs": raw});
        write_spec(&host, "far/db.yaml", "db", disks);
        start_and_stop(&shell, "-c far/db.yaml --data-dir far/data");
        // So is a namesake, which must not hide it.
        write_spec(&host, "far/db.yaml", "db", json!({}));
        start_and_stop(&shell, "-c far/db.yaml --data-dir far/data-2");
        shell
            .ask("rm -y --name db")
            .assert_failure(1, &["far/data-2", "--data-dir"]);
        shell.ask("rm -y --data-dir far/data-2").success();
        fs::remove_file(host.path("far/db.yaml")).unwrap();
        write_spec(
            &host,
            "far/job.yaml",
            "job",
            json!({"disks": [read_only("in-use")]}),
        );
        shell
            .ask("-c far/job.yaml -d --paused --ephemeral")
            .success();
        assert_eq!(
            states(&shell),
            ["job-1:paused", "db:stopped", "web:stopped"]
        );

        shell.ask("rm --yes").assert_failure(2, &["--name"]);
        shell
            .ask("rm --yes --name ..")
            .assert_failure(1, &["no VM named"]);
        shell
            .ask("rm --yes --data-dir disks")
            .assert_failure(1, &["no VM has its data"]);
        write_spec(&host, "far/web.yaml", "web", json!({}));
        for way in ["far/web.yaml", &format!("far/job.yaml --data-dir {DATA}")] {
            shell
                .ask(&format!("rm --yes -c {way}"))
                .assert_failure(1, &["another spec"]);
        }
        shell
            .ask("-c web.yaml --name new")
            .assert_failure(3, &["a disk of the VM"]);
        shell
            .ask("-c web.yaml --name db --ephemeral")
            .assert_failure(3, &["far/data"]);
        let unasked = shell.ask("rm -c web.yaml --disks");
        unasked.assert_failure(2, &["--yes"]);
        let (going, kept) = unasked.stdout.split_once("This stays:").unwrap();
        assert_contains(going, "TPM's keys");
        assert_contains(going, &path("own"));
        for reason in [
            "the VM `db`",
            "beside.yaml",
            "a running VM",
            "no longer the file",
        ] {
            assert_contains(kept, reason);
        }
        // QEMU's user could have written this list.
        let list = format!("{DATA}/disks.json");
        chown(&list, Some(65534), None).unwrap();
        assert!(
            !shell
                .ask("rm --name web --disks")
                .stdout
                .contains("disks/own")
        );
        chown(&list, Some(0), None).unwrap();

        for (answer, code, is_there) in [("\n", 1, true), ("y\n", 0, false)] {
            let mut terminal = Pty::spawn(&shell.vmrunner("rm --name web --disks"));
            terminal.expect("[y/N]");
            shell.ask("-c web.yaml").assert_failure(3, &[DATA]);
            terminal.type_in(answer);
            assert_eq!(terminal.wait_exit(), code);
            assert_eq!(host.exists("disks/own"), is_there);
            assert_eq!(Path::new(DATA).join("uuid.txt").exists(), is_there);
        }
        assert_eq!(run(&["ls", "-A", DATA]), "notes");
        assert_eq!(run(&["ls", "-A", &host.path("disks")]), staying.join("\n"));
        shell.ask("stop").success();
    });
}

#[test]
#[ignore = "starts QEMU"]
fn specs_count_for_vms_with_their_own_data_directories_and_so_do_images_that_cannot_run() {
    let host = need!(Host::new());
    host.write("disks/.keep", "");
    let staying = ["data", "middle.qcow2", "of-edit", "of-spec"];
    let disks = Vec::from_iter(staying.into_iter().chain(["own"]).map(made));
    write_spec(&host, "web.yaml", "web", json!({"disks": disks}));
    write_spec(&host, "far/db.yaml", "db", json!({}));
    with_shell(&host, |shell| {
        start_and_stop(&shell, "-c web.yaml --data-dir web");
        start_and_stop(&shell, "-c far/db.yaml --data-dir far/data");
        let path = |name| host.path(&host_file(name));
        let (top, middle) = (host.path("top.qcow2"), path("middle.qcow2"));
        let create = ["qemu-img", "create", "-fqcow2", "-Fqcow2", "-b", &middle];
        let data_file = format!("-odata_file={}", path("data"));
        run(&[&create[..], &[&data_file, &top]].concat());
        let away = host.path("unmounted/base");
        run(&["qemu-img", "rebase", "-u", "-Fraw", "-b", &away, &middle]);
        let disks = json!([{"file": top}, {"file": path("of-spec")}]);
        write_spec(&host, "beside.yaml", "new", json!({"disks": disks}));
        let disks = json!([{"file": path("of-edit")}]);
        write_spec(&host, "far/db.yaml", "db", json!({"disks": disks}));

        shell.ask("rm --name web --disks --yes").success();
        assert_eq!(run(&["ls", &host.path("disks")]), staying.join("\n"));
    });
}

#[test]
#[ignore = "starts QEMU"]
fn a_saved_guest_goes_from_its_own_folder_and_disks_only_on_request() {
    let host = need!(Host::new());
    host.write("states/other.json", "mine");
    host.write("disks/.keep", "");
    write_spec(&host, "web.yaml", "web", json!({"disks": [made("first")]}));
    with_shell(&host, |shell| {
        shell.ask("-c web.yaml -d --save-dir states").success();
        let both = json!({"disks": [made("first"), made("live")]});
        write_spec(&host, "web.yaml", "web", both);
        shell.ask("wait applied").success();
        shell.ask("save").success();
        shell.ask("logs --follow -c web.yaml").success();

        run(&["cp", "-a", DATA, &host.path("copy")]);
        let report = shell.ask("rm --data-dir copy --disks -y").success();
        assert!(!report.contains("saved guest") && !report.contains("disks/"));
        assert!(!host.exists("copy"));

        fs::write(format!("{DATA}/holder.json"), "{}").unwrap();
        shell
            .ask("rm --name web -y")
            .assert_failure(1, &["another host"]);
        fs::remove_file(format!("{DATA}/holder.json")).unwrap();
        let report = shell.ask("rm --name web -y").success();
        assert_contains(&report, "its saved guest");
        assert_eq!(
            report.matches("would go with --disks").count(),
            2,
            "{report}"
        );
        assert!(host.exists("disks/first") && host.exists("disks/live"));
        assert_eq!(run(&["ls", "-A", &host.path("states")]), "other.json");
        assert_eq!(
            run(&[
                "find",
                "/var/lib/vmrunner",
                "/var/log/vmrunner",
                "-mindepth",
                "1"
            ]),
            ""
        );
    });
}
