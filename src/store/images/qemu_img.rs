//! Runs qemu-img, as the user of `--run-as`. Every format is spelled out, so that it never probes.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use serde_json::{Value, json};

use super::failures::{MAKE_ROOM, cannot};
use super::header::{Format, Imported};
use super::image::{Image, create_file};
use super::job::{Job, Meter};
use crate::api::Failure;
use crate::api::snapshot::BITMAP_PREFIX;
use crate::lifecycle::ChildEnd;
use crate::spec::{Bytes, DiskFormat};
use crate::sys::files::begin_writeback;
use crate::sys::spawn::{FIRST_DESCRIPTOR, Helper, find_program};

const PROGRAM: &str = "qemu-img";
const SECTOR: u64 = 512;

pub fn require() -> Result<(), Failure> {
    let advice = "it needs qemu-img, which is not on PATH; install qemu-utils (Debian) or \
                  qemu-img (Fedora, Arch)";
    let found = find_program(Path::new(PROGRAM));
    found.map(drop).ok_or_else(|| Failure::host(advice))
}

/// Makes an empty qcow2 image.
pub fn create(
    path: &Path,
    size: Bytes,
    base: Option<(&Path, DiskFormat)>,
    job: &Job,
) -> Result<(), Failure> {
    let mut call = Call::new(job, &["create", "-q", "-f", "qcow2"]);
    if let Some((base, format)) = base {
        // The name is only written down, for QEMU to open.
        call.add(&["-u", "-F", format.name(), "-b"]);
        call.add(&[base]);
    }
    create_file(path)?;
    call.add_file(path, true)?;
    call.add(&[size.0.div_ceil(SECTOR).saturating_mul(SECTOR).to_string()]);
    let meter = Meter::quiet(job, "create", "creating an image".to_owned());
    call.run(meter, None).and_then(require_success)
}

/// It takes QEMU's locks itself, and refuses to shrink.
pub fn resize(image: &Image, size: Bytes, job: &Job) -> Result<(), Failure> {
    drop_broken_bitmaps(image, job)?;
    let mut call = Call::new(job, &["resize", "-q", "-f", "qcow2"]);
    call.add_file(&image.path, image.is_ours)?;
    call.add(&[size.0.to_string()]);
    let meter = Meter::quiet(job, "grow", format!("growing an image to {size}"));
    call.run(meter, None).and_then(require_success)
}

/// It grows no image in which a crash has left one. Those of other programs are for their owner.
fn drop_broken_bitmaps(image: &Image, job: &Job) -> Result<(), Failure> {
    if !image.qcow2().is_some_and(|it| it.has_bitmaps) {
        return Ok(());
    }
    let about = ask(image, &["info"], job)?;
    let bitmaps = about["format-specific"]["data"]["bitmaps"]
        .as_array()
        .into_iter()
        .flatten();
    let broken = bitmaps.filter(|it| {
        it["flags"]
            .as_array()
            .is_some_and(|all| all.contains(&"in-use".into()))
    });
    for name in broken
        .filter_map(|it| it["name"].as_str())
        .filter(|it| it.starts_with(BITMAP_PREFIX))
    {
        let mut call = Call::new(job, &["bitmap", "--remove", "-f", "qcow2"]);
        call.add_file(&image.path, image.is_ours)?;
        call.add(&[name]);
        call.run(Meter::quiet(job, "grow", "growing an image".into()), None)
            .and_then(require_success)?;
    }
    Ok(())
}

/// How many bytes a copy of a qcow2 image and its backing files takes at most.
pub fn measure(image: &Image, job: &Job) -> Result<u64, Failure> {
    let sizes = ask(image, &["measure", "-O", "qcow2"], job)?;
    Ok(sizes["required"].as_u64().unwrap_or(image.size))
}

fn ask(image: &Image, question: &[&str], job: &Job) -> Result<Value, Failure> {
    let mut call = Call::new(job, question);
    call.add(&["--output=json", "-f", "qcow2"]);
    call.add_file(&image.path, image.is_ours)?;
    let (end, output) = call.run(Meter::quiet(job, "verify", "reading an image".into()), None)?;
    let answer = answer_in(&output);
    require_success((end, output)).map(|()| answer)
}

