//! The log, on stderr.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use nix::poll::{PollFd, PollFlags, poll};
use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{self, FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::spec::LogLevel;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

static FORMAT: OnceLock<LogFormat> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);
/// The end of a long line was dropped, so the next must not be taken for its rest.
static LINE_IS_OPEN: AtomicBool = AtomicBool::new(false);

pub fn start(level: LogLevel, format: LogFormat) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Trace => Level::TRACE,
    };
    // Libraries would log requests, secrets included. `--log-serial` and `--trace-qmp` are
    // switches of their own, which no level overrules.
    let ours = Targets::new()
        .with_target(env!("CARGO_CRATE_NAME"), level)
        .with_target("vmrunner::qemu::serial", level.max(Level::INFO))
        .with_target("vmrunner::qemu::qmp", level.max(Level::INFO))
        .with_default(LevelFilter::OFF);
    let lines = fmt::layer()
        .with_writer(|| Stderr)
        .log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.event_format(Text).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_target(false).boxed(),
    };
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(ours).with(lines),
    );
    let _ = FORMAT.set(format);
}

pub fn write(level: LogLevel, message: &str) {
    match level {
        LogLevel::Error => tracing::error!("{message}"),
        LogLevel::Warn => tracing::warn!("{message}"),
        LogLevel::Info => tracing::info!("{message}"),
        LogLevel::Debug => tracing::debug!("{message}"),
        LogLevel::Trace => tracing::trace!("{message}"),
    }
}

/// A command's error or warning: in a JSON log as an entry, and otherwise as `label: text`.
pub fn complain(level: LogLevel, message: &str) {
    if FORMAT.get() == Some(&LogFormat::Json) {
        return write(level, message);
    }
    let (label, colour) = if level == LogLevel::Error {
        ("error", RED)
    } else {
        ("warning", YELLOW)
    };
    let label = paint(label, colour, &io::stderr());
    for line in message.lines() {
        // An indented line goes on with the one above.
        let line = if line.starts_with(' ') {
            format!("{line}\n")
        } else {
            format!("{label}: {line}\n")
        };
        // Only a runner has a VM that must not be held up.
        let _ = match FORMAT.get() {
            Some(_) => Stderr.write_all(line.as_bytes()),
            None => io::stderr().write_all(line.as_bytes()),
        };
    }
}

pub const RED: u8 = 31;
pub const GREEN: u8 = 32;
pub const YELLOW: u8 = 33;

pub fn paint(text: &str, colour: u8, stream: &impl IsTerminal) -> String {
    let unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    if unwanted || !stream.is_terminal() {
        text.to_owned()
    } else {
        format!("\x1b[{colour}m{text}\x1b[0m")
    }
}

struct Text;

impl<S, F> FormatEvent<S, F> for Text
where
    S: tracing::Subscriber + for<'a> LookupSpan<'a>,
    F: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<S, F>,
        mut line: Writer,
        event: &tracing::Event,
    ) -> std::fmt::Result {
        let level = *event.metadata().level();
        let colour = match level {
            Level::ERROR => RED,
            Level::WARN => YELLOW,
            _ => GREEN,
        };
        SystemTime.format_time(&mut line)?;
        write!(
            line,
            " {} ",
            paint(&format!("{level:>5}"), colour, &io::stderr())
        )?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

/// Drops lines while nobody reads them, rather than hold up the VM.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        const PATIENCE_MS: u16 = 200;
        let mut stderr = io::stderr();
        let dropped = DROPPED.load(Ordering::Relaxed);
        let line_end = LINE_IS_OPEN.load(Ordering::Relaxed).then_some(&b"\n"[..]);
        for piece in line_end.into_iter().chain(line.chunks(nix::libc::PIPE_BUF)) {
            let mut waits = [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)];
            if poll(&mut waits, if dropped == 0 { PATIENCE_MS } else { 0 }) == Ok(0) {
                DROPPED.fetch_add(1, Ordering::Relaxed);
                return Ok(line.len());
            }
            let _ = stderr.write_all(piece);
            LINE_IS_OPEN.store(!piece.ends_with(b"\n"), Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Says how many lines were dropped, once the log is read again.
pub fn report_dropped_lines() {
    let stderr = io::stderr();
    let is_read = || poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], 0u8) == Ok(1);
    if DROPPED.load(Ordering::Relaxed) > 0 && is_read() {
        tracing::warn!(
            "{} lines were dropped while nobody read this log",
            DROPPED.swap(0, Ordering::Relaxed)
        );
    }
}
