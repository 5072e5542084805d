//! The command lines of QEMU and swtpm. They know no kind of device.

use super::command::Command;
use crate::machine::facts::HostFacts;
use crate::machine::{Channel, Descriptor, Machine, Part};

/// What the command line of `run` adds.
#[derive(Clone, Debug, Default)]
pub struct Extras {
    pub gdb_port: Option<u16>,
    pub no_sandbox: bool,
    pub arguments: Vec<String>,
}

pub fn qemu(machine: &Machine, host: &HostFacts, extras: &Extras) -> Command {
    const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
    // `-S` holds the guest until the balloon and the password are set.
    let mut qemu = Command::new(&host.qemu, &["-nodefaults", "-no-user-config", "-S"]);
    if !extras.no_sandbox {
        qemu.add(&Part::new("sandbox", SANDBOX));
    }
    qemu.add(&Part::socket("qmp", Channel::Qmp));
    qemu.add(&Part::new("qmp", "chardev:qmp"));
    for device in &machine.devices {
        device.parts().for_each(|part| qemu.add(part));
        qemu.descriptors
            .extend_from_slice(&device.backend.descriptors);
    }
    if let Some(port) = extras.gdb_port {
        qemu.add(&Part::new("gdb", &format!("tcp:127.0.0.1:{port}")));
    }
    qemu.descriptors.push(Descriptor::DataLock);
    qemu.argv.extend_from_slice(&machine.board.extra_args);
    qemu.argv.extend_from_slice(&extras.arguments);
    qemu
}

/// For a machine with a TPM. It is to be started in the data directory or, for a guest that
/// `arrives`, just below the folder that is to have its state.
pub fn swtpm(machine: &Machine, host: &HostFacts, arrives: bool) -> Option<Command> {
    let control = Descriptor::Channel(Channel::Tpm);
    let mut needs = machine
        .devices
        .iter()
        .flat_map(|device| device.descriptors());
    needs.find(|descriptor| **descriptor == control)?;
    // swtpm cannot escape a comma.
    let directory = host.data_dir.to_str().filter(|path| !path.contains(','));
    let directory = if arrives { Some("..") } else { directory };
    let mut swtpm = Command::new(&host.swtpm, &["socket", "--tpm2"]);
    swtpm.add(
        &Part::of("-tpmstate")
            .set("dir", directory.unwrap_or("."))
            .set("mode", "0600"),
    );
    swtpm.add(
        &Part::of("-ctrl")
            .set("type", "unixio")
            .set("clientfd", control),
    );
    // Once QEMU has connected, it then ends when QEMU does.
    swtpm.argv.push("--terminate".into());
    swtpm.descriptors.push(Descriptor::DataLock);
    Some(swtpm)
}