fn answer_in(output: &str) -> Value {
    let json = output.find('{').map(|start| &output[start..]);
    json.and_then(|json| serde_json::from_str(json).ok())
        .unwrap_or_default()
}

/// As the guest sees it, or what is wrong with the image. That must have been vetted.
pub fn imported_size(
    image: &Image,
    format: Imported,
    job: &Job,
) -> Result<Result<u64, String>, Failure> {
    let mut call = Call::new(job, &["info", "--output=json"]);
    call.add_source(image, Format::Imported(format))?;
    let meter = Meter::quiet(job, "verify", "checking the image".to_owned());
    let (end, output) = call.run(meter, None)?;
    match (&end, answer_in(&output)["virtual-size"].as_u64()) {
        (ChildEnd::Code(0), Some(size)) => Ok(Ok(size)),
        (ChildEnd::Code(1), _) if !output.contains("another process") => {
            let words = last_words(&output);
            // They start with the name that it was given.
            let reason = words.rsplit("': ").next().unwrap_or_default();
            Ok(Err(format!("qemu-img cannot open it: {reason}")))
        }
        _ => require_success((end, output)).map(|()| Err("qemu-img finds no size".to_owned())),
    }
}

/// Into a new file.
pub fn convert(from: &Image, to: &Path, format: DiskFormat, job: &Job) -> Result<(), Failure> {
    create_file(to)?;
    copy(from, to, format, job)
}

/// Into a file or a device that exists, which keeps its owner and its mode.
pub fn copy(from: &Image, to: &Path, format: DiskFormat, job: &Job) -> Result<(), Failure> {
    let call = Call::new(job, &["convert"]);
    call.convert(from, Format::Disk(from.format), to, format, job)
        .and_then(require_success)
}

/// Into a new file, which is going to be synced if it `lasts`. Returns what is wrong with the source.
pub fn convert_source(
    from: &Image,
    old: Format,
    to: &Path,
    format: DiskFormat,
    lasts: bool,
    job: &Job,
) -> Result<Option<String>, Failure> {
    let mut call = Call::new(job, &["convert"]);
    call.written = Some(create_file(to)?).filter(|_| lasts);
    let (end, output) = call.convert(from, old, to, format, job)?;
    let words = last_words(&output);
    // As for a compressed part of a VMDK that does not unpack.
    if words.contains("error while reading") && words.ends_with("Invalid argument") {
        return Ok(Some(words));
    }
    require_success((end, output)).map(|()| None)
}

/// What is wrong with a qcow2 image. One that was cut short would otherwise read as zeros.
pub fn damage(image: &Image, job: &Job) -> Result<Option<String>, Failure> {
    const ONLY_LEAKS: i32 = 3;
    let mut call = Call::new(job, &["check", "-q", "-f", "qcow2"]);
    call.add_file(&image.path, image.is_ours)?;
    let meter = Meter::quiet(job, "verify", "checking the image".to_owned());
    match call.run(meter, None)? {
        (ChildEnd::Code(0 | ONLY_LEAKS), _) => Ok(None),
        (ChildEnd::Code(_), output) => Ok(Some(last_words(&output))),
        killed => require_success(killed).map(|()| None),
    }
}

struct Call<'a> {
    argv: Vec<OsString>,
    helper: Helper<'a>,
    /// A file that the storage is to write while qemu-img fills it, rather than afterwards.
    written: Option<File>,
}

impl<'a> Call<'a> {
    fn new(job: &Job<'a>, arguments: &[&str]) -> Self {
        let argv = [PROGRAM].iter().chain(arguments).map(Into::into).collect();
        let helper = Helper {
            account: job.account,
            ..Helper::default()
        };
        Self {
            argv,
            helper,
            written: None,
        }
    }

    fn add(&mut self, arguments: &[impl AsRef<OsStr>]) {
        self.argv.extend(arguments.iter().map(Into::into));
    }

    /// Our folders stay closed to the user, so a file of ours goes as a descriptor. Any other goes
    /// by its name, to which its backing file may be relative.
    fn add_file(&mut self, path: &Path, is_ours: bool) -> Result<(), Failure> {
        let Some(account) = self.helper.account.filter(|_| is_ours) else {
            self.add(&[path]);
            return Ok(());
        };
        // qemu-img opens it anew, with its own rights.
        account.give(path)?;
        let file = File::open(path).map_err(|error| cannot("read", path, &error))?;
        let name = self.pass(file);
        self.add(&[name]);
        Ok(())
    }

