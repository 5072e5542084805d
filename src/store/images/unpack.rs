//! Unpacks a compressed stream piece by piece, in memory that does not grow with its length.

use liblzma::stream as xz;
use zstd::stream::raw::{self as zst, Operation};

use crate::sys::limits::return_large_blocks;

/// Enough to tell every packing.
pub const SIGNATURE: usize = 10;
/// Fits a core's cache.
const PIECE: usize = 256 << 10;
/// Twice what `xz -9` needs, and as much as `zstd -d` allows.
const LARGEST_WINDOW_BITS: u32 = 27;
/// OpenWrt appends a description and a signature, of 31 KiB at most.
const LONGEST_TRAILER: usize = 64 << 10;
const GZIP: &[u8] = b"\x1f\x8b\x08";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Gzip,
    Xz,
    Zstd,
    Bzip2,
}

impl Packing {
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            _ if start.starts_with(GZIP) => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            // The second is a frame to skip, with which pzstd starts.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [b'B', b'Z', b'h', _, rest @ ..] if rest.starts_with(b"1AY&SY") => Some(Self::Bzip2),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Xz => "xz",
            Self::Zstd => "zstd",
            Self::Bzip2 => "bzip2",
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Fault {
    Cut,
    Damaged,
    WindowTooLarge,
    NoMemory,
}

/// A stream is any number of members, as parallel packers and `cat` make them.
pub struct Unpacker {
    pub packing: Packing,
    /// `None` between two members.
    member: Option<Member>,
    /// What follows a gzip stream and is none.
    trailer: Vec<u8>,
    /// The zeros since the last member. Many are rather a part of the file that was never written.
    padding: usize,
    piece: Vec<u8>,
    /// The decoder may hold more than the last piece took.
    has_more: bool,
}

impl Unpacker {
    pub fn new(packing: Packing) -> Self {
        return_large_blocks();
        Self {
            packing,
            member: None,
            trailer: Vec::new(),
            padding: 0,
            piece: vec![0; PIECE],
            has_more: false,
        }
    }

    /// Takes from the front of `input`. `None` once all of that has come out.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<&[u8]>, Fault> {
        if self.member.is_none() {
            self.begin_member(input)?;
        }
        let has_work = self.has_more || !input.is_empty();
        let Some(member) = self.member.as_mut().filter(|_| has_work) else {
            return Ok(None);
        };
        let (taken, made, has_ended) = member.run(input, &mut self.piece)?;
        if has_ended {
            self.member = None;
        } else if (taken, made) == (0, 0) && !input.is_empty() {
            return Err(Fault::Damaged);
        }
        *input = &input[taken..];
        self.has_more = made > 0;
        Ok(Some(&self.piece[..made]))
    }

    fn begin_member(&mut self, input: &mut &[u8]) -> Result<(), Fault> {
        if self.trailer.is_empty() {
            let padding = input.iter().take_while(|byte| **byte == 0).count();
            *input = &input[padding..];
            self.padding += padding;
            if self.padding > LONGEST_TRAILER {
                return Err(Fault::Damaged);
            }
        }
        let Some(first) = input.first() else {
            return Ok(());
        };
        if self.packing != Packing::Gzip || (self.trailer.is_empty() && *first == GZIP[0]) {
            self.member = Some(Member::new(self.packing)?);
            self.padding = 0;
            return Ok(());
        }
        self.trailer.extend(std::mem::take(input));
        // Either is rather a member whose first byte is damaged, and the image would lack its end.
        let is_member = self.trailer[1..].starts_with(&GZIP[1..]);
        match is_member || self.trailer.len() > LONGEST_TRAILER {
            true => Err(Fault::Damaged),
            false => Ok(()),
        }
    }

    /// Whether the stream may end here.
    pub fn check_end(&self) -> Result<(), Fault> {
        self.member.as_ref().map_or(Ok(()), |_| Err(Fault::Cut))
    }
}

enum Member {
    Gzip(flate2::Decompress),
    Xz(xz::Stream),
    Zstd(zst::Decoder<'static>),
    Bzip2(bzip2::Decompress),
}

impl Member {
    fn new(packing: Packing) -> Result<Self, Fault> {
        Ok(match packing {
            Packing::Gzip => Self::Gzip(flate2::Decompress::new_gzip(15)),
            Packing::Xz => {
                let with_tables = (1 << LARGEST_WINDOW_BITS) + (1 << 20);
                Self::Xz(xz::Stream::new_stream_decoder(with_tables, 0).map_err(xz_fault)?)
            }
            Packing::Zstd => {
                let mut decoder = zst::Decoder::new().map_err(zstd_fault)?;
                let limit = zst::DParameter::WindowLogMax(LARGEST_WINDOW_BITS);
                decoder.set_parameter(limit).map_err(zstd_fault)?;
                Self::Zstd(decoder)
            }
            Packing::Bzip2 => Self::Bzip2(bzip2::Decompress::new(false)),
        })
    }

    /// How many bytes it took and made, and whether the member has ended with a sound checksum.
    fn run(&mut self, input: &[u8], output: &mut [u8]) -> Result<(usize, usize, bool), Fault> {
        let before = self.totals();
        let has_ended = match self {
            Self::Gzip(it) => {
                let status = it.decompress(input, output, flate2::FlushDecompress::None);
                status.map_err(|_| Fault::Damaged)? == flate2::Status::StreamEnd
            }
            Self::Xz(it) => {
                let status = it.process(input, output, xz::Action::Run);
                status.map_err(xz_fault)? == xz::Status::StreamEnd
            }
            Self::Bzip2(it) => match it.decompress(input, output).map_err(|_| Fault::Damaged)? {
                bzip2::Status::MemNeeded => return Err(Fault::NoMemory),
                status => status == bzip2::Status::StreamEnd,
            },
            Self::Zstd(it) => {
                let step = it.run_on_buffers(input, output).map_err(zstd_fault)?;
                return Ok((step.bytes_read, step.bytes_written, step.remaining == 0));
            }
        };
        let after = self.totals();
        let [taken, made] = [0, 1].map(|it| usize::try_from(after[it] - before[it]).unwrap_or(0));
        Ok((taken, made, has_ended))
    }

    fn totals(&self) -> [u64; 2] {
        match self {
            Self::Gzip(it) => [it.total_in(), it.total_out()],
            Self::Xz(it) => [it.total_in(), it.total_out()],
            Self::Bzip2(it) => [it.total_in(), it.total_out()],
            // It tells each step's instead.
            Self::Zstd(_) => [0; 2],
        }
    }
}

fn xz_fault(error: xz::Error) -> Fault {
    match error {
        xz::Error::MemLimit => Fault::WindowTooLarge,
        xz::Error::Mem => Fault::NoMemory,
        _ => Fault::Damaged,
    }
}

/// The crate passes on only the library's words.
fn zstd_fault(error: std::io::Error) -> Fault {
    match error.to_string() {
        words if words.contains("too much memory") => Fault::WindowTooLarge,
        words if words.contains("not enough memory") => Fault::NoMemory,
        _ => Fault::Damaged,
    }
}

#[cfg(test)]
pub mod tests;
