//! `vmrunner check` on real files. It needs neither QEMU nor root.

// A failure here is a failed test.
#![allow(clippy::unwrap_used)]

mod advice;
mod demo;
mod limits;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};

const BINARY: &str = env!("CARGO_BIN_EXE_vmrunner");
const HEADER: &str =
    "apiVersion: vmoperator.jdrupes.org/v1\nkind: VirtualMachine\nmetadata: {name: a}\n";

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// With no environment, so that no program can be found and no option is set.
fn check(path: &Path) -> Output {
    let mut command = Command::new(BINARY);
    command
        .env_clear()
        .args(["check", "--json", "-c"])
        .arg(path);
    command.output().unwrap()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[track_caller]
fn resolved(output: &Output) -> Value {
    assert_eq!(output.status.code(), Some(0), "{}", stderr(output));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_refused(output: &Output, words: &[&str]) {
    let stderr = stderr(output);
    assert_eq!(output.status.code(), Some(2), "{words:?}: {stderr}");
    assert!(output.stdout.is_empty());
    assert!(
        words.iter().all(|word| stderr.contains(word)),
        "{words:?}: {stderr}"
    );
}

#[test]
fn every_sample_passes_without_a_warning() {
    let samples = fs::read_dir(in_repository("config-samples")).unwrap();
    let samples: Vec<_> = samples.map(|entry| entry.unwrap().path()).collect();
    assert!(samples.len() >= 3);
    for sample in samples {
        let output = check(&sample);
        assert!(resolved(&output)["name"].is_string());
        assert_eq!(stderr(&output), "", "{}", sample.display());
    }
}

#[test]
fn the_windows_sample_has_what_its_installer_asks_for() {
    let spec = resolved(&check(&in_repository("config-samples/windows-11.yaml")));
    let found = ["firmware", "useTpm", "hyperv", "rtcBase"].map(|key| &spec[key]);
    assert_eq!(json!(found), json!(["secure-4m", true, true, "localtime"]));
    assert!(spec["ram"]["current"].as_u64().unwrap() >= 4 << 30);
    assert!(spec["disks"][0]["size"].as_u64().unwrap() >= 64 << 30);
    let drivers = in_repository("config-samples/virtio-win.iso");
    assert_eq!(spec["cdroms"][1]["image"], json!(drivers));
}

#[test]
fn a_pod_requests_only_the_ram_that_is_plugged() {
    let folder = tempfile::tempdir().unwrap();
    let request = |more: &str| {
        let spec = folder.path().join("vm.yaml");
        let head =
            "apiVersion: vmoperator.jdrupes.org/v1, kind: VirtualMachine, metadata: {name: a}";
        let vm = format!("maximumRam: 8Gi, currentRam: 2Gi, {more}");
        std::fs::write(&spec, format!("{{{head}, spec: {{vm: {{{vm}}}}}}}")).unwrap();
        let mut command = Command::new(BINARY);
        let output = command.args(["manifest", "--image", "i", "-c"]).arg(spec);
        let text = String::from_utf8(output.output().unwrap().stdout).unwrap();
        let mut values = text
            .lines()
            .filter_map(|it| it.trim().strip_prefix("memory: "));
        values.next().unwrap().trim_matches('"').to_owned()
    };
    assert_eq!(request(""), "8464Mi");
    assert_eq!(request("minimumRam: 1Gi"), "2320Mi");
}

#[test]
fn each_mistake_names_its_file_line_and_field() {
    let expected: [&[&str]; 7] = [
        &["spec.vm: ", "did you mean `useTpm`?"],
        &["spec.vm.maximumRam: ", "did you mean `512Mi`?"],
        &["spec: ", "`disks`", "belongs under `spec.vm`"],
        &["spec.vm.networks[0]: ", "either `tap` or `user`"],
        &["spec.vm.disks[1].bootindex: ", "spec.vm.disks[0]"],
        &["metadata.name: ", "would leave the data directory"],
        &["apiVersion: ", "KubeVirt's VirtualMachine"],
    ];
    let documents: Vec<_> = include_str!("fixtures/mistakes.yaml")
        .split("---\n")
        .collect();
    assert_eq!(documents.len(), expected.len());
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vm.yaml");
    for (document, words) in documents.into_iter().zip(expected) {
        fs::write(&path, document).unwrap();
        let place = format!("error: {}:{}:", path.display(), document.lines().count());
        assert_refused(&check(&path), &[&[place.as_str()], words].concat());
    }
}

#[test]
fn what_is_no_spec_file_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vm.yaml");
    assert_refused(&check(&path), &["vm.yaml: no such file"]);
    assert_refused(&check(folder.path()), &["is a directory"]);
    fs::write(&path, "").unwrap();
    assert_refused(&check(&path), &["the file is empty"]);
}

#[test]
fn side_files_are_read_and_secrets_stay_hidden() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vm.yaml");
    let spec = "spec:
      cloudInit: {userDataFile: secret}
      vm:
        display: {spice: {passwordFile: secret}}
        disks: [{file: a.raw, source: 'https://u:hunter2@images.example/a?hunter2'}]";
    fs::write(&path, format!("{HEADER}{spec}")).unwrap();
    assert_refused(
        &check(&path),
        &["userDataFile: cannot read", "passwordFile: cannot read"],
    );

    fs::write(folder.path().join("secret"), "#!hunter2\n").unwrap();
    let output = check(&path);
    let spec = resolved(&output);
    assert_eq!(spec["display"]["spice"]["password"]["secret"], "<hidden>");
    assert_eq!(
        spec["disks"][0]["source"]["location"],
        "https://images.example/a"
    );
    assert!(!format!("{spec} {}", stderr(&output)).contains("hunter2"));
    assert_eq!(
        fs::read_dir(folder.path()).unwrap().count(),
        2,
        "check wrote a file"
    );
}
