//! The log, on stderr.

use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, OnceLock};

use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{self, FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Registry, reload};

use super::stderr::{self, Stderr};
use crate::api::Failure;
use crate::spec::LogLevel;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

static FORMAT: OnceLock<LogFormat> = OnceLock::new();
/// Found out once, as even that question waits for a file on storage that hangs.
static IS_COLOURED: LazyLock<bool> =
    LazyLock::new(|| stderr::is_inherited_for_good() && wants_colour(&io::stderr()));

pub struct Log(reload::Handle<Targets, Registry>);

impl Log {
    pub fn start(level: LogLevel, format: LogFormat) -> Result<Self, Failure> {
        LazyLock::force(&IS_COLOURED);
        stderr::start().map_err(super::runtime::no_thread)?;
        let (ours, handle) = reload::Layer::new(targets(level));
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
        Ok(Self(handle))
    }

    pub fn set_level(&self, level: LogLevel) {
        let _ = self.0.reload(targets(level));
    }
}

fn targets(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Trace => Level::TRACE,
    };
    // Libraries would log requests, secrets included. `--log-serial` and `--trace-qmp` are
    // switches of their own, which no level overrules.
    Targets::new()
        .with_target(env!("CARGO_CRATE_NAME"), level)
        .with_target("vmrunner::qemu::serial", level.max(Level::INFO))
        .with_target("vmrunner::qemu::qmp", level.max(Level::INFO))
        .with_default(LevelFilter::OFF)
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
    let label = painted(label, colour, *IS_COLOURED);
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
    painted(text, colour, wants_colour(stream))
}

fn wants_colour(stream: &impl IsTerminal) -> bool {
    let unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    !unwanted && stream.is_terminal()
}

fn painted(text: &str, colour: u8, is_coloured: bool) -> String {
    if is_coloured {
        format!("\x1b[{colour}m{text}\x1b[0m")
    } else {
        text.to_owned()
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
            painted(&format!("{level:>5}"), colour, *IS_COLOURED)
        )?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
