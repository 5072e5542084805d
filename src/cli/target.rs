//! Finds the runner that a command is for.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use clap::Args;

use crate::api::Failure;
use crate::api::status::Status;
use crate::control::client::{ClientError, Runner};
use crate::host::{runtime_dir, spec_file};
use crate::spec::{Loaded, SpecErrors};
use crate::store::owner;

pub const HEADING: &str = "Which VM (default: the only one that runs)";

/// With none of these, the only VM that runs.
#[derive(Args)]
#[command(next_help_heading = HEADING)]
pub struct Target {
    /// The VM that `list` shows by this name [env: VMRUNNER_NAME]
    #[arg(long)]
    name: Option<String>,
    /// The VM that runs from this spec [env: VMRUNNER_CONFIG]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The VM with this runtime directory [env: VMRUNNER_RUNTIME_DIR]
    #[arg(long, value_name = "DIR")]
    runtime_dir: Option<PathBuf>,
    /// `wait` looks again and again, and a pipe can be read only once.
    #[arg(skip)]
    loaded: OnceCell<Box<Result<Loaded, SpecErrors>>>,
}

pub struct Running {
    /// Empty for a runner that is not listed and does not answer.
    pub name: String,
    pub runner: Runner,
    /// `None` if the runner is there but does not answer.
    pub status: Option<Status>,
}

impl Running {
    /// `None` if no runner is there. One that refuses us is, and the first request will say why.
    fn at(directory: PathBuf) -> Option<Self> {
        let runner = Runner(directory);
        match runner.glance() {
            Err(ClientError::NoRunner(_) | ClientError::Gone) => None,
            status => Some(Self {
                name: (status.as_ref().map(|it| it.name.clone())).unwrap_or_default(),
                runner,
                status: status.ok(),
            }),
        }
    }

    /// By its spec. `list` may show it with a number after that.
    fn is_named(&self, name: &str) -> bool {
        match &self.status {
            Some(status) => status.name == name,
            None => runtime_dir::is_link_of(&self.name, name),
        }
    }

    /// The path that it follows, and the file that this led to at its start.
    fn spec_paths(&self) -> impl Iterator<Item = PathBuf> {
        let followed = self.status.as_ref().map(|it| PathBuf::from(&it.config));
        let followed = followed.filter(|path| !owner::is_descriptor(path));
        (followed.into_iter()).chain(runtime_dir::spec_of(&self.runner.0))
    }

    /// `None` if its spec came from a pipe, or has been moved or removed.
    fn spec_file(&self) -> Option<PathBuf> {
        self.spec_paths().find(|path| owner::may_be_file(path))
    }

    fn follows(&self, spec: &Path) -> bool {
        let followed = self.status.as_ref().map(|it| Path::new(&it.config));
        let followed = followed.filter(|path| !owner::is_descriptor(path));
        followed.is_some_and(|own| std::path::absolute(spec).is_ok_and(|spec| spec == own))
    }

    fn runs_from(&self, spec: &Path) -> bool {
        let resolved = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path));
        let is_it = |own: PathBuf| resolved(&own).ok() == resolved(spec).ok();
        match self.spec_file().filter(|_| spec.exists()) {
            Some(file) => is_it(file),
            None => self.spec_paths().any(is_it),
        }
    }

    /// Whether it can be the VM of `spec`. A request to a runner that hangs would still be carried
    /// out later, so there is no guessing.
    fn may_run_from(&self, spec: &Path) -> Result<bool, Failure> {
        if self.runs_from(spec) {
            return Ok(true);
        }
        if self.status.is_none() && runtime_dir::spec_of(&self.runner.0).is_none() {
            return Err(Failure::failed(format!(
                "the runner in {} does not say whether it runs from {}; to reach it all the same, \
                 use --runtime-dir alone",
                self.runner.0.display(),
                spec.display()
            )));
        }
        Ok(self.spec_file().is_none())
    }
}

pub fn running() -> Vec<Running> {
    listed(|_| true)
}

/// Without a word to the other runners, one of which may hang.
fn listed(is_wanted: impl Fn(&str) -> bool) -> Vec<Running> {
    let alive = |(name, directory): (String, _)| {
        let vm = Running::at(directory)?;
        let is_its_link = vm.status.is_none() || runtime_dir::is_link_of(&name, &vm.name);
        is_its_link.then_some(Running { name, ..vm })
    };
    let links = runtime_dir::registered().into_iter();
    let wanted = links.filter(|(name, _)| is_wanted(name));
    wanted.filter_map(alive).collect()
}

/// The VM that is listed by this name, or else those that have a number after it.
fn called(name: &str) -> Vec<Running> {
    let mut found = listed(|link| link == name);
    // The first copy of `web` is listed as `web-1`, which may be another VM's own name.
    if !found.iter().any(|vm| vm.is_named(name)) {
        let numbered = listed(|link| link != name && runtime_dir::is_link_of(link, name));
        found.extend(numbered.into_iter().filter(|vm| vm.is_named(name)));
    }
    found
}

enum Choice {
    Directory(PathBuf),
    Name(String),
    Spec(PathBuf),
    Only,
}

fn variable(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty());
    value.map(PathBuf::from)
}

