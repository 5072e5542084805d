//! `vmrunner plan --live`

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::output;
use super::target::Target;
use crate::api::{Failure, Preview};
use crate::control::protocol::Request;
use crate::host::spec_file;

pub fn show(
    config: &Path,
    name: Option<&str>,
    runtime_dir: Option<&Path>,
    json: bool,
) -> Result<(), Failure> {
    let content = spec_file::read(config).map_err(|error| {
        Failure::bad_input(format!(
            "{}: cannot read the spec: {error}",
            config.display()
        ))
    })?;
    // The files that it refers to may be beside the running spec, so an error here says nothing.
    let own = spec_file::load_as(config, content.clone())
        .ok()
        .map(|it| it.spec);
    let runtime_dir = runtime_dir.map(Path::to_owned).or_else(|| {
        own.as_ref()
            .filter(|_| name.is_none())?
            .directories
            .runtime
            .clone()
    });
    let name = name
        .map(str::to_owned)
        .or(own.map(|spec| spec.name.to_string()));
    let runner = Target::by(name, runtime_dir).find()?;
    let spec = BASE64_STANDARD.encode(content);
    let preview: Preview = runner.ask(&Request::Preview { spec })?;
    if let Some(error) = &preview.spec_error {
        return Err(Failure::bad_input(format!("with this content, {error}")));
    }
    if json {
        return output::print_json(&preview);
    }
    preview.warnings.iter().for_each(output::warn);
    let live = preview.live.iter();
    let mut rows: Vec<_> = live
        .map(|it| {
            [
                "Live".to_owned(),
                format!("{} {} {}", it.action, it.subject, it.detail),
            ]
        })
        .collect();
    rows.extend(
        (preview.restart_required.iter()).map(|path| ["Needs restart".into(), path.clone()]),
    );
    if rows.is_empty() {
        return output::print(&format!("This changes nothing in {}.\n", preview.name));
    }
    output::print(&format!("# in {}\n{}", preview.name, output::table(&rows)))
}
