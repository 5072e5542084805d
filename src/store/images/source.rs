//! Turns a disk's `source` into a raw or qcow2 image that has passed every check.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use super::cache::{Entry, Slot};
use super::download::{self, Request};
use super::failures::{MAKE_ROOM, cannot, damaged};
use super::header::Format;
use super::image::Image;
use super::inspection::{Inspected, inspect, require_whole};
use super::job::{Job, Meter};
use super::qemu_img;
use super::sink::{Sink, USUAL_LIMIT};
use super::sums::Sums;
use crate::api::{Exit, Failure};
use crate::spec::{Bytes, DiskFormat, Location, Source};
use crate::sys::account::as_qemu;

const PIECE: usize = 256 << 10;

pub struct Order<'a> {
    pub source: &'a Source,
    /// The disk's.
    pub size: Option<Bytes>,
    /// Takes the source if it cannot be read in its own place.
    pub spare: PathBuf,
    /// Takes the result of a conversion.
    pub converted: PathBuf,
    /// With one, the image is a file of ours in that format, at one of the two paths. Without, it
    /// only backs an overlay, and may be the source itself.
    pub format: Option<DiskFormat>,
    pub job: &'a Job<'a>,
}

impl<'a> Order<'a> {
    pub fn obtain(&self) -> Result<Image, Failure> {
        let url = match &self.source.location {
            Location::Path(path) => return self.local(path).and_then(|it| self.convert(it)),
            Location::Url(url) => url,
        };
        let request = Request::new(url.expose(), self.has_checksum());
        let attempt = |slot| self.remote(&request, slot).and_then(|it| self.convert(it));
        let slot = Slot::of(self.source);
        match attempt(slot.as_ref()) {
            Err(failure)
                if failure.message.contains(MAKE_ROOM)
                    && slot.as_ref().is_some_and(|it| it.give_way(&self.spare)) =>
            {
                tracing::warn!("there is no room for {url}; trying again without the cache");
                self.clear();
                attempt(None)
            }
            result => result,
        }
    }

    fn name(&self) -> String {
        match &self.source.location {
            Location::Path(path) => path.display().to_string(),
            Location::Url(url) => url.to_string(),
        }
    }

    fn has_checksum(&self) -> bool {
        !Sums::of(self.source).is_empty()
    }

    fn local(&self, path: &Path) -> Result<Inspected, Failure> {
        let found = inspect(path, self.has_checksum())?;
        let stays = !found.is_packed
            && Some(found.format) != self.format.map(Format::Disk)
            && as_qemu(self.job.account, || File::open(path)).is_ok();
        let (kind, output) = match (stays, found.is_packed) {
            (true, _) if !self.has_checksum() => return self.verified(found),
            (true, _) => ("verify", None),
            (false, true) => ("unpack", Some(&*self.spare)),
            (false, false) => ("copy", Some(&*self.spare)),
        };
        let mut sink = self.sink(output)?;
        let meter = Meter::start(self.job, kind, format!("{kind}ing {}", self.name()));
        read_file(path, &mut sink, meter)?;
        match stays {
            true => sink.finish().and_then(|_| self.verified(found)),
            false => self.finish(sink),
        }
    }

    fn remote(&self, request: &Request, slot: Option<&Slot>) -> Result<Inspected, Failure> {
        let (name, mut draft) = (self.name(), None);
        if let Some(slot) = slot {
            let mut seen = None;
            loop {
                let is_new = |it: &Entry| !seen.as_ref().is_some_and(|seen| it.is_same_file(seen));
                if let Some(entry) = slot.entry().filter(is_new) {
                    // Others need not wait while this one reads.
                    drop(draft);
                    if let Some(found) = self.cached(request, slot, &entry)? {
                        return Ok(found);
                    }
                    seen = Some(entry);
                } else if draft.is_some() {
                    // What is there is out of date, also if this download fails or is not kept.
                    slot.remove();
                    break;
                }
                // Once more after this, as the runner that it waits for may store the source.
                draft = slot.draft(&name, self.job)?;
                if draft.is_none() {
                    break;
                }
            }
        }
        let mut sink = self.sink(Some(&self.spare))?;
        // The network leaves time for it.
        sink.content.is_synced = true;
        sink.cached = draft;
        download::run(request, &mut sink, self.job)?;
        self.finish(sink)
    }

