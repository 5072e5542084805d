//! The holder's chores.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use crate::host::{Settings, memory, node};
use crate::lifecycle::Word;
use crate::machine::carried::Carried;
use crate::qemu::transit::stream;
use crate::spec::Bytes;
use crate::store::handover::messages::{Answer, Offer};
use crate::store::handover::quarters::Quarters;
use crate::store::marks;
use crate::store::saved::Draft;
use crate::store::versioned::new_id;
use crate::supervisor::claim::{Claim, Outgoing};
use crate::supervisor::sockets::Sockets;
use crate::sys::runtime::{retry, wait_for};
use crate::text::printable;

const WITHDRAWN: &str = "it was called off";
const PARTING: Duration = Duration::from_secs(10);

/// Gives QEMU one end of a new socket, and returns the other.
fn connect_stream(claim: &Claim) -> Result<UnixStream, String> {
    let qemu = claim.connection()?;
    let lacking = |error: io::Error| format!("cannot make a socket for QEMU: {error}");
    let (ours, theirs) = UnixStream::pair().map_err(lacking)?;
    qemu.keep_stream(ours.try_clone().map_err(lacking)?.into());
    wait_for(stream::give_descriptor(&qemu.qmp, theirs.into())).map_err(stream::explain)?;
    Ok(ours)
}

pub(super) fn open_state(
    machine: &Arc<Carried>,
    claim: &mut Claim,
    settings: &Settings,
) -> Result<(), String> {
    let touched = (claim.qemu.as_ref()).and_then(|(qemu, _)| memory::in_use_by(qemu.id()));
    let memory = touched.unwrap_or(u64::MAX).min(machine.maximum_ram().0);
    let name = claim.survey.spec.name.as_str();
    let draft = Draft::create(&settings.save_dir, name, machine.uuid, memory)?;
    claim.stream = Some(connect_stream(claim)?);
    claim.outgoing = Some(Outgoing::State(draft, Arc::clone(machine)));
    Ok(())
}

pub(super) fn write_state(claim: &mut Claim) -> Result<(), String> {
    match (&mut claim.outgoing, claim.stream.take()) {
        (Some(Outgoing::State(draft, _)), Some(stream)) => draft.fill(stream),
        _ => Err(WITHDRAWN.into()),
    }
}

pub(super) fn commit_state(
    claim: &mut Claim,
    settings: &Settings,
) -> Result<Option<String>, String> {
    let Some(Outgoing::State(draft, machine)) = claim.outgoing.take() else {
        return Err(WITHDRAWN.into());
    };
    let mut record = machine.record.clone();
    record.set_saved(Some(draft.describe(&machine, settings)?));
    let doubt = claim.data_dir.commit_record(&record)?;
    // Nobody else can have read it, as we have the lock.
    if let Some(why) = &doubt
        && claim.data_dir.write_record(&machine.record).is_ok()
    {
        return Err(why.clone());
    }
    claim.has_left = true;
    let (file, length) = draft.keep();
    let length = Bytes(length.next_multiple_of(Bytes::MIB));
    tracing::info!("wrote {length} to {}", file.display());
    Ok(doubt)
}

pub(super) fn offer(
    machine: &Carried,
    claim: &mut Claim,
    settings: &Settings,
) -> Result<(), String> {
    let holder = claim.hold(settings)?;
    claim.tidy(settings);
    let marks = marks::take_all(machine, &holder.node)?;
    // Each has 122 bits from the kernel.
    let key = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
    let quarters = Quarters::create(settings, Some(&key))?;
    let qemu = claim.connection()?;
    wait_for(stream::give_key(&qemu.qmp, &quarters.path, false)).map_err(stream::explain)?;
    let offer = Offer {
        id: new_id(),
        holder,
        addresses: node::addresses(),
        key,
        marks,
        arguments: settings.extras.arguments.clone(),
        machine: machine.clone(),
    };
    claim.outgoing = Some(Outgoing::Offer {
        id: offer.id.clone(),
        standby: None,
        _key: quarters,
    });
    offer.post(settings)
}

pub(super) fn read_answer(
    claim: &mut Claim,
    settings: &Settings,
) -> Result<Option<(String, Word)>, String> {
    let Some(Outgoing::Offer { id, standby, .. }) = &mut claim.outgoing else {
        return Ok(None);
    };
    let Some(first) = Answer::to(id, settings)? else {
        return Ok(None);
    };
    // A standby that gives up says why before it unlocks.
    let has_ended = first.shares_locks && !claim.data_dir.lock.has_standby();
    let answer = match has_ended {
        true => Answer::to(id, settings)?.filter(|it| it.standby == first.standby),
        false => Some(first),
    };
    Ok(answer.map(|answer| {
        let shown = |text: String| printable(text.replace("\n ", ";").as_bytes());
        let word = match answer.word {
            Word::Refused(why) => Word::Refused(shown(why)),
            Word::OnlySaved(why) => Word::OnlySaved(shown(why)),
            _ if has_ended => Word::Refused("its runner has ended".into()),
            word => word,
        };
        (standby.insert(answer.standby).id.clone(), word)
    }))
}

pub(super) fn yield_to(
    heir: &str,
    claim: &mut Claim,
    settings: &Settings,
) -> Result<Option<String>, String> {
    let (Some(holder), Some(Outgoing::Offer { standby, .. })) = (&claim.holder, &claim.outgoing)
    else {
        return Err(WITHDRAWN.into());
    };
    let standby = standby.as_ref().filter(|it| it.id == heir);
    let standby = standby.ok_or("another standby has answered meanwhile")?;
    let doubt = holder.yield_to(standby, settings)?;
    claim.has_left = true;
    Ok(doubt)
}

pub(super) fn let_go(
    claim: &mut Claim,
    sockets: &mut Sockets,
    settings: &Settings,
) -> Result<(), String> {
    let Some(Outgoing::Offer { id, _key, .. }) = claim.outgoing.take() else {
        return Ok(());
    };
    sockets.close();
    claim.data_dir.lock.give_up();
    Offer::withdraw(settings);
    // So that whoever waits for this runner's end finds the other ready.
    retry(PARTING, || match Answer::to(&id, settings) {
        Ok(None) => Ok(()),
        _ => Err("the standby has not said that it runs the guest; its log may say why".to_owned()),
    })
}
