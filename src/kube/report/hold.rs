//! The pause that a busy API server asks for with `Retry-After`.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hyper::header::RETRY_AFTER;
use hyper::{Response, StatusCode};
use k8s_openapi::jiff::Timestamp;
use k8s_openapi::jiff::fmt::rfc2822::DateTimeParser;
use tokio::time::{Instant, sleep_until};

/// Nobody gets a console while the status waits.
const LONGEST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Hold(Mutex<Option<Instant>>);

impl Hold {
    pub fn note<B>(&self, response: &Response<B>) {
        if let Some(pause) = asked_for(response, Timestamp::now()) {
            let mut end = self.end();
            *end = (*end).max(Some(Instant::now() + pause));
        }
    }

    pub async fn wait(&self) {
        let ahead = || self.end().filter(|end| *end > Instant::now());
        while let Some(end) = ahead() {
            sleep_until(end).await;
        }
    }

    pub fn end_by(&self, latest: Instant) {
        let mut end = self.end();
        *end = end.map(|end| end.min(latest));
    }

    fn end(&self) -> MutexGuard<'_, Option<Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn asked_for<B>(response: &Response<B>, now: Timestamp) -> Option<Duration> {
    let status = response.status();
    if status != StatusCode::TOO_MANY_REQUESTS && !status.is_server_error() {
        return None;
    }
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let pause = if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
        text.parse().map_or(LONGEST, Duration::from_secs)
    } else {
        // A proxy may give a date.
        let date = DateTimeParser::new().parse_timestamp(text).ok()?;
        date.duration_since(now).try_into().ok()?
    };
    Some(pause.min(LONGEST))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_is_seconds_or_a_date_and_bounded() {
        let now = "2030-01-31T12:00:00Z".parse().unwrap();
        for (status, header, seconds) in [
            (429, "7", Some(7)),
            (503, "Thu, 31 Jan 2030 12:00:09 GMT", Some(9)),
            (429, "86400", Some(60)),
            (429, "99999999999999999999999", Some(60)),
            (429, "Thu, 31 Jan 2030 11:00:00 GMT", None),
            (429, "-1", None),
            (429, "", None),
            (200, "7", None),
        ] {
            let response = Response::builder().status(status);
            let response = response.header(RETRY_AFTER, header).body(()).unwrap();
            let pause = asked_for(&response, now).map(|pause| pause.as_secs());
            assert_eq!(pause, seconds, "{status} {header}");
        }
    }
}
