//! The hardware revisions. A change that a guest can see is a new row, which only new VMs get.

#[derive(Debug, PartialEq, Eq)]
pub struct Revision {
    pub number: u32,
    pub pvpanic: bool,
    pub free_page_reporting: bool,
    /// Disks and taps get a queue for each possible CPU, up to this.
    pub most_queues: u32,
    /// Where the spec names no CD drive, there is the empty one that QEMU adds by default.
    pub default_cd_drive: bool,
    /// Firmware `secure` without keys is only a warning.
    pub may_lack_keys: bool,
    /// The one that QEMU adds by default.
    pub parallel_port: bool,
    /// A guest on a bridge is told its MTU, though the spec names none.
    pub tells_bridge_mtu: bool,
    /// NICs and disks are behind root ports, and so can come and go while the guest runs.
    pub root_ports: bool,
    /// It has one unless the spec says otherwise, and that one cannot serve many CPUs.
    pub plain_iommu: bool,
    /// Ids, ROM sizes and the RAM's name depend on no QEMU package, and there is a `vmgenid`.
    pub is_portable: bool,
    pub virtio_mem: bool,
    pub prefers_4m_firmware: bool,
    /// What `hyperv` adds to those of the first revision.
    pub more_hyperv: &'static str,
}

/// The Java runner's machine.
pub const JAVA: Revision = Revision {
    number: 0,
    pvpanic: false,
    free_page_reporting: false,
    most_queues: 1,
    default_cd_drive: true,
    may_lack_keys: true,
    parallel_port: true,
    tells_bridge_mtu: false,
    root_ports: false,
    plain_iommu: true,
    is_portable: false,
    virtio_mem: false,
    prefers_4m_firmware: false,
    more_hyperv: "",
};

/// What a record of revision 0 means without `exactlyJava`. Those VMs have come to know it.
const NEARLY_JAVA: Revision = Revision {
    parallel_port: false,
    tells_bridge_mtu: true,
    ..JAVA
};

/// The last that has all devices on the root bus.
pub const FLAT: Revision = Revision {
    number: 1,
    pvpanic: true,
    free_page_reporting: true,
    // More cost memory and interrupt vectors, and gain little.
    most_queues: 8,
    default_cd_drive: false,
    may_lack_keys: false,
    ..NEARLY_JAVA
};

pub const LATEST: Revision = Revision {
    number: 2,
    root_ports: true,
    plain_iommu: false,
    is_portable: true,
    virtio_mem: true,
    prefers_4m_firmware: true,
    more_hyperv: "hv-stimer-direct=on,hv-xmm-input=on",
    ..FLAT
};

pub fn numbered(number: u32) -> Option<&'static Revision> {
    [&NEARLY_JAVA, &FLAT, &LATEST]
        .into_iter()
        .find(|row| row.number == number)
}