    /// `None` if the entry is out of date or damaged.
    fn cached(
        &self,
        request: &Request,
        slot: &Slot,
        entry: &Entry,
    ) -> Result<Option<Inspected>, Failure> {
        let name = self.name();
        if !self.has_checksum() && !request.is_unchanged(entry.edition(), &name, self.job)? {
            return Ok(None);
        }
        let mut sink = self.sink(Some(&self.spare))?;
        let meter = Meter::start(self.job, "copy", format!("taking {name} from the cache"));
        let read = entry.read(meter, |bytes| sink.write(bytes));
        match read.and_then(|()| self.finish(sink)) {
            Err(failure) if failure.exit == Exit::BadInput => {
                tracing::warn!("the cached copy of {name} is of no use, and is downloaded again");
                tracing::debug!("{failure}");
                slot.remove();
                self.clear();
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    fn sink(&self, output: Option<&Path>) -> Result<Sink<'a>, Failure> {
        let mut sink = Sink::new(&self.name(), Sums::of(self.source), output, self.job)?;
        sink.limit = Bytes(self.size.map_or(0, |size| size.0).max(USUAL_LIMIT.0));
        sink.content.lasting_format = self.format;
        Ok(sink)
    }

    /// For a sink that has written all of the source to the spare file.
    fn finish(&self, sink: Sink) -> Result<Inspected, Failure> {
        let draft = sink.finish()?;
        let copy = Image::open_ours(&self.spare, DiskFormat::Raw)?;
        let found = self.verified(require_whole(copy, &self.name())?)?;
        if let Some(draft) = draft {
            draft.keep();
        }
        Ok(found)
    }

    /// Has qemu-img look at it.
    fn verified(&self, mut found: Inspected) -> Result<Inspected, Failure> {
        let damage = match found.format {
            Format::Disk(DiskFormat::Raw) => None,
            Format::Disk(DiskFormat::Qcow2) => qemu_img::damage(&found.image, self.job)?,
            Format::Imported(format) => {
                let size = qemu_img::imported_size(&found.image, format, self.job)?;
                size.map(|size| found.image.size = size).err()
            }
        };
        damage.map_or(Ok(found), |how| Err(damaged(&self.name(), &how)))
    }

    fn convert(&self, found: Inspected) -> Result<Image, Failure> {
        let (image, to) = (found.image, &self.converted);
        let format = self.format.unwrap_or(DiskFormat::Qcow2);
        match found.format {
            Format::Disk(_) if self.format.is_none() => return Ok(image),
            Format::Disk(has) if has == format && image.is_ours => return Ok(image),
            from => {
                let lasts = self.format.is_some();
                let damage = qemu_img::convert_source(&image, from, to, format, lasts, self.job)?;
                damage.map_or(Ok(()), |how| Err(damaged(&self.name(), &how)))?;
            }
        }
        // Before a sync can make the storage write it.
        let _ = fs::remove_file(&self.spare);
        Image::open_ours(to, format)
    }

    fn clear(&self) {
        let _ = fs::remove_file(&self.spare);
        let _ = fs::remove_file(&self.converted);
    }
}

fn read_file(path: &Path, sink: &mut Sink, mut meter: Meter) -> Result<(), Failure> {
    let failed = |error| cannot("read", path, &error);
    let Image {
        file,
        length: total,
        ..
    } = Image::open(path, DiskFormat::Raw)?;
    let mut piece = vec![0; PIECE];
    loop {
        meter.tick(sink.length(), Some(total))?;
        match lseek(&file, sink.length().cast_signed(), Whence::SeekData) {
            Ok(data) => sink.skip_zeros_to(data.cast_unsigned()),
            Err(Errno::ENXIO) => sink.skip_zeros_to(total),
            // Not everything can tell where its holes are.
            Err(_) => {}
        }
        match file.read_at(&mut piece, sink.length()).map_err(failed)? {
            0 if sink.length() == total => return Ok(()),
            0 => {
                return Err(Failure::host(format!(
                    "the source {} changed while it was read; start again once it is complete",
                    sink.name
                )));
            }
            count => sink.write(&piece[..count])?,
        }
    }
}
