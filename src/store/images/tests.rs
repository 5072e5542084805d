//! Raw images only, as these tests must pass without qemu-img. `tests/cloud` has the rest.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use tempfile::{TempDir, tempdir};

use super::staging::Staging;
use super::unpack::{Packing, tests::pack};
use super::*;
use crate::api::status::Progress;
use crate::api::{Exit, Failure};
use crate::spec::{Bytes, Disk, DiskFormat, Location, Source};
use crate::sys::locks::{QEMU_WRITES, try_lock};

const MIB: u64 = Bytes::MIB;

pub fn job() -> Job<'static> {
    static NEVER: AtomicBool = AtomicBool::new(false);
    Job {
        account: None,
        cancelled: &NEVER,
        progress: &|_, _| {},
    }
}

fn disk(size: Option<u64>) -> (TempDir, Disk) {
    let folder = tempdir().unwrap();
    let disk = Disk {
        path: folder.path().join("disk"),
        size: size.map(Bytes),
        ..crate::machine::tests::manifest("disks: [file: disk]")
            .disks
            .remove(0)
    };
    (folder, disk)
}

/// 8 MiB, of which the first and the fifth start with data.
fn add_source(disk: &mut Disk, sha256: Option<String>) -> PathBuf {
    let path = disk.path.with_file_name("source");
    let file = File::create(&path).unwrap();
    file.set_len(8 * MIB).unwrap();
    file.write_all_at(b"boot", 0).unwrap();
    file.write_all_at(b"data", 4 * MIB).unwrap();
    let location = Location::Path(path.clone());
    disk.source = Some(Source {
        location,
        sha256,
        sha512: None,
    });
    path
}

/// Holds a file as a QEMU does that writes to it.
fn hold_like_qemu(path: &Path) -> File {
    let file = File::options().write(true).open(path).unwrap();
    assert!(try_lock(&file, QEMU_WRITES).unwrap());
    file
}

fn names(folder: &TempDir) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Failure>, exit: Exit, words: &str) {
    let failure = result.unwrap_err();
    assert!(failure.message.contains(words), "{failure}");
    assert!(failure.message.contains("spec.vm.disks[0]"), "{failure}");
    assert_eq!(failure.exit, exit);
}

#[test]
fn size_makes_a_sparse_private_file() {
    let (folder, mut disk) = disk(Some(1024 * MIB));
    disk.path.set_file_name("n".repeat(255));
    assert_eq!(check(&disk, &Start::default()), Ok(Vec::new()));
    assert!(has_work(&disk) && names(&folder).is_empty());
    assert_eq!(prepare(&disk, &job()), Ok(true));
    let made = disk.path.metadata().unwrap();
    assert_eq!((made.len(), made.mode() & 0o777), (1024 * MIB, 0o600));
    assert!(made.blocks() < 100 && made.nlink() == 1);
    assert!(!has_work(&disk) && names(&folder).len() == 1);
}

#[test]
fn an_existing_file_grows_but_is_never_shrunk_or_replaced() {
    let (_folder, mut disk) = disk(Some(1024));
    add_source(&mut disk, None);
    fs::write(&disk.path, "mine").unwrap();
    for size in [1024, 512] {
        disk.size = Some(Bytes(size));
        assert_eq!(has_work(&disk), size == 1024);
        prepare(&disk, &job()).unwrap();
        let content = fs::read(&disk.path).unwrap();
        assert!(content.starts_with(b"mine") && content.len() == 1024);
    }
}

#[test]
fn a_disk_that_is_read_only_or_in_use_does_not_grow() {
    let (_folder, mut disk) = disk(Some(MIB));
    fs::write(&disk.path, "mine").unwrap();
    let _qemu = hold_like_qemu(&disk.path);
    assert_refused(
        prepare(&disk, &job()),
        Exit::HostNotReady,
        "another process",
    );
    disk.read_only = true;
    assert!(check(&disk, &Start::default()).unwrap()[0].contains("does not grow to 1Mi"));
    prepare(&disk, &job()).unwrap();
    assert_eq!(fs::read(&disk.path).unwrap(), b"mine");
}

