//! What cloud-init finds on its seed disk.

use std::fmt;

use serde::Serialize;

use crate::spec::values::{Secret, hide};

/// The files of the seed disk, byte for byte. Any of them may hold secrets.
#[derive(Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CloudInit {
    /// Has `local-hostname`. Without an `instance-id`, the plan adds the machine's UUID.
    #[serde(serialize_with = "hide")]
    pub meta_data: serde_json::Map<String, serde_json::Value>,
    pub user_data: Secret<Vec<u8>>,
    pub network_config: Option<Secret<Vec<u8>>>,
}

impl fmt::Debug for CloudInit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CloudInit").finish_non_exhaustive()
    }
}
