//! Runs QEMU and swtpm until the machine is built, and has QEMU quit before the guest begins.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::api::Failure;
use crate::lifecycle::{Child, ChildEnd, LastWords};
use crate::machine::{Channel, Descriptor};
use crate::qemu::Command;
use crate::sys::account::Account;
use crate::sys::spawn::Helper;
use crate::text::{printable, without_url_secrets};

/// QEMU reads these only once the machine is whole.
const QUIT: &[u8] = br#"{"execute": "qmp_capabilities"} {"execute": "quit"}"#;
const QEMU_PATIENCE: Duration = Duration::from_secs(30);
/// After QEMU's end, for its last words.
const SWTPM_PATIENCE: Duration = Duration::from_millis(200);

pub(super) struct Refusal {
    pub failure: Failure,
    pub blames_machine_type: bool,
}

pub(super) fn run(
    qemu: &Command,
    swtpm: Option<&Command>,
    directory: &Path,
    account: Option<&Account>,
) -> io::Result<Option<Refusal>> {
    let (mut our_ends, mut tpm_end) = (Vec::new(), None);
    let mut descriptors = |command: &Command| -> io::Result<Vec<OwnedFd>> {
        let open = |wanted: &Descriptor| match wanted {
            Descriptor::Channel(Channel::Tpm) => match tpm_end.take() {
                Some(end) => Ok(OwnedFd::from(end)),
                None => UnixStream::pair().map(|(one, other)| {
                    tpm_end = Some(other);
                    one.into()
                }),
            },
            Descriptor::Channel(channel) => {
                let (mut ours, theirs) = UnixStream::pair()?;
                if *channel == Channel::Qmp {
                    ours.write_all(QUIT)?;
                }
                our_ends.push(ours);
                Ok(theirs.into())
            }
            _ => File::open("/dev/null").map(OwnedFd::from),
        };
        command.descriptors.iter().map(open).collect()
    };
    let helper = |descriptors, directory| Helper {
        descriptors,
        directory,
        account,
        ..Helper::default()
    };
    let for_qemu = helper(descriptors(qemu)?, None);
    let for_swtpm = helper(swtpm.map_or(Ok(Vec::new()), descriptors)?, Some(directory));

    let (began, qemu_ended) = (Instant::now(), OnceLock::<Instant>::new());
    let is_needed = |_: &[u8]| (qemu_ended.get()).is_none_or(|at| at.elapsed() < SWTPM_PATIENCE);
    let (of_qemu, of_swtpm) = std::thread::scope(|scope| {
        let run_swtpm = || swtpm.map(|it| for_swtpm.run(&it.argv, is_needed));
        let swtpm = std::thread::Builder::new().spawn_scoped(scope, run_swtpm)?;
        let of_qemu = for_qemu.run(&qemu.argv, |_| began.elapsed() < QEMU_PATIENCE);
        qemu_ended.get_or_init(Instant::now);
        io::Result::Ok((of_qemu?, swtpm.join().ok().flatten().transpose()?))
    })?;

    let mut words = LastWords::default();
    for (child, ended) in [
        (Child::Qemu, Some(&of_qemu)),
        (Child::Swtpm, of_swtpm.as_ref()),
    ] {
        for line in ended.into_iter().flat_map(|(_, text)| text.lines()) {
            words.keep(child, &without_url_secrets(&printable(line.as_bytes())));
        }
    }
    let failure = match (of_qemu.0, of_swtpm) {
        (ChildEnd::Code(0), _) => return Ok(None),
        (_, Some((end @ ChildEnd::Code(1..), _))) => words.explain_end(Child::Swtpm, end),
        _ if began.elapsed() >= QEMU_PATIENCE => Failure::failed(format!(
            "QEMU did not get ready within {} s; check swtpm, and the storage of the CD images",
            QEMU_PATIENCE.as_secs()
        )),
        (end, _) => words.explain_end(Child::Qemu, end),
    };
    Ok(Some(Refusal {
        failure,
        blames_machine_type: words.blame_the_machine_type(),
    }))
}
