//! Goes through every order in which the steps of a save, a resume and a hand-over can happen, with
//! every chore failing or its reply getting lost, every wait ending early, and either side being
//! killed at any point.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use super::chore::{Chore, Reply, Sight, Stream, Word};
use super::giving::{Given, Giving};
use super::lanes::Lanes;
use super::taking::Taking;
use crate::api::Way;
use crate::lifecycle::event::{Action, Step, Time};
use crate::machine::carried::Carried;

static MACHINE: LazyLock<Arc<Carried>> =
    LazyLock::new(|| Arc::new(crate::machine::tests::carrying::sample()));

#[derive(Clone, Copy, Debug, PartialEq)]
enum Owner {
    Holder,
    /// The standby, or the saved state.
    Other,
    /// The state has been taken out of the record again.
    Resumer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flow {
    NotBegun,
    Flowing,
    Whole,
    Broken,
}

/// What becomes of a chore.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Done,
    Refused,
    /// It has its effect, but the runner hears of a failure.
    ReplyLost,
}

/// One runner's chores, by lane. Each is done in one move, and heard of in another.
#[derive(Clone, Debug, Default)]
struct Desk {
    lanes: Lanes,
    to_do: [VecDeque<Note>; 2],
    done: [VecDeque<(Note, Result<Reply, String>)>; 2],
}

/// A chore that is short to print.
#[derive(Clone)]
struct Note(Chore);

impl std::fmt::Debug for Note {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0 {
            Chore::Offer(_) | Chore::OpenState(_) => f.write_str("Open"),
            chore => chore.fmt(f),
        }
    }
}

#[derive(Clone, Debug)]
struct World {
    way: Way,
    /// `None` once it has ended.
    holder: Option<(Giving, Desk)>,
    taker: Option<(Taking, Desk)>,
    has_had_taker: bool,
    owner: Owner,
    is_offered: bool,
    answer: Option<Word>,
    flow: Flow,
    /// The other QEMU, or the file, has all of the guest.
    is_delivered: bool,
    holders_copy_runs: bool,
    /// It has run since it was sent.
    is_stale: bool,
    takers_copy_has_run: bool,
    /// A kill, or an unclear write, has happened. Nothing else may lose the guest.
    is_hurt: bool,
}

impl Desk {
    /// Returns whether the stream is to be cut.
    fn decide(&mut self, decide: impl FnOnce(&mut Lanes, &mut Step)) -> bool {
        let mut step = Step {
            now: Time::ZERO,
            actions: Vec::new(),
        };
        decide(&mut self.lanes, &mut step);
        for action in &step.actions {
            if let Action::Chore(chore) = action {
                self.to_do[usize::from(chore.is_for_qemu())].push_back(Note(chore.clone()));
            }
        }
        step.actions.contains(&Action::CutStream)
    }
}

impl World {
    fn new(way: Way) -> Self {
        let mut desk = Desk::default();
        let first = match way {
            Way::Save => Chore::OpenState(Arc::clone(&MACHINE)),
            Way::Handover => Chore::Offer(Arc::clone(&MACHINE)),
        };
        desk.decide(|lanes, step| lanes.begin(first, step));
        Self {
            way,
            holder: Some((Giving::new(way, false), desk)),
            taker: None,
            has_had_taker: false,
            owner: Owner::Holder,
            is_offered: false,
            answer: None,
            flow: Flow::NotBegun,
            is_delivered: false,
            holders_copy_runs: true,
            is_stale: false,
            takers_copy_has_run: false,
            is_hurt: false,
        }
    }

    fn run_holders_copy(&mut self) {
        self.holders_copy_runs = true;
        self.is_stale |= self.flow == Flow::Whole;
    }

    fn cut(&mut self) {
        if self.flow != Flow::Whole {
            self.flow = Flow::Broken;
        }
    }

    fn stream(&self) -> Result<Reply, String> {
        match self.flow {
            Flow::NotBegun => Ok(Reply::Stream(Stream::NotBegun)),
            Flow::Flowing => Ok(Reply::Stream(Stream::Flowing { done: 0, total: 0 })),
            Flow::Whole => Ok(Reply::Stream(Stream::Whole)),
            Flow::Broken => Err(String::new()),
        }
    }

