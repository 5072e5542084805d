//! What lasts: the data directory with the VM's identity, the disk images, saved states and
//! snapshots.

pub mod data_dir;
pub mod disk_list;
pub mod extra_drives;
pub mod handover;
pub mod homes;
pub mod identity;
pub mod images;
pub mod known;
pub mod lock;
pub mod logs;
pub mod marks;
pub mod outlook;
pub mod owner;
pub mod removal;
pub mod saved;
pub mod scratch;
pub mod snapshots;
pub mod versioned;
