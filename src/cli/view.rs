//! `vmrunner view`

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use tokio::net::TcpListener;

use super::output;
use super::target::Target;
use crate::api::Failure;
use crate::sys::runtime;
use crate::view::Server;

pub const NOVNC: &str = "/usr/share/novnc";

#[derive(clap::Args)]
pub struct ViewArgs {
    /// The port on loopback [default: a free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// The folder of noVNC
    #[arg(long, value_name = "DIR", default_value = NOVNC)]
    novnc: PathBuf,
    #[command(flatten)]
    target: Target,
}

pub fn require(novnc: &Path) -> Result<(), Failure> {
    match novnc.join("vnc.html").is_file() {
        true => Ok(()),
        false => Err(Failure::host(format!(
            "`view` needs noVNC, which is not in {}; install novnc, or name its folder with --novnc",
            novnc.display()
        ))),
    }
}

pub fn view(args: ViewArgs) -> Result<(), Failure> {
    require(&args.novnc)?;
    let runner = args.target.find()?;
    // A browser could not say why it gets no screen.
    drop(runner.screen()?);
    runtime::run(async {
        let port = args.port;
        let refused = |error| {
            Failure::host(format!(
                "cannot listen on port {port}: {error}; choose another --port"
            ))
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener.map_err(refused)?;
        let address = listener.local_addr().map_err(refused)?;
        let (server, token) = Server::new(runner, args.novnc);
        output::print(&format!("http://{address}/?token={token}\n"))?;
        server.serve(listener).await
    })
}
