//! The log level from a java.util.logging configuration.

use crate::spec::model::LogLevel;

/// The Java runner's logger. The most specific level that covers it counts.
const LOGGER: &str = "org.jdrupes.vmoperator.runner.qemu.Runner";

pub fn level(properties: &str) -> Option<LogLevel> {
    properties
        .lines()
        .filter_map(|line| {
            let (key, value) = line.trim().split_once(['=', ':', ' ', '\t'])?;
            let logger = key.strip_suffix(".level")?;
            let below = LOGGER.strip_prefix(logger)?;
            let covers = logger.is_empty() || below.is_empty() || below.starts_with('.');
            let level = named(value.trim_matches(['=', ':', ' ', '\t']))?;
            covers.then_some((logger.len(), level))
        })
        .max_by_key(|(specificity, _)| *specificity)
        .map(|(_, level)| level)
}

fn named(name: &str) -> Option<LogLevel> {
    match name.to_ascii_uppercase().as_str() {
        "OFF" | "SEVERE" => Some(LogLevel::Error),
        "WARNING" => Some(LogLevel::Warn),
        "INFO" | "CONFIG" => Some(LogLevel::Info),
        "FINE" => Some(LogLevel::Debug),
        "FINER" | "FINEST" | "ALL" => Some(LogLevel::Trace),
        _ => None,
    }
}
