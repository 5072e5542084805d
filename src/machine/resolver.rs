//! The host's search domains, and how much of them QEMU's DHCP server can pass on.

use std::net::{IpAddr, Ipv4Addr};

/// One DHCP option. Not every client joins several.
const LONGEST_LIST: usize = 255;
/// What libslirp's answer has left for the list and the domain name, less their headers.
const ROOM: usize = 268;
const SYSTEMD_STUB: &str = "127.0.0.53";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ResolvConf {
    /// `None` without a line for them.
    pub domains: Option<Vec<String>>,
    servers: Vec<String>,
}

impl ResolvConf {
    /// As glibc reads it: the last `search` or `domain` line wins.
    pub fn parse(text: &str) -> Self {
        let mut conf = Self::default();
        for line in text.lines().filter(|line| !line.starts_with([' ', '\t'])) {
            let words = line.split_whitespace();
            let mut words = words.take_while(|word| !word.starts_with(['#', ';']));
            let (keyword, values) = (words.next(), Vec::from_iter(words));
            let values = match (keyword, values.first()) {
                (Some("search"), Some(_)) => &values[..],
                (Some("domain"), Some(_)) => &values[..1],
                (Some("nameserver"), Some(server)) => {
                    conf.servers.push((*server).to_owned());
                    continue;
                }
                _ => continue,
            };
            let domains = values.iter().map(|it| it.strip_suffix('.').unwrap_or(it));
            let domains = domains.filter(|domain| !domain.is_empty());
            conf.domains = Some(domains.map(str::to_ascii_lowercase).collect());
        }
        conf
    }

    pub fn asks_systemd(&self) -> bool {
        self.servers.iter().any(|server| server == SYSTEMD_STUB)
    }

    pub fn has_only_loopback_servers(&self) -> bool {
        let is_loopback = |it: &String| it.parse::<IpAddr>().is_ok_and(|it| it.is_loopback());
        !self.servers.is_empty() && self.servers.iter().all(is_loopback)
    }

    /// QEMU passes a query on in the family that it came in.
    pub fn has_only_ipv6_servers(&self) -> bool {
        let is_ipv4 = |server: &String| server.parse::<Ipv4Addr>().is_ok();
        !self.servers.is_empty() && !self.servers.iter().any(is_ipv4)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Search {
    pub domains: Vec<String>,
}

impl Search {
    /// Also returns those that are left out. With one of them, the guest would get no list at all.
    pub fn fitting(domains: Vec<String>) -> (Self, Vec<String>) {
        let (mut search, mut left_out) = (Self::default(), Vec::new());
        for domain in domains {
            if search.domains.contains(&domain) {
                continue;
            }
            if is_domain(&domain) && search.bytes() + domain.len() + 2 <= LONGEST_LIST {
                search.domains.push(domain);
            } else {
                left_out.push(domain);
            }
        }
        (search, left_out)
    }

    /// For the clients that know no list, such as older Windows.
    pub fn domain_name(&self) -> Option<&String> {
        let first = self.domains.first();
        first.filter(|name| self.bytes() + name.len() <= ROOM)
    }

    fn bytes(&self) -> usize {
        self.domains.iter().map(|domain| domain.len() + 2).sum()
    }
}

fn is_domain(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let is_label = |label: &str| (1..=63).contains(&label.len()) && label.chars().all(is_plain);
    text.split('.').all(is_label)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_line_with_domains_counts() {
        for (text, domains) in [
            ("nameserver 192.0.2.1\n# search a\n search b", None),
            ("search a.test B.test.\r\n", Some("a.test b.test")),
            ("search a b\ndomain c d\nsearch\n", Some("c")),
            ("domain c\nsearch\ta b # by DHCP", Some("a b")),
            ("search a\nsearch .", Some("")),
        ] {
            let found = ResolvConf::parse(text).domains.map(|it| it.join(" "));
            assert_eq!(found.as_deref(), domains, "{text}");
        }
    }

    #[test]
    fn a_domain_that_dhcp_cannot_carry_costs_only_itself() {
        let long = |letter: &str| format!("{0}.{0}", letter.repeat(60));
        let bad = [
            "a..b",
            "a,restrict=off",
            "ü.test",
            &"x".repeat(64),
            &long("c"),
        ];
        let good = [&long("a"), &long("b"), "z.test"];
        let all = good[..2].iter().chain(&bad).chain(&good);
        let (search, left_out) = Search::fitting(all.map(|it| (*it).to_owned()).collect());
        assert_eq!(search.domains, good);
        assert_eq!(left_out, bad);
        assert_eq!(search.domain_name(), None);
    }
}
