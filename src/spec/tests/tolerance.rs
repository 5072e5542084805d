//! In a runner config, a value that the Java runner starts with costs at most its own feature.

use serde_json::{Value, json};

use super::runner_config::load;
use super::{assert_refused, assert_warned, password_of, with_files, with_vm};
use crate::spec::User;

const SECRET: [(&str, &str); 1] = [("display-password", "pw")];

#[test]
fn a_bad_value_is_one_warning_and_the_rest_applies() {
    let table = r#"
        currentCpus: 0                             => /cpus/current          => 1
        currentCpus: 2.5                           => /cpus/current          => 2
        currentCpus: 2, currentCpus: 3             => /cpus/current          => 3
        maximumCpus: 0, currentCpus: 2             => /cpus/maximum          => 2
        maximumCpus: 0x10                          => /cpus/maximum          => 16
        sockets: -1                                => /cpus/topology         => null
        cpuSockets: 3, sockets: 2                  => /cpus/topology/sockets => 2
        currentRam: 0                              => /ram/current           => null
        currentRam: 2 MB                           => /ram/current           => null
        powerdownTimeout: -1                       => /powerdownTimeout      => 900
        accelerator: 'tcg,thread=multi'            => /accelerator           => "auto"
        rtcBase: 'utc,driftfix=none'               => /rtcBase               => "utc"
        rtcClock: 'host,driftfix=none'             => /rtcClock              => "rt"
        network: [{mac: '01:00:00:00:00:01'}]      => /networks/0/mac        => null
        network: [{mac: 525400000001}, {mac: 525400000001}]       => /networks/1/mac => null
        network: [{type: user, net: '10.1.0.0/24,restrict=on'}]   => /networks       => []
        network: [{bridge: 'br0,helper=/bin/h'}]   => /networks              => []
        drives: [{file: /a, bootindex: -1}]        => /disks/0/bootindex     => null
        drives: [{type: ide-cd, file: 'http://h/a b'}]            => /cdroms/0/image => null
        display: {outputs: 0}                      => /display/outputs       => 1
        display: {spice: {usbRedirects: 20}}       => /display/spice/usbRedirects    => 14
        display: {spice: {streaming-video: 'on'}}  => /display/spice/streamingVideo  => null
        display: {spice: {port: 0}}                => /display/spice         => null"#;
    for row in table.trim().lines() {
        let [fields, pointer, value] = row.split("=>").map(str::trim).collect::<Vec<_>>()[..]
        else {
            unreachable!("{row}");
        };
        let loaded = load("", &format!("useTpm: 1, {fields}"), &SECRET).unwrap();
        assert_eq!(loaded.warnings.len(), 1, "{row}: {:?}", loaded.warnings);
        assert!(loaded.spec.use_tpm);
        let value: Value = serde_json::from_str(value).unwrap();
        assert_eq!(json!(loaded.spec).pointer(pointer), Some(&value), "{row}");
    }
    let loaded = load("namespace: a/b, runtimeDir: ~/run", "", &[]).unwrap();
    assert_warned(&loaded, &["nothing is reported", "the default is used"]);
    let spec = loaded.spec;
    assert_eq!((spec.cluster, spec.directories.runtime), (None, None));
}

#[test]
fn what_could_lose_a_disk_or_the_tpm_stays_an_error() {
    for (outer, vm, words) in [
        ("dataDir: ~/data", "", "dataDir"),
        ("dataDir: /a, dataDir: /b", "", "duplicate key"),
        ("", "useTpm: maybe", "useTpm"),
        ("", "useTpm: true, useTpm: false", "duplicate key"),
        ("", "uuid: 1", "uuid"),
        ("", "drives: [{file: /a}], drives: []", "duplicate key"),
        ("", "drives: [{file: ~/a}]", "file"),
        ("", "drives: [{file: /a, resource: /b}]", "has both"),
        (
            "",
            "drives: [{file: /a, bootindex: 1}, {file: /b, bootindex: 1}]",
            "already used",
        ),
        ("", "display: {spice: {passwordFile: gone}}", "cannot read"),
    ] {
        assert_refused(load(outer, vm, &SECRET), words);
    }
}

#[test]
fn a_user_name_that_cannot_be_sent_is_still_a_request() {
    let user = |name: &str| {
        let display = format!("display: {{loggedInUser: {name}, spice: {{}}}}");
        let loaded = load("", &display, &SECRET).unwrap();
        assert_eq!(password_of(&loaded.spec), Some("pw"));
        (loaded.spec.display.logged_in_user, loaded.warnings.len())
    };
    for name in ["first+vm@example.test", "jürgen", "host$"] {
        assert_eq!(user(name), (Some(User::Named(name.into())), 0));
    }
    for name in [
        r#""a\nlogout""#,
        "a b",
        r"AD\kim",
        "$(a)",
        "-r",
        "a;b",
        "$",
        "[a]",
    ] {
        assert_eq!(user(name), (Some(User::Unusable), 1), "{name}");
    }
    assert_eq!(user("''"), (None, 0));
}

#[test]
fn a_password_that_cannot_be_used_locks_the_display() {
    let long = "x".repeat(61);
    for (spice, files) in [
        ("", vec![("display-password", "")]),
        ("ticket: older", vec![("display-password", long.as_str())]),
        ("", vec![SECRET[0], ("password-expiry", "soon")]),
        ("ticket: ''", vec![]),
        ("ticket: [a]", vec![]),
    ] {
        let loaded = load("", &format!("display: {{spice: {{{spice}}}}}"), &files).unwrap();
        assert_warned(&loaded, &["SPICE lets nobody in"]);
        assert_eq!(password_of(&loaded.spec), Some(""));
    }
}

#[test]
fn only_the_managers_password_outlives_a_refusal() {
    let password = |result: Result<_, crate::spec::SpecErrors>| {
        let password = result.unwrap_err().1?;
        Some(password.secret.expose().clone())
    };
    let vm = "firmware: efi, display: {spice: {ticket: inline}}";
    assert_eq!(password(load("", vm, &SECRET)).as_deref(), Some("pw"));
    assert_eq!(password(load("", vm, &[])), None);
    let manifest = with_vm("firmware: efi, display: {spice: {passwordFile: p}}");
    assert_eq!(
        password(with_files(manifest.as_bytes(), &[("p", b"pw")])),
        None
    );
}
