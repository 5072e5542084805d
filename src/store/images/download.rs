//! Downloads with retries, and resumes where the server allows it.

use std::pin::pin;
use std::time::{Duration, SystemTime};

use reqwest::header::{
    CONTENT_RANGE, CONTENT_TYPE, ETAG, HeaderMap, HeaderValue, IF_RANGE, LAST_MODIFIED, RANGE,
    TRANSFER_ENCODING,
};
use reqwest::{Method, Response, StatusCode};
use tokio::time::{sleep, timeout};

use super::edition::Edition;
use super::header::SECTOR;
use super::http::{self, Client, Setback};
use super::job::{Job, Meter, TICK};
use super::sink::Sink;
use super::{document, retry_after};
use crate::api::Failure;
use crate::sys::runtime::wait_for;

/// A server that asks for more ends the start, which is then up to whoever restarts the runner.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// For a server that is only asked whether the cached copy will do.
const SHORT_PATIENCE: Duration = Duration::from_secs(15);

pub struct Request<'a> {
    url: &'a str,
    client: Client<'a>,
    /// Before each retry. An attempt that gets further than all before it starts the list anew.
    pauses: [Duration; 3],
}

impl<'a> Request<'a> {
    pub fn new(url: &'a str, has_checksum: bool) -> Self {
        Self {
            url,
            client: Client {
                variable: &|name| std::env::var(name).ok(),
                may_leave_https: has_checksum,
                patience: Duration::from_secs(60),
            },
            pauses: [1, 2, 4].map(Duration::from_secs),
        }
    }

    /// Whether the URL still has this edition. A server that is out of reach is taken to have it.
    pub fn is_unchanged(&self, cached: &Edition, name: &str, job: &Job) -> Result<bool, Failure> {
        let ask = async {
            let is_it = |it: &Response| {
                it.status() == StatusCode::OK && cached.is_still(&Edition::of(it.headers()))
            };
            let head = self.client.send(Method::HEAD, self.url, HeaderMap::new());
            match head.await? {
                answer if is_it(&answer) => Ok(true),
                answer
                    if answer.status() == StatusCode::OK
                        && cached.is_comparable(&Edition::of(answer.headers())) =>
                {
                    Ok(false)
                }
                // Signed URLs allow only a GET. Its body is never read.
                _ => self.send(None).await.map(|answer| is_it(&answer)),
            }
        };
        let mut meter = Meter::quiet(
            job,
            "download",
            format!("asking whether {name} has changed"),
        );
        let answer = wait(async { timeout(SHORT_PATIENCE, ask).await }, || {
            meter.tick(0, None)
        })?;
        let reason = match answer {
            Ok(Ok(is_unchanged)) => return Ok(is_unchanged),
            // The download says why.
            Ok(Err(Setback::Lasting(_))) => return Ok(false),
            Ok(Err(Setback::Passing(reason) | Setback::Busy(reason, _))) => reason,
            Err(_) => "the server does not answer".to_owned(),
        };
        tracing::warn!(
            "cannot tell whether {name} has changed ({reason}); using the cached copy, which may \
             be out of date"
        );
        Ok(true)
    }

    async fn send(&self, resume: Option<Resume>) -> Result<Response, Setback> {
        let headers = resume.as_ref().map(Resume::headers).unwrap_or_default();
        let mut response = self.client.get(self.url, headers).await?;
        match (resume, response.status()) {
            (Some(resume), _) if resume.is_met_by(&response) => return Ok(response),
            (Some(_), StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE) => {
                response = self.client.get(self.url, HeaderMap::new()).await?;
            }
            _ => {}
        }
        let reason = format!("the server answered {}", response.status());
        match response.status().as_u16() {
            200 => Ok(response),
            408 | 429 | 500..600 => match retry_after::pause(response.headers(), SystemTime::now())
            {
                Some(pause) => Err(Setback::Busy(reason, pause)),
                None => Err(Setback::Passing(reason)),
            },
            _ => Err(Setback::Lasting(reason)),
        }
    }
}

pub fn run(request: &Request, sink: &mut Sink, job: &Job) -> Result<(), Failure> {
    let name = sink.name.clone();
    let mut transfer = Transfer {
        meter: Meter::start(job, "download", format!("downloading {name}")),
        sink,
        total: None,
        version: None,
    };
    let mut pauses = request.pauses.iter();
    let mut furthest = 0;
    while let Err(setback) = transfer.attempt(request)? {
        if transfer.sink.length() > furthest {
            furthest = transfer.sink.length();
            pauses = request.pauses.iter();
        }
        let failure =
            |remedy| Failure::host(format!("cannot download {name}: {setback}; {remedy}"));
        let pause = match (&setback, pauses.next()) {
            (Setback::Passing(_), Some(pause)) => *pause,
            (Setback::Busy(_, asked), Some(pause)) if *asked <= LONGEST_PAUSE => *asked.max(pause),
            (Setback::Busy(..), _) => return Err(failure("start again after that")),
            _ => {
                let remedy = "check `source`, the network and the proxy variables, and start again";
                return Err(failure(remedy));
            }
        };
        let line = format!("downloading {name}: {setback}; trying again in {pause:?}");
        tracing::warn!("{line}");
        let task = transfer.meter.retitle(line);
        transfer.wait(sleep(pause))?;
        transfer.meter.retitle(task);
    }
    Ok(())
}

