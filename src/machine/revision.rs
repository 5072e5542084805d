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
};

/// What a record of revision 0 means without `exactlyJava`. Those VMs have come to know it.
const NEARLY_JAVA: Revision = Revision {
    parallel_port: false,
    tells_bridge_mtu: true,
    ..JAVA
};

pub const LATEST: Revision = Revision {
    number: 1,
    pvpanic: true,
    free_page_reporting: true,
    // More cost memory and interrupt vectors, and gain little.
    most_queues: 8,
    default_cd_drive: false,
    may_lack_keys: false,
    parallel_port: false,
    tells_bridge_mtu: true,
};

pub fn numbered(number: u32) -> Option<&'static Revision> {
    [&NEARLY_JAVA, &LATEST]
        .into_iter()
        .find(|row| row.number == number)
}
