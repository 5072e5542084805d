//! Takes the boot RAM out of QEMU's migration stream into a plain file, and puts it back.
//!
//! QEMU can map such a file, so that many guests share its pages, and loads the rest of the stream
//! as it would the whole. It has no command that writes the file for a guest that runs already.
//! The format is that of its `migration/savevm.c` and `ram.c`, which every version must keep.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::FileExt;

use crate::machine::memory::BOOT_RAM;
use crate::sys::sparse::{PAGE, Pages};

/// Of the section that has all RAM: its name, instance and version.
const RAM_SECTION: &[u8] = b"\x03ram\0\0\0\0\0\0\0\x04";
const PART: u8 = 0x02;
const LAST_PART: u8 = 0x03;
const WHOLE_SECTION: u8 = 0x04;
const COMMAND: u8 = 0x08;
const FOOTER: u8 = 0x7e;

/// Flags, in the low bits of a page's offset.
const FILLED: u64 = 0x02;
const BLOCK_LIST: u64 = 0x04;
const CONTENT: u64 = 0x08;
const END_OF_PART: u64 = 0x10;
const SAME_BLOCK: u64 = 0x20;
const FLAGS: u64 = PAGE as u64 - 1;

const LONGEST_RUN: usize = 256 * PAGE;

fn unknown(what: &str) -> io::Error {
    let text = format!("QEMU's stream has {what}; have its migration settings been changed?");
    io::Error::new(io::ErrorKind::InvalidData, text)
}

/// Returns where in `rest` the pages belong, or `None` if the machine has no such RAM.
pub fn split(stream: impl BufRead, ram: &File, rest: impl Write) -> io::Result<Option<u64>> {
    let mut splitter = Splitter {
        stream,
        rest,
        written: 0,
        ram: Ram {
            file: ram,
            run: Vec::new(),
            start: 0,
            end: 0,
        },
        block: Vec::new(),
    };
    splitter.pass_until(RAM_SECTION)?;
    let size = splitter.pass_block_list()?;
    let place = size.map(|_| splitter.written);
    ram.set_len(size.unwrap_or_default())?;
    let mut kind = PART;
    loop {
        splitter.split_part(size.unwrap_or_default())?;
        if kind == LAST_PART {
            break;
        }
        kind = splitter.pass_to_next_part()?;
    }
    splitter.ram.flush()?;
    io::copy(&mut splitter.stream, &mut splitter.rest)?;
    splitter.rest.flush().map(|()| place)
}

struct Splitter<'a, R, W> {
    stream: R,
    rest: W,
    written: u64,
    ram: Ram<'a>,
    /// The name of the one that the last page was in.
    block: Vec<u8>,
}

