//! How long a server asks to be left alone.

use std::time::{Duration, SystemTime};

use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};

/// A date counts from the server's own clock, as this host's may be wrong.
pub fn pause(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let asked = text(RETRY_AFTER).filter(|text| !text.is_empty())?;
    if asked.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(Duration::from_secs(asked.parse().unwrap_or(u64::MAX)));
    }
    let pause = date(RETRY_AFTER)?
        .duration_since(date(DATE).unwrap_or(now))
        .ok()?;
    Some(Duration::from_secs(
        pause.as_secs() + u64::from(pause.subsec_nanos() > 0),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_seconds_or_a_date() {
        let at = |second: u8| format!("Thu, 01 Jan 1970 00:00:{second:02} GMT");
        for (asked, date, seconds) in [
            ("7".to_owned(), None, Some(7)),
            ("9".repeat(30), None, Some(u64::MAX)),
            (at(30), None, Some(20)),
            (at(30), Some(at(27)), Some(3)),
            (at(5), None, None),
            ("-1".to_owned(), None, None),
            (String::new(), None, None),
        ] {
            let mut headers = HeaderMap::from_iter([(RETRY_AFTER, asked.parse().unwrap())]);
            headers.extend(date.map(|date| (DATE, date.parse().unwrap())));
            let now = SystemTime::UNIX_EPOCH + Duration::from_millis(10_500);
            assert_eq!(
                pause(&headers, now),
                seconds.map(Duration::from_secs),
                "{asked}"
            );
        }
    }
}
