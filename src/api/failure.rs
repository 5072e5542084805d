//! Why a command failed, and the exit code that says so.

use std::fmt::Display;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// QEMU or swtpm failed; for a client, no runner, a refusal or a timeout.
    Failed = 1,
    BadInput = 2,
    HostNotReady = 3,
    ForcedOff = 4,
    /// `exec` itself failed, as opposed to the guest's command.
    ExecFailed = 125,
}

/// The message says what, where and what to do. It has one line for each problem.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

impl Failure {
    pub fn new(exit: Exit, message: impl Display) -> Self {
        Self {
            exit,
            message: message.to_string(),
        }
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(Exit::Failed, message)
    }

    pub fn bad_input(message: impl Display) -> Self {
        Self::new(Exit::BadInput, message)
    }

    pub fn host(message: impl Display) -> Self {
        Self::new(Exit::HostNotReady, message)
    }
}