impl<R: BufRead, W: Write> Splitter<'_, R, W> {
    fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).map(|()| bytes)
    }

    fn take_name(&mut self) -> io::Result<Vec<u8>> {
        let mut name = vec![0; self.take::<1>()?[0].into()];
        self.stream.read_exact(&mut name).map(|()| name)
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.written += bytes.len() as u64;
        self.rest.write_all(bytes)
    }

    fn pass<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let bytes = self.take()?;
        self.put(&bytes).map(|()| bytes)
    }

    /// Some devices come before the RAM's pages, and only QEMU knows their length.
    fn pass_until(&mut self, end: &[u8]) -> io::Result<()> {
        let mut last = vec![0xff; end.len()];
        while last != end {
            last.remove(0);
            last.extend(self.pass::<1>()?);
        }
        Ok(())
    }

    /// Returns the size of the boot RAM.
    fn pass_block_list(&mut self) -> io::Result<Option<u64>> {
        let head = u64::from_be_bytes(self.pass()?);
        if head & FLAGS != BLOCK_LIST {
            return Err(unknown("no list of its RAM"));
        }
        let (mut left, mut boot_ram) = (head & !FLAGS, None);
        while left > 0 {
            let name = self.take_name()?;
            self.put(&named(&name))?;
            let size = u64::from_be_bytes(self.pass()?);
            left = (left.checked_sub(size)).ok_or_else(|| unknown("an unknown list of its RAM"))?;
            boot_ram = boot_ram.or((name == BOOT_RAM.as_bytes()).then_some(size));
        }
        Ok(boot_ram)
    }

    /// Each page that stays names its block, as the one before it may have gone.
    fn split_part(&mut self, boot_ram: u64) -> io::Result<()> {
        let mut page = [0; PAGE];
        loop {
            let head = u64::from_be_bytes(self.take()?);
            let (offset, kind) = (head & !FLAGS, head & FLAGS & !SAME_BLOCK);
            let content = match kind {
                END_OF_PART => return self.put(&head.to_be_bytes()),
                FILLED => &mut page[..1],
                CONTENT => &mut page[..],
                _ => return Err(unknown("an unknown kind of page")),
            };
            if head & SAME_BLOCK == 0 {
                self.block = self.take_name()?;
            }
            self.stream.read_exact(content)?;
            if self.block != BOOT_RAM.as_bytes() {
                self.put(&(offset | kind).to_be_bytes())?;
                self.put(&named(&self.block))?;
                self.put(content)?;
            } else if offset >= boot_ram {
                return Err(unknown("a page outside its RAM"));
            } else {
                self.ram.put(offset, content)?;
            }
        }
    }

    /// Returns its kind.
    fn pass_to_next_part(&mut self) -> io::Result<u8> {
        loop {
            match self.pass::<1>()?[0] {
                kind @ (PART | LAST_PART) => return self.pass::<4>().map(|_| kind),
                FOOTER => drop(self.pass::<4>()?),
                WHOLE_SECTION => {
                    let id = self.pass::<4>()?;
                    self.pass_until(&[&[FOOTER][..], &id].concat())?;
                }
                COMMAND => {
                    let [_, _, high, low] = self.pass()?;
                    for _ in 0..u16::from_be_bytes([high, low]) {
                        self.pass::<1>()?;
                    }
                }
                _ => return Err(unknown("an unknown section among its RAM")),
            }
        }
    }
}

fn named(name: &[u8]) -> Vec<u8> {
    [&[u8::try_from(name.len()).unwrap_or_default()], name].concat()
}

/// Writes neighbouring pages together, and leaves holes for zeros.
struct Ram<'a> {
    file: &'a File,
    run: Vec<u8>,
    start: u64,
    /// Nothing has been written from here on.
    end: u64,
}

impl Ram<'_> {
    /// `content` is the page, or the one byte that fills it.
    fn put(&mut self, offset: u64, content: &[u8]) -> io::Result<()> {
        if content == [0] && offset >= self.end {
            return Ok(());
        }
        if offset != self.start + self.run.len() as u64 || self.run.len() >= LONGEST_RUN {
            self.flush()?;
            self.start = offset;
        }
        match content {
            [byte] => self.run.extend([*byte; PAGE]),
            page => self.run.extend(page),
        }
        self.end = self.end.max(offset + PAGE as u64);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.run, self.start)?;
        self.run.clear();
        Ok(())
    }
}

/// The whole stream, from what [`split`] has made of it. `rest` is read from its present position.
pub fn join<'a>(rest: &'a File, ram: &'a File, place: u64) -> impl Read + 'a {
    let records = Records {
        pages: Pages::of(ram),
        unread: io::Cursor::default(),
        has_more: true,
    };
    rest.take(place).chain(records).chain(rest)
}

struct Records<'a> {
    pages: Pages<'a>,
    unread: io::Cursor<Vec<u8>>,
    has_more: bool,
}

