//! What QEMU and swtpm say when they refuse a start, and what to do about it. A check that finds
//! the same fault earlier takes its remedy from here.

pub(super) const UNKNOWN_MACHINE: &str = "unsupported machine type";

pub const OLD_QEMU: &str = "install 7.2 or later";
pub const BROKEN_PROGRAM: &str = "reinstall it";
pub const NO_VGA: &str = "this QEMU lacks `virtio-vga`; install qemu-system-common (Debian) or \
    qemu-device-display-virtio-vga";
const NO_VNC: &str = "this QEMU lacks VNC or its keymaps; install qemu-system-data (Debian), or do \
    without `display.vnc` and `view` by ending the command with `-- -display none`";
pub const NO_SPICE: &str = "this QEMU lacks `spice`; install qemu-system-modules-spice (Debian) \
    or qemu-ui-spice-core and qemu-audio-spice";
pub const NO_USB_REDIRECT: &str = "this QEMU lacks `usb-redir`; install qemu-system-common \
    (Debian) or qemu-device-usb-redirect";
pub const NO_USB_HOST: &str = "this QEMU lacks `usb-host`; install qemu-system-common (Debian) or \
    qemu-device-usb-host";
pub const ONE_GROUP: &str = "devices of one IOMMU group cannot be behind the guest's IOMMU; set \
    `iommu: false`";
pub const NO_URLS: &str =
    "this QEMU lacks `https`; install qemu-block-extra (Debian) or qemu-block-curl";
pub const NO_MEMORY: &str = "lower maximumRam, or give the host more memory or swap, or relax \
    vm.overcommit_memory, `ulimit -v` or `ulimit -d`";
pub const BAD_ARGUMENT: &str =
    "mend the argument that QEMU names; yours are in spec.vm.extraArgs, or after `--`";

const NO_HYPERV: &str = "this host's KVM lacks Hyper-V support; set hyperv to false";
const NO_SANDBOX: &str = "QEMU's sandbox does not work here; use --no-sandbox";
const TOO_MANY_CPUS: &str = "lower maximumCpus or cpuTopology to the limit that QEMU names";
const NO_DEVICE: &str = "is not a valid device model name";
const OUR_NIC: &str = ",netdev=net";

