//! The `"/Runner"` format and the files beside it.

use std::path::Path;

use super::{assert_refused, assert_warned, password_of, with_files};
use crate::spec::{
    AcceleratorChoice, Bytes, DiskFormat, DiskKind, Link, Loaded, LogLevel, SpecErrors, Topology,
    VmSpec,
};

pub fn load(outer: &str, vm: &str, files: &[(&str, &str)]) -> Result<Loaded, SpecErrors> {
    let yaml = format!("\"/Runner\": {{vm: {{name: 123, {vm}}}, {outer}}}");
    let files: Vec<_> = files
        .iter()
        .map(|(name, text)| (*name, text.as_bytes()))
        .collect();
    with_files(yaml.as_bytes(), &files)
}

fn vm(fields: &str) -> VmSpec {
    load("", fields, &[]).unwrap().spec
}

#[test]
fn defaults() {
    let spec = vm("");
    assert_eq!(spec.name.as_str(), "123");
    assert_eq!((spec.cpus.current, spec.cpus.maximum), (1, 1));
    assert_eq!((spec.ram.current, spec.ram.maximum), (None, Bytes(1 << 30)));
    assert_eq!(spec.accelerator, AcceleratorChoice::Auto);
    assert_eq!(spec.networks.len(), 1);
    assert_eq!(
        spec.networks[0].link,
        Link::Tap {
            bridge: "br0".into(),
            mtu: None
        }
    );
    assert!(spec.keeps_saved_template && spec.directories.data_in_home);
    assert_eq!(
        (spec.cluster, spec.log_level, spec.display.spice),
        (None, None, None)
    );
    assert!(vm("network: , drives: ").networks.is_empty());
    assert_eq!(
        with_files(b"_Runner: {vm: {name: 123}}", &[])
            .unwrap()
            .spec
            .cpus,
        spec.cpus
    );
}

#[test]
fn older_spellings() {
    let cpus = vm("cpuSockets: 2, coresPerSocket: 3, threadsPerSocket: 2, currentCpus: 5").cpus;
    assert_eq!(
        cpus.topology,
        Some(Topology {
            sockets: 2,
            dies: 0,
            cores: 3,
            threads: 2
        })
    );
    assert_eq!((cpus.current, cpus.maximum), (5, 12));
    assert_eq!(vm("currentCpus: 3").cpus.maximum, 3);
    assert_eq!(vm("maximumCpus: 1, sockets: 2").cpus.topology, None);
    let loaded = load("monitorSocket: x, firmwareRom: y", "accelertor: none", &[]).unwrap();
    assert_eq!(loaded.spec.accelerator, AcceleratorChoice::Tcg);
    assert_warned(&loaded, &["read as `accelerator`"]);
}

#[test]
fn what_a_newer_manager_writes_is_a_warning() {
    let fields = "bootMode: x, network: [{type: vde}, {type: user, net: 10.1.0.0/16}], drives: [{type: nvme}]";
    let loaded = load("future: 1", fields, &[]).unwrap();
    assert_warned(&loaded, &["`bootMode`", "`vde`", "`nvme`", "`future`"]);
    assert_eq!(
        (loaded.spec.networks.len(), loaded.spec.disks.len()),
        (1, 0)
    );
    assert_refused(load("", "firmware: efi", &[]), "/Runner.vm.firmware");
}

#[test]
fn drives() {
    let spec = vm(
        "drives: [{file: /a.qcow2}, {device: /dev/b, bootindex: 1}, {type: raw, resource: /c},
        {type: ide-cd, resource: /ignored}, {type: ide-cd, file: 'https://h/a.iso'}]",
    );
    let kinds: Vec<_> = spec.disks.iter().map(|disk| disk.kind.clone()).collect();
    assert_eq!(
        kinds,
        [DiskKind::File, DiskKind::HostDevice, DiskKind::HostDevice]
    );
    assert_eq!(
        (spec.disks[0].format, spec.disks[1].bootindex),
        (DiskFormat::Raw, Some(1))
    );
    assert_eq!(spec.cdroms[0].image, None);
    assert_eq!(
        spec.cdroms[1].image.as_ref().unwrap().expose(),
        "https://h/a.iso"
    );
    assert_refused(
        load("", "drives: [{type: raw}]", &[]),
        "needs either `file`",
    );
}

