//! Keeps a tap on its bridge, which a host's network manager may delete and make again.

use std::io;

use futures_util::StreamExt;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage::{DelLink, NewLink};
use rtnetlink::{MulticastGroup, new_multicast_connection};

use super::bridge::{self, Interface};

#[derive(Clone, Debug)]
pub struct Uplink {
    /// By its name or number.
    pub nic: String,
    pub tap: String,
    pub bridge: String,
}

#[derive(Debug, PartialEq)]
enum Standing {
    Fine,
    /// On no bridge, though its own is there.
    Loose,
    Cut(String),
}

impl Uplink {
    /// Reports why the guest is cut off, or that it no longer is. The kernel's events wake it.
    pub async fn keep<Sent: Future>(
        &self,
        report: impl Fn(Option<String>) -> Sent,
    ) -> io::Result<()> {
        let (connection, _handle, mut events) = new_multicast_connection(&[MulticastGroup::Link])?;
        let follow = async {
            let mut last = None;
            loop {
                let fault = self.mend().await?;
                if fault != last {
                    last.clone_from(&fault);
                    report(fault).await;
                }
                loop {
                    let (message, _) = events.next().await.ok_or(io::ErrorKind::BrokenPipe)?;
                    if let NetlinkPayload::InnerMessage(NewLink(link) | DelLink(link)) =
                        message.payload
                        && ![&self.tap, &self.bridge].contains(&&Interface::from(link).name)
                    {
                        continue;
                    }
                    break;
                }
            }
        };
        tokio::select! {
            () = connection => Err(io::ErrorKind::BrokenPipe.into()),
            result = follow => result,
        }
    }

    async fn mend(&self) -> io::Result<Option<String>> {
        let Self { nic, tap, bridge } = self;
        let interfaces = bridge::interfaces().await?;
        Ok(match self.standing(&interfaces) {
            Standing::Fine => None,
            Standing::Cut(why) => Some(why),
            Standing::Loose => match bridge::attach_again(&interfaces, tap, bridge).await {
                Ok(()) => {
                    tracing::info!("network {nic}: its tap {tap} is back on bridge {bridge}");
                    None
                }
                Err(error) => Some(format!(
                    "its tap cannot be put back on bridge {bridge} ({error}); run `ip link set \
                     {tap} master {bridge}`"
                )),
            },
        })
    }

    fn standing(&self, interfaces: &[Interface]) -> Standing {
        let Self { tap, bridge, .. } = self;
        let find = |name: &str| interfaces.iter().find(|it| it.name == name);
        let Some(own) = find(tap) else {
            return Standing::Cut(format!("its tap {tap} was deleted; restart the VM"));
        };
        let Some(wanted) = find(bridge).filter(|it| it.is_bridge) else {
            return Standing::Cut(format!(
                "bridge {bridge} is gone; the tap goes back on it once it is made again"
            ));
        };
        let down = [own, wanted].into_iter().find(|it| !it.is_up);
        match (own.bridge, down) {
            (None, _) => Standing::Loose,
            // Somebody has meant that.
            (Some(other), _) if other != wanted.index => Standing::Cut(format!(
                "its tap was moved to another bridge; `ip link set {tap} master {bridge}` moves it back"
            )),
            (_, Some(Interface { name, .. })) => {
                Standing::Cut(format!("{name} is down; run `ip link set {name} up`"))
            }
            _ => Standing::Fine,
        }
    }
}