    /// `None` if it cannot end yet, or not in this way.
    fn perform(
        &mut self,
        chore: &Chore,
        fate: Fate,
        is_holders: bool,
    ) -> Option<Result<Reply, String>> {
        if fate == Fate::Refused {
            return Some(Err(String::new()));
        }
        let mut result = Ok(Reply::Done);
        match chore {
            Chore::Offer(_) => self.is_offered = true,
            Chore::Withdraw => self.is_offered = false,
            Chore::Send(_) if self.flow == Flow::NotBegun => self.flow = Flow::Flowing,
            Chore::WriteState if matches!(self.flow, Flow::NotBegun | Flow::Flowing) => {
                return None;
            }
            // A stream that was cut ends just as a whole one does.
            Chore::WriteState => self.is_delivered = self.flow == Flow::Whole,
            Chore::QueryStream if is_holders || self.way == Way::Handover => result = self.stream(),
            Chore::QueryStream => result = Ok(Reply::Stream(Stream::Whole)),
            Chore::ReadAnswer => {
                let answer = self.answer.clone().map(|word| (String::new(), word));
                result = Ok(Reply::Answer(answer));
            }
            Chore::CommitState | Chore::Yield(_) => {
                self.owner = Owner::Other;
                self.is_hurt |= fate == Fate::ReplyLost;
                // The shell never passes a write that may have happened off as a failure.
                let doubt = (fate == Fate::ReplyLost).then(|| Reply::Unclear(String::new()));
                return Some(Ok(doubt.unwrap_or(Reply::Done)));
            }
            Chore::TakeBack { .. } => {
                self.cut();
                self.run_holders_copy();
            }
            Chore::Receive if self.way == Way::Handover => {
                self.answer = Some(Word::Ready(String::new()))
            }
            Chore::SayLoaded => self.answer = Some(Word::Loaded),
            Chore::Look => {
                result = Ok(Reply::Sight(match self.owner {
                    Owner::Other => Sight::Yielded,
                    _ if self.is_offered => Sight::StillOffered,
                    _ => Sight::Off(""),
                }));
            }
            // As if locks did not work, it does not wait for the holder.
            Chore::Adopt if self.owner != Owner::Other => result = Err(String::new()),
            Chore::Adopt if self.way == Way::Save => self.owner = Owner::Resumer,
            _ => {}
        }
        Some(result.and_then(|reply| {
            (fate == Fate::Done)
                .then_some(reply)
                .ok_or_else(String::new)
        }))
    }

    fn desk(&mut self, is_holders: bool) -> Option<&mut Desk> {
        match is_holders {
            true => self.holder.as_mut().map(|it| &mut it.1),
            false => self.taker.as_mut().map(|it| &mut it.1),
        }
    }

    /// What the VM does with each outcome.
    fn holder_decides(
        &mut self,
        decide: impl FnOnce(&mut Giving, &mut Lanes, &mut Step),
    ) -> Option<()> {
        let (giving, desk) = self.holder.as_mut()?;
        let is_cut = desk.decide(|lanes, step| decide(giving, lanes, step));
        match giving.outcome() {
            Some(Given::Gone) => (self.holder, self.holders_copy_runs) = (None, false),
            Some(Given::Unclear(_)) => self.kill_holder()?,
            _ => {}
        }
        if is_cut {
            self.cut();
        }
        Some(())
    }

    fn taker_decides(
        &mut self,
        decide: impl FnOnce(&mut Taking, &mut Lanes, &mut Step),
    ) -> Option<()> {
        let (taking, desk) = self.taker.as_mut()?;
        let was_bound = taking.is_bound();
        desk.decide(|lanes, step| decide(taking, lanes, step));
        self.takers_copy_has_run |= taking.is_owned();
        if taking.refusal().is_some() {
            self.is_hurt |= was_bound;
            self.taker = None;
            self.cut();
        }
        Some(())
    }

    fn kill_holder(&mut self) -> Option<()> {
        self.holder.take()?;
        (self.holders_copy_runs, self.is_hurt) = (false, true);
        self.cut();
        Some(())
    }

