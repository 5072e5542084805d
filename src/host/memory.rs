//! Lets go of the memory that only the start, or a change of the VM, has needed.
//!
//! Most of it is the program's own code: arguments, plan, TLS handshake. Unmapped, those pages stay
//! in the page cache until the host wants them, and the next use maps them again.

use std::fs;
use std::ops::Range;

use super::sys;

/// Addresses at which the program and its libraries are mapped just as they are in their files.
pub struct ProgramPages(Vec<Range<usize>>);

impl ProgramPages {
    /// Before there is a second thread, which could be loading a library.
    pub fn find() -> Self {
        let smaps = fs::read_to_string("/proc/self/smaps").unwrap_or_default();
        Self(unchanged_mappings(&smaps))
    }

    pub(super) fn ranges(&self) -> &[Range<usize>] {
        &self.0
    }

    pub fn release(&self) {
        sys::release_memory(self);
    }
}

/// Read-only is not enough: the loader writes its relocations to some pages before it protects them.
fn unchanged_mappings(smaps: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    let mut candidate = None;
    for line in smaps.lines() {
        let mut words = line.split_ascii_whitespace();
        match (words.next().unwrap_or_default(), words.next()) {
            ("Anonymous:", Some("0")) => {}
            ("Swap:", Some("0")) => found.extend(candidate.take()),
            ("Anonymous:" | "Swap:", _) => candidate = None,
            (field, _) if field.ends_with(':') => {}
            (addresses, rights) => {
                let is_file = words.nth(2).is_some_and(|inode| inode != "0");
                let is_read_only = matches!(rights, Some("r--p" | "r-xp"));
                candidate = range(addresses).filter(|_| is_file && is_read_only);
            }
        }
    }
    found
}

fn range(addresses: &str) -> Option<Range<usize>> {
    let (start, end) = addresses.split_once('-')?;
    let number = |hex| usize::from_str_radix(hex, 16).ok();
    Some(number(start)?..number(end)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_file_can_give_back_is_released() {
        let mapping = |head: &str, anonymous: u32, swap: u32| {
            format!("{head}\nRss: 8 kB\nAnonymous: {anonymous} kB\nSwap: {swap} kB\nVmFlags: rd\n")
        };
        let smaps = [
            mapping("1000-2000 r--p 0000 fe:00 7 /bin/vm runner", 0, 0),
            mapping("2000-3000 r-xp 1000 fe:00 7 /bin/vm runner (deleted)", 0, 0),
            mapping("3000-4000 r--p 2000 fe:00 7 /relocated", 4, 0),
            mapping("4000-5000 r--p 3000 fe:00 7 /relocated-and-swapped", 0, 4),
            mapping("5000-6000 rw-p 4000 fe:00 7 /not-written-yet", 0, 0),
            mapping("6000-7000 r-xp 0000 00:00 0 [vdso]", 0, 0),
        ];
        assert_eq!(
            unchanged_mappings(&smaps.concat()),
            [0x1000..0x2000, 0x2000..0x3000]
        );
    }
}