impl Target {
    pub fn by(name: Option<String>, runtime_dir: Option<PathBuf>) -> Self {
        Self {
            name,
            config: None,
            runtime_dir,
            loaded: OnceCell::new(),
        }
    }

    /// Any flag wins over any variable.
    fn choice(&self) -> Choice {
        (self.runtime_dir.clone().map(Choice::Directory))
            .or(self.name.clone().map(Choice::Name))
            .or(self.config.clone().map(Choice::Spec))
            .or(variable("VMRUNNER_RUNTIME_DIR").map(Choice::Directory))
            .or(variable("VMRUNNER_NAME").map(|it| Choice::Name(it.display().to_string())))
            .or(variable("VMRUNNER_CONFIG").map(Choice::Spec))
            .unwrap_or(Choice::Only)
    }

    /// However the VM is chosen, it must not run from another file than this.
    pub fn spec(&self) -> Option<PathBuf> {
        let has_flag = self.runtime_dir.is_some() || self.name.is_some();
        (self.config.clone()).or(variable("VMRUNNER_CONFIG").filter(|_| !has_flag))
    }

    /// Whether the VM is whichever runs from a spec, which an ephemeral run of that spec does too.
    pub fn is_by_spec(&self) -> bool {
        matches!(self.choice(), Choice::Spec(_))
    }

    /// What the VM would be listed as, if it is chosen by a name or a spec.
    pub fn name(&self) -> Result<Option<String>, Failure> {
        Ok(match self.choice() {
            Choice::Name(name) => Some(name),
            Choice::Spec(path) => {
                let loaded = self.loaded.get_or_init(|| Box::new(spec_file::load(&path)));
                Some((**loaded).clone()?.spec.name.to_string())
            }
            Choice::Directory(_) | Choice::Only => None,
        })
    }

    pub fn find(&self) -> Result<Runner, Failure> {
        self.look()?.ok_or_else(|| Failure::failed(self.absence()))
    }

    pub fn absence(&self) -> String {
        let which = match self.choice() {
            Choice::Directory(directory) => format!(" in {}", directory.display()),
            Choice::Name(name) => format!(" by the name `{name}`"),
            Choice::Spec(_) | Choice::Only => String::new(),
        };
        let from = self.spec().map(|path| format!(" from {}", path.display()));
        let from = from.unwrap_or_default();
        let others = if nix::unistd::geteuid().is_root() {
            ""
        } else {
            ", and `sudo vmrunner list` root's"
        };
        format!("no VM is running{which}{from}; `vmrunner list` shows this user's VMs{others}")
    }

    /// `None` if it is not running.
    pub fn look(&self) -> Result<Option<Runner>, Failure> {
        let spec = self.spec();
        let candidates = match self.choice() {
            Choice::Directory(directory) if spec.is_none() => {
                return Ok(Some(Runner(directory)).filter(Runner::is_there));
            }
            Choice::Directory(directory) => Running::at(directory).into_iter().collect(),
            Choice::Name(name) => called(&name),
            Choice::Spec(path) => self.described_by(&path)?,
            Choice::Only => running(),
        };
        let mut found = Vec::new();
        for vm in candidates {
            if spec.as_ref().map_or(Ok(true), |it| vm.may_run_from(it))? {
                found.push(vm);
            }
        }
        if found.len() > 1 {
            return Err(self.several(&found));
        }
        Ok(found.pop().map(|vm| vm.runner))
    }

    fn described_by(&self, path: &Path) -> Result<Vec<Running>, Failure> {
        // `run` in the same environment has used this directory.
        let own = variable("VMRUNNER_RUNTIME_DIR").and_then(Running::at);
        if let Some(own) = own.filter(|vm| vm.runs_from(path)) {
            return Ok(vec![own]);
        }
        // By the file first, which works even while its content is broken. And by its very path
        // before that, as another VM's spec may lie on storage that hangs.
        let all = running();
        let has_path = all.iter().any(|vm| vm.follows(path));
        let is_it = |vm: &Running| vm.follows(path) || (!has_path && vm.runs_from(path));
        let (from_file, mut others): (Vec<_>, _) = all.into_iter().partition(is_it);
        if !from_file.is_empty() {
            return Ok(from_file);
        }
        let loaded = self.loaded.get_or_init(|| Box::new(spec_file::load(path)));
        let spec = (**loaded).clone()?.spec;
        if let Some(directory) = spec.directories.runtime {
            others = Running::at(directory).into_iter().collect();
        }
        others.retain(|vm| {
            vm.name.is_empty() || vm.runs_from(path) || vm.is_named(spec.name.as_str())
        });
        Ok(others)
    }

    fn several(&self, found: &[Running]) -> Failure {
        let is_taken = |vm: &Running| {
            let namesakes = found.iter().filter(|other| other.name == vm.name);
            namesakes.count() > 1 || self.name.as_ref() == Some(&vm.name)
        };
        let (option, choices): (_, Vec<_>) = if found.iter().any(is_taken) {
            let place = |vm: &Running| format!("{} in {}", vm.name, vm.runner.0.display());
            ("--runtime-dir", found.iter().map(place).collect())
        } else {
            ("--name", found.iter().map(|vm| vm.name.clone()).collect())
        };
        Failure::failed(format!(
            "several VMs are running: {}; choose one with {option}",
            choices.join(", ")
        ))
    }
}
