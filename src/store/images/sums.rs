//! The checksums that a spec gives for a source.

use sha2::{Digest, Sha256, Sha512};

use crate::spec::Source;

#[derive(Clone, Default)]
pub struct Sums {
    /// Each with the value that it must come to.
    sha256: Option<(String, Sha256)>,
    sha512: Option<(String, Sha512)>,
}

impl Sums {
    pub fn of(source: &Source) -> Self {
        Self {
            sha256: source.sha256.clone().map(|wanted| (wanted, Sha256::new())),
            sha512: source.sha512.clone().map(|wanted| (wanted, Sha512::new())),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sha256.is_none() && self.sha512.is_none()
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.sha256.iter_mut().for_each(|it| it.1.update(bytes));
        self.sha512.iter_mut().for_each(|it| it.1.update(bytes));
    }

    pub fn restart(&mut self) {
        self.sha256.iter_mut().for_each(|it| it.1.reset());
        self.sha512.iter_mut().for_each(|it| it.1.reset());
    }

    /// Of the bytes so far: the rest of a sentence about the source.
    pub fn mismatch(&self) -> Option<String> {
        mismatch("sha256", &self.sha256).or_else(|| mismatch("sha512", &self.sha512))
    }
}

fn mismatch(field: &str, sum: &Option<(String, impl Digest + Clone)>) -> Option<String> {
    let (wanted, sum) = sum.as_ref()?;
    let found = hex(&sum.clone().finalize());
    (found != *wanted).then(|| {
        format!(
            "has the {field} {found}, but the spec says {wanted}; if the image was updated, take \
             the new sum from its publisher"
        )
    })
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