/// The first row counts whose words are all in one line, so the general ones come last.
#[rustfmt::skip]
const REMEDIES: &[(&[&str], &str)] = &[
    // The programs
    (&["QEMU exited with code 126"], BROKEN_PROGRAM),
    (&["QEMU exited with code 127"], BROKEN_PROGRAM),
    (&["-action: invalid option"], OLD_QEMU),
    (&["'virtio-vga'", NO_DEVICE], NO_VGA),
    (&["'usb-redir'", NO_DEVICE], NO_USB_REDIRECT),
    (&["'usb-host'", NO_DEVICE], NO_USB_HOST),
    (&["-vnc: invalid option"], NO_VNC),
    (&["VNC support is disabled"], NO_VNC),
    (&["could not read keymap file"], NO_VNC),
    (&["-spice: invalid option"], NO_SPICE),
    (&["There is no option group 'spice'"], NO_SPICE),
    (&["-spice ", "support is disabled"], NO_SPICE),
    (&["'spicevmc' is not a valid char driver"], NO_SPICE),
    (&["Unknown audio driver", "spice"], NO_SPICE),
    (&["Unknown protocol"], NO_URLS),
    (&["failed to find romfile"], "install the ROM that QEMU names (Debian: ipxe-qemu and seabios)"),
    (&["could not load PC BIOS"], "install QEMU's BIOS (the package seabios)"),
    (&["'user' is not compiled into"], "this QEMU has no `user` network; install one that has, or use a tap"),
    (&["-sandbox"], NO_SANDBOX),
    (&["seccomp"], NO_SANDBOX),
    (&["TPM result for CMD_INIT"],
        "swtpm cannot use its state; check the data directory's owner and mode, and that AppArmor \
         lets swtpm in; else restore tpm2-00.permall from a backup"),
    (&["swtpm exited with code"], "swtpm does not work; reinstall it"),
    (&["tpm-emulator: Failed to send CMD_SET_DATAFD"], "swtpm does not work; reinstall it"),

    // The host
    (&["ioctl(KVM_CREATE_VM) failed"], "KVM makes no VM; stop any other hypervisor, or use `accelerator: tcg`"),
    (&["System Management Mode not supported"], "Secure Boot needs SMM, which this host's KVM lacks; use `firmware: uefi`"),
    (&["doesn't allow setting HyperV"], NO_HYPERV),
    (&["is not supported by kernel"], NO_HYPERV),
    (&["exceeds the maximum cpus supported by KVM"], TOO_MANY_CPUS),
    (&["Skipping reservation of swap space"], "minimumRam needs another vm.overcommit_memory than 2"),
    (&["vfio", "Device or resource busy"], "another VM has a device of this IOMMU group; stop it first"),
    (&["vfio", "used in multiple address spaces"], ONE_GROUP),
    (&["vfio", "Operation not permitted"], "the host's IOMMU may lack interrupt remapping; see the kernel log"),
    (&["vfio", "Cannot allocate memory"], "QEMU cannot lock the guest's RAM; raise `ulimit -l` (LimitMEMLOCK), or free memory"),
    (&["-device vfio-pci,id=vmr-host"], "the host cannot pass this device on; see the kernel log"),
    (&["-device usb-host,id=vmr-usb"], "QEMU cannot open the USB device; plug it in again"),
    (&["-device vhost-user-fs-pci,id=vmr-share"], "the share's virtiofsd has failed; the log has its words"),
    (&["Cannot allocate memory"], NO_MEMORY),
    (&["Too many open files"], "raise the limit on open files (`ulimit -n`, or LimitNOFILE)"),
    (&["qemu_thread_create"], "raise the limit on processes (`ulimit -u`, or TasksMax), or on memory"),
    (&["Is another process using the image"], "another VM has this disk open; stop it first"),
    (&["Could not set up host forwarding rule"], "a forwarded port is in use; choose another"),
    (&["failed to initialize spice server"], "the SPICE port is in use, or SPICE refuses the files of `tls`; the lines below say which"),
    (&["CURL: Error opening file"], "a CD image's URL cannot be read; check it"),
    (&["if=pflash,unit="], "QEMU cannot use this firmware file; let its user read it, or reinstall OVMF"),
    (&["system firmware"], "the firmware's files are damaged; reinstall OVMF"),

    // The spec
    (&["'-mem-path' can't be used together"], "a share needs RAM that virtiofsd can map; name a memory backend with `share=on` instead of -mem-path"),
    (&[UNKNOWN_MACHINE], "set machineType to one that `qemu-system-x86_64 -machine help` lists"),
    (&["Address space limit"], "the CPU model cannot address maximumRam; lower it, or add `host-phys-bits=on` to cpuModel"),
    (&["unable to find CPU model"], "set cpuModel to one that `qemu-system-x86_64 -cpu help` lists"),
    (&["-x86_64-cpu."], "mend the flags in cpuModel; `qemu-system-x86_64 -cpu help` lists them"),
    (&["phys-bits"], "mend `phys-bits` in cpuModel"),
    (&["doesn't support requested features"], "this host lacks features of cpuModel; choose another, or leave out `enforce`"),
    (&["requires kernel irqchip"], "more than 255 CPUs need KVM; lower maximumCpus or cpuTopology"),
    (&["eim=on requires"], "more than 255 CPUs need KVM; lower maximumCpus or cpuTopology"),
    (&["Invalid SMP CPUs"], TOO_MANY_CPUS),
    (&["without PVH ELF Note"], "QEMU boots an ELF kernel only if it has CONFIG_PVH; name the bzImage as kernel.path"),
    (&["initrd is too large"], "raise maximumRam and any minimumRam, or make kernel.initrd smaller"),
    (&["Invalid CPU topology"], "make cpuTopology and maximumCpus agree"),
    (&[OUR_NIC, NO_DEVICE], "set the network's `device` to a NIC that `qemu-system-x86_64 -device help` lists, such as virtio-net"),
    (&[OUR_NIC], "mend the network's `device`; `qemu-system-x86_64 -device MODEL,help` lists a NIC's properties"),
    (&[": -netdev user,", ",id=net"], "mend the settings of the `user` network, such as its `net`"),
    (&[": -blockdev node-name=disk"], "mend the disk that QEMU names, or its `format`; `qemu-img check` examines an image"),

    // QEMU puts an option that it refuses before the reason, or else says one of the others.
    (&[": -"], BAD_ARGUMENT),
    (&["Property '", "' not found"], BAD_ARGUMENT),
    (&["Invalid parameter"], BAD_ARGUMENT),
    (&["Parameter '"], BAD_ARGUMENT),
    (&["can't apply global"], BAD_ARGUMENT),
    (&["QEMU: ", "ould not open"], BAD_ARGUMENT),
    (&["QEMU: ", "ould not load"], BAD_ARGUMENT),
];

pub(super) fn find<'a>(lines: impl Iterator<Item = &'a String>) -> Option<&'static str> {
    let is_error = |line: &&String| !line.contains("warning: ") && !line.contains(": info: ");
    let errors: Vec<_> = lines.filter(is_error).collect();
    let is_said = |words: &[&str]| {
        let has_all = |line: &&String| words.iter().all(|word| line.contains(word));
        errors.iter().any(has_all)
    };
    let row = REMEDIES.iter().find(|(words, _)| is_said(words));
    row.map(|(_, remedy)| *remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn remedy(text: &str) -> Option<&'static str> {
        find(text.lines().map(str::to_owned).collect::<Vec<_>>().iter())
    }

    #[test]
    fn a_warning_is_no_cause() {
        let warning = "QEMU: qemu: -device x: warning: Cannot allocate memory";
        assert_eq!(remedy(warning), None);
        let error = "QEMU: Number of hotpluggable cpus requested (255) exceeds the maximum cpus \
                     supported by KVM (240)";
        assert_eq!(remedy(&format!("{warning}\n{error}")), Some(TOO_MANY_CPUS));
    }
}
