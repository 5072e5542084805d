//! One request, through the proxy that the environment names.

use std::error::Error;
use std::io;
use std::time::Duration;

use hyper_util::client::proxy::matcher::Matcher;
use reqwest::header::HeaderMap;
use reqwest::redirect::Policy;
use reqwest::{Method, Proxy, Response, Url};

const MOST_REDIRECTS: usize = 10;
const BAD_URL: &str = "the URL, or a redirect's, is not a valid http(s) URL";

/// Why an attempt failed. It never holds the URL, which may be secret.
#[derive(Debug, thiserror::Error)]
pub enum Setback {
    /// Trying again can help.
    #[error("{0}")]
    Passing(String),
    /// The server has said when to try again.
    #[error("{0}, and asks for a pause of {1:?}")]
    Busy(String, Duration),
    #[error("{0}")]
    Lasting(String),
}

/// A redirect to another host, which gets a request of its own. If reqwest followed it, that host
/// would get the first one's credentials by redirecting to itself, and a proxy would lose its own.
#[derive(Debug, thiserror::Error)]
#[error("the server redirects without end")]
struct Elsewhere {
    url: Url,
    redirects: usize,
}

pub struct Client<'a> {
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    /// Whether a redirect may lead from https to http.
    pub may_leave_https: bool,
    /// How long the other side may stay silent.
    pub patience: Duration,
}

impl Client<'_> {
    pub async fn get(&self, url: &str, headers: HeaderMap) -> Result<Response, Setback> {
        self.send(Method::GET, url, headers).await
    }

    pub async fn send(
        &self,
        method: Method,
        url: &str,
        headers: HeaderMap,
    ) -> Result<Response, Setback> {
        let lasting = |reason: &str| Setback::Lasting(reason.to_owned());
        let (mut url, mut redirects) = (with_literal_credentials(url), 0);
        loop {
            let target = http_url(&url).ok_or_else(|| lasting(BAD_URL))?;
            let proxy = self.proxy_for(&target)?;
            let client = self.client_for(&target, proxy.as_ref(), redirects);
            let client = client.map_err(|error| tls_failed(&reason(error)))?;
            let request = client.request(method.clone(), url);
            let error = match request.headers(headers.clone()).send().await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            let Some(next) = causes(&error).find_map(|it| it.downcast_ref::<Elsewhere>()) else {
                return Err(setback(error, proxy));
            };
            if next.redirects > MOST_REDIRECTS {
                return Err(lasting(&next.to_string()));
            }
            if is_https(&target) && !is_https(&next.url) && !self.may_leave_https {
                return Err(lasting(
                    "the server redirects from https to http, which is followed only with a checksum",
                ));
            }
            (url, redirects) = (next.url.to_string(), next.redirects);
        }
    }

    fn client_for(
        &self,
        url: &Url,
        proxy: Option<&Url>,
        earlier_redirects: usize,
    ) -> reqwest::Result<reqwest::Client> {
        // Fails only if it is installed already.
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let origin = url.origin();
        let policy = Policy::custom(move |attempt| {
            let url = attempt.url().clone();
            let redirects = earlier_redirects + attempt.previous().len();
            if url.origin() == origin && url.username().is_empty() && redirects <= MOST_REDIRECTS {
                return attempt.follow();
            }
            attempt.error(Elsewhere { url, redirects })
        });
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("vmrunner/", env!("CARGO_PKG_VERSION")))
            .redirect(policy)
            .referer(false)
            .read_timeout(self.patience)
            .no_proxy();
        if let Some(proxy) = proxy {
            builder = builder.proxy(Proxy::all(proxy.clone())?);
        }
        // Plain http must work on a host that has no authorities.
        if !is_https(url) && !proxy.is_some_and(is_https) {
            builder = builder.tls_certs_only([]);
        }
        builder.build()
    }

    /// reqwest alone would prefer upper case, even if empty, and go past a proxy that it cannot use.
    pub fn proxy_for(&self, url: &Url) -> Result<Option<Url>, Setback> {
        let either_case = |name: &str| {
            let values = [name, &name.to_uppercase()].map(self.variable);
            values.into_iter().flatten().find(|value| !value.is_empty())
        };
        let name = format!("{}_proxy", url.scheme());
        let setting = either_case(&name).or_else(|| either_case("all_proxy"));
        let no_proxy = either_case("no_proxy").unwrap_or_default();
        let Some(setting) = setting.filter(|_| !is_exempt(url, &no_proxy)) else {
            return Ok(None);
        };
        let scheme = if setting.contains("://") {
            ""
        } else {
            "http://"
        };
        http_url(&with_literal_credentials(&format!("{scheme}{setting}")))
            .map(Some)
            .ok_or_else(|| {
                Setback::Lasting(format!(
                    "{name} or all_proxy is not the URL of an HTTP proxy"
                ))
            })
    }
}

fn is_exempt(url: &Url, no_proxy: &str) -> bool {
    // The matcher knows neither spaces, brackets nor `*.domain`, and its `*` covers no address.
    let entries = no_proxy.split([',', ' ']).map(|entry| match entry {
        "*" => "*,0.0.0.0/0,::/0",
        _ => entry.trim_start_matches(['*', '.']),
    });
    let list = Vec::from_iter(entries).join(",").replace(['[', ']'], "");
    let matcher = Matcher::builder().all("any-proxy").no(list).build();
    let uri = url.as_str().parse();
    uri.is_ok_and(|uri| matcher.intercept(&uri).is_none())
}

/// A `%` in a password stands for itself, where reqwest would take it for an escape.
fn with_literal_credentials(url: &str) -> String {
    let start = url.find("://").map_or(0, |at| at + "://".len());
    let authority = url[start..]
        .split(['/', '?', '#'])
        .next()
        .unwrap_or_default();
    let (credentials, rest) = url.split_at(start + authority.rfind('@').unwrap_or(0));
    credentials.replace('%', "%25") + rest
}

fn http_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https"))
}

fn is_https(url: &Url) -> bool {
    url.scheme() == "https"
}

fn setback(error: reqwest::Error, proxy: Option<Url>) -> Setback {
    let route = proxy.map_or_else(String::new, |proxy| {
        let without_credentials = proxy.origin().ascii_serialization();
        format!(", through the proxy {without_credentials}")
    });
    if error.is_builder() {
        Setback::Lasting(BAD_URL.to_owned())
    } else if causes(&error).any(|cause| cause.is::<rustls::Error>()) {
        tls_failed(&(reason(error) + &route))
    } else {
        Setback::Passing(reason(error) + &route)
    }
}

fn tls_failed(reason: &str) -> Setback {
    Setback::Lasting(format!(
        "TLS failed: {reason} (SSL_CERT_FILE names the authorities to trust)"
    ))
}

/// The deepest cause, as the others only say that a request failed.
pub fn reason(error: reqwest::Error) -> String {
    let error = error.without_url();
    causes(&error).last().unwrap_or(&error).to_string()
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| {
        match error.downcast_ref::<io::Error>() {
            // Its `source` skips the error that it wraps.
            Some(error) => error.get_ref().map(|inner| inner as _),
            None => error.source(),
        }
    })
}
