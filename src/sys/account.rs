//! The user of `--run-as`.

use std::ffi::CString;
use std::io;
use std::path::Path;

use nix::unistd::{self, Gid, Uid, User};

use crate::api::Failure;

#[derive(Clone, Debug)]
pub struct Account {
    pub name: String,
    pub(super) uid: Uid,
    pub(super) gid: Gid,
    pub(super) groups: Vec<Gid>,
}

impl Account {
    /// By name or number. A number needs no entry in the user database.
    pub fn find(name: &str) -> Result<Self, Failure> {
        if !unistd::geteuid().is_root() {
            return Err(Failure::bad_input(
                "--run-as needs a runner that is root; leave it out",
            ));
        }
        let number = name.parse().ok().filter(|number| *number != u32::MAX);
        let user = number.map_or_else(
            || User::from_name(name),
            |uid| User::from_uid(Uid::from_raw(uid)),
        );
        let (uid, gid, groups) = match (user.ok().flatten(), number) {
            (Some(user), _) => {
                let listed = CString::new(user.name)
                    .ok()
                    .and_then(|c| unistd::getgrouplist(&c, user.gid).ok());
                (user.uid, user.gid, listed.unwrap_or_default())
            }
            (None, Some(number)) => (Uid::from_raw(number), Gid::from_raw(number), Vec::new()),
            (None, None) => {
                return Err(Failure::host(format!(
                    "user `{name}` (--run-as) does not exist; create it with `useradd --system {name}`"
                )));
            }
        };
        Ok(Self {
            name: name.to_owned(),
            uid,
            gid,
            groups,
        })
    }

    /// Root is nobody to be wary of.
    pub fn is(&self, uid: u32) -> bool {
        !self.uid.is_root() && self.uid.as_raw() == uid
    }

    /// Never follows a link, as the user may have put it there.
    pub fn give(&self, path: &Path) -> Result<(), Failure> {
        match std::os::unix::fs::lchown(path, Some(self.uid.as_raw()), Some(self.gid.as_raw())) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Failure::host(format!(
                "cannot give {} to user `{}` (--run-as): {error}",
                path.display(),
                self.name
            ))),
            _ => Ok(()),
        }
    }
}

/// Runs `check` with the rights that QEMU will have. Only a thread of its own takes them on, as
/// the others are at work meanwhile.
pub fn as_qemu<T: Send>(
    account: Option<&Account>,
    check: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    use rustix::thread;
    let Some(account) = account else {
        return check();
    };
    let gid = |gid: &Gid| thread::Gid::from_raw(gid.as_raw());
    let switched = || {
        thread::set_thread_groups(&account.groups.iter().map(gid).collect::<Vec<_>>())?;
        thread::set_thread_res_gid(None, gid(&account.gid), None)?;
        thread::set_thread_res_uid(None, thread::Uid::from_raw(account.uid.as_raw()), None)?;
        check()
    };
    std::thread::scope(|scope| {
        let checker = std::thread::Builder::new().spawn_scoped(scope, switched)?;
        checker
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
