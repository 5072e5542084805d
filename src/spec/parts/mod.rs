//! The fields and rules that both formats share, one subject a file.

pub mod cloud_init;
mod cloud_init_checks;
pub mod devices;
pub mod display;
pub mod kernel;
pub mod logging;
pub mod machine;
pub mod network;
pub mod pod;
pub mod shares;
pub mod sizing;
pub mod storage;
pub mod template;
pub mod tls;
pub mod vnc;
