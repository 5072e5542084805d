//! Kubernetes quantities (`1G`, `1.5Gi`, `129e6`) and the manager's spellings (`8 GiB`).

use std::fmt;

use serde::{Deserialize, Serialize};

use super::quote::quote;

/// For editors. It refuses what is surely wrong, such as `512m` and `2048`.
pub const PATTERN: &str = r"^\s*\+?([0-9.]+\s*([KkMmGgTtPpEe]([Ii][Bb]?|[Bb])|[KkMGgTtPpEe]|[Ee][-+]?[0-9]+)|[0-9][0-9,.]{4,}\s*[Bb]?)\s*$";

/// An amount of memory or disk space. Displays as a Kubernetes quantity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("Ti", 40), ("Gi", 30), ("Mi", 20), ("Ki", 10)];
        match units
            .iter()
            .find(|(_, shift)| self.0 != 0 && self.0.trailing_zeros() >= *shift)
        {
            Some((unit, shift)) => write!(f, "{}{unit}", self.0 >> shift),
            None => write!(f, "{}", self.0),
        }
    }
}

impl Bytes {
    pub const MIB: u64 = 1 << 20;
    /// No firmware runs in less; a smaller number is a forgotten unit.
    const RAM: (Self, Self) = (Self(16 << 20), Self(16 << 40));
    pub(super) const DISK: (Self, Self) = (Self(64 << 10), Self(1 << 50));

    pub fn parse_ram(text: &str) -> Result<Self, String> {
        Self::parse_within(text, Self::RAM)
    }

    /// Rounded up to whole sectors.
    pub(super) fn parse_disk_size(text: &str) -> Result<Self, String> {
        Self::parse_within(text, Self::DISK).map(|size| Self(size.0.next_multiple_of(512)))
    }

    fn parse_within(text: &str, (least, most): (Self, Self)) -> Result<Self, String> {
        let text = text.trim();
        let bytes = Self::parse(text)?;
        let shown = quote(text);
        if bytes > most {
            return Err(format!("{shown} is too much: the limit is {most}"));
        }
        match text.parse::<f64>() {
            _ if bytes >= least => Ok(bytes),
            Ok(number) if number > 0.0 => {
                let unit = if number < 128.0 { "Gi" } else { "Mi" };
                let meant = quote(&format!("{text}{unit}"));
                Err(format!("{shown} is in bytes; did you mean {meant}?"))
            }
            _ => Err(format!("{shown} is too little: the least is {least}")),
        }
    }

    /// A fraction of a byte is rounded up, as Kubernetes does.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let shown = quote(text);
        let malformed = || format!("{shown} is not a quantity such as `512Mi`, `4Gi` or `1G`");
        let unsigned = text.strip_prefix('+').unwrap_or(text);
        let end = unsigned.find(|c: char| !(c.is_ascii_digit() || c == '.' || c == ','));
        let (number, unit) = unsigned.split_at(end.unwrap_or(unsigned.len()));
        let unit = unit.trim_start();
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if number.contains(',') && !(is_grouped(whole) && matches!(unit, "" | "B")) {
            return Err(format!(
                "{shown} holds a comma; write a fraction as `1.5Gi`"
            ));
        }
        let fraction = fraction.trim_end_matches('0');
        let digits = format!("0{}{fraction}", whole.replace(',', ""));
        let has_digit = number.contains(|c: char| c.is_ascii_digit());
        let mantissa = digits.parse::<u128>().ok().filter(|_| has_digit);
        let mantissa = mantissa.ok_or_else(malformed)?;
        if unit == "m" {
            let meant = quote(&format!("{number}Mi"));
            return Err(format!(
                "{shown} is in thousandths of a byte; did you mean {meant}?"
            ));
        }
        let (factor, exponent) = scale(unit).ok_or_else(malformed)?;
        let exponent = i64::from(exponent) - i64::try_from(fraction.len()).unwrap_or(0);
        multiply(mantissa, factor, exponent)
            .map(Self)
            .ok_or_else(|| format!("{shown} is out of range"))
    }
}

/// `1,181,116,006`: the manager's template engine writes an odd count of bytes so.
fn is_grouped(whole: &str) -> bool {
    whole.split_once(',').is_some_and(|(first, rest)| {
        (1..=3).contains(&first.len()) && rest.split(',').all(|group| group.len() == 3)
    })
}

/// A factor and a power of ten.
fn scale(unit: &str) -> Option<(u128, i16)> {
    let unit = unit.to_ascii_lowercase();
    if let Some(exponent) = unit.strip_prefix('e').and_then(|rest| rest.parse().ok()) {
        return Some((1, exponent));
    }
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    if unit.is_empty() {
        return Some((1, 0));
    }
    let (base, prefix) = match unit.strip_suffix('i') {
        Some(prefix) => (1024_u128, prefix),
        None => (1000, unit),
    };
    let mut prefixes = ["k", "m", "g", "t", "p", "e"].into_iter().zip(1..);
    let (_, power) = prefixes.find(|(known, _)| *known == prefix)?;
    Some((base.pow(power), 0))
}

fn multiply(mantissa: u128, factor: u128, exponent: i64) -> Option<u64> {
    let scaled = mantissa.checked_mul(factor)?;
    let power = 10_u128.checked_pow(exponent.unsigned_abs().try_into().ok()?)?;
    let bytes = match exponent {
        0.. => scaled.checked_mul(power)?,
        _ => scaled.div_ceil(power),
    };
    bytes.try_into().ok()
}
