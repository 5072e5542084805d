//! What a manifest's fields resolve to.

use std::path::Path;

use serde_json::json;

use super::{
    assert_refused, assert_warned, from_text, password_of, spec_of, vm, with_files, with_spec,
    with_vm,
};
use crate::spec::{Bytes, DiskFormat, DiskKind, Location, LogLevel};

#[test]
fn disks_start_at_the_folder_and_are_never_probed() {
    let disks = vm(
        "disks: [{file: ./a.qcow2, size: 1000001}, {file: /b.img, readOnly: yes}, \
        {file: c.qcow2, format: raw}, {hostDevice: ../d, format: qcow2, name: data, bootindex: 0}]",
    )
    .disks;
    let found: Vec<_> = disks
        .iter()
        .map(|disk| (disk.path.to_str().unwrap(), disk.format))
        .collect();
    let (raw, qcow2) = (DiskFormat::Raw, DiskFormat::Qcow2);
    assert_eq!(
        found,
        [
            ("/vms/a.qcow2", qcow2),
            ("/b.img", raw),
            ("/vms/c.qcow2", raw),
            ("/vms/../d", qcow2)
        ]
    );
    assert_eq!(disks[0].written_path, "./a.qcow2");
    assert_eq!(disks[0].size, Some(Bytes(1_000_448)));
    assert!(disks[1].read_only && !disks[0].read_only);
    assert_eq!(
        (&disks[3].kind, disks[3].bootindex),
        (&DiskKind::HostDevice, Some(0))
    );
    assert_eq!(disks[3].field, "spec.vm.disks[3].hostDevice");
}

#[test]
fn claims_have_the_managers_device_paths() {
    let disks = vm(
        "disks: [{volumeClaimTemplate: {metadata: {name: system}}}, {file: a}, {cdrom: {}}, \
        {volumeClaimTemplate: {spec: {resources: {requests: {storage: 1024}}}}}]",
    )
    .disks;
    assert_eq!(disks[0].path, Path::new("/dev/system-disk"));
    assert_eq!(disks[2].path, Path::new("/dev/disk-1"));
    let template = json!({"spec": {"resources": {"requests": {"storage": "1024"}}}});
    assert_eq!(disks[2].kind, DiskKind::Claim(template));
}

#[test]
fn cd_images_and_sources() {
    let spec = vm(&format!(
        "disks: [{{cdrom: {{image: ''}}}}, {{cdrom: {{image: a.iso}}}}, {{cdrom: {{image: 'file:///x%20y.iso'}}}}, \
         {{cdrom: {{image: 'FTP://h/a.iso'}}}}, {{file: a, source: 'https://h/i?k', sha256: {}}}]",
        "AB".repeat(32)
    ));
    let images = spec
        .cdroms
        .iter()
        .map(|cd| cd.image.as_ref().map(Location::expose));
    let images: Vec<_> = images.map(Option::unwrap_or_default).collect();
    assert_eq!(images, ["", "/vms/a.iso", "/x y.iso", "ftp://h/a.iso"]);
    let source = spec.disks[0].source.as_ref().unwrap();
    assert_eq!(source.location.expose(), "https://h/i?k");
    assert_eq!(source.sha256, Some("ab".repeat(32)));
}

#[test]
fn a_tilde_is_the_home_directory() {
    let spec = vm("disks: [{file: ~/a, source: ~//images/b}, {file: ~a}]");
    assert_eq!(spec.disks[0].path.to_str(), Some("/home/me/a"));
    let source = spec.disks[0].source.as_ref().unwrap();
    assert_eq!(source.location.expose(), "/home/me/images/b");
    assert_eq!(spec.disks[1].path.to_str(), Some("/vms/~a"));
}

#[test]
fn forwards_default_to_tcp_on_loopback() {
    let nics = vm("networks: [{name: n, user: {restrict: on, net: 10.9.0.0/255.255.0.0, forwards: [
        {hostPort: 0, guestPort: 22}, {hostPort: 0, guestPort: 80},
        {hostPort: 53, guestPort: 53, protocol: UDP, address: 0.0.0.0}, {hostPort: 53, guestPort: 53},
        {hostPort: 53, guestPort: 54, address: 127.0.0.2}]}}, {tap: }]").networks;
    let nics = serde_json::to_value(nics).unwrap();
    let first = json!({"hostPort": 0, "guestPort": 22, "protocol": "tcp", "address": "127.0.0.1"});
    assert_eq!(nics[0]["user"]["forwards"][0], first);
    assert_eq!(nics[0]["user"]["forwards"][2]["protocol"], "udp");
    assert_eq!(nics[0]["user"]["restrict"], true);
    assert_eq!(nics[1]["tap"]["bridge"], "br0");
    assert_eq!(nics[1]["device"], "virtio-net");
}

#[test]
fn spice_listens_beyond_loopback_only_with_a_password_or_an_address() {
    for (spice, address, warnings) in [
        ("{}", Some("127.0.0.1"), &[][..]),
        ("{ticket: x}", None, &[]),
        ("{ticket: x, address: '::1'}", Some("::1"), &[]),
        ("{address: 0.0.0.0}", Some("0.0.0.0"), &["no password"]),
    ] {
        for form in ["display: {spice: X}", "displays: [{}, {spice: X}]"] {
            let loaded = from_text(&with_vm(&form.replace('X', spice))).unwrap();
            assert_warned(&loaded, warnings);
            let found = loaded.spec.display.spice.unwrap().address;
            assert_eq!(found, address.map(|text| text.parse().unwrap()));
        }
    }
}

