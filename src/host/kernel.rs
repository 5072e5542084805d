//! Checks that QEMU can read a kernel and its initrd, and that the firmware can start it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::findings::Verdict;
use super::look::Look;
use crate::api::Exit;
use crate::machine::kernel::{HEAD_BYTES, is_pvh, objection};
use crate::spec::{Kernel, VmSpec};
use crate::sys::account::as_qemu;

pub fn check(look: &mut Look) {
    let Some(kernel) = &look.spec.kernel else {
        return;
    };
    let account = look.settings.account.as_ref();
    for (field, path) in kernel.files() {
        let (shown, findings) = (path.display(), &mut look.findings);
        match as_qemu(account, || head(path)) {
            Ok(head) => match judge(&head, kernel, look.spec).filter(|_| *path == kernel.path) {
                Some((verdict, why)) => {
                    findings.add("kernel", verdict, format!("{shown} ({field}) {why}"))
                }
                None => findings.fine("kernel", shown.to_string()),
            },
            Err(error) => {
                let user = account.map_or("this user".into(), |it| format!("user `{}`", it.name));
                let text = format!(
                    "{shown} ({field}) does not open: {error}; provide a file that {user} can read"
                );
                findings.fail("kernel", text);
            }
        }
    }
}

fn judge(head: &[u8], kernel: &Kernel, spec: &VmSpec) -> Option<(Verdict, &'static str)> {
    let refusal = Verdict::Failure(Exit::BadInput);
    match objection(head, spec.firmware) {
        Some(why) => Some((refusal, why)),
        None if !is_pvh(head) || kernel.initrd.is_none() => None,
        None if spec.use_tpm => Some((
            refusal,
            "is an ELF file, whose initrd QEMU would put over the ACPI tables of a machine with a \
             TPM; name the bzImage",
        )),
        None => Some((
            Verdict::Warning,
            "is an ELF file, whose initrd QEMU may put over the ACPI tables; if the guest finds none \
             or does not power off, name the bzImage",
        )),
    }
}

fn head(path: &Path) -> io::Result<Vec<u8>> {
    // Asked first, as opening a FIFO would block.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let mut head = Vec::new();
    File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok(head)
}
