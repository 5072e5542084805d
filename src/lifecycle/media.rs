//! Changes CDs, once for each change of the spec: a disc that the guest ejects stays out.

use super::delivery::Delivery;
use super::event::{Answer, Call, CallError, Step, Time};
use super::observation::Disc;
use super::pace::Pace;
use crate::api::status::CdromStatus;
use crate::machine::cdrom;
use crate::spec::{Cdrom, Location};
use crate::text::without_url_secrets;

#[derive(Debug)]
pub(super) struct Media {
    drives: Vec<Delivery<Option<Location>>>,
    /// As QEMU has told since our own last change.
    seen: Option<Vec<Disc>>,
    query: Pace,
}

impl Media {
    pub fn new(cdroms: &[Cdrom]) -> Self {
        let drive = |cd: &Cdrom| {
            Delivery::new(
                cd.image.clone(),
                Some(cdrom::first_disc(cd.image.as_ref()).cloned()),
            )
        };
        Self {
            drives: cdroms.iter().map(drive).collect(),
            seen: None,
            query: Pace::default(),
        }
    }

    pub fn want(&mut self, drive: usize, image: &Option<Location>) {
        if let Some(drive) = self.drives.get_mut(drive) {
            drive.want(image);
        }
    }

    /// Each drive has its disc, or has had one try.
    pub fn is_prepared(&self) -> bool {
        self.drives
            .iter()
            .all(|drive| drive.is_applied() || drive.error().is_some())
    }

    pub fn is_steady(&self) -> bool {
        !self.drives.iter().any(Delivery::is_in_flight)
    }

    pub fn inserted(&self) -> Vec<Option<Location>> {
        let inserted = |drive: &Delivery<Option<Location>>| drive.last_taken().cloned().flatten();
        self.drives.iter().map(inserted).collect()
    }

    pub fn tray_moved(&mut self, id: &str, open: bool) {
        let mut drives = self.drives.iter_mut().enumerate();
        if let Some((_, drive)) = drives.find(|(index, _)| cdrom::id(*index) == id) {
            if open {
                drive.hurry();
            }
            self.query.hurry();
        }
    }

    pub fn queried(&mut self, result: Result<Answer, CallError>, now: Time) {
        self.query.finished();
        match result {
            Ok(Answer::Discs(discs)) => self.seen = Some(discs),
            _ => self.query.back_off(now),
        }
    }

    pub fn changed(
        &mut self,
        index: usize,
        image: Option<Location>,
        result: Result<Answer, CallError>,
        step: &mut Step,
    ) {
        let Some(drive) = self.drives.get_mut(index) else {
            return;
        };
        if self.seen.take().is_some() {
            self.query.hurry();
        }
        let done = image
            .as_ref()
            .map_or("ejected".into(), |image| format!("inserted {image}"));
        match drive.finished(image, result, step.now) {
            Some(Ok(())) => step.info(format!("CD drive {index}: {done}")),
            Some(Err(error)) => step.warn(format!("CD drive {index}: {}", obstacle(&error))),
            None => {}
        }
    }

    pub fn reconcile(&mut self, step: &mut Step) {
        for (index, drive) in self.drives.iter_mut().enumerate() {
            if let Some(image) = drive.take(step.now) {
                step.call(Call::ChangeMedium {
                    drive: index,
                    image,
                });
            }
        }
        if self.query.take(step.now) {
            step.call(Call::QueryDiscs);
        }
    }

    pub fn next(&self) -> Option<Time> {
        let changes = self.drives.iter().filter_map(Delivery::next);
        changes.chain(self.query.next()).min()
    }

    pub fn status(&self) -> Vec<CdromStatus> {
        let status = |(index, drive): (usize, &Delivery<Option<Location>>)| {
            let desired = drive.wanted().as_ref().map(Location::to_string);
            let image = match self.seen.as_ref().filter(|_| drive.is_applied()) {
                Some(discs) => (discs.iter().find(|disc| disc.drive == cdrom::id(index)))
                    .map(|disc| shown(disc, drive.wanted().as_ref())),
                None => desired.clone(),
            };
            CdromStatus {
                image,
                desired,
                pending: (!drive.is_applied())
                    .then(|| drive.error().map_or("changing".into(), obstacle)),
            }
        };
        self.drives.iter().enumerate().map(status).collect()
    }
}

/// QEMU may wrap a URL in JSON.
fn shown(disc: &Disc, wanted: Option<&Location>) -> String {
    let is_it = |image: &&Location| {
        let file = image.expose();
        disc.file == file || disc.file.contains(&format!("\"{file}\""))
    };
    (wanted.filter(is_it)).map_or_else(|| without_url_secrets(&disc.file), Location::to_string)
}

fn obstacle(error: &CallError) -> String {
    match error {
        CallError::Refused(text) if text.contains("is locked") => {
            "the guest has locked the tray; the change completes when it opens".to_owned()
        }
        error => format!("the change failed and will be tried again: {error}"),
    }
}