#[test]
fn the_display_secret_is_used_byte_for_byte() {
    let load = |files: &[_]| load("", "display: {spice: {ticket: older}}", files);
    let password = ("display-password", " pw\n");
    assert_eq!(password_of(&load(&[]).unwrap().spec), Some("older"));
    assert_eq!(password_of(&load(&[password]).unwrap().spec), Some(" pw\n"));
    for expiry in ["now", "never\n", "+10", "1900000000"] {
        let spec = load(&[password, ("password-expiry", expiry)]).unwrap().spec;
        let found = spec.display.spice.unwrap().password.unwrap().expiry;
        assert_eq!(found.as_deref(), Some(expiry.trim()));
    }
}

#[test]
fn without_a_password_spice_is_open_with_a_warning() {
    let loaded = load("", "display: {spice: {port: 5901}}", &[]).unwrap();
    assert_warned(&loaded, &["no password"]);
    assert_eq!(loaded.spec.display.spice.unwrap().address, None);
}

#[test]
fn a_ticket_that_holds_the_streaming_mode_is_no_password() {
    let load = |tickets| load("", &format!("display: {{spice: {{{tickets}}}}}"), &[]);
    let loaded = load("ticket: real, ticket: filter").unwrap();
    assert_warned(&loaded, &["`streamingVideo` value"]);
    assert_eq!(password_of(&loaded.spec), Some("real"));
    assert_eq!(
        loaded.spec.display.spice.unwrap().streaming_video.unwrap(),
        "filter"
    );
    assert_eq!(password_of(&load("ticket: all").unwrap().spec), None);
    let loaded = load("ticket: a, ticket: b").unwrap();
    assert_warned(&loaded, &["duplicate key"]);
    assert_eq!(password_of(&loaded.spec), Some("b"));
}

#[test]
fn the_namespace_comes_from_the_config_or_the_service_account() {
    let account = [(
        "/var/run/secrets/kubernetes.io/serviceaccount/namespace",
        "pods\n",
    )];
    let namespace = |outer| {
        load(outer, "", &account)
            .unwrap()
            .spec
            .cluster
            .unwrap()
            .namespace
    };
    assert_eq!(namespace(""), "pods");
    assert_eq!(namespace("namespace: mine"), "mine");
}

#[test]
fn the_most_specific_logger_gives_the_level() {
    for (properties, level) in [
        (".level=WARNING", Some(LogLevel::Warn)),
        (
            "org.jdrupes.vmoperator.runner.qemu.level = FINE\r\n.level=SEVERE",
            Some(LogLevel::Debug),
        ),
        (
            "org.jdrupes.level: FINEST\norg.jdrupes.vm.level=OFF",
            Some(LogLevel::Trace),
        ),
        (
            "java.util.logging.ConsoleHandler.level=ALL\n#.level=FINE\norg.jgrapes.level=FINE",
            None,
        ),
    ] {
        let spec = load("", "", &[("logging.properties", properties)])
            .unwrap()
            .spec;
        assert_eq!(spec.log_level, level, "{properties}");
    }
}

#[test]
fn a_plain_template_adds_to_the_vm() {
    let additions = "{extraArgs: [-b], hyperv: yes, accelerator: kvm, disks: [{file: d.qcow2}], \
                     display: {spice: {address: '::1'}}}";
    for (path, text) in [
        ("more.yaml", additions.to_owned()),
        ("more.yaml", format!("vm: {additions}")),
        (
            "/opt/vmrunner/templates/more.yaml",
            format!("spec: {{vm: {additions}}}"),
        ),
    ] {
        let vm = "extraArgs: [-a], display: {spice: {port: 1}}";
        let loaded = load("template: more.yaml", vm, &[(path, &text)]).unwrap();
        assert_warned(&loaded, &[]);
        let spec = loaded.spec;
        assert_eq!(spec.extra_args, ["-a", "-b"]);
        assert_eq!(
            (spec.hyperv, spec.accelerator),
            (true, AcceleratorChoice::Kvm)
        );
        assert_eq!(spec.disks[0].path, Path::new("/vms/d.qcow2"));
    }
}

#[test]
fn other_templates() {
    assert_eq!(
        load("template: Standard-VM-latest.ftl.yaml", "", &[])
            .unwrap()
            .spec,
        vm("")
    );
    let with = |text| load("template: t.yaml", "", &[("t.yaml", text)]);
    assert_refused(with("<#if vm.useTpm>"), "FreeMarker");
    assert_refused(
        with("\nextraArg: []"),
        "/vms/t.yaml:2:1: unknown field `extraArg`",
    );
    assert_refused(with(""), "is empty");
    assert_refused(load("template: Mine.ftl.yaml", "", &[]), "FreeMarker");
    assert_refused(
        load("template: gone.yaml", "", &[]),
        "/vms/gone.yaml does not exist",
    );
}
