//! The directory of the control socket, and the links by which clients find it.
//!
//! Each runner leaves a link `@NAME` to its runtime directory in this user's root, such as
//! `/run/vmrunner`. A link or socket that a killed runner left is taken over by the next.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{User, geteuid};
use tokio::net::UnixListener;

use crate::api::Failure;
use crate::sys::files::{check_writable, directory_variable, entries, make_directory};
use crate::sys::runtime::within;

const SOCKET: &str = "control.sock";
/// Leads to the file that the runner has started from, however that was named.
const SPEC_LINK: &str = "control.spec";
const LINK_PREFIX: &str = "@";
/// Leaves room for the prefix and a suffix in a file name.
const LONGEST_LINK_NAME: usize = 230;
/// The directory's storage may hang, and a suspended runner's backlog fills up.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Where this user's runtime directories may be, best first.
fn roots() -> Vec<PathBuf> {
    let uid = geteuid();
    if uid.is_root() {
        return vec!["/run/vmrunner".into()];
    }
    let user = User::from_uid(uid)
        .ok()
        .flatten()
        .map_or_else(|| uid.to_string(), |user| user.name);
    let bases = ["/run", "/tmp"].map(|base| Path::new(base).join(&user));
    directory_variable("XDG_RUNTIME_DIR")
        .into_iter()
        .chain(bases)
        .map(|base| base.join("vmrunner"))
        .collect()
}

pub fn default_root() -> PathBuf {
    let mut roots = roots();
    let usable = roots.iter().position(|root| check_writable(root).is_ok());
    roots.swap_remove(usable.unwrap_or(roots.len() - 1))
}

/// Touches nothing.
pub fn check(path: &Path) -> Result<(), String> {
    let mut ours = vec![path];
    // Anyone can make `/tmp/USER` ahead of us.
    if let Some(root) = roots()
        .iter()
        .find_map(|root| path.ancestors().find(|above| above == root))
    {
        ours.extend(
            root.ancestors()
                .take(2)
                .filter(|above| fs::metadata(above).is_ok_and(|m| m.uid() != 0)),
        );
    }
    let foreign =
        |path: &&Path| fs::metadata(path).is_ok_and(|about| about.uid() != geteuid().as_raw());
    if let Some(foreign) = ours.into_iter().find(foreign) {
        return Err(format!(
            "the runtime directory {} belongs to another user, who could take over the VM; remove \
             it, or choose another --runtime-dir",
            foreign.display()
        ));
    }
    check_writable(path).map_err(|error| unusable(path, &error))
}

pub fn in_use(path: &Path) -> String {
    format!(
        "another runner uses the runtime directory {}; stop it, or choose another --runtime-dir",
        path.display()
    )
}

fn unusable(path: &Path, error: &io::Error) -> String {
    format!(
        "cannot use the runtime directory {}: {error}; choose another --runtime-dir",
        path.display()
    )
}

/// A socket's path may have 107 bytes; this one is short wherever the directory is.
pub fn short_socket_path(directory: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", directory.as_raw_fd())
}

pub fn socket(directory: &Path) -> PathBuf {
    directory.join(SOCKET)
}

pub fn connect(directory: &Path) -> io::Result<UnixStream> {
    connect_to(directory, SOCKET)
}

pub fn connect_to(directory: &Path, name: &str) -> io::Result<UnixStream> {
    let (directory, name) = (directory.to_owned(), name.to_owned());
    within(CONNECT_TIMEOUT, move || {
        UnixStream::connect(short_socket_path(&File::open(directory)?, &name))
    })
}

fn is_abandoned(directory: &Path) -> bool {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    connect(directory).is_err_and(|error| matches!(error.kind(), NotFound | ConnectionRefused))
}

/// `None` if the runner in `directory` has read its spec from a pipe, or is of an older release.
pub fn spec_of(directory: &Path) -> Option<PathBuf> {
    directory.join(SPEC_LINK).read_link().ok()
}

fn links_in(root: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    entries(root).filter_map(|path| {
        let name = path.file_name()?.to_str()?.strip_prefix(LINK_PREFIX)?;
        Some((name.to_owned(), path.read_link().ok()?))
    })
}

