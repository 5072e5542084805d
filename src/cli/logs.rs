//! `vmrunner logs`

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::target::Target;
use crate::api::Failure;
use crate::host::runtime_dir;
use crate::spec::VmName;
use crate::store::logs::Logs;
use crate::store::owner;
use crate::sys::log_file::{Reader, has_writer};

const POLL: Duration = Duration::from_millis(100);
const ONLY_DETACHED: &str = "only `run --detach` keeps a log; otherwise it is the stderr of \
                             `vmrunner run`, which systemd has in its journal";

#[derive(Args)]
pub struct LogsArgs {
    /// Go on printing until the runner has ended
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    target: Target,
}

pub fn logs(args: &LogsArgs) -> Result<(), Failure> {
    let folder = find(&args.target)?;
    let unreadable = |error| {
        let folder = folder.display();
        Failure::failed(format!("cannot read the log in {folder}: {error}"))
    };
    let mut reader = Reader::open(&folder).map_err(unreadable)?;
    loop {
        let goes_on = args.follow && has_writer(&folder);
        let news = reader.news().map_err(unreadable)?;
        match (io::stdout().write_all(&news)).and_then(|()| io::stdout().flush()) {
            Ok(()) if goes_on => std::thread::sleep(POLL),
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                return Err(Failure::failed(format!("cannot write the output: {error}")));
            }
            _ => return Ok(()),
        }
    }
}

/// That of the running VM, or else of the last one by its name.
fn find(target: &Target) -> Result<PathBuf, Failure> {
    let logs = Logs::of_this_user()?;
    if let Some(runner) = target.look()? {
        // One that hangs has a log too.
        let status = runner.glance().ok();
        let name = runtime_dir::listed_name(&std::path::absolute(&runner.0).unwrap_or_default());
        let name = name.or(status.as_ref().map(|it| it.name.clone()));
        let folder = name.and_then(|name| match status {
            Some(status) => Some(logs.folder(&name, status.data_dir.is_none())),
            None => logs.latest(&name),
        });
        let in_foreground = || Failure::failed(format!("this VM has no log: {ONLY_DETACHED}"));
        return folder.filter(|it| has_writer(it)).ok_or_else(in_foreground);
    }
    let spec = target.spec().filter(|_| target.is_by_spec());
    let file = spec.and_then(|it| owner::file_behind(&it));
    if let Some(folder) = file.and_then(|it| logs.latest_of_spec(&it)) {
        return Ok(folder);
    }
    let Some(name) = target.name()? else {
        let absence = target.absence();
        return Err(Failure::failed(format!(
            "{absence}; for the log of a VM that has ended, use --name or -c"
        )));
    };
    VmName::parse(&name).map_err(Failure::bad_input)?;
    logs.latest(runtime_dir::link_name(&name))
        .ok_or_else(|| Failure::failed(format!("no VM named `{name}` has a log: {ONLY_DETACHED}")))
}
