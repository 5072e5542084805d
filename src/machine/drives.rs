//! Which running CD drive an entry of the spec stands for.
//!
//! Drives have no names. While the list fits the machine, entry n is drive n. Once an entry has
//! been added, removed or moved, which waits for a restart, the others must keep their drives.

use crate::spec::{Cdrom, Location};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Drives {
    /// Of the drives that the machine was started with.
    bootindexes: Vec<Option<u32>>,
    /// As the spec has them last.
    listed: Vec<Entry>,
    /// Running drives that it has dropped.
    dropped: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    image: Option<Location>,
    bootindex: Option<u32>,
    /// `None` until a restart.
    drive: Option<usize>,
}

/// What shows two entries to be the same drive, the surest sign first.
const SIGNS: [fn(&Entry, &Entry) -> bool; 3] = [
    |old, new| old.image == new.image && old.bootindex == new.bootindex,
    |old, new| old.image == new.image && new.image.is_some(),
    |old, new| old.bootindex == new.bootindex && new.bootindex.is_some(),
];

impl Drives {
    pub fn new(cdroms: &[Cdrom]) -> Self {
        let entry = |(drive, cdrom): (usize, &Cdrom)| Entry {
            image: cdrom.image.clone(),
            bootindex: cdrom.bootindex,
            drive: Some(drive),
        };
        Self {
            bootindexes: cdroms.iter().map(|cdrom| cdrom.bootindex).collect(),
            listed: cdroms.iter().enumerate().map(entry).collect(),
            dropped: Vec::new(),
        }
    }

    /// These drives under the list of `wanted`, which is fresh from a spec.
    pub fn edited(&self, wanted: &Self) -> Self {
        if wanted.bootindexes == self.bootindexes {
            return wanted.clone();
        }
        let mut free: Vec<_> = self.listed.iter().chain(&self.dropped).collect();
        let mut partners = vec![None; wanted.listed.len()];
        let mut pair_by = |sign: &dyn Fn(&Entry, &Entry) -> bool| {
            for (new, partner) in wanted.listed.iter().zip(&mut partners) {
                if partner.is_none() {
                    let found = free.iter().position(|old| sign(old, new));
                    *partner = found.map(|index| free.remove(index));
                }
            }
        };
        SIGNS.iter().for_each(|sign| pair_by(sign));
        // The rest have had their discs changed, and go by their order.
        pair_by(&|old, _| self.listed.contains(old));

        let entry = |(new, partner): (&Entry, Option<&Entry>)| Entry {
            drive: partner.and_then(|old| old.drive),
            ..new.clone()
        };
        free.retain(|old| old.drive.is_some());
        Self {
            bootindexes: self.bootindexes.clone(),
            listed: wanted.listed.iter().zip(partners).map(entry).collect(),
            dropped: free.into_iter().cloned().collect(),
        }
    }

    /// The running drive of the entry at this place in the list.
    pub fn running(&self, place: usize) -> Option<usize> {
        self.listed.get(place)?.drive
    }
}
