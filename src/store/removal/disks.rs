//! Which of the image files that the runner has made for a VM may go with it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, Metadata};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::api::Failure;
use crate::host::spec_file;
use crate::store::data_dir::read_if_present;
use crate::store::disk_list::{Birth, DiskList, files_of};
use crate::store::{images, known, owner};
use crate::sys::files::entries;
use crate::sys::locks::{QEMU_USES, is_locked};

const SPEC_EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// Who uses each file, by its device and inode.
type Users = BTreeMap<(u64, u64), String>;

pub struct Image {
    pub path: PathBuf,
    /// That it takes on its volume.
    pub bytes: u64,
    /// Why it stays in any case.
    pub reason_to_stay: Option<String>,
    birth: Birth,
}

pub(super) fn made_for(data_dir: &Path, spec: Option<&Path>) -> Result<Vec<Image>, Failure> {
    let list = DiskList::read(data_dir)
        .map_err(|why| Failure::failed(format!("{why}; without that file, the disks stay")))?;
    if list.made.is_empty() {
        return Ok(Vec::new());
    }
    let own_specs = [owner::spec_of(data_dir), spec.map(Path::to_owned)];
    let mut own_specs = Vec::from_iter(own_specs.into_iter().flatten());
    if own_specs.is_empty() {
        own_specs.extend(list.spec.clone());
    }
    let users = other_users(data_dir, &own_specs, &list);
    let image = |(path, birth): (PathBuf, Birth)| {
        let about = path.symlink_metadata().ok()?;
        let user = match &users {
            Ok(users) => users.get(&id(&about)).map(|it| format!("{it} uses it")),
            Err(why) => Some(format!("another VM may use it ({why})")),
        };
        Some(Image {
            bytes: about.blocks() * 512,
            reason_to_stay: objection(&path, birth).map(str::to_owned).or(user),
            path,
            birth,
        })
    };
    Ok(list.made.into_iter().filter_map(image).collect())
}

impl Image {
    /// Someone may have thought about it for a long time.
    pub(super) fn is_free_to_go(&self) -> Result<bool, Failure> {
        match (&self.reason_to_stay, objection(&self.path, self.birth)) {
            (Some(_), _) => Ok(false),
            (None, None) => Ok(true),
            (None, Some(why)) => Err(Failure::failed(format!(
                "{} cannot go after all, as {why}; try again",
                self.path.display()
            ))),
        }
    }
}

fn objection(path: &Path, birth: Birth) -> Option<&'static str> {
    let plain = nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(plain).open(path);
    let is_same = |it: &File| it.metadata().is_ok_and(|it| Birth::of(&it) == birth);
    match file.ok().filter(is_same) {
        None => Some("it is no longer the file that the runner has made"),
        Some(_) if birth.nanoseconds.is_none() => {
            Some("its file system does not tell whether it has been replaced")
        }
        Some(file) => is_locked(file, QEMU_USES).then_some("a running VM or program uses it"),
    }
}

fn id(about: &Metadata) -> (u64, u64) {
    (about.dev(), about.ino())
}

/// This user's other VMs, as they last ran and as their specs are now, and the specs that lie beside
/// this VM's own, which may never have run.
fn other_users(
    data_dir: &Path,
    own_specs: &[PathBuf],
    own_list: &DiskList,
) -> Result<Users, String> {
    let mut users = Users::new();
    let mut add = |user: String, files: BTreeSet<PathBuf>| {
        let all = files.iter().flat_map(|it| images::with_named_files(it));
        for about in all.filter_map(|path| path.metadata().ok()) {
            users.entry(id(&about)).or_insert_with(|| user.clone());
        }
    };
    let in_spec = |path: &Path| files_in_spec(path, own_list);
    for vm in known::all().iter().filter(|vm| !vm.is_at(data_dir)) {
        let mut files = DiskList::read(&vm.data_dir)?.used;
        files.extend(vm.spec().map(|it| in_spec(&it)).unwrap_or_default());
        add(format!("the VM `{}`", vm.name), files);
    }
    let own = Vec::from_iter(own_specs.iter().filter_map(|it| owner::file_behind(it)));
    let is_other_spec = |path: &PathBuf| {
        (path.extension()).is_some_and(|it| SPEC_EXTENSIONS.iter().any(|known| it == *known))
            && owner::file_behind(path).is_some_and(|file| !own.contains(&file))
    };
    // Also where it is a link, or has been removed.
    let folders = BTreeSet::from_iter(own.iter().chain(own_specs).filter_map(|it| it.parent()));
    for path in folders.into_iter().flat_map(entries).filter(is_other_spec) {
        let user = format!("the spec {}", path.display());
        add(user, in_spec(&path));
    }
    Ok(users)
}

/// One that is broken for the moment uses those of the `list` whose names are in its text.
fn files_in_spec(spec: &Path, list: &DiskList) -> BTreeSet<PathBuf> {
    if !spec.is_file() {
        return BTreeSet::new();
    }
    if let Ok(loaded) = spec_file::load(spec) {
        return files_of(&loaded.spec, &[]);
    }
    let bytes = read_if_present(spec)
        .unwrap_or_default()
        .unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let is_named =
        |it: &&PathBuf| (it.file_name()).is_some_and(|it| text.contains(&*it.to_string_lossy()));
    list.made.keys().filter(is_named).cloned().collect()
}
