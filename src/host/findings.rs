//! What a look at the host has found.

use crate::api::{Exit, Failure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Fine,
    /// Worth a line in the log.
    Note,
    Warning,
    /// The VM cannot start.
    Failure(Exit),
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub subject: &'static str,
    pub verdict: Verdict,
    /// Stands on its own. For a failure it includes the remedy.
    pub text: String,
}

#[derive(Clone, Debug, Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn add(&mut self, subject: &'static str, verdict: Verdict, text: impl Into<String>) {
        self.0.push(Finding {
            subject,
            verdict,
            text: text.into(),
        });
    }

    pub fn fine(&mut self, subject: &'static str, text: impl Into<String>) {
        self.add(subject, Verdict::Fine, text);
    }

    pub fn warn(&mut self, subject: &'static str, text: impl Into<String>) {
        self.add(subject, Verdict::Warning, text);
    }

    pub fn fail(&mut self, subject: &'static str, text: impl Into<String>) {
        self.add(subject, Verdict::Failure(Exit::HostNotReady), text);
    }

    pub fn texts(&self, verdict: Verdict) -> impl Iterator<Item = &String> {
        self.0
            .iter()
            .filter(move |finding| finding.verdict == verdict)
            .map(|finding| &finding.text)
    }

    /// All failures at once. Bad input decides the exit code, as waiting will not mend it.
    pub fn check(&self) -> Result<(), Failure> {
        let of = |exit| {
            self.texts(Verdict::Failure(exit))
                .map(move |text| (exit, text.as_str()))
        };
        let failures = [Exit::BadInput, Exit::HostNotReady, Exit::Failed]
            .into_iter()
            .flat_map(of);
        let (exits, texts): (Vec<_>, Vec<_>) = failures.unzip();
        exits
            .first()
            .map_or(Ok(()), |exit| Err(Failure::new(*exit, texts.join("\n"))))
    }
}
