//! One GET, with its redirects. They are followed here, as each hop may need another proxy.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Response, StatusCode, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::proxy::{self, Proxies};

const MOST_REDIRECTS: usize = 10;

#[derive(Clone)]
pub struct Client {
    pub proxies: Proxies,
    /// Whether a redirect may lead from https to http.
    pub may_leave_https: bool,
    /// How long the other side may stay silent.
    pub patience: Duration,
}

/// Why an attempt failed. It never holds the URL, which may be secret.
#[derive(Debug)]
pub struct Setback {
    pub reason: String,
    /// Whether trying again can help.
    pub may_pass: bool,
}

impl Setback {
    pub fn passing(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            may_pass: true,
        }
    }

    fn lasting(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            may_pass: false,
        }
    }
}

impl From<ureq::Error> for Setback {
    fn from(error: ureq::Error) -> Self {
        use ureq::Error::{BadUri, Http, Io, Rustls, Tls};
        let tls = |error: &dyn std::fmt::Display| {
            Self::lasting(format!(
                "TLS failed: {error} (SSL_CERT_FILE names the authorities to trust)"
            ))
        };
        match error {
            BadUri(_) | Http(_) => Self::lasting("the URL is not valid"),
            Rustls(_) | Tls(_) => tls(&error),
            Io(error) if error.get_ref().is_some_and(|e| e.is::<rustls::Error>()) => tls(&error),
            Io(error) => Self::passing(error.to_string()),
            error => Self::passing(error.to_string()),
        }
    }
}

#[derive(Default)]
pub struct Answer {
    /// The body continues an earlier one.
    pub resumed: bool,
    pub total: Option<u64>,
    /// What tells this version of the file from the next.
    version: Option<String>,
}

pub struct Resume {
    offset: u64,
    total: u64,
    version: String,
}

impl Answer {
    /// Without a version, the halves might be of different files.
    pub fn resume_at(&self, offset: u64) -> Option<Resume> {
        Some(Resume {
            offset,
            total: self.total.filter(|total| (1..*total).contains(&offset))?,
            version: self.version.clone()?,
        })
    }
}

impl Client {
    pub fn get(
        &self,
        url: &str,
        resume: Option<&Resume>,
    ) -> Result<(Answer, impl Read + use<>), Setback> {
        let mut response = self.follow(url, resume)?;
        let resumed = resume.is_some_and(|resume| continues(&response, resume));
        if resume.is_some()
            && !resumed
            && let StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE =
                response.status()
        {
            response = self.follow(url, None)?;
        }
        let status = response.status();
        if status != StatusCode::OK && !resumed {
            return Err(Setback {
                reason: format!("the server answered {status}"),
                may_pass: status.is_server_error()
                    || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS]
                        .contains(&status),
            });
        }
        let answer = Answer {
            resumed,
            total: response.body().content_length(),
            version: version(&response).map(str::to_owned),
        };
        Ok((answer, response.into_body().into_reader()))
    }

    fn follow(&self, url: &str, resume: Option<&Resume>) -> Result<Response<Body>, Setback> {
        let mut uri = parse(url)?;
        for _ in 0..=MOST_REDIRECTS {
            let response = self.request(&uri, resume)?;
            let location = text(&response, header::LOCATION);
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok(response);
            };
            let next = parse(&resolve(&uri, location))?;
            if is_https(&uri) && !is_https(&next) && !self.may_leave_https {
                return Err(Setback::lasting(
                    "the server redirects from https to http, which is followed only with a `sha256`",
                ));
            }
            uri = next;
        }
        Err(Setback::lasting("the server redirects without end"))
    }

    fn request(&self, uri: &Uri, resume: Option<&Resume>) -> Result<Response<Body>, Setback> {
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(crypto)
            .build();
        let config = Agent::config_builder()
            .tls_config(tls)
            .user_agent(concat!("vmrunner/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(self.patience))
            .timeout_connect(Some(self.patience))
            .timeout_per_read(Some(self.patience))
            .timeout_per_write(Some(self.patience));
        let proxy = self.proxies.choose(uri).map_err(Setback::lasting)?;
        let mut request = match proxy.clone() {
            Some(proxy) if !is_https(uri) => proxy::forwarded_get(config, &proxy, uri),
            tunnel => config.proxy(tunnel).build().new_agent().get(uri),
        };
        if let Some(resume) = resume {
            request = request
                .header(header::RANGE, format!("bytes={}-", resume.offset))
                .header(header::IF_RANGE, &resume.version);
        }
        request.call().map_err(|error| {
            let mut setback = Setback::from(error);
            if let Some(proxy) = proxy {
                setback.reason += &format!(", through the proxy {}:{}", proxy.host(), proxy.port());
            }
            setback
        })
    }
}

fn parse(url: &str) -> Result<Uri, Setback> {
    url.replace(' ', "%20")
        .parse::<Uri>()
        .ok()
        .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
        .ok_or_else(|| Setback::lasting("the URL, or a redirect's, is not a valid http(s) URL"))
}

fn is_https(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https")
}

fn text(response: &Response<Body>, name: header::HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

fn version(response: &Response<Body>) -> Option<&str> {
    text(response, header::ETAG)
        .filter(|tag| !tag.starts_with("W/"))
        .or_else(|| text(response, header::LAST_MODIFIED))
}

/// Some servers honour `Range` and ignore `If-Range`, so the version is compared here too.
fn continues(response: &Response<Body>, resume: &Resume) -> bool {
    let Resume { offset, total, .. } = resume;
    let rest = format!("bytes {offset}-{}/{total}", total - 1);
    response.status() == StatusCode::PARTIAL_CONTENT
        && text(response, header::CONTENT_RANGE) == Some(&rest)
        && version(response).is_none_or(|version| version == resume.version)
}

/// Credentials in `base` carry over only where `location` names no host.
fn resolve(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let authority = base.authority().map_or("", |authority| authority.as_str());
    let (path, query) = location.split_at(location.find(['?', '#']).unwrap_or(location.len()));
    if path
        .split('/')
        .next()
        .is_some_and(|first| first.contains(':'))
    {
        return location.to_owned();
    }
    if path.starts_with("//") {
        return format!("{scheme}:{location}");
    }
    if path.is_empty() {
        return format!("{scheme}://{authority}{}{query}", base.path());
    }
    let mut segments = Vec::new();
    if !path.starts_with('/') {
        segments.extend(base.path().split('/').skip(1));
        segments.pop();
    }
    for segment in path.strip_prefix('/').unwrap_or(path).split('/') {
        match segment {
            "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    format!("{scheme}://{authority}/{}{query}", segments.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_relative_to_the_request() {
        let base = Uri::from_static("https://me:pw@a.test/x/y/z?old");
        for (location, wanted) in [
            ("http://b.test/i", "http://b.test/i"),
            ("//b.test/i", "https://b.test/i"),
            (
                "/i?u=http://c/../d",
                "https://me:pw@a.test/i?u=http://c/../d",
            ),
            ("i", "https://me:pw@a.test/x/y/i"),
            ("./../i", "https://me:pw@a.test/x/i"),
            ("../../../i", "https://me:pw@a.test/i"),
            ("?new", "https://me:pw@a.test/x/y/z?new"),
        ] {
            assert_eq!(resolve(&base, location), wanted);
        }
    }
}
