//! The forwards of one user network. Each is opened and closed by itself.

use crate::spec::Forward;

#[derive(Debug, Default)]
pub(super) struct Forwards {
    /// As written, and as it is.
    open: Vec<(Forward, Forward)>,
    refused: Vec<(Forward, String)>,
    /// In this round, so that one whose port is taken does not hold up the others.
    tried: Vec<Forward>,
}

impl Forwards {
    pub fn new(written: &[Forward], actual: &[Forward]) -> Self {
        Self {
            open: written
                .iter()
                .copied()
                .zip(actual.iter().copied())
                .collect(),
            ..Self::default()
        }
    }

    pub fn actual(&self) -> impl Iterator<Item = Forward> {
        self.open.iter().map(|(_, actual)| *actual)
    }

    /// Those that are open in vain, and those that are lacking. Several can be written alike.
    fn compare(&self, wanted: &[Forward]) -> (Vec<Forward>, Vec<Forward>) {
        let (mut surplus, mut lacking) = (Vec::new(), wanted.to_vec());
        for (written, actual) in &self.open {
            match lacking.iter().position(|it| it == written) {
                Some(index) => drop(lacking.remove(index)),
                None => surplus.push(*actual),
            }
        }
        (surplus, lacking)
    }

    pub fn are_met(&self, wanted: &[Forward]) -> bool {
        self.compare(wanted) == Default::default()
    }

    pub fn next_to_close(&self, wanted: &[Forward]) -> Option<Forward> {
        self.compare(wanted).0.pop()
    }

    pub fn next_to_open(&self, wanted: &[Forward]) -> Option<Forward> {
        let mut lacking = self.compare(wanted).1.into_iter();
        lacking.find(|it| !self.tried.contains(it))
    }

    pub fn closed(&mut self, actual: Forward) {
        self.open.retain(|(_, other)| *other != actual);
    }

    pub fn opened(&mut self, written: Forward, actual: Forward) {
        self.open.push((written, actual));
        self.refused.retain(|(other, _)| *other != written);
    }

    /// Returns whether that is news.
    pub fn was_refused(&mut self, written: Forward, why: &str) -> bool {
        self.tried.push(written);
        let is_new = self.refused.iter().all(|(other, _)| *other != written);
        self.refused
            .extend(is_new.then(|| (written, why.to_owned())));
        is_new
    }

    /// Returns whether any is left for the next round.
    pub fn end_round(&mut self) -> bool {
        !std::mem::take(&mut self.tried).is_empty()
    }

    pub fn start_over(&mut self) {
        self.refused.clear();
        self.tried.clear();
    }

    /// Once all else has been done.
    pub fn problem(&self, wanted: &[Forward]) -> Option<String> {
        let (surplus, lacking) = self.compare(wanted);
        let why = |it: &Forward| self.refused.iter().find(|(other, _)| other == it);
        let reasons = lacking.iter().map(|it| Some(why(it)?.1.as_str()));
        let reasons = reasons.collect::<Option<Vec<_>>>()?;
        (surplus.is_empty() && !reasons.is_empty()).then(|| reasons.join("; "))
    }
}
