//! What a share needs: its folder, and a virtiofsd that can lock itself into that.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::path::{Path, PathBuf};

use super::findings::Verdict;
use super::look::Look;
use super::{helper_sockets, programs};
use crate::api::Exit;
use crate::machine::facts::ExtraArgs;
use crate::machine::share::{Sandbox, Virtiofsd, arguments};
use crate::spec::{Location, Share};
use crate::sys::account::as_qemu;
use crate::sys::limits::{self, Resource};
use crate::sys::spawn::{Helper, find_program};

/// Distributions keep it off the `PATH`.
const PLACES: [&str; 4] = [
    "virtiofsd",
    "/usr/libexec/virtiofsd",
    "/usr/lib/virtiofsd",
    "/usr/lib/qemu/virtiofsd",
];
/// virtiofsd's own default.
const OPEN_FILES: u64 = 1_000_000;
/// vhost-user's first request, in version 1 and with no payload.
const GET_FEATURES: [u32; 3] = [1, 1, 0];

/// Returns each one's command line.
pub fn check(look: &mut Look, extra_args: ExtraArgs) -> BTreeMap<String, Vec<String>> {
    let shares = &look.spec.shares;
    let Some(program) = shares.first().and_then(|_| find(look)) else {
        return BTreeMap::new();
    };
    if extra_args.name_memory_backend {
        let text = "the extra arguments name a memory backend; a share works only if the \
                    guest's RAM is in one with `share=on`";
        look.findings.warn("share", text);
    }
    let command = |share: &Share| (share.name.clone(), check_one(look, &program, share));
    shares.iter().map(command).collect()
}

fn find(look: &mut Look) -> Option<Virtiofsd> {
    let usual = || PLACES.iter().find_map(|it| find_program(Path::new(it)));
    let name = look.settings.virtiofsd.clone().or_else(usual);
    let name = name.unwrap_or_else(|| PathBuf::from(PLACES[0]));
    let need = "spec.vm.shares needs the package virtiofsd";
    let path = programs::find("virtiofsd", &name, need, &mut look.findings);
    find_program(&path)?;
    let (_, help) = Helper::default()
        .ask(&path, &["--help"])
        .unwrap_or_default();
    Some(Virtiofsd {
        path: path.display().to_string(),
        is_qemus: !help.contains("--shared-dir"),
        has_read_only: help.contains("--readonly"),
    })
}

fn check_one(look: &mut Look, program: &Virtiofsd, share: &Share) -> Vec<String> {
    let files = limits::raise_ceiling(Resource::RLIMIT_NOFILE, OPEN_FILES).min(OPEN_FILES);
    let command = |sandbox| arguments(program, share, sandbox, files);
    let (path, field) = (share.path.display(), &share.field);
    let account = look.settings.account.as_ref();
    let open = || match share.path.to_str() {
        Some(path) => fs::read_dir(path).map(drop),
        None => Err(io::Error::other("its path is not in UTF-8")),
    };
    if let Err(error) = as_qemu(account, open) {
        let text = format!(
            "cannot share {path} ({field}): {error}; name a folder that exists, and that QEMU's \
             user may read"
        );
        look.findings.fail("share", text);
        return command(Sandbox::Namespaces);
    }
    let mut refusals = Vec::new();
    for (sandbox, name) in [
        (Sandbox::Namespaces, "namespaces"),
        (Sandbox::Chroot, "a chroot"),
        (Sandbox::ChrootInUserNamespace, "a user namespace"),
    ] {
        match try_out(look, &command(sandbox)) {
            Ok(()) => {
                let text = format!("{path}, by {} in {name}", program.path);
                look.findings.fine("share", text);
                check_exposure(look, share);
                return command(sandbox);
            }
            Err(why) => refusals.push(format!("\n  in {name}: {why}")),
        }
    }
    let text = format!(
        "virtiofsd cannot lock itself into {path} ({field}); run as root with CAP_SYS_CHROOT, or \
         allow user namespaces, which a container's seccomp profile often forbids{}",
        refusals.concat()
    );
    look.findings.fail("share", text);
    command(Sandbox::Namespaces)
}

/// It answers only from inside its sandbox.
fn try_out(look: &Look, argv: &[String]) -> Result<(), String> {
    let ask = || {
        let (listener, mut connection) = helper_sockets::for_one_client()?;
        connection.write_all(GET_FEATURES.map(u32::to_ne_bytes).as_flattened())?;
        connection.shutdown(Shutdown::Write)?;
        connection.set_nonblocking(true)?;
        io::Result::Ok((listener, connection))
    };
    let (listener, mut connection) = ask().map_err(|error| error.to_string())?;
    programs::try_helper(look, argv, listener)?;
    let answer = connection.read_exact(&mut [0; size_of_val(&GET_FEATURES)]);
    answer.map_err(|_| "it gives no answer".into())
}

/// A guest that could edit its spec, or put a link in a file's place, could have any file of the host.
fn check_exposure(look: &mut Look, share: &Share) {
    let (spec, settings) = (look.spec, look.settings);
    let Ok(folder) = fs::canonicalize(&share.path) else {
        return;
    };
    let is_inside = |path: &Path| fs::canonicalize(path).is_ok_and(|it| it.starts_with(&folder));
    let is_this = |path: &Path| fs::canonicalize(path).is_ok_and(|it| it == folder);
    let own = [
        &settings.data_dir,
        &settings.save_dir,
        &settings.runtime_dir,
    ];
    let own = settings.config.iter().chain(own).chain(&settings.copy_of);
    let disks = spec.disks.iter().map(|it| &it.path);
    // A guest may as well read these.
    let sources = spec.disks.iter().filter_map(|it| it.source.as_ref());
    let discs = spec.cdroms.iter().filter_map(|it| it.image.as_ref());
    let images = sources.map(|it| &it.location).chain(discs);
    let images = images.filter_map(|it| match it {
        Location::Path(path) => Some(path),
        Location::Url(_) => None,
    });
    let shares = spec
        .shares
        .iter()
        .map(|it| &it.path)
        .filter(|it| !is_this(it));
    let kernel = spec.kernel.iter().flat_map(|it| it.files()).map(|it| it.1);
    let others = images
        .chain(kernel)
        .chain(shares)
        .filter(|_| !share.read_only);
    let mut paths = own.chain(disks).chain(others);
    if let Some(path) = paths.find(|it| it.ancestors().any(is_inside)) {
        let (verdict, may, or) = match share.read_only {
            true => (Verdict::Warning, "read", ""),
            false => (
                Verdict::Failure(Exit::BadInput),
                "replace",
                ", or set `readOnly`",
            ),
        };
        let text = format!(
            "the guest could {may} the VM's own {} through the share `{}` ({}); keep that outside \
             the folder{or}",
            path.display(),
            share.name,
            share.field
        );
        look.findings.add("share", verdict, text);
    }
    if look.is_ephemeral() && !share.read_only {
        let text = format!("what the guest writes to the share `{}` stays", share.name);
        look.findings.add("share", Verdict::Note, text);
    }
}