    fn moves(&self) -> Vec<Self> {
        let mut all = Vec::new();
        let mut add = |change: &dyn Fn(&mut Self) -> Option<()>| {
            let mut next = self.clone();
            all.extend(change(&mut next).map(|()| next));
        };
        for (is_holders, lane) in [(true, 0), (true, 1), (false, 0), (false, 1)] {
            for fate in [Fate::Done, Fate::Refused, Fate::ReplyLost] {
                add(&|it| {
                    let note = it.desk(is_holders)?.to_do[lane].pop_front()?;
                    let result = it.perform(&note.0, fate, is_holders)?;
                    it.desk(is_holders)?.done[lane].push_back((note, result));
                    Some(())
                });
            }
            add(&|it| {
                let desk = it.desk(is_holders)?;
                let (Note(chore), result) = desk.done[lane].pop_front()?;
                desk.lanes.finished(&chore);
                match is_holders {
                    true => {
                        it.holder_decides(|it, lanes, step| it.replied(&chore, result, lanes, step))
                    }
                    false => {
                        it.taker_decides(|it, lanes, step| it.replied(&chore, result, lanes, step))
                    }
                }
            });
        }
        add(&|it| it.holder_decides(Giving::poll));
        add(&|it| it.holder_decides(Giving::expire));
        add(&|it| it.holder_decides(|it, lanes, step| it.give_up("", lanes, step)));
        add(&|it| it.kill_holder());
        add(&|it| it.taker_decides(Taking::poll));
        add(&|it| it.taker_decides(|it, _, _| it.give_up(String::new())));
        // The link is cut, or the stream ends.
        add(&|it| (it.flow == Flow::Flowing).then(|| it.cut()));
        add(&|it| {
            (it.flow == Flow::Flowing).then_some(())?;
            (it.flow, it.holders_copy_runs) = (Flow::Whole, false);
            it.is_delivered |= it.way == Way::Handover;
            Some(())
        });
        add(&|it| {
            let can_start = match it.way {
                Way::Handover => it.is_offered && !it.has_had_taker,
                // As often as the record names the state.
                Way::Save => it.owner == Owner::Other && it.holder.is_none() && it.taker.is_none(),
            };
            can_start.then_some(())?;
            assert!(!it.takers_copy_has_run, "a state is resumed twice");
            let (mut desk, mut taking) = (Desk::default(), None);
            desk.decide(|lanes, step| taking = Some(Taking::begin(it.way, lanes, step)));
            (it.taker, it.has_had_taker) = (taking.map(|taking| (taking, desk)), true);
            Some(())
        });
        add(&|it| {
            it.taker.take()?;
            it.is_hurt = true;
            it.cut();
            Some(())
        });
        all
    }

    fn check(&self) {
        let is_given = self.owner != Owner::Holder;
        assert!(
            !(is_given && self.holders_copy_runs),
            "it runs a guest that is another's: {self:#?}"
        );
        assert!(
            !is_given || (self.is_delivered && !self.is_stale),
            "a stale copy counts: {self:#?}"
        );
        assert!(
            is_given || !self.takers_copy_has_run,
            "it runs before it is its own: {self:#?}"
        );
        let holder = self.holder.as_ref().map(|it| it.0.outcome());
        assert!(
            !(is_given && matches!(holder, Some(Some(_)))),
            "it keeps what it has given: {self:#?}"
        );
        let is_saved = self.way == Way::Save && self.owner == Owner::Other;
        let is_kept = holder.is_some() || self.taker.is_some() || is_saved;
        assert!(
            is_kept || self.is_hurt,
            "the guest is lost for no reason: {self:#?}"
        );
    }

    fn ending(&self) -> Option<&'static str> {
        match self.holder.as_ref().map(|it| it.0.outcome()) {
            _ if self.takers_copy_has_run => Some("moved"),
            Some(Some(_)) if self.is_stale => Some("taken back after it was sent"),
            Some(Some(_)) if self.holders_copy_runs => Some("stayed"),
            None if self.taker.is_none() => Some("runs nowhere"),
            _ => None,
        }
    }
}

fn explore(way: Way) {
    let (hasher, mut seen) = (RandomState::new(), HashSet::new());
    let (mut open, mut endings) = (vec![World::new(way)], BTreeSet::new());
    while let Some(world) = open.pop() {
        world.check();
        endings.extend(world.ending());
        let is_new = |next: &World| seen.insert(hasher.hash_one(format!("{next:?}")));
        open.extend(world.moves().into_iter().filter(is_new));
    }
    println!("{} states", seen.len());
    let all = [
        "moved",
        "runs nowhere",
        "stayed",
        "taken back after it was sent",
    ];
    assert_eq!(Vec::from_iter(endings), all);
}

#[test]
fn no_order_of_events_in_a_hand_over_runs_two_copies_or_a_stale_one() {
    explore(Way::Handover);
}

#[test]
fn no_order_of_events_resumes_a_state_that_is_stale_or_cut_short() {
    explore(Way::Save);
}
