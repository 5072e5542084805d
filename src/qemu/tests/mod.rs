mod samples;
mod slots;

use super::Command;
use super::arguments::{self, Extras};
use crate::machine::Machine;
use crate::machine::facts::{Accelerator, HostFacts};
use crate::machine::record::Record;
use crate::machine::tests::{host, manifest};
use crate::spec::{self, VmSpec};

struct Plan {
    qemu: Command,
    swtpm: Option<Command>,
}

fn plan_on(spec: &VmSpec, host: &HostFacts, record: &mut Record) -> Plan {
    let machine = Machine::new(spec, host, record).unwrap();
    Plan {
        qemu: arguments::qemu(&machine, host, &Extras::default()),
        swtpm: arguments::swtpm(&machine, host, false),
    }
}

fn plan(spec: &VmSpec, accelerator: Accelerator) -> Plan {
    plan_on(spec, &host(spec, accelerator), &mut Record::new(1))
}

/// The value after each `flag`.
fn values<'a>(plan: &'a Plan, flag: &str) -> Vec<&'a str> {
    plan.qemu
        .argv
        .windows(2)
        .filter(|pair| pair[0] == flag)
        .map(|pair| pair[1].as_str())
        .collect()
}

#[test]
fn smp_follows_the_maximum_or_the_topology() {
    let cases: [(&str, &[&str]); 7] = [
        ("", &["2,maxcpus=4"]),
        ("maximumCpus: 1", &[]),
        ("maximumCpus: 1, currentCpus: 3", &["3,maxcpus=3"]),
        ("maximumCpus: 8, currentCpus: 1", &["1,maxcpus=8"]),
        ("cpuTopology: {coresPerSocket: 6}", &["2,maxcpus=6,cores=6"]),
        (
            "maximumCpus: 4, cpuTopology: {sockets: 2, diesPerSocket: 0, threadsPerSocket: 4}",
            &["2,maxcpus=8,sockets=2,threads=4"],
        ),
        (
            "cpuTopology: {sockets: 1, diesPerSocket: 2, coresPerDie: 3, threadsPerCore: 2}, currentCpus: 12",
            &["12,maxcpus=12,sockets=1,dies=2,cores=3,threads=2"],
        ),
    ];
    for (vm, smp) in cases {
        assert_eq!(
            values(&plan(&manifest(vm), Accelerator::Kvm), "-smp"),
            smp,
            "{vm}"
        );
    }
}

#[test]
fn ram_is_one_number_of_whole_mib() {
    for (quantity, memory) in [
        ("1G", "954M"),
        ("1Gi", "1024M"),
        ("1.5Gi", "1536M"),
        ("8 GiB", "8192M"),
        ("1073741825", "1025M"),
    ] {
        let plan = plan(
            &manifest(&format!("maximumRam: '{quantity}'")),
            Accelerator::Kvm,
        );
        assert_eq!(values(&plan, "-m"), [memory]);
    }
}

#[test]
fn the_host_model_becomes_max_only_without_kvm() {
    let cases = [
        ("host,+aes", Accelerator::Kvm, "host,+aes"),
        ("host,+aes", Accelerator::Tcg, "max,+aes"),
        ("qemu64", Accelerator::Tcg, "qemu64"),
    ];
    for (model, accelerator, cpu) in cases {
        assert_eq!(
            values(
                &plan(&manifest(&format!("cpuModel: '{model}'")), accelerator),
                "-cpu"
            ),
            [cpu]
        );
    }
}

#[test]
fn a_host_that_lacks_the_fast_paths_gets_the_plain_ones() {
    let spec = manifest("disks: [{file: /a}], networks: [{tap: {}}]");
    let mut host = host(&spec, Accelerator::Kvm);
    host.native_aio = false;
    host.networks
        .values_mut()
        .for_each(|nic| (nic.own_tap, nic.vhost_net) = (false, false));
    let plan = plan_on(&spec, &host, &mut Record::new(1));
    assert_eq!(values(&plan, "-netdev"), ["tap,fd=8,id=net0"]);
    assert!(values(&plan, "-blockdev")[0].ends_with("file.cache.direct=on"));

    host.native_aio = true;
    host.disks.values_mut().for_each(|disk| disk.direct = false);
    let plan = plan_on(&spec, &host, &mut Record::new(1));
    assert!(values(&plan, "-blockdev")[0].ends_with("file.filename=/a"));
}

#[test]
fn no_secret_is_on_a_command_line() {
    let spec = manifest(
        "displays: [{spice: {ticket: hunter2}}], disks: [{cdrom: {image: 'https://me:hunter2@a.test/x.iso'}}]",
    );
    let plan = plan(&spec, Accelerator::Kvm);
    assert!(!plan.qemu.readable().contains("hunter2"));
    assert_eq!(values(&plan, "-spice"), ["port=5900"]);
}

#[test]
fn a_comma_in_the_data_directory_adds_no_option() {
    let spec = manifest("useTpm: true");
    let host = HostFacts {
        data_dir: "/a,mode=0777".into(),
        ..host(&spec, Accelerator::Kvm)
    };
    let plan = plan_on(&spec, &host, &mut Record::new(1));
    assert!(values(&plan, "-drive")[1].ends_with("file=/a,,mode=0777/fw-vars.fd"));
    assert!(
        plan.swtpm
            .unwrap()
            .argv
            .contains(&"dir=.,mode=0600".to_owned())
    );
}

#[test]
fn revision_2_has_an_iommu_only_on_request_or_for_many_cpus() {
    let plan = |vm: &str, accelerator| {
        let spec = manifest(vm);
        let plan = plan_on(&spec, &host(&spec, accelerator), &mut Record::new(2));
        let text = plan.qemu.argv.join(" ");
        ["intel-iommu", "intremap=on", "irqchip=split", "eim=on"]
            .map(|it| u8::from(text.contains(it)))
    };
    assert_eq!(plan("maximumCpus: 255", Accelerator::Kvm), [0, 0, 0, 0]);
    assert_eq!(plan("iommu: true", Accelerator::Tcg), [1, 0, 0, 0]);
    assert_eq!(plan("iommu: true", Accelerator::Kvm), [1, 1, 1, 0]);
    assert_eq!(plan("maximumCpus: 256", Accelerator::Kvm), [1; 4]);
    assert_eq!(
        plan(
            "cpuTopology: {sockets: 17, coresPerDie: 9}",
            Accelerator::Kvm
        ),
        [1; 4]
    );
}

#[test]
fn revision_2_gives_each_device_an_id_of_its_own() {
    let spec = manifest(
        "useTpm: true, iommu: true, minimumRam: 256Mi, display: {spice: {usbRedirects: 2}},
         networks: [user: {}, tap: {device: 'e1000,id=mine'}], disks: [file: a, cdrom: {}]",
    );
    let plan = plan_on(&spec, &host(&spec, Accelerator::Kvm), &mut Record::new(2));
    let mut seen = std::collections::BTreeSet::new();
    for device in values(&plan, "-device") {
        let ids: Vec<_> = device
            .split(',')
            .filter(|it| it.starts_with("id="))
            .collect();
        assert!(ids.len() == 1 && seen.insert(ids[0]), "{device}");
    }
}
