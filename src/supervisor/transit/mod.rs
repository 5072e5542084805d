//! The host's share of a save, a resume, a hand-over and a snapshot. All of it blocks.

mod arriving;
mod copying;
mod forking;
mod leaving;
pub(super) mod standby;

use super::claim::Claim;
use super::desk::Desk;
use super::sockets::Sockets;
use crate::lifecycle::{Chore, Reply};

pub(super) fn perform(
    chore: &Chore,
    claim: &mut Claim,
    sockets: &mut Sockets,
    desk: &Desk,
) -> Result<Reply, String> {
    let settings = &desk.run.settings;
    let done = |()| Reply::Done;
    let committed = |doubt: Option<String>| doubt.map_or(Reply::Done, Reply::Unclear);
    let gives_away = matches!(
        chore,
        Chore::OpenState(_) | Chore::CommitState | Chore::Offer(_)
    );
    if let Some(holder) = claim.holder.as_ref().filter(|_| gives_away)
        && let Some(why) = holder.usurper(settings)?
    {
        claim.has_left = true;
        return Ok(Reply::Unclear(why));
    }
    match chore {
        Chore::Hold => claim.hold(settings).map(|_| Reply::Done),
        Chore::OpenState(machine) => leaving::open_state(machine, claim, settings).map(done),
        Chore::WriteState => leaving::write_state(claim).map(done),
        Chore::CommitState => leaving::commit_state(claim, settings).map(committed),
        Chore::Offer(machine) => leaving::offer(machine, claim, settings).map(done),
        Chore::ReadAnswer => leaving::read_answer(claim, settings).map(Reply::Answer),
        Chore::Yield(standby) => leaving::yield_to(standby, claim, settings).map(committed),
        Chore::Withdraw => {
            claim.withdraw(settings);
            Ok(Reply::Done)
        }
        Chore::LetGo => leaving::let_go(claim, sockets, settings).map(done),
        Chore::Receive if let Some(memory) = settings.forked_memory() => {
            forking::receive(memory, claim).map(done)
        }
        Chore::Verify if let Some(memory) = settings.forked_memory() => {
            forking::feed(memory, claim).map(done)
        }
        Chore::Receive => arriving::receive(claim, settings).map(done),
        Chore::Verify => arriving::verify(claim, desk).map(done),
        Chore::Look => arriving::look(claim, settings).map(Reply::Sight),
        Chore::SayLoaded => arriving::say_loaded(claim, settings).map(done),
        Chore::Adopt => arriving::adopt(claim, settings).map(done),
        Chore::MoveIn => arriving::move_in(claim, sockets, desk).map(done),
        Chore::Connect(order) => copying::connect(order, claim, settings).map(done),
        Chore::ReadIdentity => copying::read_identity(settings).map(Reply::Taken),
        _ => Ok(Reply::Done),
    }
}
