//! Samples, and how they are printed.

use std::env;
use std::process::ExitCode;
use std::str::FromStr;

#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn add(&mut self, value: f64) {
        let place = self.0.partition_point(|other| *other < value);
        self.0.insert(place, value);
    }

    pub fn median(&self) -> f64 {
        self.quartile(2)
    }

    fn quartile(&self, which: usize) -> f64 {
        let place = (self.0.len() - 1) * which;
        self.0[place / 4].midpoint(self.0[place.div_ceil(4)])
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<T: IntoIterator<Item = f64>>(values: T) -> Self {
        let mut samples = Self::default();
        values.into_iter().for_each(|value| samples.add(value));
        samples
    }
}

/// The contenders in the order of their turns. Each round starts with the next one, so that none
/// always follows the same other. `VMRUNNER_BENCH_ROUNDS` cuts the rounds short.
pub fn interleaved(contenders: usize, rounds: usize) -> impl Iterator<Item = usize> {
    let rounds = capped("VMRUNNER_BENCH_ROUNDS", rounds);
    (0..rounds).flat_map(move |round| (0..contenders).map(move |turn| (round + turn) % contenders))
}

/// `value`, unless the variable asks for less.
pub fn capped<T: FromStr + Ord>(variable: &str, value: T) -> T {
    match env::var(variable) {
        Ok(most) => value.min(most.parse().ok().expect(variable)),
        Err(_) => value,
    }
}

#[derive(Default)]
pub struct Table {
    held: u32,
    missed: u32,
}

impl Table {
    pub fn row(&self, what: &str, samples: &Samples, unit: &str) {
        let [low, median, high] = [1, 2, 3].map(|which| samples.quartile(which));
        let count = samples.0.len();
        println!("{what:<58} {median:>9.2} {unit:<7} quartiles {low:.2} to {high:.2}, n={count}");
    }

    pub fn single(&self, what: &str, value: f64, unit: &str) {
        println!("{what:<58} {value:>9.2} {unit}");
    }

    pub fn at_most(&mut self, what: &str, value: f64, limit: f64) {
        let verdict = if value <= limit {
            self.held += 1;
            "holds"
        } else {
            self.missed += 1;
            "MISSED"
        };
        println!("  target: {what:<48} {value:>10.3} at most {limit:.3}: {verdict}");
    }

    pub fn finish(self) -> ExitCode {
        println!("\n{} targets hold, {} missed", self.held, self.missed);
        ExitCode::from(u8::from(self.missed > 0))
    }
}
