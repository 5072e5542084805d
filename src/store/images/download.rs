//! Downloads with retries, and resumes where the server allows it.
//!
//! The network is read on a thread that touches no file. A cancel abandons that thread, so it
//! never waits for a name server, a connection or a stalled server.

use std::io::{ErrorKind, Read};
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use super::Job;
use super::http::{self, Answer, Resume, Setback};
use super::progress::{Meter, TICK, amount};
use super::proxy::Proxies;
use super::sink::Sink;
use crate::api::Failure;

const PIECE: usize = 128 << 10;
const PIECES_IN_FLIGHT: usize = 4;

pub struct Request<'a> {
    url: &'a str,
    /// The URL without its secrets.
    name: &'a str,
    client: http::Client,
    /// Before each retry. An attempt that gets further than all before it starts the list anew.
    pauses: [Duration; 3],
}

impl<'a> Request<'a> {
    pub fn new(url: &'a str, name: &'a str, has_checksum: bool) -> Self {
        Self {
            url,
            name,
            client: http::Client {
                proxies: Proxies::from_variables(|name| std::env::var(name).ok()),
                may_leave_https: has_checksum,
                patience: Duration::from_secs(60),
            },
            pauses: [1, 2, 4].map(Duration::from_secs),
        }
    }
}

enum Event {
    Answered(Answer),
    Data(Vec<u8>),
    Ended(Result<(), Setback>),
}

pub fn run(request: &Request, sink: &mut Sink, job: &Job) -> Result<(), Failure> {
    let name = request.name;
    let mut transfer = Transfer {
        meter: Meter::start(job, format!("downloading {name}")),
        sink,
        answer: Answer::default(),
    };
    let mut pauses = request.pauses.iter();
    let mut furthest = 0;
    while let Err(setback) = transfer.attempt(request)? {
        if transfer.sink.length() > furthest {
            furthest = transfer.sink.length();
            pauses = request.pauses.iter();
        }
        let reason = setback.reason;
        let Some(pause) = pauses.next().filter(|_| setback.may_pass) else {
            return Err(Failure::host(format!(
                "cannot download {name}: {reason}; check `source`, the network and the proxy \
                 variables, and start again"
            )));
        };
        tracing::warn!("downloading {name}: {reason}; trying again in {pause:?}");
        let paused = Instant::now();
        while paused.elapsed() < *pause {
            transfer.tick()?;
            std::thread::sleep(TICK);
        }
    }
    Ok(())
}

struct Transfer<'a> {
    meter: Meter<'a>,
    sink: &'a mut Sink,
    /// The answer that the sink's first byte came from.
    answer: Answer,
}

impl Transfer<'_> {
    fn tick(&mut self) -> Result<(), Failure> {
        self.meter
            .tick(|| amount(self.sink.length(), self.answer.total))
    }

    /// The outer error is this host's, the inner one the network's.
    fn attempt(&mut self, request: &Request) -> Result<Result<(), Setback>, Failure> {
        let resume = self.answer.resume_at(self.sink.length());
        let (client, url) = (request.client.clone(), request.url.to_owned());
        let (sender, events) = sync_channel(PIECES_IN_FLIGHT);
        std::thread::Builder::new()
            .spawn(move || {
                let result = receive(&client, &url, resume.as_ref(), &sender);
                let _ = sender.send(Event::Ended(result));
            })
            .map_err(|error| Failure::host(format!("cannot start a thread: {error}")))?;
        loop {
            self.tick()?;
            match events.recv_timeout(TICK) {
                Ok(Event::Answered(answer)) if !answer.resumed => {
                    self.sink.restart()?;
                    self.answer = answer;
                }
                Ok(Event::Data(bytes)) => self.sink.write(&bytes)?,
                Ok(Event::Ended(result)) => return Ok(self.judge(result)),
                Ok(Event::Answered(_)) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Failure::failed("the download's thread died"));
                }
            }
        }
    }

    fn judge(&self, result: Result<(), Setback>) -> Result<(), Setback> {
        let length = self.sink.length();
        match (result, self.answer.total) {
            (Ok(()), Some(total)) if length != total => Err(Setback::passing(format!(
                "the transfer was cut after {length} of {total} bytes"
            ))),
            (result, _) => result,
        }
    }
}

fn receive(
    client: &http::Client,
    url: &str,
    resume: Option<&Resume>,
    events: &SyncSender<Event>,
) -> Result<(), Setback> {
    let (answer, mut body) = client.get(url, resume)?;
    let mut event = Event::Answered(answer);
    let mut piece = vec![0; PIECE];
    while events.send(event).is_ok() {
        event = match body.read(&mut piece) {
            Ok(0) => break,
            Ok(count) => Event::Data(piece[..count].to_vec()),
            Err(error) if error.kind() == ErrorKind::Interrupted => Event::Data(Vec::new()),
            Err(error) => {
                return Err(Setback::passing(format!("the transfer was cut ({error})")));
            }
        };
    }
    Ok(())
}

#[cfg(test)]
mod tests;
