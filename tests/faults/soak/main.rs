//! Long random runs, which `scripts/soak` starts.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[path = "../common.rs"]
mod common;
mod cycles;
mod edits;
#[path = "../ledger.rs"]
mod ledger;
mod moves;
#[path = "../../support/mod.rs"]
mod support;
mod upsets;

use std::ops::RangeInclusive;

/// With a copy of the binary, so that a build in the meantime changes nothing.
fn host() -> Result<support::Host, support::skip::Lack> {
    let mut host = common::host()?;
    support::run(&["install", &host.binary, &host.path("vmrunner")]);
    host.binary = host.path("vmrunner");
    host.network.add_bridge("br0", 1500);
    Ok(host)
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// SplitMix64, so that a seed means the same in every version.
struct Dice(u64);

impl Dice {
    fn seeded() -> Self {
        let seed = setting("SOAK_SEED", 1);
        println!("seed {seed}");
        Self(seed)
    }

    fn roll(&mut self, range: RangeInclusive<u64>) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        range.start() + (mixed ^ (mixed >> 31)) % (range.end() - range.start() + 1)
    }

    fn one_in(&mut self, chances: u64) -> bool {
        self.roll(1..=chances) == 1
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::try_from(self.roll(0..=choices.len() as u64 - 1)).unwrap()]
    }
}
