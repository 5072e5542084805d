//! Where this user's cache is, if there is to be one.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub const VARIABLE: &str = "VMRUNNER_CACHE_DIR";

pub struct Surroundings<'a> {
    pub variable: &'a dyn Fn(&str) -> Option<OsString>,
    pub is_root: bool,
    /// Whether a folder is this user's, or would be made in one that is.
    pub is_own: &'a dyn Fn(&Path) -> bool,
}

impl Surroundings<'_> {
    pub fn cache(&self) -> Option<PathBuf> {
        let set = |name| (self.variable)(name).filter(|value| !value.is_empty());
        if let Some(chosen) = set(VARIABLE) {
            return (chosen != "off").then(|| chosen.into());
        }
        // `sudo` may leave another user's variables in place.
        let own = |path: PathBuf| Some(path).filter(|it| it.is_absolute() && (self.is_own)(it));
        let base = match set("XDG_CACHE_HOME").and_then(|path| own(path.into())) {
            Some(base) => base,
            // It would count against the pod's storage, and go with the pod.
            None if set("KUBERNETES_SERVICE_HOST").is_some() => return None,
            None if self.is_root => "/var/cache".into(),
            None => own(PathBuf::from(set("HOME")?).join(".cache"))?,
        };
        Some(base.join("vmrunner"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_place_follows_the_user_and_a_pod_has_none_unless_it_asks() {
        let pod = "KUBERNETES_SERVICE_HOST=k";
        for (variables, is_root, wanted) in [
            ("HOME=/own", false, Some("/own/.cache/vmrunner")),
            (
                "HOME=/own XDG_CACHE_HOME=/own/c",
                false,
                Some("/own/c/vmrunner"),
            ),
            (
                "HOME=/own XDG_CACHE_HOME=own",
                false,
                Some("/own/.cache/vmrunner"),
            ),
            (
                "HOME=/own VMRUNNER_CACHE_DIR=",
                false,
                Some("/own/.cache/vmrunner"),
            ),
            ("HOME=/own VMRUNNER_CACHE_DIR=off", false, None),
            ("HOME=/", false, None),
            ("", false, None),
            ("HOME=/own", true, Some("/var/cache/vmrunner")),
            ("XDG_CACHE_HOME=/other", true, Some("/var/cache/vmrunner")),
            ("XDG_CACHE_HOME=/own", true, Some("/own/vmrunner")),
            (pod, true, None),
            (&format!("{pod} HOME=/own"), false, None),
            (
                &format!("{pod} XDG_CACHE_HOME=/own"),
                false,
                Some("/own/vmrunner"),
            ),
            (&format!("{pod} VMRUNNER_CACHE_DIR=/c"), true, Some("/c")),
        ] {
            let variable = |name: &str| {
                let mut all = variables.split(' ').filter_map(|it| it.split_once('='));
                all.find(|it| it.0 == name).map(|it| it.1.into())
            };
            let surroundings = Surroundings {
                variable: &variable,
                is_root,
                is_own: &|path| path.to_string_lossy().contains("own"),
            };
            assert_eq!(
                surroundings.cache(),
                wanted.map(PathBuf::from),
                "{variables}"
            );
        }
    }
}
