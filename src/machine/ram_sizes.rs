//! How RAM is divided between the boot RAM and virtio-mem, and what it costs the host.

use crate::spec::{Bytes, Link, VmSpec};

/// A huge page of the host, which is the least that can be given back whole.
pub(super) const BLOCK: u64 = 2 * Bytes::MIB;
/// Nearly all of it is the kernel's, for a socket on each port.
const PASST_MIB: u64 = 448;
const VIRTIOFSD_MIB: u64 = 16;

/// The sizes that hold for a whole run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    /// Where the balloon would free nothing, it is left alone, and this is the boot RAM.
    pub least: Bytes,
    pub boot: Bytes,
    pub maximum: Bytes,
}

/// An amount of RAM, by where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shares {
    /// What the balloon leaves of the boot RAM.
    pub boot: Bytes,
    /// `None` without virtio-mem.
    pub plugged: Option<Bytes>,
}

impl Bounds {
    pub(super) fn new(minimum: Option<Bytes>, maximum: Bytes, is_pinned: bool) -> Self {
        let pluggable = maximum.0.saturating_sub(minimum.unwrap_or(maximum).0);
        let boot = Bytes(maximum.0 - pluggable / BLOCK * BLOCK);
        Self {
            least: if is_pinned { boot } else { Bytes(1) },
            boot,
            maximum,
        }
    }

    pub fn nearest(self, wanted: Bytes) -> Bytes {
        wanted.max(self.least).min(self.maximum)
    }

    pub fn can_plug(self) -> bool {
        self.boot < self.maximum
    }

    pub fn shares(self, total: Bytes) -> Shares {
        let above = total.min(self.maximum).0.saturating_sub(self.boot.0);
        Shares {
            boot: total.min(self.boot),
            plugged: (self.can_plug()).then(|| Bytes(above.next_multiple_of(BLOCK))),
        }
    }

    /// Linux uses only whole blocks of its own, which are larger where it boots with much RAM.
    pub(super) fn region(self) -> u64 {
        let mebibytes = if self.boot.0 < 60 << 30 { 128 } else { 2048 };
        (self.maximum.0 - self.boot.0).next_multiple_of(mebibytes * Bytes::MIB)
    }
}

impl Shares {
    pub fn total(self) -> Bytes {
        Bytes(
            self.boot
                .0
                .saturating_add(self.plugged.map_or(0, |it| it.0)),
        )
    }
}

pub fn bounds(spec: &VmSpec) -> Bounds {
    Bounds::new(spec.ram.minimum, spec.ram.maximum, spec.has_vfio())
}

/// What to reserve for the VM as it starts.
pub fn footprint(spec: &VmSpec) -> Bytes {
    let ram = spec.ram.current.unwrap_or(spec.ram.maximum);
    Bytes(
        ram.max(bounds(spec).boot)
            .0
            .saturating_add(overhead(spec).0),
    )
}

/// An estimate for QEMU, swtpm, the runner, page tables and frame buffers. On top of it comes
/// all the boot RAM, as Windows touches that before the balloon works, and what is plugged.
pub fn overhead(spec: &VmSpec) -> Bytes {
    let page_tables = (spec.ram.maximum.0 / Bytes::MIB).div_ceil(512);
    let rest = 192 + 8 * u64::from(spec.cpus.maximum) + 32 * u64::from(spec.display.outputs);
    let has_passt = spec.networks.iter().any(|it| it.link == Link::Pod {});
    let helpers = PASST_MIB * u64::from(has_passt) + VIRTIOFSD_MIB * spec.shares.len() as u64;
    Bytes((page_tables + rest + helpers) * Bytes::MIB)
}
