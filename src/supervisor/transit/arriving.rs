//! The chores of a runner that resumes a guest, or takes one over.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::api::status::Progress;
use crate::host::{Leases, Settings, disk};
use crate::lifecycle::{FLUSH_PATIENCE, Sight, Word};
use crate::qemu::transit::{receiving, stream};
use crate::store::data_dir::unwritable;
use crate::store::handover::messages::{Answer, Offer};
use crate::store::owner;
use crate::supervisor::claim::{Claim, Courtship};
use crate::supervisor::desk::{Desk, Report};
use crate::supervisor::guest::Guest;
use crate::supervisor::sockets::Sockets;
use crate::sys::runtime::{retry, wait_for};

const NO_GUEST: &str = "no guest is on its way";
/// For a holder on another host to say that it has killed its swtpm. It may have died itself.
const HOLDER_PATIENCE: Duration = Duration::from_secs(10);
const BETWEEN_REPORTS: u64 = 32 << 20;
const LEAD: u64 = 128 << 20;

/// Fails if this host's CPU will not do for it.
pub(super) fn fitting_guest(claim: &Claim) -> Result<&Guest, String> {
    let guest = claim.survey.guest.as_ref().ok_or(NO_GUEST)?;
    let (qemu, wanted) = (claim.connection()?, &guest.incoming.machine.particulars);
    let lack = wait_for(receiving::check_cpu(&qemu.qmp, wanted));
    lack.map_err(stream::explain)?.map_or(Ok(guest), Err)
}

pub(super) fn receive(claim: &Claim, settings: &Settings) -> Result<(), String> {
    let (qmp, guest) = (&claim.connection()?.qmp, fitting_guest(claim)?);
    let machine = &guest.incoming.machine;
    let (Some(courtship), Some(quarters)) = (&claim.courtship, &claim.quarters) else {
        let file = guest.state.as_ref().ok_or(NO_GUEST)?.for_qemu()?;
        return wait_for(receiving::load(qmp, machine, file)).map_err(stream::explain);
    };
    let (own, told) = &courtship.address;
    let listen = async {
        stream::give_key(qmp, &quarters.path, true).await?;
        receiving::listen(qmp, machine, *own).await
    };
    let port = wait_for(listen).map_err(stream::explain)?;
    courtship.say(Word::Ready(format!("{told}:{port}")), settings)
}

/// It keeps just ahead of QEMU, so that the file is read from its storage once. It reads on if QEMU
/// has given up, as the checksum may say why.
pub(super) fn verify(claim: &Claim, desk: &Desk) -> Result<(), String> {
    let state = claim.survey.guest.as_ref().and_then(|it| it.state.as_ref());
    let (state, mut reported, mut stuck_at) = (state.ok_or(NO_GUEST)?, 0, None);
    state.verify(|done| {
        if done - reported >= BETWEEN_REPORTS {
            reported = done;
            let (kind, total) = ("resume".into(), Some(state.length()));
            desk.progress(Progress { kind, done, total }, "");
            let follows = || match state.loaded() {
                loaded if loaded + LEAD >= done || stuck_at == Some(loaded) => Ok(()),
                loaded => Err(loaded),
            };
            stuck_at = retry(Duration::from_secs(1), follows).err().or(stuck_at);
        }
        !desk.cancelled.load(Ordering::Relaxed)
    })
}

pub(super) fn look(claim: &mut Claim, settings: &Settings) -> Result<Sight, String> {
    let courtship = claim.courtship.as_mut().ok_or(NO_GUEST)?;
    // Before the record, as the holder writes that first.
    let (is_held, offer) = (claim.data_dir.lock.is_held(), Offer::id(settings)?);
    let since = courtship.lock_free_since.unwrap_or_else(Instant::now);
    courtship.lock_free_since = (courtship.has_seen_lock && !is_held).then_some(since);
    // Another host's lock may only have lapsed, with its holder about to give the guest up.
    let is_sure = courtship.is_on_holders_host || since.elapsed() > HOLDER_PATIENCE;
    Ok(if courtship.standby.is_recorded(settings)? {
        Sight::Yielded
    } else if offer.as_ref() != Some(&courtship.offer) {
        Sight::Off("the holder has withdrawn its offer")
    } else if courtship.lock_free_since.is_some() && is_sure {
        Sight::Off("the holder has ended")
    } else {
        Sight::StillOffered
    })
}