/// A cancel drops `work`, and so waits for no name server, connection or stalled server.
fn wait<T>(
    work: impl Future<Output = T>,
    mut tick: impl FnMut() -> Result<(), Failure>,
) -> Result<T, Failure> {
    let mut work = pin!(work);
    loop {
        tick()?;
        if let Ok(result) = wait_for(timeout(TICK, &mut work)) {
            return Ok(result);
        }
    }
}

struct Transfer<'a, 'job> {
    meter: Meter<'a>,
    sink: &'a mut Sink<'job>,
    /// These two are of the answer that the sink's first byte came from.
    total: Option<u64>,
    version: Option<HeaderValue>,
}

impl Transfer<'_, '_> {
    fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        wait(work, || self.meter.tick(self.sink.length(), self.total))
    }

    /// The outer error is this host's, the inner one the network's.
    fn attempt(&mut self, request: &Request) -> Result<Result<(), Setback>, Failure> {
        let mut response = match self.wait(request.send(self.resume()))? {
            Ok(response) => response,
            Err(setback) => return Ok(Err(setback)),
        };
        if response.status() != StatusCode::PARTIAL_CONTENT {
            self.sink.restart()?;
            let (draft, edition) = (self.sink.cached.take(), Edition::of(response.headers()));
            self.sink.cached = draft.and_then(|draft| draft.of_edition(edition));
            self.total = response.content_length();
            self.version = version(&response).cloned();
            let kind = response
                .headers()
                .get(CONTENT_TYPE)
                .map(HeaderValue::to_str);
            self.sink.served_as_page = kind.is_some_and(|it| it.is_ok_and(document::is_page_type));
        }
        let marks_its_end =
            self.total.is_some() || response.headers().contains_key(TRANSFER_ENCODING);
        let how = loop {
            let length = self.sink.length();
            match (self.wait(response.chunk())?, self.total) {
                (Ok(Some(bytes)), _) => self.sink.write(&bytes)?,
                (Ok(None), Some(total)) if length != total => {
                    break format!("after {length} of {total} bytes");
                }
                (Ok(None), _) if marks_its_end || !self.sink.may_hide_a_cut() => return Ok(Ok(())),
                (Ok(None), _) if length == 0 || !length.is_multiple_of(SECTOR as u64) => {
                    break format!(
                        "after {length} bytes, it seems (the server gives no length; if that is \
                         all of the image, give its `sha256`)"
                    );
                }
                (Ok(None), _) if self.server_has_more(request)? => {
                    break format!("after {length} bytes");
                }
                (Ok(None), _) => return Ok(Ok(())),
                (Err(error), _) => break format!("({})", http::reason(error)),
            }
        };
        Ok(Err(Setback::Passing(format!("the transfer was cut {how}"))))
    }

    /// For an answer that only the closing of its connection ended, which a cut does too.
    fn server_has_more(&mut self, request: &Request) -> Result<bool, Failure> {
        let length = self.sink.length();
        let range = HeaderValue::try_from(format!("bytes={length}-"));
        let headers = range.map(|range| (RANGE, range)).into_iter().collect();
        let second_look = async {
            let mut response = request.client.get(request.url, headers).await.ok()?;
            let mut seen = match (response.status(), response.content_length()) {
                (StatusCode::RANGE_NOT_SATISFIABLE, _) => return Some(false),
                (StatusCode::OK, Some(total)) => return Some(total > length),
                (StatusCode::OK, None) => 0,
                (StatusCode::PARTIAL_CONTENT, _) => length,
                _ => return None,
            };
            while seen <= length
                && let Ok(Some(bytes)) = response.chunk().await
            {
                seen += bytes.len() as u64;
            }
            (seen > length).then_some(true)
        };
        Ok(self.wait(second_look)?.unwrap_or_else(|| {
            tracing::warn!(
                "the server does not say how long {} is, so it may be incomplete; a `sha256` \
                 would tell",
                self.sink.name
            );
            false
        }))
    }

    /// Without a version, the halves might be of different files.
    fn resume(&self) -> Option<Resume> {
        let offset = self.sink.length();
        Some(Resume {
            offset,
            total: self.total.filter(|total| (1..*total).contains(&offset))?,
            version: self.version.clone()?,
        })
    }
}

struct Resume {
    offset: u64,
    total: u64,
    version: HeaderValue,
}

impl Resume {
    fn headers(&self) -> HeaderMap {
        let range = HeaderValue::try_from(format!("bytes={}-", self.offset));
        let headers = range.map(|range| [(RANGE, range), (IF_RANGE, self.version.clone())]);
        headers.into_iter().flatten().collect()
    }

    /// Some servers honour `Range` and ignore `If-Range`, so the version is compared here too.
    fn is_met_by(&self, response: &Response) -> bool {
        let rest = format!("bytes {}-{}/{}", self.offset, self.total - 1, self.total);
        let range = response.headers().get(CONTENT_RANGE);
        response.status() == StatusCode::PARTIAL_CONTENT
            && range.is_some_and(|range| *range == rest)
            && version(response).is_none_or(|version| *version == self.version)
    }
}

/// What tells this version of the file from the next.
fn version(response: &Response) -> Option<&HeaderValue> {
    let headers = response.headers();
    let strong_tag = headers
        .get(ETAG)
        .filter(|tag| !tag.as_bytes().starts_with(b"W/"));
    strong_tag.or_else(|| headers.get(LAST_MODIFIED))
}

#[cfg(test)]
mod tests;
