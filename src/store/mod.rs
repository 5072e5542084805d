//! What lasts: the data directory with the VM's identity, and the disk images.

pub mod data_dir;
pub mod extra_drives;
pub mod identity;
pub mod images;
pub mod lock;
pub mod outlook;
pub mod owner;
pub mod scratch;
