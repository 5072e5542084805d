//! A kernel that boots without a boot loader.

use crate::spec::fields::{Field, Kind, Shape, field};
use crate::spec::model::{Kernel, VmSpec};
use crate::spec::reader::{Entry, Section};

const SHAPE: Shape = Shape::new(&[&[
    field("path", Kind::Text)
        .about("The kernel's file, such as a bzImage.")
        .required(),
    field("initrd", Kind::Text).about("The file of its initial RAM disk."),
    field("cmdline", Kind::Text).about("Its command line."),
]]);

pub const KERNEL: Field =
    field("kernel", Kind::Map(&SHAPE)).about("A kernel of the host that the VM boots directly.");

pub fn read(entry: Entry<'_>) -> Option<Kernel> {
    let kernel = Section::open(Some(entry).filter(Entry::is_written)?);
    let (initrd, cmdline) = (
        kernel.get("initrd").file_path(),
        kernel.get("cmdline").string(),
    );
    Some(Kernel {
        path: kernel.get("path").file_path()?,
        initrd,
        cmdline,
    })
}

/// QEMU gives a kernel the first place in the boot order, and refuses a second device there.
pub fn check(spec: &VmSpec, vm: &Entry<'_>) {
    if let (Some(_), Some(rival)) = (&spec.kernel, vm.context().holder("bootindex 0")) {
        vm.error(format!(
            "{rival} is 0, which is the place of `kernel`; count from 1"
        ));
    }
}