#[test]
fn a_ticket_is_the_text_as_written() {
    for (written, ticket) in [
        ("007123", "007123"),
        ("1.10", "1.10"),
        ("0x1F", "0x1F"),
        ("1e3", "1e3"),
        ("True", "True"),
        ("no", "no"),
        ("' a '", " a "),
    ] {
        let spec = vm(&format!("display: {{spice: {{ticket: {written}}}}}"));
        assert_eq!(password_of(&spec), Some(ticket));
    }
}

#[test]
fn a_password_file_wins_and_loses_one_newline() {
    let yaml = with_vm("display: {spice: {ticket: other, passwordFile: pw}}");
    let load = |content: &str| with_files(yaml.as_bytes(), &[("pw", content.as_bytes())]);
    for (content, password) in [("a", "a"), ("a\n", "a"), ("a\r\n", "a"), (" a\n\n", " a\n")] {
        assert_eq!(password_of(&load(content).unwrap().spec), Some(password));
    }
    assert_refused(load("\n"), "the password is empty");
    assert_refused(load("a\0b"), "without NUL");
    assert_refused(load(&"a".repeat(61)), "60 bytes");
    assert_refused(from_text(&yaml), "cannot read /vms/pw");
}

#[test]
fn the_expiry_lies_beside_the_password_file() {
    let yaml = with_vm("display: {spice: {passwordFile: secret/pw}}");
    let files: [(&str, &[u8]); 2] = [("secret/pw", b"a"), ("secret/password-expiry", b"+10\n")];
    let spice = with_files(yaml.as_bytes(), &files)
        .unwrap()
        .spec
        .display
        .spice;
    assert_eq!(spice.unwrap().password.unwrap().expiry.unwrap(), "+10");
}

#[test]
fn an_empty_password_never_opens_the_display() {
    for field in [
        "ticket: ''",
        "ticket: ",
        "ticket: null",
        "passwordFile: ''",
        "passwordFile: ",
    ] {
        let yaml = with_vm(&format!(
            "display: {{spice: {{address: 0.0.0.0, {field}}}}}"
        ));
        assert_refused(from_text(&yaml), "is empty");
    }
}

#[test]
fn the_fields_of_2026_beside_vm() {
    let spec = spec_of(&with_spec(
        "vm: {state: Stopped, display: {outputs: 2, loggedInUser: ada, spice: {generateSecret: true, server: s, proxyUrl: p}}},
         nodeName: n1, nodeSelector: {gpu: true}, affinity: {a: [{weight: 1}]}, resources: {limits: {cpu: 2}},
         image: {source: 'r/i:1', pullPolicy: never}, runnerTemplate: {update: false}, guestShutdownStops: true,
         resetCounter: 3, loggingProperties: '.level=FINE', permissions: [{user: a}], pools: [p], loadBalancerService: {}",
    ));
    assert_eq!((spec.host.unwrap().as_str(), spec.reset_counter), ("n1", 3));
    assert_eq!(
        (
            spec.display.outputs,
            spec.display.logged_in_user.unwrap().name().unwrap()
        ),
        (2, "ada")
    );
    assert!(spec.keeps_saved_template && spec.guest_shutdown_stops);
    assert_eq!(spec.log_level, Some(LogLevel::Debug));
    let pod = json!({
        "namespace": null, "image": "r/i:1", "pullPolicy": "Never", "nodeSelector": {"gpu": "true"},
        "affinity": {"a": [{"weight": 1}]}, "resources": {"limits": {"cpu": "2"}},
        "labels": {}, "annotations": {}, "tolerations": [], "priorityClass": null, "pullSecrets": [],
        "resourceClaims": {},
    });
    assert_eq!(serde_json::to_value(spec.pod).unwrap(), pod);
}

#[test]
fn names_and_paths_stay_text() {
    let odd = "a,b=c $(d) 'e' ;ü";
    let long = format!("/{}", "long/".repeat(800) + odd);
    let fields = format!(
        "disks: [{{file: \"{long}\", name: \"{odd}\"}}], extraArgs: [-x, ' a\\b ', '', 1.10]"
    );
    let spec = spec_of(&with_vm(&fields).replace("web", &format!("\"{odd}\"")));
    assert_eq!(spec.name.as_str(), odd);
    assert_eq!(spec.disks[0].path, Path::new(&long));
    assert_eq!(spec.disks[0].name.as_deref(), Some(odd));
    assert_eq!(spec.extra_args, ["-x", " a\\b ", "", "1.10"]);
    for name in ["123", "no", "1.10", "007"] {
        assert_eq!(
            spec_of(&with_vm("").replace("web", name)).name.as_str(),
            name
        );
    }
}

#[test]
fn raw_values_keep_their_properties() {
    let spec = vm("cpuModel: 'host,+x,y=off', networks: [{user: {device: 'e1000e,romfile='}}]");
    assert_eq!(spec.cpus.model, "host,+x,y=off");
    assert_eq!(spec.networks[0].device, "e1000e,romfile=");
}
