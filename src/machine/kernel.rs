//! A kernel that QEMU hands to the firmware, which starts it before any disk.

use std::path::Path;

use super::context::Context;
use super::device::Device;
use super::part::Part;
use crate::spec::{Firmware, Kernel};

pub(super) const KERNEL: &str = "kernel";
/// Multiboot has its header within so many bytes, and the others have theirs earlier.
pub const HEAD_BYTES: u64 = 8192;

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    // These options take their value as it is, commas and all.
    let file = |option, path: &Path| Part::new(option, &path.display().to_string());
    let device = |kernel: &Kernel| {
        Device::new(KERNEL, "spec.vm.kernel")
            .wish("path", &kernel.path)
            .wish("initrd", &kernel.initrd)
            .wish("cmdline", &kernel.cmdline)
            .backend([file("kernel", &kernel.path)])
            .backend(kernel.initrd.as_deref().map(|it| file("initrd", it)))
            .backend(kernel.cmdline.as_deref().map(|it| Part::new("append", it)))
    };
    cx.spec.kernel.iter().map(device).collect()
}

fn is_multiboot(head: &[u8]) -> bool {
    head.chunks(4).any(|it| it == 0x1bad_b002_u32.to_le_bytes())
}

/// QEMU puts the initrd of such a kernel 160 KiB below the end of the RAM, whatever the BIOS keeps
/// there. With a TPM, that is always more.
pub fn is_pvh(head: &[u8]) -> bool {
    head.starts_with(b"\x7fELF") && !is_multiboot(head)
}

/// Why a file that begins so would not boot. QEMU takes almost any, and the guest then hangs.
pub fn objection(head: &[u8], firmware: Firmware) -> Option<&'static str> {
    let has =
        |place: usize, magic: &[u8]| head.get(place..).is_some_and(|it| it.starts_with(magic));
    let (is_linux, is_efi) = (has(0x202, b"HdrS"), has(0, b"MZ"));
    let is_for_bios = is_pvh(head) || is_multiboot(head);
    match firmware == Firmware::Bios {
        _ if is_linux => None,
        true if is_for_bios => None,
        false if is_efi => None,
        true if is_efi => Some("is a program for UEFI; set `firmware: uefi`"),
        false if is_for_bios => Some(
            "is an ELF or Multiboot file, which UEFI cannot start; name the bzImage, or set \
             `firmware: bios`",
        ),
        _ => {
            Some("is no kernel for x86; name a bzImage, such as arch/x86/boot/bzImage or a vmlinuz")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_firmware_takes_what_it_can_start() {
        let linux = [&[0; 0x202][..], b"HdrS"].concat();
        for (head, bios, uefi) in [
            (&linux[..], true, true),
            (b"\x7fELF", true, false),
            (b"\0\0\0\0\x02\xb0\xad\x1b", true, false),
            (b"MZ", false, true),
            (b"\x1f\x8b", false, false),
            (b"", false, false),
        ] {
            let takes = |firmware| objection(head, firmware).is_none();
            assert_eq!((takes(Firmware::Bios), takes(Firmware::Uefi)), (bios, uefi));
        }
    }
}
