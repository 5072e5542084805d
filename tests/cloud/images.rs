//! Formats, conversion and growth, judged by qemu-img.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use crate::server::Server;
use crate::support::{
    Finished, Host, MIB, Process, Signal, Value, json, manifest, need, run, try_run, wait_until,
};
use crate::{names_in, sha256, start_and_stop, start_paused};

fn info(host: &Host, name: &str) -> Value {
    try_run(&["qemu-img", "info", "-U", "--output=json", &host.path(name)]).json()
}

/// 32 MiB with a little data, in both formats, each under a name that suggests the other.
fn make_sources(host: &Host) -> [String; 2] {
    let (raw, qcow2) = (host.path("raw.qcow2"), host.path("qcow2.img"));
    run(&["truncate", "-s", "32M", &raw]);
    run(&["qemu-io", "-f", "raw", "-c", "write -P 7 5M 100k", &raw]);
    run(&["qemu-img", "convert", "-c", "-O", "qcow2", &raw, &qcow2]);
    fs::create_dir(host.path("disks")).unwrap();
    [raw, qcow2]
}

fn use_disk(host: &Host, disk: Value) {
    host.write_spec(&manifest(json!({"disks": [disk]})));
}

#[test]
#[ignore = "needs QEMU and root"]
fn either_format_becomes_either_format_from_a_path_or_a_url() {
    let host = need!(Host::new());
    let sources = make_sources(&host);
    let sums = sources.each_ref().map(|source| sha256(source));
    let servers = sources.each_ref().map(|source| Server::http(source));
    let mut wanted = Vec::new();
    for ((path, sum), server) in sources.iter().zip(&sums).zip(&servers) {
        for source in [path.clone(), server.url("/image")] {
            for format in ["raw", "qcow2"] {
                let file = format!("disks/-{}: a,b=c 'd'", wanted.len());
                wanted.push(json!({
                    "file": file, "format": format, "size": "1Gi", "source": source, "sha256": sum,
                }));
            }
        }
    }
    host.write_spec(&manifest(json!({"disks": wanted})));
    start_and_stop(&host, host.run_command());

    for disk in &wanted {
        let name = disk["file"].as_str().unwrap();
        let made = info(&host, name);
        assert_eq!(made["format"], disk["format"], "{disk}");
        assert_eq!(made["virtual-size"], 1024 * MIB, "{disk}");
        assert_eq!(made["backing-filename"], Value::Null, "{disk}");
        run(&["qemu-img", "compare", &sources[0], &host.path(name)]);
        let file = fs::metadata(host.path(name)).unwrap();
        assert!(file.blocks() * 512 < 2 * MIB, "{disk} is not sparse");
        assert_eq!(file.mode() & 0o777, 0o600, "{disk}");
    }
    assert_eq!(names_in(&host, "disks").len(), wanted.len());
    assert_eq!(sources.map(|source| sha256(&source)), sums);
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_source_that_is_not_whole_is_refused() {
    let host = need!(Host::new());
    let [raw, _] = make_sources(&host);
    let bad = host.path("bad");
    let server = Server::http(&bad);
    let assert_refused = |reason: &str| {
        for source in [bad.clone(), server.url("/bad")] {
            use_disk(&host, json!({"file": "disks/disk.raw", "source": source}));
            for options in [&[][..], &["--ephemeral"]] {
                let mut command = host.vmrunner();
                command.args(["-c", &host.path("config.yaml"), "--accel", "tcg"]);
                command
                    .args(["--runtime-dir", &host.path("run")])
                    .args(options);
                if options.is_empty() {
                    command.args(["--data-dir", &host.path("data")]);
                }
                Finished::of(&mut command).assert_failure(2, &[&source, reason]);
                assert_eq!(names_in(&host, "disks"), [""; 0]);
            }
        }
    };
    let create = |options: String| {
        let command = ["qemu-img", "create", "-f", "qcow2", "-o", &options];
        run(&[&command[..], &[&bad, "32M"]].concat())
    };

    create(format!("backing_file={raw},backing_fmt=raw"));
    assert_refused("backing file");
    create(format!("data_file={}", host.path("payload")));
    assert_refused("data file");
    run(&["qemu-img", "convert", "-O", "qcow2", &raw, &bad]);
    run(&["truncate", "-s", "-100k", &bad]);
    assert_refused("damaged or incomplete");
    // `qemu-img check` passes these two.
    run(&["qemu-img", "convert", "-O", "qcow2", &raw, &bad]);
    run(&["truncate", "-s", "-512", &bad]);
    assert_refused("damaged or incomplete");
    host.write("numbers", run(&["seq", "50000"]));
    run(&[
        "qemu-img",
        "convert",
        "-c",
        "-O",
        "qcow2",
        &host.path("numbers"),
        &bad,
    ]);
    run(&["truncate", "-s", "-1k", &bad]);
    assert_refused("damaged or incomplete");
    run(&["tar", "-czf", &bad, &raw]);
    assert_refused("archive (tar)");

    host.write("bad", format!("<!-- {} --><form>", "login ".repeat(200)));
    assert_refused("web page");
    host.write("bad", run(&["sha512sum", &host.path("numbers")]).repeat(9));
    assert_refused("checksums");
    host.write("bad", "");
    assert_refused("only 0 bytes");
    host.bootable_disk("bad", "");
    run(&["truncate", "-s", "2M", &bad]);
    assert_refused("is incomplete");
}

#[test]
#[ignore = "needs QEMU and root"]
fn every_layout_of_a_whole_qcow2_source_is_taken() {
    let host = need!(Host::new());
    // Its last cluster is not full.
    host.write("numbers", run(&["seq", "50000"]));
    let layouts = [
        "-o compat=0.10",
        "-o cluster_size=512",
        "-o cluster_size=2M -c",
        "-o extended_l2=on",
        "-o preallocation=metadata",
        "-o compression_type=zstd -c",
    ];
    let disks = layouts.iter().enumerate().map(|(index, layout)| {
        let (from, source) = (host.path("numbers"), host.path(&format!("source{index}")));
        let convert = ["qemu-img", "convert", "-O", "qcow2", &from, &source];
        run(&Vec::from_iter(
            convert.into_iter().chain(layout.split(' ')),
        ));
        json!({"file": format!("{index}.qcow2"), "source": source})
    });
    host.write_spec(&manifest(json!({"disks": Vec::from_iter(disks)})));
    start_and_stop(&host, host.run_command());
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_file_of_another_kind_is_named_and_keeps_its_length() {
    let host = need!(Host::new());
    let mut files = Vec::new();
    for (format, options, name) in [
        ("vdi", "static=off", "a VDI image"),
        ("vmdk", "subformat=monolithicSparse", "a VMDK image"),
        ("vhdx", "subformat=dynamic", "a VHDX image"),
        ("vpc", "subformat=dynamic", "a VHD image"),
        ("vpc", "subformat=fixed", "a VHD image"),
        ("qed", "table_size=1", "a QED image"),
        ("parallels", "cluster_size=1M", "a Parallels image"),
        ("qcow2", "compat=1.1", "a qcow2 image"),
    ] {
        let file = host.path(&format!("{}.img", files.len()));
        run(&[
            "qemu-img", "create", "-f", format, "-o", options, &file, "1M",
        ]);
        files.push((file, name));
    }
    for (flags, name) in [("-cf", "(tar)"), ("-czf", "(gzip)"), ("-cJf", "(xz)")] {
        let file = host.path(&format!("{}.img", files.len()));
        run(&["tar", flags, &file, &files[0].0]);
        files.push((file, name));
    }
    host.cd_image("cd.img", "label");
    files.push((host.path("cd.img"), "an ISO image"));
    let contents = || Vec::from_iter(files.iter().map(|(file, _)| fs::read(file).unwrap()));
    let before = contents();
    let disks = files
        .iter()
        .map(|(file, _)| json!({"file": file, "size": "32Mi"}));
    host.write_spec(&manifest(json!({"disks": Vec::from_iter(disks)})));

    let mut runner = start_paused(&host, host.run_command());
    let status = runner.status();
    for (file, name) in &files {
        let words = [file, *name, "does not grow to 32Mi"];
        let mut warnings = status["warnings"].as_array().unwrap().iter();
        let says_all = |text: &Value| words.iter().all(|it| text.as_str().unwrap().contains(it));
        assert!(warnings.any(says_all), "{words:?} in {status:#}");
    }
    let blocks = runner.client(&["qmp", "query-block"]).json();
    let blocks = blocks.as_array().unwrap().iter();
    let raw = blocks.filter(|block| block["inserted"]["drv"] == "raw");
    assert_eq!(raw.count(), files.len());
    runner.signal(Signal::SIGTERM);
    assert_eq!(runner.wait_exit(), 0);
    assert!(contents() == before, "a file has changed");
}

#[test]
#[ignore = "needs QEMU and root"]
fn a_qcow2_disk_is_made_and_grows_but_not_under_a_running_vm() {
    let host = need!(Host::new());
    let [source, _] = make_sources(&host);
    let (name, path) = ("disks/disk.qcow2", host.path("disks/disk.qcow2"));
    let assert_size = |mib: u64| assert_eq!(info(&host, name)["virtual-size"], mib * MIB);
    use_disk(&host, json!({"file": name, "size": "8Mi"}));
    start_and_stop(&host, host.run_command());
    run(&["qemu-io", "-f", "qcow2", "-c", "write -P 9 5M 1M", &path]);

    let mut running = start_paused(&host, host.run_command());
    let larger = json!({"disks": [{"file": name, "size": "64Mi", "source": source}]});
    host.write("larger.yaml", manifest(larger).to_string());
    let mut second = host.vmrunner();
    second
        .args(["--accel", "tcg", "-c", &host.path("larger.yaml")])
        .args(["--data-dir", &host.path("data2")])
        .args(["--runtime-dir", &host.path("run2")]);
    Finished::of(&mut second).assert_failure(3, &[&path]);
    assert_size(8);
    running.signal(Signal::SIGTERM);
    assert_eq!(running.wait_exit(), 0);

    for size in ["64Mi", "4Mi"] {
        use_disk(&host, json!({"file": name, "size": size, "source": source}));
        start_and_stop(&host, host.run_command());
        assert_size(64);
        run(&["qemu-io", "-f", "qcow2", "-c", "read -P 9 5M 1M", &path]);
    }
}

/// Returns a `PATH` on which `script` is qemu-img.
fn path_with_qemu_img(host: &Host, script: &str) -> String {
    host.write("bin/qemu-img", format!("#!/bin/sh\n{script}\n"));
    fs::set_permissions(host.path("bin/qemu-img"), Permissions::from_mode(0o755)).unwrap();
    format!("{}:{}", host.path("bin"), std::env::var("PATH").unwrap())
}

#[test]
#[ignore = "needs QEMU and root"]
fn qemu_img_runs_as_the_user_of_run_as() {
    const NOBODY: u32 = 65534;
    let host = need!(Host::new());
    let [open, secret] = make_sources(&host);
    let set_mode = |path: &str, mode| fs::set_permissions(path, Permissions::from_mode(mode));
    let (calls, old) = (host.path("calls"), host.path("disks/old.qcow2"));
    host.write("calls", "");
    set_mode(&calls, 0o666).unwrap();
    set_mode(&secret, 0o600).unwrap();
    let real = run(&["sh", "-c", "command -v qemu-img"]);
    let script = format!("echo $1 $(id -u) >>{calls}\nexec {} \"$@\"", real.trim());
    let path = path_with_qemu_img(&host, &script);
    let take_calls = || {
        let text = fs::read_to_string(&calls).unwrap();
        fs::write(&calls, "").unwrap();
        text.replace(&format!(" {NOBODY}\n"), ",")
    };
    let relative_base = ["-F", "raw", "-b", "../raw.qcow2"];
    run(&[
        &["qemu-img", "create", "-f", "qcow2", &old],
        &relative_base[..],
    ]
    .concat());
    std::os::unix::fs::chown(&old, Some(NOBODY), None).unwrap();
    let server = Server::http(&secret);
    let disks = json!([
        {"file": "disks/open.qcow2", "source": open, "size": "64Mi"},
        {"file": "disks/secret.raw", "source": secret, "size": "64Mi"},
        {"file": "disks/remote.qcow2", "source": server.url("/image"), "size": "64Mi"},
        {"file": "disks/old.qcow2", "size": "64Mi"},
        {"file": "disks/empty.qcow2", "size": "64Mi"},
    ]);
    host.write_spec(&manifest(json!({"disks": disks})));
    let start = |place: &[&str]| {
        let mut command = host.vmrunner();
        command
            .args(["run", "--run-as", "nobody", "--accel", "tcg"])
            .args(["-c", &host.path("config.yaml")])
            .args(["--runtime-dir", &host.path("run")])
            .args(place)
            .env("PATH", &path)
            .env("TMPDIR", host.path(""));
        start_and_stop(&host, command);
    };

    start(&["--ephemeral"]);
    assert_eq!(
        take_calls(),
        "create,check,create,check,create,create,create,"
    );
    assert_eq!(names_in(&host, "disks"), ["old.qcow2"]);

    start(&["--data-dir", &host.path("data")]);
    assert_eq!(
        take_calls(),
        "convert,resize,check,convert,check,resize,resize,create,"
    );
    for disk in disks.as_array().unwrap() {
        let name = disk["file"].as_str().unwrap();
        assert_eq!(info(&host, name)["virtual-size"], 64 * MIB, "{name}");
        assert_eq!(
            fs::metadata(host.path(name)).unwrap().uid(),
            NOBODY,
            "{name}"
        );
        if !name.contains("empty") {
            run(&["qemu-img", "compare", &open, &host.path(name)]);
        }
    }
    for source in [open, secret] {
        assert_eq!(fs::metadata(source).unwrap().uid(), 0);
    }
}

/// The real one cannot be made to hang.
#[test]
#[ignore = "needs QEMU and root"]
fn qemu_img_ends_with_a_runner_that_is_stopped_or_killed() {
    let host = need!(Host::new());
    let [source, _] = make_sources(&host);
    use_disk(&host, json!({"file": "disks/a.qcow2", "source": source}));
    let path = path_with_qemu_img(&host, "exec sleep 86400");
    let hangs = || host.command_lines().contains(&"sleep 86400 ".to_owned());

    for (signal, code) in [(Signal::SIGKILL, 137), (Signal::SIGTERM, 0)] {
        let mut runner = Process::spawn(host.run_command().env("PATH", &path));
        wait_until("qemu-img to run", hangs);
        let processes = host.network.processes().into_iter();
        for child in processes.filter(|pid| *pid != runner.pid()) {
            // Or a terminal's Ctrl-C would reach it.
            assert_eq!(nix::unistd::getpgid(Some(child)), Ok(child));
        }
        runner.signal(signal);
        assert_eq!(runner.wait_exit(), code);
        wait_until("qemu-img to end", || !hangs());
    }
    assert_eq!(names_in(&host, "disks"), [""; 0]);
}
