//! Finds the runner that a command is for.

use std::path::{Path, PathBuf};

use clap::Args;

use crate::api::Failure;
use crate::api::status::Status;
use crate::control::client::{ClientError, Runner};
use crate::host::{runtime_dir, spec_file};

pub const HEADING: &str = "Which VM (default: the only one that runs)";

/// With none of these, the only VM that runs.
#[derive(Args)]
#[command(next_help_heading = HEADING)]
pub struct Target {
    /// The VM that `list` shows by this name
    #[arg(long)]
    name: Option<String>,
    /// The VM that runs from this spec [env: VMRUNNER_CONFIG]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The VM with this runtime directory [env: VMRUNNER_RUNTIME_DIR]
    #[arg(long, value_name = "DIR")]
    runtime_dir: Option<PathBuf>,
}

pub struct Running {
    pub name: String,
    pub runner: Runner,
    /// `None` if the runner is there but does not answer.
    pub status: Option<Status>,
}

impl Running {
    /// An ephemeral run is listed with a number after its spec's name.
    fn is_called(&self, name: &str) -> bool {
        self.name == name || self.status.as_ref().is_some_and(|own| own.name == name)
    }

    fn runs_from(&self, spec: &Path) -> bool {
        let resolved = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path));
        let own = self.status.as_ref().map(|status| Path::new(&status.config));
        own.is_some_and(|own| resolved(own).ok() == resolved(spec).ok())
    }
}

pub fn running() -> Vec<Running> {
    let alive = |(name, directory)| {
        let runner = Runner(directory);
        match runner.glance() {
            Err(ClientError::NoRunner(_) | ClientError::Gone) => None,
            status => Some(Running {
                name,
                runner,
                status: status.ok(),
            }),
        }
    };
    runtime_dir::registered()
        .into_iter()
        .filter_map(alive)
        .collect()
}

enum Choice {
    Directory(PathBuf),
    Name(String),
    Spec(PathBuf),
    Only,
}

impl Target {
    /// Any flag wins over any variable.
    fn choice(&self) -> Choice {
        let variable = |name: &str| {
            std::env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        (self.runtime_dir.clone().map(Choice::Directory))
            .or(self.name.clone().map(Choice::Name))
            .or(self.config.clone().map(Choice::Spec))
            .or(variable("VMRUNNER_RUNTIME_DIR").map(Choice::Directory))
            .or(variable("VMRUNNER_CONFIG").map(Choice::Spec))
            .unwrap_or(Choice::Only)
    }

    pub fn find(&self) -> Result<Runner, Failure> {
        self.look()?.ok_or_else(|| Failure::failed(self.absence()))
    }

    pub fn absence(&self) -> String {
        let which = match self.choice() {
            Choice::Directory(directory) => format!(" in {}", directory.display()),
            Choice::Name(name) => format!(" by the name `{name}`"),
            Choice::Spec(path) => format!(" from {}", path.display()),
            Choice::Only => String::new(),
        };
        let others = if nix::unistd::geteuid().is_root() {
            ""
        } else {
            ", and `sudo vmrunner list` root's"
        };
        format!("no VM is running{which}; `vmrunner list` shows this user's VMs{others}")
    }

    /// `None` if it is not running.
    pub fn look(&self) -> Result<Option<Runner>, Failure> {
        let mut candidates = match self.choice() {
            Choice::Directory(directory) => return Ok(listening(directory)),
            Choice::Name(name) => {
                // Without a word to the other runners, one of which may hang.
                let mut links = runtime_dir::registered().into_iter();
                let link = links.find(|(other, _)| *other == name);
                if let Some(runner) = link.and_then(|(_, directory)| listening(directory)) {
                    return Ok(Some(runner));
                }
                those(|running| running.is_called(&name))
            }
            Choice::Spec(path) => {
                // By the file first, which works even while its content is broken.
                let from_file = those(|running| running.runs_from(&path));
                if from_file.is_empty() {
                    let spec = spec_file::load(&path)?.spec;
                    if let Some(directory) = spec.directories.runtime {
                        return Ok(listening(directory));
                    }
                    those(|running| running.is_called(spec.name.as_str()))
                } else {
                    from_file
                }
            }
            Choice::Only => running(),
        };
        if candidates.len() > 1 {
            let names: Vec<_> = candidates.into_iter().map(|vm| vm.name).collect();
            return Err(Failure::failed(format!(
                "several VMs are running: {}; choose one with --name",
                names.join(", ")
            )));
        }
        Ok(candidates.pop().map(|running| running.runner))
    }
}

/// A runner that refuses us is there all the same, and the first request will say why.
fn listening(directory: PathBuf) -> Option<Runner> {
    Some(Runner(directory)).filter(Runner::is_there)
}

fn those(matches: impl Fn(&Running) -> bool) -> Vec<Running> {
    running().into_iter().filter(matches).collect()
}
