//! Changes CDs, once for each change of the spec: a disc that the guest ejects stays out.

use super::delivery::Delivery;
use super::event::{Answer, Call, CallError, Step, Time};
use crate::api::status::CdromStatus;
use crate::machine::cdrom;
use crate::spec::{Cdrom, Location};

#[derive(Debug)]
pub(super) struct Media(Vec<Delivery<Option<Location>>>);

impl Media {
    pub fn new(cdroms: &[Cdrom]) -> Self {
        let drive = |cd: &Cdrom| {
            Delivery::new(
                cd.image.clone(),
                Some(cdrom::first_disc(cd.image.as_ref()).cloned()),
            )
        };
        Self(cdroms.iter().map(drive).collect())
    }

    pub fn want(&mut self, drive: usize, image: &Option<Location>) {
        if let Some(drive) = self.0.get_mut(drive) {
            drive.want(image);
        }
    }

    /// Each drive has its disc, or has had one try.
    pub fn is_prepared(&self) -> bool {
        self.0
            .iter()
            .all(|drive| drive.is_applied() || drive.error().is_some())
    }

    pub fn tray_opened(&mut self, id: &str) {
        let mut drives = self.0.iter_mut().enumerate();
        if let Some((_, drive)) = drives.find(|(index, _)| cdrom::id(*index) == id) {
            drive.hurry();
        }
    }

    pub fn changed(
        &mut self,
        index: usize,
        image: Option<Location>,
        result: Result<Answer, CallError>,
        step: &mut Step,
    ) {
        let Some(drive) = self.0.get_mut(index) else {
            return;
        };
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
        for (index, drive) in self.0.iter_mut().enumerate() {
            if let Some(image) = drive.take(step.now) {
                step.call(Call::ChangeMedium {
                    drive: index,
                    image,
                });
            }
        }
    }

    pub fn next(&self) -> Option<Time> {
        self.0.iter().filter_map(Delivery::next).min()
    }

    pub fn status(&self) -> Vec<CdromStatus> {
        let status = |drive: &Delivery<Option<Location>>| CdromStatus {
            image: drive.wanted().as_ref().map(Location::to_string),
            pending: (!drive.is_applied())
                .then(|| drive.error().map_or("changing".into(), obstacle)),
        };
        self.0.iter().map(status).collect()
    }
}

fn obstacle(error: &CallError) -> String {
    match error {
        CallError::Refused(text) if text.contains("is locked") => {
            "the guest has locked the tray; the change completes when it opens".to_owned()
        }
        error => format!("the change failed and will be tried again: {error}"),
    }
}
