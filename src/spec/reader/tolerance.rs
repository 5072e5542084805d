//! What a bad value costs in a runner config.
//!
//! VM-Operator's manager passes on values that it has not checked, and the Java runner starts with
//! many of them. One of those must not take the rest of the config with it. A field that is not
//! listed stays an error: the Java runner cannot start with a bad one either, or going on could
//! lose the VM its disks, firmware, TPM or cloud-init data.

#[derive(Clone, Copy, PartialEq)]
pub enum Tolerance {
    None,
    /// A number out of range counts as the nearest within it.
    Nearest,
    /// A number out of range counts as left out.
    OutOfRange,
    /// Every problem is a warning that ends in this consequence.
    Costs(&'static str),
}

pub const DEFAULT: Tolerance = Tolerance::Costs("the default is used");
/// QEMU's further options may follow the value, and dropping `restrict=on` alone would be unsafe.
const NO_NIC: Tolerance = Tolerance::Costs("the NIC is left out");

impl Tolerance {
    pub(super) fn of(field: &str) -> Self {
        match field {
            "currentCpus" | "maximumCpus" | "outputs" | "usbRedirects" => Self::Nearest,
            "sockets" | "diesPerSocket" | "coresPerDie" | "threadsPerCore" => Self::Nearest,
            "powerdownTimeout" | "bootindex" => Self::OutOfRange,
            "accelerator" | "rtcBase" | "rtcClock" | "runtimeDir" | "streamingVideo" => DEFAULT,
            "bridge" | "net" => NO_NIC,
            "currentRam" => Self::Costs("the guest keeps the RAM that it has"),
            "loggedInUser" => Self::Costs("nobody is logged in"),
            "mac" => Self::Costs("the NIC gets a MAC as if it had none"),
            "namespace" => Self::Costs("nothing is reported to Kubernetes"),
            "ticket" => LOCKED,
            _ => Self::None,
        }
    }
}

pub const LOCKED: Tolerance = Tolerance::Costs("SPICE lets nobody in");

/// Of a key that is written twice the Java runner takes the last. With these, that could drop a
/// disk, the TPM or a password.
pub(super) fn needs_one_value(key: &str) -> bool {
    let vital = "/Runner _Runner vm name uuid dataDir template firmware useTpm cloudInit userData \
                 userDataFile drives type file device resource format readOnly source sha256 \
                 sha512 restrict display spice address passwordFile tls";
    vital.split_whitespace().any(|name| name == key)
}
