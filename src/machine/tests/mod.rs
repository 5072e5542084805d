mod booting;
pub mod carrying;
mod edits;
mod firmware;
mod identity;
pub mod plugging;

use super::facts::{Accelerator, DiskFacts, HostFacts, NetworkFacts};
use crate::spec::{self, Link, VmSpec};

pub fn manifest(vm: &str) -> VmSpec {
    let head = "apiVersion: vmoperator.jdrupes.org/v1, kind: VirtualMachine, metadata: {name: a}";
    spec::from_text(&format!("{{{head}, spec: {{vm: {{{vm}}}}}}}"))
        .unwrap()
        .spec
}

fn disk_facts(disk: &spec::Disk) -> DiskFacts {
    DiskFacts {
        block_device: disk.path.starts_with("/dev"),
        direct: true,
        ..DiskFacts::default()
    }
}

fn network_facts(nic: &spec::Nic) -> NetworkFacts {
    match &nic.link {
        Link::Tap { .. } => NetworkFacts {
            bridge_mtu: Some(1500),
            own_tap: true,
            vhost_net: true,
            ..NetworkFacts::default()
        },
        Link::Pod {} => NetworkFacts::default(),
        Link::User { forwards, .. } => NetworkFacts {
            forwards: forwards.clone(),
            ..NetworkFacts::default()
        },
    }
}

fn facts_of(device: &super::Device) -> (Option<DiskFacts>, Option<NetworkFacts>) {
    (
        device.disk().map(disk_facts),
        device.nic().map(network_facts),
    )
}

/// A host that has everything.
pub fn host(spec: &VmSpec, accelerator: Accelerator) -> HostFacts {
    HostFacts {
        qemu: "qemu-system-x86_64".into(),
        swtpm: "swtpm".into(),
        accelerator,
        data_dir: "/data".into(),
        uuid: Some(uuid::Uuid::from_u128(0x1234)),
        firmware_code: (spec.firmware != spec::Firmware::Bios).then(|| "/firmware/code.fd".into()),
        fresh_variables: false,
        disks: spec
            .disks
            .iter()
            .map(|it| (super::disk::id(it), disk_facts(it)))
            .collect(),
        networks: (super::network::identified(&spec.networks).into_iter())
            .map(|(id, nic)| (id, network_facts(nic)))
            .collect(),
        shares: Default::default(),
        claims: Default::default(),
        usb: Vec::new(),
        spice_port: None,
        vnc_port: None,
        lacks_ipv4: false,
        native_aio: true,
        memory_limit: None,
        ram_file: None,
        extra_args: Default::default(),
    }
}

#[test]
fn the_seed_holds_the_users_bytes_and_a_lasting_instance_id() {
    let user_data = vec![b'x'; 3 << 20];
    let cloud_init = spec::CloudInit {
        meta_data: Default::default(),
        user_data: spec::Secret::new(user_data.clone()),
        network_config: None,
    };
    let image = super::seed::image(&cloud_init, uuid::Uuid::nil()).unwrap();
    let disk =
        fatfs::FileSystem::new(std::io::Cursor::new(image), fatfs::FsOptions::new()).unwrap();
    let read = |name| std::io::read_to_string(disk.root_dir().open_file(name).unwrap()).unwrap();
    assert_eq!(disk.volume_label(), "CIDATA");
    assert!(read("user-data").into_bytes() == user_data);
    assert_eq!(
        read("meta-data"),
        format!(r#"{{"instance-id":"{}"}}"#, uuid::Uuid::nil())
    );
}
