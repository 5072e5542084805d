//! Waits for the holder's offer, and finds out whether this host can run its guest.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use crate::api::Failure;
use crate::host::node;
use crate::host::{Settings, Verdict, spec_file};
use crate::lifecycle::{Occupant, Word};
use crate::spec::Loaded;
use crate::store::data_dir::DataDir;
use crate::store::handover::holder::{self, Holder};
use crate::store::handover::messages::Offer;
use crate::store::handover::quarters::Quarters;
use crate::store::{lock, owner};
use crate::supervisor::claim::{Claim, Courtship};
use crate::supervisor::guest::Guest;
use crate::supervisor::run::{Advertised, Run};
use crate::supervisor::survey::Survey;

#[derive(Default)]
pub struct Standby {
    pub has_waited: bool,
    /// Each offer gets one try.
    answered: Option<String>,
}

pub(in crate::supervisor) enum Turn {
    /// The start goes on as any other does.
    NoHolder,
    Wait,
    Receive(Box<Claim>),
}

impl Standby {
    pub(in crate::supervisor) fn look(&mut self, run: &Run) -> Result<Turn, Failure> {
        let settings = &run.settings;
        let is_held = matches!(
            lock::occupant(&settings.data_dir),
            Some(Occupant::Runner(_))
        );
        let offer = Offer::id(settings).unwrap_or_default();
        let offer = offer.filter(|id| self.answered.as_ref() != Some(id));
        // Where locks do not reach other hosts, an offer is a holder's only sign of life.
        if !is_held && (offer.is_none() || holder::objection(settings) == Ok(None)) {
            return Ok(Turn::NoHolder);
        }
        if !std::mem::replace(&mut self.has_waited, true) {
            owner::check(&run.loaded.spec, settings).map_err(Failure::host)?;
        }
        let Some(offer) = offer else {
            return Ok(Turn::Wait);
        };
        let Some(data_dir) = DataDir::stand_by(&settings.data_dir)? else {
            return Ok(Turn::Wait);
        };
        self.answered = Some(offer.clone());
        let mut courtship = Courtship {
            offer,
            standby: Holder::new(settings),
            address: ((Ipv4Addr::LOCALHOST, 0).into(), String::new()),
            has_seen_lock: is_held,
            is_on_holders_host: false,
            lock_free_since: None,
        };
        let loaded = self.latest(run);
        match prepare(&mut courtship, &loaded, run) {
            Ok((survey, quarters)) => {
                return Ok(Turn::Receive(Box::new(Claim {
                    holder: Some(courtship.standby.clone()),
                    courtship: Some(courtship),
                    quarters: Some(quarters),
                    ..Claim::new(loaded, survey, data_dir)
                })));
            }
            Err(word) => {
                match &word {
                    Word::OnlySaved(why) => tracing::info!("the guest has to be saved, as {why}"),
                    Word::Refused(why) => tracing::error!("the guest was not taken over: {why}"),
                    _ => {}
                }
                let _ = courtship.say(word, settings);
            }
        }
        Ok(Turn::Wait)
    }

    /// The spec may have been edited during the wait.
    pub fn latest(&self, run: &Run) -> Loaded {
        let can_reread = self.has_waited && owner::file_behind(&run.config).is_some();
        let reread = can_reread.then(|| spec_file::load(&run.config).ok());
        (reread.flatten()).map_or_else(|| run.loaded.clone(), |it| run.settings.adapt(it))
    }
}

fn prepare(
    courtship: &mut Courtship,
    loaded: &Loaded,
    run: &Run,
) -> Result<(Survey, Quarters), Word> {
    let settings = &run.settings;
    courtship
        .say(Word::Preparing, settings)
        .map_err(Word::Refused)?;
    let offer = Offer::read(settings).map_err(Word::Refused)?;
    if offer.id != courtship.offer {
        return Err(Word::Refused("the holder has withdrawn its offer".into()));
    }
    let (holder, key) = (offer.holder.node.clone(), offer.key.clone());
    let own = &courtship.standby.node;
    let likely = match own.shares_ports(&holder) {
        true => Some(Ipv4Addr::LOCALHOST.into()),
        false => node::address_towards(&offer.addresses),
    };
    let survey = survey(offer, loaded, settings)?;
    courtship.is_on_holders_host = own.is(&holder);
    courtship.address = address(run.advertised.as_ref(), likely).ok_or_else(|| {
        Word::OnlySaved("the standby has no route to the holder; see --advertise".into())
    })?;
    let quarters = Quarters::create(settings, Some(&key)).map_err(Word::Refused)?;
    survey.log(loaded);
    Ok((survey, quarters))
}

fn survey(offer: Offer, loaded: &Loaded, settings: &Settings) -> Result<Survey, Word> {
    let shares_ports = settings.node().shares_ports(&offer.holder.node);
    let guest = Guest::offered(offer, &loaded.spec, settings).map_err(Word::Refused)?;
    let survey = Survey::for_standby(guest, settings).map_err(|it| Word::Refused(it.message))?;
    let findings = survey.findings.0.iter();
    let mut failures = findings.filter(|it| matches!(it.verdict, Verdict::Failure(_)));
    match survey.findings.check() {
        Ok(()) => Ok(survey),
        Err(_) if shares_ports && failures.all(|it| it.subject == "port") => Err(Word::OnlySaved(
            "the holder and the standby need the same port".into(),
        )),
        Err(failure) => Err(Word::Refused(failure.message)),
    }
}

/// Where to listen, and what the holder is to connect to.
fn address(
    advertised: Option<&Advertised>,
    likely: Option<IpAddr>,
) -> Option<(SocketAddr, String)> {
    let (host, port) = match advertised {
        Some(it) => (it.host.clone(), it.port),
        None => (likely?.to_string(), 0),
    };
    let ip = host.parse::<IpAddr>().ok();
    let is_v6 = ip.is_some_and(|ip| ip.is_ipv6());
    let any = match is_v6 {
        true => Ipv6Addr::UNSPECIFIED.into(),
        false => Ipv4Addr::UNSPECIFIED.into(),
    };
    // A name, or an address before a NAT, may lead to any of ours.
    let local = ip.filter(|ip| UdpSocket::bind((*ip, 0)).is_ok());
    let told = if is_v6 { format!("[{host}]") } else { host };
    Some((SocketAddr::new(local.unwrap_or(any), port), told))
}
