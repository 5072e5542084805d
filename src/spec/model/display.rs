//! The screen, and who may reach it by SPICE or VNC.

use std::net::IpAddr;

use serde::Serialize;

use crate::spec::values::Secret;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Display {
    pub outputs: u32,
    pub logged_in_user: Option<User>,
    pub spice: Option<Spice>,
    pub vnc: Option<Vnc>,
    /// Its path in a manifest, which has two ways to write it.
    #[serde(skip)]
    pub field: String,
}

/// Whom the guest's vmop agent is to log in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum User {
    /// Safe to put on one line of the agent's protocol.
    Named(String),
    /// The name is not. The console is still meant for that user, and not for everyone.
    Unusable,
}

impl User {
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Named(name) => Some(name),
            Self::Unusable => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spice {
    pub port: u16,
    /// `None` is all addresses.
    pub address: Option<IpAddr>,
    pub password: Option<Password>,
    /// The manifest's field that gives such a password: `ticket` or `passwordFile`.
    #[serde(skip)]
    pub password_field: &'static str,
    pub tls: Option<Tls>,
    pub streaming_video: Option<String>,
    pub usb_redirects: u32,
}

/// In PEM. One file may hold all three, so each counts as a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Tls {
    pub certificate: Secret,
    pub key: Secret,
    pub authority: Secret,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Vnc {
    pub port: u16,
    pub address: IpAddr,
    pub password: Option<Secret>,
}

impl Vnc {
    /// QEMU counts its displays from here.
    pub const FIRST_PORT: u16 = 5900;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Password {
    pub secret: Secret,
    /// As QMP's `expire_password` takes it: `now`, `never`, `+N` or epoch seconds.
    pub expiry: Option<String>,
}