/// The name and runtime directory of each runner of this user, dead ones included.
pub fn registered() -> Vec<(String, PathBuf)> {
    let mut found: Vec<_> = roots().iter().flat_map(|root| links_in(root)).collect();
    found.sort();
    found.dedup();
    found
}

/// The name by which `list` shows the runner in `directory`.
pub fn listed_name(directory: &Path) -> Option<String> {
    let mut all = registered().into_iter();
    all.find(|(_, it)| it == directory).map(|(name, _)| name)
}

pub fn link_name(vm: &str) -> &str {
    &vm[..vm.floor_char_boundary(LONGEST_LINK_NAME)]
}

/// Whether a VM called `vm` can have made this link. If not, the link is a dead runner's, whose
/// directory that VM has taken since.
pub fn is_link_of(link: &str, vm: &str) -> bool {
    let is_number = |text: &str| text.parse::<u16>().is_ok();
    link.strip_prefix(link_name(vm))
        .is_some_and(|rest| rest.is_empty() || rest.strip_prefix('-').is_some_and(is_number))
}

/// Removes what it has made when it is dropped, and nothing else.
pub struct RuntimeDir {
    path: PathBuf,
    made: bool,
    link: Option<PathBuf>,
    _lock: File,
}

impl RuntimeDir {
    pub fn open(path: &Path) -> Result<(Self, UnixListener), Failure> {
        let unusable = |error: io::Error| Failure::host(unusable(path, &error));
        let made = make_directory(path, 0o700).map_err(unusable)?;
        check(path).map_err(Failure::host)?;
        let lock = File::open(path).map_err(unusable)?;
        if matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            return Err(Failure::host(in_use(path)));
        }
        let socket = short_socket_path(&lock, SOCKET);
        let made = made || path.parent() == Some(&default_root());
        let directory = Self {
            path: path.to_owned(),
            made,
            link: None,
            _lock: lock,
        };
        let _ = fs::remove_file(&socket);
        directory.unlink_spec();
        let listener = UnixListener::bind(&socket).map_err(unusable)?;
        fs::set_permissions(&socket, Permissions::from_mode(0o600)).map_err(unusable)?;
        Ok((directory, listener))
    }

    /// Without the link, clients go by the path in the status alone.
    pub fn link_spec(&self, file: &Path) {
        let _ = symlink(file, self.path.join(SPEC_LINK));
    }

    fn unlink_spec(&self) {
        if spec_of(&self.path).is_some() {
            let _ = fs::remove_file(self.path.join(SPEC_LINK));
        }
    }

    /// Makes the runner known as `name`, or with a suffix if it must share that name. Returns the
    /// name, unless the root is not usable.
    pub fn register(&mut self, name: &str, shares_name: bool) -> Option<String> {
        let root = default_root();
        make_directory(&root, 0o700).ok()?;
        check(&root).ok()?;
        // A link that is just being replaced must not be taken for a dead one.
        let turn = File::open(&root).ok()?;
        turn.lock().ok()?;
        let own = self.path.canonicalize().ok()?;
        for (other, directory) in links_in(&root) {
            if directory.canonicalize().is_ok_and(|it| it == own) || is_abandoned(&directory) {
                let _ = fs::remove_file(root.join(format!("{LINK_PREFIX}{other}")));
            }
        }
        let name = link_name(name);
        let numbered = (1..10_000).map(|number| format!("{name}-{number}"));
        let mut names = (!shares_name)
            .then(|| name.to_owned())
            .into_iter()
            .chain(numbered);
        names.find(|name| {
            let link = root.join(format!("{LINK_PREFIX}{name}"));
            self.link = symlink(&self.path, &link).ok().map(|()| link);
            self.link.is_some()
        })
    }
}

impl Drop for RuntimeDir {
    fn drop(&mut self) {
        if let Some(link) = &self.link {
            let _ = fs::remove_file(link);
        }
        let _ = fs::remove_file(self.path.join(SOCKET));
        // A `snapshot` that was killed leaves its own.
        let is_of_snapshot = |name: &str| name.starts_with("snapshot-") && name.ends_with(".sock");
        for path in entries(&self.path) {
            if path
                .file_name()
                .and_then(|it| it.to_str())
                .is_some_and(is_of_snapshot)
            {
                let _ = fs::remove_file(path);
            }
        }
        self.unlink_spec();
        if self.made {
            let _ = fs::remove_dir(&self.path);
        }
    }
}
