//! Debian's libvirt as `qemu:///session` of `nobody`, with all of its state in our folder. Such a
//! daemon touches neither the network nor cgroups, which makes it libvirt at its lightest.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::unistd::User;

use crate::machine::MOST_CPUS;
use crate::support::{Finished, Host, Process, Signal, fixtures, run, wait_until};

const HOME: &str = "lv";
pub const DOMAIN: &str = "peer";

pub struct Libvirt<'host> {
    host: &'host Host,
    home: String,
    daemons: Vec<Process>,
}

impl<'host> Libvirt<'host> {
    /// QEMU gets these further arguments.
    pub fn start(host: &'host Host, arguments: &[String]) -> Self {
        let is_first = !host.exists(HOME);
        let mut libvirt = Self::with(host, HOME, &domain(&host.path(HOME), arguments), "");
        // The first start probes QEMU and sets up the TPM. Only later ones are measured.
        if is_first {
            libvirt.create(&["--paused"]);
            libvirt.virsh(&["destroy", DOMAIN]);
            libvirt.stop_daemons();
            libvirt.start_daemons();
        }
        libvirt
    }

    /// Two that stand for two hosts, for the machine of `moves`. The first has the domain.
    pub fn pair(host: &'host Host, name: &str, rc: &str, arguments: &[String]) -> [Self; 2] {
        let homes = [0, 1].map(|index| format!("{name}-{index}"));
        let domain = domain(&host.path(&homes[0]), arguments);
        let lines = domain
            .lines()
            .filter(|it| !it.contains("spice") && !it.contains("<firmware>"));
        let domain = Vec::from_iter(lines).join("\n");
        let domain = domain
            .replace(" firmware='efi'", "")
            .replace(">512<", ">1024<");
        let pair = homes.map(|home| Self::with(host, &home, &domain, rc));
        pair[0].virsh(&["define", "domain.xml"]);
        pair
    }

    fn with(host: &'host Host, home: &str, domain: &str, rc: &str) -> Self {
        host.write(&format!("{home}/domain.xml"), domain);
        let settings = "security_driver = \"none\"\nmax_core = 0\n";
        host.write(&format!("{home}/libvirt/qemu.conf"), settings);
        let identity = format!("host_uuid = \"{}\"\n", uuid::Uuid::new_v4());
        host.write(&format!("{home}/libvirt/libvirtd.conf"), identity);
        host.bootable_disk(&format!("{home}/disk.raw"), rc);
        run(&["chown", "-R", "nobody:", &host.path(home)]);
        let mut libvirt = Self {
            host,
            home: home.to_owned(),
            daemons: Vec::new(),
        };
        libvirt.start_daemons();
        libvirt
    }

    /// It returns the moment that `virsh` does.
    pub fn save(&self) {
        let saved = self.command("virsh").args(["managedsave", DOMAIN]).output();
        assert!(saved.unwrap().status.success());
    }

    /// Without TLS, for which libvirt wants certificates.
    pub fn migrate_to(&self, other: &Self) {
        let socket = self
            .host
            .path(&format!("{}/libvirt/libvirt-sock", other.home));
        let there = format!("qemu+unix:///session?socket={socket}");
        let how = [
            "--live",
            "--auto-converge",
            "--unsafe",
            "--persistent",
            "--undefinesource",
        ];
        self.virsh(&[&["migrate", DOMAIN, &there, "tcp://127.0.0.1"], &how[..]].concat());
    }

    fn start_daemons(&mut self) {
        for (daemon, socket) in [("virtlogd", "virtlogd-sock"), ("libvirtd", "libvirt-sock")] {
            let socket = format!("{}/libvirt/{socket}", self.home);
            let _ = std::fs::remove_file(self.host.path(&socket));
            let mut process = Process::spawn(&mut self.command(daemon));
            wait_until(daemon, || {
                process.assert_alive("it listened");
                self.host.exists(&socket)
            });
            self.daemons.push(process);
        }
        self.virsh(&["list"]);
    }

    fn stop_daemons(&mut self) {
        while let Some(mut daemon) = self.daemons.pop() {
            daemon.signal(Signal::SIGTERM);
            daemon.wait_exit();
        }
    }

