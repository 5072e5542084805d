//! The proxy variables, read as curl reads them.
//!
//! ureq's own reading takes one proxy for both schemes, and knows neither subdomains nor networks
//! in `no_proxy`.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::config::ConfigBuilder;
use ureq::http::{Uri, header};
use ureq::typestate::{AgentScope, WithoutBody};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, DefaultConnector, NextTimeout, Transport,
};
use ureq::{Agent, Proxy, ProxyProtocol, RequestBuilder};

#[derive(Clone, Default)]
pub struct Proxies {
    http: Option<String>,
    https: Option<String>,
    exempt: String,
}

impl Proxies {
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let either_case = |name: &str| {
            [name, &name.to_uppercase()]
                .into_iter()
                .find_map(|name| variable(name).filter(|value| !value.is_empty()))
        };
        Self {
            http: either_case("http_proxy").or_else(|| either_case("all_proxy")),
            https: either_case("https_proxy").or_else(|| either_case("all_proxy")),
            exempt: either_case("no_proxy").unwrap_or_default().to_lowercase(),
        }
    }

    /// A proxy that cannot be used is an error, never a reason to go direct.
    pub fn choose(&self, uri: &Uri) -> Result<Option<Proxy>, String> {
        let (scheme, setting) = match uri.scheme_str() {
            Some("https") => ("https", &self.https),
            _ => ("http", &self.http),
        };
        let host = uri.host().unwrap_or_default().to_lowercase();
        let mut exempt = self.exempt.split([',', ' ']);
        let Some(setting) = setting else {
            return Ok(None);
        };
        if exempt.any(|entry| covers(entry, host.trim_matches(['[', ']']))) {
            return Ok(None);
        }
        Proxy::new(setting)
            .ok()
            .filter(|proxy| matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https))
            .map(Some)
            .ok_or_else(|| format!("{scheme}_proxy or all_proxy is not the URL of an HTTP proxy"))
    }
}

fn covers(entry: &str, host: &str) -> bool {
    if entry == "*" {
        return true;
    }
    if let Ok(address) = host.parse() {
        return network_holds(entry, address).unwrap_or(false);
    }
    let domain = entry.trim_start_matches(['*', '.']);
    !domain.is_empty() && (host == domain || host.ends_with(&format!(".{domain}")))
}

fn network_holds(network: &str, address: IpAddr) -> Option<bool> {
    let (base, prefix) = match network.split_once('/') {
        Some((base, prefix)) => (base, prefix.parse().ok()?),
        None => (network, u32::MAX),
    };
    let (equal_bits, width) = match (base.trim_matches(['[', ']']).parse().ok()?, address) {
        (IpAddr::V4(a), IpAddr::V4(b)) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 32),
        (IpAddr::V6(a), IpAddr::V6(b)) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 128),
        _ => return None,
    };
    Some(equal_bits >= prefix.min(width))
}

/// Asks the proxy itself for a plain http URL. ureq would open a tunnel, which proxies commonly
/// allow to port 443 only.
pub fn forwarded_get(
    config: ConfigBuilder<AgentScope>,
    proxy: &Proxy,
    uri: &Uri,
) -> RequestBuilder<WithoutBody> {
    let basic = |credentials: &str| format!("Basic {}", BASE64_STANDARD.encode(credentials));
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    let (credentials, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    let connector = DefaultConnector::new().chain(Origin(format!("http://{host}")));
    let config = config.proxy(None).build();
    let agent = Agent::with_parts(config, connector, DefaultResolver::default());
    let scheme = proxy.uri().scheme_str().unwrap_or("http");
    let path = uri.path_and_query().map_or("/", |path| path.as_str());
    let mut request = agent
        .get(format!(
            "{scheme}://{}:{}{path}",
            proxy.host(),
            proxy.port()
        ))
        .header(header::HOST, host);
    if !credentials.is_empty() {
        request = request.header(header::AUTHORIZATION, basic(credentials));
    }
    if let Some(user) = proxy.username() {
        let credentials = format!("{user}:{}", proxy.password().unwrap_or_default());
        request = request.header(header::PROXY_AUTHORIZATION, basic(&credentials));
    }
    request
}

/// Turns a connection's `GET /path` into `GET http://host/path`.
#[derive(Debug)]
struct Origin(String);

#[derive(Debug)]
struct Forwarded<T> {
    origin: String,
    inner: T,
}

impl<T: Transport> Connector<T> for Origin {
    type Out = Forwarded<T>;

    fn connect(
        &self,
        _: &ConnectionDetails,
        chained: Option<T>,
    ) -> Result<Option<Self::Out>, ureq::Error> {
        let origin = self.0.clone();
        Ok(chained.map(|inner| Forwarded { origin, inner }))
    }
}

impl<T: Transport> Transport for Forwarded<T> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        const METHOD: usize = "GET ".len();
        let origin = std::mem::take(&mut self.origin);
        let amount = amount + origin.len();
        if !origin.is_empty() {
            let Some(rest) = self.inner.buffers().output().get_mut(METHOD..amount) else {
                return Err(ureq::Error::BadUri("too long".to_owned()));
            };
            rest.rotate_right(origin.len());
            rest[..origin.len()].copy_from_slice(origin.as_bytes());
        }
        self.inner.transmit_output(amount, timeout)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.inner.await_input(timeout)
    }

    fn is_open(&mut self) -> bool {
        self.inner.is_open()
    }

    fn is_tls(&self) -> bool {
        self.inner.is_tls()
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn proxies(variables: &[(&str, &str)]) -> Proxies {
        Proxies::from_variables(|wanted| {
            let found = variables.iter().find(|(name, _)| *name == wanted);
            found.map(|(_, value)| (*value).to_owned())
        })
    }

    fn chosen(variables: &[(&str, &str)], url: &str) -> Option<String> {
        let proxy = proxies(variables).choose(&url.parse().unwrap()).unwrap();
        proxy.map(|proxy| proxy.host().to_owned())
    }

    #[test]
    fn each_scheme_has_its_variable() {
        let secure = [("HTTPS_PROXY", "http://secure.test:3128")];
        assert_eq!(chosen(&secure, "https://a.test").unwrap(), "secure.test");
        assert_eq!(chosen(&secure, "http://a.test"), None);
        let both = [("all_proxy", "all.test:1"), ("http_proxy", "plain.test:1")];
        assert_eq!(chosen(&both, "https://a.test").unwrap(), "all.test");
        assert_eq!(chosen(&both, "http://a.test").unwrap(), "plain.test");
    }

    #[test]
    fn no_proxy_knows_subdomains_and_networks() {
        let variables = [
            ("http_proxy", "proxy.test:1"),
            ("NO_PROXY", "a.test, .B.test,192.0.2.0/25,::1,"),
        ];
        for (host, direct) in [
            ("a.test", true),
            ("x.A.test:8080", true),
            ("xa.test", false),
            ("x.b.test", true),
            ("192.0.2.127", true),
            ("192.0.2.128", false),
            ("[::1]", true),
            ("[::2]", false),
        ] {
            let proxy = chosen(&variables, &format!("http://{host}/"));
            assert_eq!(proxy.is_none(), direct, "{host}");
        }
    }

    #[test]
    fn a_socks_proxy_is_not_passed_over() {
        let proxies = proxies(&[("all_proxy", "socks5://proxy.test")]);
        assert!(proxies.choose(&Uri::from_static("http://a.test")).is_err());
    }
}
