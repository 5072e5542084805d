//! Keeps a stopped VM from starting while a command works on its files.

use crate::api::Failure;
use crate::host::Settings;
use crate::lifecycle::{FLUSH_PATIENCE, Occupant};
use crate::spec::VmSpec;
use crate::store::data_dir::DataDir;
use crate::store::handover::holder;
use crate::store::{lock, owner};
use crate::sys::runtime::retry;

/// Touches nothing. It waits for the QEMU of a runner that has just ended.
pub(super) fn check_vacant(spec: &VmSpec, settings: &Settings) -> Result<(), Failure> {
    owner::check(spec, settings).map_err(Failure::host)?;
    let occupant = retry(FLUSH_PATIENCE, || {
        match lock::occupant(&settings.data_dir) {
            Some(Occupant::Leftover(text)) => Err(text),
            Some(Occupant::Runner(text) | Occupant::Unproven(text)) => Ok(Some(text)),
            None => Ok(None),
        }
    });
    match occupant.and_then(|it| Ok(it.or(holder::objection(settings)?))) {
        Ok(None) => Ok(()),
        Ok(Some(text)) | Err(text) => Err(Failure::host(text)),
    }
}

pub(super) fn take(spec: &VmSpec, settings: &Settings) -> Result<DataDir, Failure> {
    check_vacant(spec, settings)?;
    let Some(data_dir) = DataDir::lock(&settings.data_dir)? else {
        return Err(Failure::host(
            "the VM has just been started; stop it, and try again",
        ));
    };
    holder::remove_dead(settings).map_err(Failure::host)?;
    Ok(data_dir)
}