    fn command(&self, program: &str) -> Command {
        let nobody = User::from_name("nobody").unwrap().unwrap();
        let home = self.host.path(&self.home);
        let places = [
            "HOME",
            "XDG_CONFIG_HOME",
            "XDG_CACHE_HOME",
            "XDG_RUNTIME_DIR",
        ];
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(places.map(|variable| (variable, &home)))
            .env("PATH", "/usr/sbin:/usr/bin")
            .env("LIBVIRT_DEFAULT_URI", "qemu:///session")
            .env("LIBVIRT_AUTOSTART", "0")
            .current_dir(&home)
            .uid(nobody.uid.as_raw())
            .gid(nobody.gid.as_raw());
        command
    }

    #[track_caller]
    pub fn virsh(&self, arguments: &[&str]) -> String {
        Finished::of(self.command("virsh").args(arguments)).success()
    }

    pub fn create(&self, options: &[&str]) {
        self.virsh(&[&["create", "domain.xml"], options].concat());
    }

    pub fn wait_until_gone(&self) {
        wait_until("the domain to go", || {
            self.virsh(&["list", "--all", "--name"]).is_empty()
        });
    }

    /// Over both daemons.
    pub fn total(&self, measure: fn(u32) -> f64) -> f64 {
        let pids = self.daemons.iter().map(|daemon| daemon.pid().as_raw());
        pids.map(|pid| measure(pid.cast_unsigned())).sum()
    }
}

/// The machine of `machine::spec`, with the devices that the runner gives it.
fn domain(home: &str, arguments: &[String]) -> String {
    let (kind, cpu) = match fixtures::accelerator().as_str() {
        "kvm" => ("kvm", "host-passthrough"),
        _ => ("qemu", "maximum"),
    };
    let argument = |value| format!("<qemu:arg value='{value}'/>");
    let arguments: String = arguments.iter().map(argument).collect();
    let ports = "<controller type='pci' model='pcie-root-port'/>".repeat(9);
    format!(
        "<domain type='{kind}' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>{DOMAIN}</name>
  <uuid>8f2c1f0e-5b0a-4c57-9d55-3a6f1b7e2c40</uuid>
  <genid/>
  <memory unit='MiB'>512</memory>
  <vcpu current='1'>{MOST_CPUS}</vcpu>
  <iothreads>1</iothreads>
  <cpu mode='{cpu}'/>
  <os firmware='efi'>
    <type arch='x86_64' machine='q35'>hvm</type>
    <firmware><feature enabled='no' name='secure-boot'/></firmware>
  </os>
  <features><acpi/><vmport state='off'/></features>
  <clock offset='utc'><timer name='hpet' present='no'/></clock>
  <devices>
    <disk type='file' device='disk'>
      <driver name='qemu' type='raw' cache='none' io='native' discard='unmap' iothread='1' queues='8'/>
      <source file='{home}/disk.raw'/>
      <target dev='vda' bus='virtio'/>
    </disk>
    <memballoon model='virtio' freePageReporting='on'>{}</memballoon>
    <controller type='virtio-serial'>{}</controller>
    <controller type='usb' model='qemu-xhci' ports='15'>{}</controller>
    <rng model='virtio'><backend model='builtin'/>{}</rng>
    <video><model type='virtio'/>{}</video>
    <sound model='ich9'>{}</sound>
    <serial type='pty'/>
    <channel type='unix'>
      <source mode='bind' path='{home}/agent'/><target type='virtio' name='org.qemu.guest_agent.0'/>
    </channel>
    <channel type='unix'>
      <source mode='bind' path='{home}/vmop'/><target type='virtio' name='org.jdrupes.vmop_agent.0'/>
    </channel>
    <channel type='spicevmc'><target type='virtio' name='com.redhat.spice.0'/></channel>
    <input type='tablet' bus='usb'/>
    <redirdev bus='usb' type='spicevmc'/>
    <redirdev bus='usb' type='spicevmc'/>
    <graphics type='spice' port='5999' autoport='no' listen='127.0.0.1'/>
    <tpm model='tpm-tis'><backend type='emulator' version='2.0' persistent_state='yes'/></tpm>
    <controller type='pci' index='0' model='pcie-root'/>
    {ports}
    <panic model='isa'/>
  </devices>
  <qemu:commandline>{arguments}</qemu:commandline>
</domain>",
        slot(1),
        slot(2),
        slot(3),
        slot(4),
        slot(5),
        slot(6),
    )
}

/// On the root bus, or libvirt would add a root port for each device.
fn slot(number: u8) -> String {
    format!("<address type='pci' bus='0' slot='{number}'/>")
}
