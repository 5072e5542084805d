//! Who gets the screen.
//!
//! The printed URL works once, as others may see it in a terminal or a list of processes. It leads
//! to a secret path. A cookie would not do, as browsers show those to every port of a host.

use std::path::{Component, Path};

use sha2::{Digest, Sha256};

const FOREIGN: &str = "This console answers only its own page, on localhost.";
const UNKNOWN: &str = "This link is wrong or has been used. Run `vmrunner view` again.";

pub struct Visit<'a> {
    pub host: &'a str,
    pub origin: Option<&'a str>,
    pub path: &'a str,
    pub query: &'a str,
}

#[derive(Debug, PartialEq)]
pub enum Route<'a> {
    Redirect(String),
    /// Below noVNC's folder.
    File(&'a Path),
    Screen,
    Refuse(&'static str),
}

pub struct Gate {
    token: Option<String>,
    session: String,
}

impl Gate {
    pub fn new(token: String, session: String) -> Self {
        let token = Some(token);
        Self { token, session }
    }

    pub fn route<'a>(&mut self, visit: &Visit<'a>) -> Route<'a> {
        let is_own = |origin: &str| origin.strip_prefix("http://") == Some(visit.host);
        if !is_loopback(visit.host) || !visit.origin.is_none_or(is_own) {
            return Route::Refuse(FOREIGN);
        }
        let session = &self.session;
        let offered = visit.query.strip_prefix("token=").unwrap_or_default();
        if self.token.take_if(|it| is_same(it, offered)).is_some() {
            return Route::Redirect(format!(
                "/{session}/vnc.html?autoconnect=1&reconnect=1&resize=scale&path={session}/screen"
            ));
        }
        let below = visit.path.trim_start_matches('/').split_once('/');
        let Some((_, path)) = below.filter(|(first, _)| is_same(first, session)) else {
            return Route::Refuse(UNKNOWN);
        };
        let path = Path::new(path);
        // noVNC 1.6 takes the screen's path as relative to the page.
        if path.ends_with("screen") {
            return visit
                .origin
                .map_or(Route::Refuse(FOREIGN), |_| Route::Screen);
        }
        match (path.components()).all(|it| matches!(it, Component::Normal(_))) {
            true => Route::File(path),
            false => Route::Refuse(UNKNOWN),
        }
    }
}

/// Any other name could be a site's own, pointed at this host. A forward may change the port.
fn is_loopback(host: &str) -> bool {
    let with_port = host.rsplit_once(':').filter(|_| !host.ends_with(']'));
    ["localhost", "127.0.0.1", "[::1]"].contains(&with_port.map_or(host, |(name, _)| name))
}

/// Its time tells nothing of the secret.
fn is_same(a: &str, b: &str) -> bool {
    Sha256::digest(a) == Sha256::digest(b)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "localhost:8000";
    const OWN: Option<&str> = Some("http://localhost:8000");

    fn visit<'a>(host: &'a str, origin: Option<&'a str>, target: &'a str) -> Visit<'a> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        Visit {
            host,
            origin,
            path,
            query,
        }
    }

    #[test]
    fn the_token_works_once_and_only_its_own_page_gets_the_screen() {
        let mut gate = Gate::new("T".into(), "S".into());
        for (host, origin, target) in [
            (HOST, None, "/"),
            (HOST, None, "/?token="),
            (HOST, None, "/?token=S"),
            (HOST, None, "/T/vnc.html"),
            (HOST, OWN, "/screen"),
            (HOST, None, "/S/screen"),
            (HOST, None, "/S/../passwd"),
            (HOST, None, "/S//etc/passwd"),
            (HOST, Some("http://localhost:8001"), "/S/screen"),
            (HOST, Some("null"), "/?token=T"),
            ("site.example:8000", None, "/?token=T"),
            ("site.example", Some("http://site.example"), "/S/screen"),
        ] {
            let route = gate.route(&visit(host, origin, target));
            assert!(matches!(route, Route::Refuse(_)), "{host} {target}");
        }
        let first = visit("[::1]", None, "/?token=T");
        assert!(matches!(gate.route(&first), Route::Redirect(to) if to.starts_with("/S/")));
        assert_eq!(gate.route(&first), Route::Refuse(UNKNOWN));
        let file = gate.route(&visit(HOST, None, "/S/app/ui.js"));
        assert_eq!(file, Route::File("app/ui.js".as_ref()));
        assert_eq!(gate.route(&visit(HOST, OWN, "/S/screen")), Route::Screen);
    }
}