pub(super) fn say_loaded(claim: &Claim, settings: &Settings) -> Result<(), String> {
    let courtship = claim.courtship.as_ref().ok_or(NO_GUEST)?;
    courtship.say(Word::Loaded, settings)
}

pub(super) fn adopt(claim: &mut Claim, settings: &Settings) -> Result<(), String> {
    if let Some(courtship) = &claim.courtship {
        take_lock(courtship, claim, settings)?;
    }
    if let Some(quarters) = claim
        .quarters
        .as_mut()
        .filter(|_| claim.survey.spec.use_tpm)
    {
        quarters.move_tpm(&settings.data_dir)?;
        // swtpm loads it at the next reset, which is no reason to lose the guest now.
        if let Err(failure) = claim.data_dir.adopt_tpm_state() {
            tracing::warn!("{failure}");
        }
    }
    if claim.courtship.is_none() {
        // It no longer names the state, which the guest's first instruction makes stale.
        let written = claim.data_dir.write_record(&claim.survey.record);
        written.map_err(|failure| failure.message)?;
    }
    Ok(())
}

fn take_lock(courtship: &Courtship, claim: &Claim, settings: &Settings) -> Result<(), String> {
    let began = Instant::now();
    retry(FLUSH_PATIENCE + HOLDER_PATIENCE, || {
        let has_let_go = courtship.is_on_holders_host
            || began.elapsed() > HOLDER_PATIENCE
            || Offer::id(settings)?.as_ref() != Some(&courtship.offer);
        match has_let_go.then(|| claim.data_dir.lock.take()) {
            Some(Ok(true)) => Ok(()),
            Some(Err(error)) => Err(unwritable(&settings.data_dir, &error).message),
            _ => Err("the holder has given the guest up, but keeps the lock".to_owned()),
        }
    })?;
    match retry(FLUSH_PATIENCE, || courtship.standby.is_recorded(settings))? {
        true => Ok(()),
        false => Err("another runner has had the data directory meanwhile".into()),
    }
}

pub(super) fn move_in(claim: &mut Claim, sockets: &mut Sockets, desk: &Desk) -> Result<(), String> {
    let settings = &desk.run.settings;
    claim.survey.leases.clear();
    claim.quarters.iter().for_each(|it| it.vacate());
    claim.scratch.iter().for_each(|it| it.unlink_disks());
    if let Some(guest) = &claim.survey.guest {
        let qemu = claim.connection()?;
        wait_for(receiving::finish(&qemu.qmp, &guest.incoming.machine));
    }
    let mut problems = Vec::new();
    if claim.courtship.take().is_some() {
        let name = claim.survey.spec.name.as_str();
        let opened = retry(HOLDER_PATIENCE, || sockets.open_as_owner(name, desk));
        problems.extend(opened.err().map(|it| it.message));
        Answer::remove(settings);
        problems.extend(claim_devices(claim, desk));
    }
    owner::remember(settings);
    claim.tidy(settings);
    claim.survey.guest = None;
    sockets.await_http(desk);
    match problems.is_empty() {
        true => Ok(()),
        false => Err(problems.join("; ")),
    }
}

/// The holder has kept this host's other programs off them until now.
fn claim_devices(claim: &Claim, desk: &Desk) -> Vec<String> {
    let (mut leases, mut problems) = (Leases::new(), Vec::new());
    let carried = claim
        .survey
        .guest
        .iter()
        .flat_map(|it| &it.incoming.machine.disks);
    for (disk, carried) in claim.survey.spec.disks.iter().zip(carried) {
        let account = desk.run.settings.account.as_ref();
        match retry(HOLDER_PATIENCE, || disk::claim(disk, account)) {
            Ok(lease) => {
                _ = leases.insert(carried.id.clone(), Vec::from_iter(lease.map(Into::into)))
            }
            Err(error) => problems.push(format!(
                "nothing keeps this host from mounting {}: {error}",
                disk.path.display()
            )),
        }
    }
    desk.report(Report::Leases(leases));
    problems
}
