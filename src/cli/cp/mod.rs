//! `vmrunner cp`. A copy is made under another name, and gets its own only once it is whole.

mod draft;
mod from_guest;
mod pack;
mod paths;
mod piped;
mod place;
mod to_guest;
mod unpack;

use std::path::PathBuf;

use clap::Args;

use self::paths::Direction;
use super::guest::agent::Agent;
use super::interrupts::Interrupts;
use super::target::Target;
use crate::api::Failure;

#[derive(Args)]
pub struct CpArgs {
    /// A file or a folder; one in the guest is written :/path
    from: PathBuf,
    /// Its new name, or a folder to put it in
    to: PathBuf,
    #[command(flatten)]
    target: Target,
}

pub fn cp(args: &CpArgs) -> Result<(), Failure> {
    let direction = Direction::of(&args.from, &args.to).map_err(Failure::bad_input)?;
    let runner = args.target.find()?;
    Interrupts::held_during(|interrupts| {
        let agent = Agent::of(runner, None, interrupts)?;
        let copied = match direction {
            Direction::ToGuest(to) => to_guest::copy(&agent, &args.from, to),
            Direction::FromGuest(from) => from_guest::copy(&agent, from, &args.to),
        };
        let (from, to) = (args.from.display(), args.to.display());
        copied.map_err(|why| Failure::failed(format!("cannot copy {from} to {to}: {why}")))
    })
}
