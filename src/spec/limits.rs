//! Every stated limit. `docs/limits.md` gives them to users.

/// Of the spec and of each file that it refers to. A ConfigMap holds no more.
pub const FILE_BYTES: usize = 1 << 20;
pub const NESTING: usize = 64;
/// Opening brackets times the marks after them, between two checks of [`NESTING`]. It refuses
/// nothing: less has a large file parsed more often, and more lets a deep one take longer.
pub const UNCHECKED_NESTING_COST: usize = 30_000_000;
/// Characters that can start a value. libyaml's events take up to 300 bytes for each.
pub const PUNCTUATION: usize = 150_000;
/// Keys and values, with aliases expanded.
pub const VALUES: usize = 100_000;
/// Their text, with aliases expanded.
pub const EXPANDED_BYTES: usize = 8 << 20;
/// The text that is parsed again to tell apart anchors of one name.
pub const ANCHOR_SEARCH_BYTES: usize = 2 << 20;
/// Of errors, and of warnings.
pub const MESSAGES: usize = 100;

/// What q35 takes from QEMU 8.1 on. Before, it takes 288.
pub const CPUS: i64 = 1024;
/// A higher id of a CPU needs x2APIC with interrupt remapping.
pub const PLAIN_APIC_ID: i64 = 254;
/// For NICs, disks and the cloud-init seed: the root ports, less the spares.
pub const PCI_SLOTS: usize = 72;
pub const HARDWARE_REVISION: i64 = 2;
/// The ports of q35's AHCI controller.
pub const CDROMS: usize = 6;
/// The USB controller's 15 ports, less the tablet's.
pub const USB_REDIRECTS: i64 = 14;
/// virtio-gpu's scanouts.
pub const OUTPUTS: i64 = 16;
/// For each NIC.
pub const FORWARDS: usize = 256;
pub const EXTRA_ARGS: usize = 1024;

/// A virtio disk's serial.
pub const DISK_NAME_BYTES: usize = 20;
/// SPICE refuses a longer one.
pub const PASSWORD_BYTES: usize = 60;
/// `PATH_MAX`, less the NUL. It also bounds every other one-line value.
pub const LINE_BYTES: usize = 4095;
