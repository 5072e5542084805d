//! `vmrunner run`

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use clap::Args;
use clap::builder::BoolishValueParser;
use nix::sys::stat::{Mode, umask};

use super::args::{HostArgs, SpecArgs};
use crate::api::Failure;
use crate::host::termination_log;
use crate::spec::LogLevel;
use crate::supervisor::{Listeners, Run, Supervisor};
use crate::sys::log::{self, LogFormat};
use crate::sys::runtime;
use crate::sys::signals::Signals;
use crate::{control, http, systemd};

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    spec: SpecArgs,
    /// Print the command lines and start nothing, as `plan` does
    #[arg(long, env = "VMRUNNER_DRY_RUN", value_parser = BoolishValueParser::new())]
    dry_run: bool,
    /// With --dry-run, print JSON
    #[arg(long, env = "VMRUNNER_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
    /// Attach the guest's serial port to stdin and stdout; on a terminal, Ctrl-] powers down
    #[arg(long, env = "VMRUNNER_CONSOLE", value_parser = BoolishValueParser::new())]
    console: bool,
    /// Hold the guest before its first instruction
    #[arg(long, env = "VMRUNNER_PAUSED", value_parser = BoolishValueParser::new())]
    paused: bool,
    /// Serve /healthz, /readyz and /metrics: HOST:PORT, or :PORT for all addresses
    #[arg(long, value_name = "ADDR", env = "VMRUNNER_LISTEN", value_parser = listen_address)]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    host: HostArgs,
    /// The least that is logged [default: info]
    #[arg(
        long,
        help_heading = "Log",
        value_name = "LEVEL",
        env = "VMRUNNER_LOG_LEVEL",
        ignore_case = true
    )]
    log_level: Option<LogLevel>,
    /// Lines of text, or one JSON object a line
    #[arg(
        long,
        help_heading = "Log",
        value_name = "FORMAT",
        env = "VMRUNNER_LOG_FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: LogFormat,
    /// Log the guest's serial output
    #[arg(long, help_heading = "Log", env = "VMRUNNER_LOG_SERIAL", value_parser = BoolishValueParser::new())]
    log_serial: bool,
    /// Log all QMP traffic, without its secrets
    #[arg(long, help_heading = "Log", env = "VMRUNNER_TRACE_QMP", value_parser = BoolishValueParser::new())]
    trace_qmp: bool,
}

fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let address = match text.strip_prefix(':').map(str::parse) {
        Some(Ok(port)) => Some(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), port)),
        _ => text
            .to_socket_addrs()
            .ok()
            .and_then(|mut addresses| addresses.next()),
    };
    address.ok_or_else(|| {
        "expected HOST:PORT, such as 127.0.0.1:9100, or :PORT for all addresses".into()
    })
}

pub fn run(args: &RunArgs) -> Result<(), Failure> {
    if args.dry_run {
        return super::plan::show(&args.spec, &args.host, args.json);
    }
    if args.json {
        let text = "--json goes with --dry-run; for a JSON log, use `--log-format json`";
        return Err(Failure::bad_input(text));
    }
    runtime::run(start(args)).inspect_err(|failure| termination_log::write(&failure.message))
}

async fn start(args: &RunArgs) -> Result<(), Failure> {
    let signals = Signals::catch()?;
    // State and sockets are for their owner only, whoever of us and our children makes them.
    umask(Mode::S_IRWXG | Mode::S_IRWXO);
    let loaded = args.spec.load();
    let level = args.log_level.or(loaded
        .as_ref()
        .ok()
        .and_then(|loaded| loaded.spec.log_level));
    log::start(level.unwrap_or(LogLevel::Info), args.log_format);
    let loaded = loaded?;
    let run = Run {
        config: args.spec.config.clone(),
        settings: args.host.settings(&loaded.spec)?,
        loaded,
        paused: args.paused,
        console: args.console,
        log_serial: args.log_serial,
        trace_qmp: args.trace_qmp,
        listen: args.listen,
    };
    supervise(run, signals).await
}

async fn supervise(run: Run, signals: Signals) -> Result<(), Failure> {
    let cluster = run
        .loaded
        .spec
        .cluster
        .clone()
        .filter(|_| run.settings.scratch.is_none());
    let (mut supervisor, vm) = Supervisor::new(run, signals)?;
    systemd::start(&vm);
    #[cfg(feature = "kubernetes")]
    let mut reporter = None;
    let speak = |listeners: Option<Listeners>| {
        if let Some(listeners) = listeners {
            tokio::spawn(control::server::serve(listeners.control, vm.clone()));
            listeners
                .http
                .map(|socket| tokio::spawn(http::serve(socket, vm.clone())));
        }
        if let Some(_cluster) = &cluster {
            #[cfg(feature = "kubernetes")]
            reporter.replace(crate::kube::report::start(&_cluster.namespace, &vm));
            #[cfg(not(feature = "kubernetes"))]
            tracing::warn!(
                "this vmrunner was built without Kubernetes, so it reports no status there"
            );
        }
    };
    let outcome = supervisor.run(speak).await;
    if let Ok(why) = outcome.result {
        tracing::info!("ended: {why}");
    }
    // Under the lock, so that the last report cannot follow the next runner's first.
    #[cfg(feature = "kubernetes")]
    if let Some(reporter) = reporter {
        reporter.finish(&outcome).await;
    }
    supervisor.release().await;
    outcome.result.map(drop)
}
