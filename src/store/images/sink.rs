//! Takes a source's bytes in order, as they are published: sums them, unpacks them, and passes them
//! on to the image and the cache.

use std::path::Path;

use super::cache::Draft;
use super::content::Content;
use super::failures::{refusal, unpacking_failed};
use super::header::{Evidence, Format};
use super::job::Job;
use super::sums::Sums;
use super::unpack::{Packing, SIGNATURE, Unpacker};
use super::{document, header, layout};
use crate::api::Failure;
use crate::spec::Bytes;

/// What any source may unpack to. A few kilobytes could otherwise keep a runner busy for days.
pub const USUAL_LIMIT: Bytes = Bytes(64 << 30);

pub struct Sink<'a> {
    /// The source, for messages.
    pub name: String,
    pub served_as_page: bool,
    /// On the unpacked length.
    pub limit: Bytes,
    pub content: Content,
    pub cached: Option<Draft>,
    job: &'a Job<'a>,
    sums: Sums,
    /// The first bytes, which wait here until they show whether the source is compressed.
    start: Vec<u8>,
    unpacker: Option<Unpacker>,
    length: u64,
}

impl<'a> Sink<'a> {
    /// Without an `output`, it only checks.
    pub fn new(
        name: &str,
        sums: Sums,
        output: Option<&Path>,
        job: &'a Job<'a>,
    ) -> Result<Self, Failure> {
        Ok(Self {
            name: name.to_owned(),
            served_as_page: false,
            limit: USUAL_LIMIT,
            content: Content::new(name, output)?,
            cached: None,
            job,
            sums,
            start: Vec::new(),
            unpacker: None,
            length: 0,
        })
    }

    /// As published.
    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), Failure> {
        self.sums.update(bytes);
        self.cached = self.cached.take().and_then(|draft| draft.write(bytes));
        self.length += bytes.len() as u64;
        if self.start.len() < SIGNATURE {
            let (first, rest) = bytes.split_at(bytes.len().min(SIGNATURE - self.start.len()));
            self.start.extend(first);
            if self.start.len() < SIGNATURE {
                return Ok(());
            }
            self.begin()?;
            bytes = rest;
        }
        self.pass_on(bytes)
    }

    fn begin(&mut self) -> Result<(), Failure> {
        self.unpacker = Packing::of(&self.start).map(Unpacker::new);
        self.pass_on(&self.start.clone())
    }

    fn pass_on(&mut self, mut bytes: &[u8]) -> Result<(), Failure> {
        let Some(unpacker) = &mut self.unpacker else {
            return self.content.write(bytes);
        };
        let packing = unpacker.packing;
        let failed = |fault| unpacking_failed(&self.name, packing, &fault);
        while let Some(piece) = unpacker.next(&mut bytes).map_err(failed)? {
            // A few bytes may stand for gigabytes.
            self.job.go_on()?;
            if self.content.length + piece.len() as u64 > self.limit.0 {
                let reason = format!(
                    "unpacks to more than {}; if it is meant to, give the disk a `size` that holds it",
                    self.limit
                );
                return Err(refusal(&self.name, &reason));
            }
            self.content.write(piece)?;
        }
        Ok(())
    }

    /// Passes over zeros up to `offset` unseen, unless anything needs to see them.
    pub fn skip_zeros_to(&mut self, offset: u64) {
        let is_plain = self.sums.is_empty() && self.unpacker.is_none() && self.cached.is_none();
        if is_plain && self.content.head.len() == layout::HEAD {
            self.length = self.length.max(offset);
            self.content.length = self.length;
        }
    }

    pub fn restart(&mut self) -> Result<(), Failure> {
        self.sums.restart();
        self.cached = self.cached.take().and_then(Draft::restart);
        self.start.clear();
        (self.unpacker, self.length) = (None, 0);
        self.content.restart()
    }

    /// Whether it could be part of an image without [`Self::finish`] or the checks of an image's
    /// format saying so, or is a stream that another try may complete.
    pub fn may_hide_a_cut(&self) -> bool {
        let head = &self.content.head;
        let is_document = document::as_text(head).is_some() && self.vet_raw().is_err();
        match &self.unpacker {
            _ if is_document => false,
            // A wrong sum would be blamed on the spec.
            _ if !self.sums.is_empty() => self.sums.mismatch().is_some(),
            Some(unpacker) => unpacker.check_end().is_err(),
            None => self.content.format() == Ok(Format::RAW),
        }
    }

    fn vet_raw(&self) -> Result<(), Failure> {
        let evidence = Evidence {
            length: self.content.length,
            served_as_page: self.served_as_page,
            has_checksum: !self.sums.is_empty(),
        };
        header::vet_raw(&self.content.head, evidence).map_err(|reason| refusal(&self.name, &reason))
    }

    /// Returns the copy for the cache.
    pub fn finish(mut self) -> Result<Option<Draft>, Failure> {
        if self.start.len() < SIGNATURE {
            self.begin()?;
        }
        if let Some(unpacker) = &self.unpacker {
            let failed = |fault| unpacking_failed(&self.name, unpacker.packing, &fault);
            unpacker.check_end().map_err(failed)?;
        }
        if self.content.format()? == Format::RAW {
            self.vet_raw()?;
        }
        self.content.finish()?;
        match self.sums.mismatch() {
            Some(reason) => Err(refusal(&self.name, &reason)),
            None => Ok(self.cached),
        }
    }
}