#[test]
fn a_source_is_copied_with_its_holes_and_never_cut_to_size() {
    for size in [MIB, 16 * MIB] {
        let (folder, mut disk) = disk(Some(size));
        let mut wanted = fs::read(add_source(&mut disk, None)).unwrap();
        prepare(&disk, &job()).unwrap();
        wanted.resize(wanted.len().max(size.try_into().unwrap()), 0);
        assert!(fs::read(&disk.path).unwrap() == wanted);
        assert!(disk.path.metadata().unwrap().blocks() * 512 < MIB);
        assert_eq!(names(&folder), ["disk", "source"]);
    }
}

#[test]
fn the_sum_covers_the_holes_and_a_wrong_one_leaves_nothing() {
    use sha2::Digest;
    let (folder, mut disk) = disk(None);
    let source = add_source(&mut disk, Some("0".repeat(64)));
    let sum = sums::hex(&sha2::Sha256::digest(fs::read(source).unwrap()));
    assert_refused(prepare(&disk, &job()), Exit::BadInput, &sum);
    assert_eq!(names(&folder), ["source"]);
    add_source(&mut disk, Some(sum));
    prepare(&disk, &job()).unwrap();
}

#[test]
fn a_cancel_leaves_nothing() {
    let (folder, mut disk) = disk(None);
    add_source(&mut disk, None);
    let cancelled = AtomicBool::new(false);
    let job = Job {
        account: None,
        cancelled: &cancelled,
        progress: &|_, _| cancelled.store(true, Ordering::Relaxed),
    };
    assert_refused(prepare(&disk, &job), Exit::Failed, "stopped");
    assert_eq!(names(&folder), ["source"]);
}

#[test]
fn a_file_that_another_runner_makes_meanwhile_does_not_count_as_made() {
    let (_folder, disk) = disk(Some(MIB));
    let other = std::sync::Mutex::new(Staging::claim(&disk.path, &job()).ok());
    let finish = |_, _: &str| {
        if let Some(_staging) = other.lock().unwrap().take() {
            fs::write(&disk.path, "theirs").unwrap();
        }
    };
    let job = Job {
        progress: &finish,
        ..job()
    };
    assert_eq!(prepare(&disk, &job), Ok(false));
}

#[test]
fn a_file_that_appears_during_the_copy_is_kept() {
    let (_folder, mut disk) = disk(None);
    add_source(&mut disk, None);
    let job = Job {
        progress: &|_, _| fs::write(&disk.path, "mine").unwrap(),
        ..job()
    };
    assert_refused(prepare(&disk, &job), Exit::HostNotReady, "exists");
    assert_eq!(fs::read(&disk.path).unwrap(), b"mine");
}

#[test]
fn leftovers_go_without_harm_to_a_disk_that_they_are_linked_to() {
    let (folder, disk) = disk(Some(MIB));
    let (kept, partial) = (
        folder.path().join("kept"),
        folder.path().join(".disk.partial"),
    );
    fs::write(&kept, "mine").unwrap();
    fs::create_dir(&partial).unwrap();
    fs::hard_link(&kept, partial.join("draft")).unwrap();
    prepare(&disk, &job()).unwrap();
    assert_eq!(names(&folder), ["disk", "kept"]);
    assert_eq!(fs::read(kept).unwrap(), b"mine");
}

#[test]
fn a_second_runner_waits_and_takes_the_disk_of_the_first() {
    let (folder, mut disk) = disk(None);
    add_source(&mut disk, None);
    let first = std::cell::Cell::new(Some(Staging::claim(&disk.path, &job()).unwrap()));
    let finish_first = |progress: Progress, line: &str| {
        assert_eq!(progress.kind, "wait");
        assert!(line.starts_with("waiting for another runner"), "{line}");
        if let Some(first) = first.take() {
            fs::write(first.draft(), "first").unwrap();
            first.publish().unwrap();
        }
    };
    let job = Job {
        progress: &finish_first,
        ..job()
    };
    prepare(&disk, &job).unwrap();
    assert_eq!(fs::read(&disk.path).unwrap(), b"first");
    assert_eq!(names(&folder), ["disk", "source"]);
}