impl Read for Records<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.has_more && self.unread.fill_buf()?.is_empty() {
            let (mut records, block) = (Vec::new(), named(BOOT_RAM.as_bytes()));
            self.has_more = self.pages.read(|offset, page| {
                records.extend((offset | CONTENT).to_be_bytes());
                records.extend(&block);
                records.extend(page);
            })?;
            self.unread = io::Cursor::new(records);
        }
        self.unread.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use proptest::prelude::*;

    use super::*;
    use crate::sys::files::memory_file;

    fn page(offset: u64, block: Option<&str>, content: &[u8]) -> Vec<u8> {
        let kind = if content.len() == 1 { FILLED } else { CONTENT };
        let head = offset | kind | block.map_or(SAME_BLOCK, |_| 0);
        let name = block.map(|it| named(it.as_bytes())).unwrap_or_default();
        [&head.to_be_bytes()[..], &name, content].concat()
    }

    fn stream() -> Vec<u8> {
        let end = [&END_OF_PART.to_be_bytes()[..], &[FOOTER, 0, 0, 0, 2]].concat();
        let block =
            |name: &str, size: u64| [named(name.as_bytes()), size.to_be_bytes().into()].concat();
        [
            b"QEVM, and a device\x01\0\0\0\x02".to_vec(),
            RAM_SECTION.into(),
            (0x5000 | BLOCK_LIST).to_be_bytes().into(),
            block("vga", 0x1000),
            block(BOOT_RAM, 0x4000),
            end.clone(),
            vec![WHOLE_SECTION, 0, 0, 0, 7, PART, FOOTER, FOOTER, 0, 0, 0, 7],
            vec![PART, 0, 0, 0, 2],
            page(0, Some(BOOT_RAM), &[1; PAGE]),
            page(0x1000, None, &[2; PAGE]),
            page(0x3000, None, &[0]),
            page(0, Some("vga"), &[3; PAGE]),
            end.clone(),
            vec![COMMAND, 0, 11, 0, 1, 9, LAST_PART, 0, 0, 0, 2],
            page(0, None, &[4; PAGE]),
            page(0, Some(BOOT_RAM), &[0]),
            end,
            b"the other devices".to_vec(),
        ]
        .concat()
    }

    fn parts(stream: &[u8]) -> io::Result<(File, File, Option<u64>)> {
        let (mut rest, ram) = (memory_file("rest", &[])?, memory_file("ram", &[])?);
        let place = split(stream, &ram, &rest)?;
        rest.rewind().map(|()| (rest, ram, place))
    }

    fn content(mut file: &File) -> Vec<u8> {
        let mut bytes = Vec::new();
        file.rewind()
            .and_then(|()| file.read_to_end(&mut bytes))
            .unwrap();
        bytes
    }

    #[test]
    fn the_last_content_of_each_page_counts_and_a_joined_stream_splits_alike() {
        let (rest, ram, place) = parts(&stream()).unwrap();
        let mut joined = Vec::new();
        join(&rest, &ram, place.unwrap())
            .read_to_end(&mut joined)
            .unwrap();
        assert_eq!(
            content(&ram),
            [[0; PAGE], [2; PAGE], [0; PAGE], [0; PAGE]].concat()
        );
        let kept = page(0, Some("vga"), &[4; PAGE]);
        assert!(content(&rest).windows(kept.len()).any(|it| it == kept));
        assert!(content(&rest).ends_with(b"the other devices"));
        let again = parts(&joined).unwrap();
        assert_eq!(
            (content(&again.0), content(&again.1)),
            (content(&rest), content(&ram))
        );
    }

    #[test]
    fn a_stream_that_ends_among_its_pages_is_an_error() {
        assert!(parts(&stream()[..5000]).is_err());
    }

    proptest! {
        #[test]
        fn no_damage_causes_a_panic(changes in prop::collection::vec((0..130usize, any::<u8>()), 1..4)) {
            let mut stream = stream();
            changes.into_iter().for_each(|(at, byte)| stream[at] = byte);
            let _ = parts(&stream);
        }
    }
}