    fn pass(&mut self, file: File) -> String {
        let number = FIRST_DESCRIPTOR as usize + self.helper.descriptors.len();
        self.helper.descriptors.push(OwnedFd::from(file));
        format!("/proc/self/fd/{number}")
    }

    /// An imported image goes as the very file that was vetted.
    fn add_source(&mut self, image: &Image, format: Format) -> Result<(), Failure> {
        let mut node = match format {
            Format::Disk(format) => {
                self.add(&["-f", format.name()]);
                return self.add_file(&image.path, image.is_ours);
            }
            Format::Imported(Imported::Vmdk) => json!({"driver": "vmdk", "backing": null}),
            Format::Imported(Imported::Vdi) => json!({"driver": "vdi"}),
            Format::Imported(Imported::Vhdx) => json!({"driver": "vhdx"}),
            // By default it may go by the geometry, and lose the disk's last sectors.
            Format::Imported(Imported::Vhd) => {
                json!({"driver": "vpc", "force_size_calc": "current_size"})
            }
        };
        if let Some(account) = self.helper.account.filter(|_| image.is_ours) {
            account.give(&image.path)?;
        }
        let file = image.file.try_clone();
        let name = self.pass(file.map_err(|error| cannot("read", &image.path, &error))?);
        let driver = if image.is_device {
            "host_device"
        } else {
            "file"
        };
        node["file"] = json!({"driver": driver, "filename": name});
        self.add(&[format!("json:{node}")]);
        Ok(())
    }

    fn convert(
        mut self,
        from: &Image,
        old: Format,
        to: &Path,
        new: DiskFormat,
        job: &Job,
    ) -> Result<(ChildEnd, String), Failure> {
        // The default cache mode would leave all flushing to a sync that cannot be cancelled.
        self.add(&["-p", "-t", "writeback", "-O", new.name()]);
        self.add_source(from, old)?;
        self.add_file(to, true)?;
        let task = format!("converting the image from {} to {}", old.name(), new.name());
        self.run(Meter::start(job, "convert", task), Some(from.size))
    }

    /// Returns its end and its output. `total` is the bytes that its 100% stand for.
    fn run(self, mut meter: Meter, total: Option<u64>) -> Result<(ChildEnd, String), Failure> {
        require()?;
        let mut ticked = Ok(());
        let ended = self.helper.run(&self.argv, |output| {
            self.written.iter().for_each(begin_writeback);
            let output = String::from_utf8_lossy(output);
            let percent = output.rsplit('\r').find_map(percent).unwrap_or(0);
            let done = total.unwrap_or(0).saturating_mul(percent).div_ceil(100);
            ticked = meter.tick(done, total);
            ticked.is_ok()
        });
        ticked?;
        ended.map_err(|error| Failure::host(format!("cannot run qemu-img: {error}")))
    }
}

fn require_success((end, output): (ChildEnd, String)) -> Result<(), Failure> {
    let words = last_words(&output);
    let how = match end {
        ChildEnd::Code(0) => return Ok(()),
        ChildEnd::Code(code) => format!("failed with exit code {code}"),
        ChildEnd::Signal(name) => format!("was killed by {name}"),
    };
    let is_full = words.contains("No space left") || words.contains("quota exceeded");
    let remedy = if is_full { MAKE_ROOM } else { "" };
    Err(Failure::host(format!("qemu-img {how}: {words}{remedy}")))
}

fn last_words(output: &str) -> String {
    let lines = output.split(['\r', '\n']).map(str::trim);
    let mut lines = lines.filter(|line| !line.is_empty() && percent(line).is_none());
    // An error may be followed by a hint.
    let error = lines.clone().rfind(|line| line.starts_with(PROGRAM));
    let line = error.or_else(|| lines.next_back());
    line.unwrap_or("no message").replace(char::is_control, " ")
}

/// Reads progress of the form `(12.34/100%)`.
fn percent(line: &str) -> Option<u64> {
    let number = line.trim().strip_prefix('(')?.strip_suffix("/100%)")?;
    number.split('.').next()?.parse().ok()
}
