//! Answers `plan --live`.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::arrival;
use super::errand::in_host;
use super::run::Run;
use crate::api::{Failure, Preview};
use crate::host::spec_file;
use crate::lifecycle::{Baseline, Found};
use crate::qemu::{Connection, plugging};

/// `content` is read as if it stood in the spec's file. `agent` is there if the guest's answers.
pub(super) async fn preview(
    content: Vec<u8>,
    baseline: Baseline,
    run: Arc<Run>,
    agent: Option<&Connection>,
) -> Result<Preview, Failure> {
    let config = run.config.clone();
    let loaded = in_host(move || Ok(spec_file::load_as(&config, content))).await?;
    let loaded = (loaded.map(|it| run.settings.adapt(it))).map_err(|errors| errors.to_string());
    let loaded = match loaded.and_then(|it| baseline.check(&it.spec).map(|()| it)) {
        Ok(loaded) => loaded,
        Err(why) => {
            return Ok(Preview {
                spec_error: Some(why),
                ..Preview::default()
            });
        }
    };
    let forecast = baseline.forecast(&loaded.spec);
    let mut mounts = BTreeMap::new();
    for disk in forecast.departures().filter(|it| it.disk().is_some()) {
        if let Some(qemu) = agent
            && let Ok(Some(place)) = plugging::find_mount(qemu, disk).await
        {
            mounts.insert(disk.id.clone(), place);
        }
    }
    let mut preview = forecast.preview(&mounts);
    // The file of a disk that has yet to go would be found in use.
    let is_free = |new: &&_| forecast.departures().all(|old| !old.clashes_with(new));
    let arrivals: Vec<_> = forecast.arrivals().filter(is_free).cloned().collect();
    let (spec, mut warnings) = (loaded.spec.clone(), loaded.warnings.clone());
    let check = move || {
        for device in arrivals {
            match arrival::check(&device, &spec, &run.settings) {
                Ok((Found::Disk(_, more) | Found::Network(_, more), _)) => warnings.extend(more),
                Ok(_) => {}
                Err(failure) => warnings.push(format!("{} would fail: {failure}", device.title())),
            }
        }
        Ok(warnings)
    };
    preview.warnings.extend(in_host(check).await?);
    Ok(preview)
}
