//! Whether QEMU's bridge helper will give a tap. Asking it would put one on the bridge.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::libc::S_ISUID;
use nix::unistd::{AccessFlags, access, geteuid};
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set, no_new_privs};

use super::look::Look;
use super::tap::{HELPER_RULES, TapMaker};
use crate::spec::Link;

/// Ends a circle of `include` lines.
const DEEPEST_INCLUDE: u8 = 4;

pub fn check(look: &mut Look, maker: Option<TapMaker>) {
    let Some(TapMaker::Helper(helper)) = maker else {
        return;
    };
    if let Some(remedy) = lacking_right(helper) {
        let text = format!("{} cannot make a tap; {remedy}", helper.display());
        look.findings.fail("tun", text);
    }
    // The helper may read rules that we may not.
    let read = |path: &str| fs::read_to_string(path).ok();
    let Some(rules) = rules(HELPER_RULES, &read, DEEPEST_INCLUDE) else {
        return;
    };
    for nic in &look.spec.networks {
        if let Link::Tap { bridge, .. } = &nic.link
            && !allows(&rules, bridge)
        {
            let text = format!(
                "qemu-bridge-helper refuses bridge `{bridge}` ({}); {HELPER_RULES} must have \
                 `allow {bridge}`, and no `deny` for it",
                nic.field
            );
            look.findings.fail("bridge", text);
        }
    }
}

fn lacking_right(helper: &Path) -> Option<&'static str> {
    let is_setuid = fs::metadata(helper).is_ok_and(|it| it.uid() == 0 && it.mode() & S_ISUID != 0);
    let has_capabilities =
        rustix::fs::getxattr(helper, "security.capability", &mut [0; 64]).is_ok();
    if access(helper, AccessFlags::X_OK).is_err() {
        Some("let this user run it, as a rule by its group")
    } else if capability_is_in_bounding_set(CapabilitySet::NET_ADMIN) == Ok(false) {
        Some("give the container or the systemd unit CAP_NET_ADMIN, or use a `user` network")
    } else if geteuid().is_root() {
        None
    } else if !is_setuid && !has_capabilities {
        Some("it must be setuid root")
    } else if no_new_privs() == Ok(true) {
        Some("let it gain rights (allowPrivilegeEscalation in a pod, NoNewPrivileges=no in a unit)")
    } else {
        None
    }
}

/// Whether each rule allows, and its bridge. `None` where they are not all known.
fn rules(
    path: &str,
    read: &impl Fn(&str) -> Option<String>,
    depth: u8,
) -> Option<Vec<(bool, String)>> {
    let mut all = Vec::new();
    for line in read(path)?.lines().map(str::trim) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        match line.split_once([' ', '\t'])? {
            ("include", file) => all.extend(rules(file.trim(), read, depth.checked_sub(1)?)?),
            (verb @ ("allow" | "deny"), bridge) => {
                all.push((verb == "allow", bridge.trim().into()))
            }
            _ => return None,
        }
    }
    Some(all)
}

fn allows(rules: &[(bool, String)], bridge: &str) -> bool {
    let has = |wanted: bool| {
        let mut rules = rules.iter();
        rules.any(|(allows, name)| *allows == wanted && (name == bridge || name == "all"))
    };
    has(true) && !has(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_wins_and_rules_that_are_unknown_decide_nothing() {
        for (text, verdict) in [
            ("", Some(false)),
            ("# allow br0\nallow br1", Some(false)),
            (" allow\t br0 \n", Some(true)),
            ("deny br0\nallow all", Some(false)),
            ("include other", Some(true)),
            ("include closed", None),
            ("include main", None),
        ] {
            let read = |path: &str| match path {
                "main" => Some(text.to_owned()),
                "other" => Some("allow all".to_owned()),
                _ => None,
            };
            let rules = rules("main", &read, DEEPEST_INCLUDE);
            assert_eq!(rules.map(|it| allows(&it, "br0")), verdict, "{text}");
        }
    }
}