#[test]
fn what_is_missing_is_named_with_its_remedy() {
    let (folder, mut disk) = disk(None);
    let lacks = |disk: &Disk, words| {
        assert_refused(check(disk, &Start::default()), Exit::HostNotReady, words)
    };
    lacks(&disk, "add `size` or `source`");
    let source = add_source(&mut disk, None);
    let qemu = hold_like_qemu(&source);
    lacks(&disk, "disk of a running VM");
    drop(qemu);
    fs::remove_file(source).unwrap();
    lacks(&disk, "source is not ready");
    symlink("nowhere", &disk.path).unwrap();
    lacks(&disk, "remove the link");
    disk.path = folder.path().join("absent/disk");
    lacks(&disk, "create that folder");
    disk.path = folder.path().to_owned();
    lacks(&disk, "not a regular file");
}

#[test]
fn a_header_never_decides_the_format_of_a_disk() {
    let (_folder, mut disk) = disk(None);
    fs::write(&disk.path, qcow2::tests::image(7, 3)).unwrap();
    assert!(check(&disk, &Start::default()).unwrap()[0].contains("`format: qcow2`"));
    disk.format = DiskFormat::Qcow2;
    disk.size = Some(Bytes(MIB));
    assert_eq!(check(&disk, &Start::default()), Ok(Vec::new()));
    assert!(!has_work(&disk));
    fs::write(&disk.path, [0; 512]).unwrap();
    assert_refused(
        check(&disk, &Start::default()),
        Exit::HostNotReady,
        "`format: raw`",
    );
}

#[test]
fn a_source_with_a_backing_file_is_refused_on_every_path() {
    let (folder, mut disk) = disk(None);
    fs::write(add_source(&mut disk, None), qcow2::tests::image(14, 2)).unwrap();
    assert_refused(
        check(&disk, &Start::default()),
        Exit::BadInput,
        "backing file",
    );
    assert_refused(prepare(&disk, &job()), Exit::BadInput, "backing file");
    let overlay = overlay(&disk, folder.path(), &job());
    assert_refused(overlay, Exit::BadInput, "backing file");
    assert_eq!(names(&folder), ["source"]);
}

#[test]
fn a_compressed_source_is_summed_as_it_is_and_unpacked_with_holes() {
    use sha2::Digest;
    let (folder, mut disk) = disk(None);
    let path = add_source(&mut disk, None);
    let content = fs::read(&path).unwrap();
    let packed = pack(Packing::Zstd, &content);
    fs::write(&path, &packed).unwrap();
    let [of_content, of_file] = [&content, &packed].map(|it| sums::hex(&sha2::Sha512::digest(it)));
    disk.source.as_mut().unwrap().sha512 = Some(of_content);
    assert_refused(prepare(&disk, &job()), Exit::BadInput, &of_file);
    assert_eq!(names(&folder), ["source"]);
    disk.source.as_mut().unwrap().sha512 = Some(of_file);
    prepare(&disk, &job()).unwrap();
    assert!(fs::read(&disk.path).unwrap() == content);
    assert!(disk.path.metadata().unwrap().blocks() * 512 < MIB);
}

#[test]
fn unpacking_ends_at_the_limit_or_at_a_cancel() {
    let packed = pack(Packing::Zstd, &vec![0; 1 << 20]);
    let cancelled = AtomicBool::new(false);
    let job = Job {
        cancelled: &cancelled,
        ..job()
    };
    let mut sink = sink::Sink::new("bomb", Default::default(), None, &job).unwrap();
    sink.limit = Bytes(2 * MIB);
    sink.write(&packed.repeat(2)).unwrap();
    let failure = sink.write(&packed).unwrap_err();
    assert!(failure.message.contains("more than 2Mi"), "{failure}");
    sink.restart().unwrap();
    cancelled.store(true, Ordering::Relaxed);
    assert!(sink.write(&packed).unwrap_err().message.contains("stopped"));
}
