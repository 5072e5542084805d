//! How the runner is to run the VM, where it keeps its files, and where it reports.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum AcceleratorChoice {
    Auto,
    Kvm,
    // Without `-accel`, which the runner config calls `none`, QEMU takes TCG.
    #[serde(alias = "none")]
    Tcg,
}

/// What SIGTERM means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum OnTermination {
    Powerdown,
    Save,
    Handover,
}

impl OnTermination {
    pub fn name(self) -> &'static str {
        match self {
            Self::Powerdown => "powerdown",
            Self::Save => "save",
            Self::Handover => "handover",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cluster {
    pub namespace: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Directories {
    pub data: Option<PathBuf>,
    pub runtime: Option<PathBuf>,
    /// The default data directory is under the home directory for root too, where the Java
    /// runner has it.
    pub data_in_home: bool,
}
