//! Whether KVM can run a guest.

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use nix::errno::Errno;

use super::findings::Verdict;
use super::look::Look;
use crate::machine::cpus::notes_without_kvm;
use crate::machine::facts::Accelerator;
use crate::spec::AcceleratorChoice;
use crate::sys::account::{Account, as_qemu};
use crate::sys::files::open_device;

pub fn accelerator(look: &mut Look) -> Accelerator {
    let (choice, findings) = (look.settings.accelerator, &mut look.findings);
    match (choice != AcceleratorChoice::Tcg).then(|| check(look.settings.account.as_ref())) {
        Some(Ok(())) => {
            findings.fine("kvm", "KVM is usable");
            return Accelerator::Kvm;
        }
        Some(Err(why)) if choice == AcceleratorChoice::Kvm => {
            findings.fail(
                "kvm",
                format!("KVM is not usable: {why}; or use `accelerator: auto`"),
            );
            return Accelerator::Kvm;
        }
        Some(Err(why)) => findings.warn(
            "kvm",
            format!("KVM IS NOT USABLE, so the guest is emulated (TCG) and much slower: {why}"),
        ),
        None => findings.fine("kvm", "not needed: the accelerator is tcg"),
    }
    for note in notes_without_kvm(look.spec) {
        findings.add("cpu", Verdict::Note, note);
    }
    Accelerator::Tcg
}

/// Returns why not, and the remedy.
fn check(account: Option<&Account>) -> Result<(), String> {
    // First, as some hosts have a /dev/kvm that opens and takes every ioctl, yet runs no guest.
    let module = module_for_this_cpu().ok_or(
        "the CPU shows neither vmx nor svm; switch on virtualization in the host's firmware, or \
         nested virtualization in its hypervisor",
    )?;
    as_qemu(account, || Ok(open_device("/dev/kvm")))
        .map_err(|error| format!("the runner cannot act as the user of --run-as: {error}"))?
        .map(drop)
        .map_err(|error| explain(&error, module, account))
}

fn explain(error: &io::Error, module: &str, account: Option<&Account>) -> String {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::ENOENT) => format!(
            "/dev/kvm does not exist; run `modprobe {module}` on the host, or give the container \
             that device"
        ),
        Some(Errno::EACCES) => {
            let user = account.map_or("this user".into(), |it| format!("user `{}`", it.name));
            format!(
                "{user} may not open /dev/kvm; give the user access, as a rule by the group `kvm`"
            )
        }
        Some(Errno::EPERM) => "a device policy forbids /dev/kvm; give the container that device \
            rather than mount it, or allow it in the systemd unit"
            .into(),
        Some(Errno::ENODEV | Errno::ENXIO) => {
            format!("/dev/kvm has no driver behind it; run `modprobe {module}` on the host")
        }
        _ => format!("/dev/kvm does not open ({error}); see the host's kernel log"),
    }
}

fn module_for_this_cpu() -> Option<&'static str> {
    let flags = BufReader::new(File::open("/proc/cpuinfo").ok()?)
        .lines()
        .map_while(Result::ok)
        .find(|line| line.starts_with("flags"))?;
    flags.split_whitespace().find_map(|flag| match flag {
        "vmx" => Some("kvm_intel"),
        "svm" => Some("kvm_amd"),
        _ => None,
    })
}
