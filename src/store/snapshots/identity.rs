//! The files of a data directory that a snapshot keeps.

use std::collections::BTreeMap;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::machine::firmware::VARIABLES_FILE;
use crate::machine::record::Record;
use crate::store::data_dir::{
    JAVA_TEMPLATE_FILE, RECORD_FILE, SWTPM_FILES, SWTPM_LOCK_FILE, TPM_STATE_FILE, UNFINISHED_FILE,
    UUID_FILE, identity_files,
};

pub const FOLDER: &str = "identity";
pub const KEPT: [&str; 5] = [
    UUID_FILE,
    RECORD_FILE,
    VARIABLES_FILE,
    JAVA_TEMPLATE_FILE,
    TPM_STATE_FILE,
];

/// All that a data directory can have of a VM.
pub fn all_names() -> impl Iterator<Item = &'static str> {
    let passing = SWTPM_FILES.into_iter().filter(|it| *it != TPM_STATE_FILE);
    KEPT.into_iter().chain(passing).chain([UNFINISHED_FILE])
}

/// It is empty, and only says that swtpm has run.
pub fn is_worth_keeping(name: &str) -> bool {
    name != SWTPM_LOCK_FILE && name != UNFINISHED_FILE
}

/// In base64. A saved state is not part of it.
pub fn read(data_dir: &Path) -> Result<BTreeMap<String, String>, String> {
    let mut files = identity_files(data_dir, true).map_err(|it| it.message)?;
    files.retain(|(name, _)| KEPT.contains(name));
    let encode = |(name, mut content): (&str, Vec<u8>)| {
        if name == RECORD_FILE {
            let path = data_dir.join(name);
            let record = Record::parse(&content);
            let mut record =
                record.map_err(|why| format!("cannot use {}: {why}", path.display()))?;
            record.set_saved(None);
            content = record.to_json().into();
        }
        Ok((name.to_owned(), BASE64_STANDARD.encode(content)))
    };
    files.into_iter().map(encode).collect()
}
