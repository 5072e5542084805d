//! What `vmrunner run` asks of the supervisor, and what it gets to serve.

use std::net::SocketAddr;
use std::path::PathBuf;

use tokio::net::{TcpListener, UnixListener};

use crate::host::Settings;
use crate::spec::Loaded;

pub struct Run {
    pub config: PathBuf,
    pub loaded: Loaded,
    pub settings: Settings,
    pub paused: bool,
    pub console: bool,
    pub log_serial: bool,
    pub trace_qmp: bool,
    pub listen: Option<SocketAddr>,
    pub takes_over: bool,
    pub advertised: Option<Advertised>,
}

/// Where a standby is reached.
#[derive(Clone)]
pub struct Advertised {
    pub host: String,
    /// 0 is a free one.
    pub port: u16,
}

pub enum Listener {
    Control(UnixListener),
    Http(TcpListener),
}
