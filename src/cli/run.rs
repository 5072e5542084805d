//! `vmrunner run`

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use nix::sys::stat::{Mode, umask};

use super::args::{HostArgs, SpecArgs};
use super::detach::{self, Caller, Role};
use super::{cluster, plan, serve};
use crate::api::Failure;
use crate::host::{Settings, termination_log};
use crate::snapshots::forking::Template;
use crate::spec::{Loaded, LogLevel, VmName};
use crate::store::known;
use crate::supervisor::{Advertised, Run};
use crate::sys::log::{Log, LogFormat};
use crate::sys::signals::{Signal, Signals};
use crate::sys::{runtime, terminal};

/// Until a slow read of the spec is mentioned.
const SLOW_READ: Duration = Duration::from_secs(5);
/// Long, as the spec may come from a pipe, but within the start timeout of the systemd unit.
const READ_TIMEOUT: Duration = Duration::from_secs(240);
/// For a claim to be allocated, and for the API server to answer.
const CLAIM_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    spec: SpecArgs,
    /// Print the command lines and start nothing, as `plan` does
    #[arg(long, env = "VMRUNNER_DRY_RUN")]
    dry_run: bool,
    /// With --dry-run, print JSON
    #[arg(long, env = "VMRUNNER_JSON")]
    json: bool,
    /// Attach the guest's serial port to stdin and stdout; on a terminal, Ctrl-] powers down
    #[arg(long, env = "VMRUNNER_CONSOLE")]
    console: bool,
    /// Return once the guest runs, print the VM's name, and go on in the background
    #[arg(short, long, env = "VMRUNNER_DETACH")]
    detach: bool,
    /// Go by this name instead of the spec's, so that one spec can run several ephemeral VMs
    #[arg(long, env = "VMRUNNER_NAME", value_parser = VmName::parse)]
    name: Option<VmName>,
    /// Hold the guest before its first instruction
    #[arg(long, env = "VMRUNNER_PAUSED")]
    paused: bool,
    /// Serve /healthz, /readyz and /metrics: HOST:PORT, or :PORT for all addresses
    #[arg(long, value_name = "ADDR", env = "VMRUNNER_LISTEN", value_parser = listen_address)]
    listen: Option<SocketAddr>,
    /// Stand by until the runner that has this VM lets go, and then take its running guest
    #[arg(long, env = "VMRUNNER_TAKE_OVER")]
    take_over: bool,
    /// Where that runner reaches this one: HOST, or HOST:PORT [default: an address of this host]
    #[arg(long, value_name = "ADDRESS", env = "VMRUNNER_ADVERTISE", value_parser = advertised)]
    advertise: Option<Advertised>,
    /// With --ephemeral, start a copy of this snapshot; -c is then optional
    #[arg(long, value_name = "DIR", env = "VMRUNNER_FROM")]
    from: Option<PathBuf>,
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
    #[arg(long, help_heading = "Log", env = "VMRUNNER_LOG_SERIAL")]
    log_serial: bool,
    /// Log all QMP traffic, without its secrets
    #[arg(long, help_heading = "Log", env = "VMRUNNER_TRACE_QMP")]
    trace_qmp: bool,
}

pub(super) fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let address = match text.strip_prefix(':').map(str::parse) {
        Some(Ok(port)) => Some(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), port)),
        _ => text.to_socket_addrs().unwrap_or_default().next(),
    };
    address.ok_or_else(|| {
        "expected HOST:PORT, such as 127.0.0.1:9100, or :PORT for all addresses".into()
    })
}

fn advertised(text: &str) -> Result<Advertised, String> {
    let is_name = |host: &str| {
        !host.is_empty()
            && host
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let bare = text.trim_start_matches('[').trim_end_matches(']');
    let (host, port) = match (text.parse::<SocketAddr>(), text.split_once(':')) {
        (Ok(address), _) => (address.ip().to_string(), Some(address.port())),
        _ if bare.parse::<IpAddr>().is_ok() || is_name(bare) => (bare.to_owned(), Some(0)),
        (_, Some((host, port))) if is_name(host) => (host.to_owned(), port.parse().ok()),
        _ => (String::new(), None),
    };
    let is_any = host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified());
    (port
        .filter(|_| !is_any)
        .map(|port| Advertised { host, port }))
    .ok_or_else(|| "expected an address or a name of this host, and perhaps :PORT".into())
}

pub fn run(args: RunArgs) -> Result<ExitCode, Failure> {
    if args.from.is_some() && (!args.host.ephemeral || args.host.place.data_dir.is_some()) {
        let text = "--from starts a throwaway copy, so it needs --ephemeral and takes no --data-dir; `vmrunner restore` makes a VM that lasts";
        return Err(Failure::bad_input(text));
    }
    if args.dry_run {
        return runtime::run_beside(move || {
            let (_, loaded, settings) = load(&args)?;
            plan::show(&loaded, settings, args.host.pod_name.as_deref(), args.json)
                .map(|()| ExitCode::SUCCESS)
        });
    }
    if args.json {
        let text = "--json goes with --dry-run; for a JSON log, use `--log-format json`";
        return Err(Failure::bad_input(text));
    }
    if args.take_over && args.host.ephemeral {
        let text = "--take-over needs the VM's own data directory; leave out --ephemeral";
        return Err(Failure::bad_input(text));
    }
    if args.detach && args.console {
        let text = "--console needs the foreground; with --detach, attach by `vmrunner console`";
        return Err(Failure::bad_input(text));
    }
    let caller = match args.detach.then(detach::detach).transpose()? {
        Some(Role::Command(code)) => return Ok(code.into()),
        Some(Role::Runner(caller)) => Some(caller),
        None => None,
    };
    let result = runtime::run(start(args, caller.clone()));
    caller.inspect(|caller| caller.tell_end(&result));
    (result.map(|()| ExitCode::SUCCESS)).inspect_err(|it| termination_log::write(&it.message))
}

async fn start(args: RunArgs, caller: Option<Caller>) -> Result<(), Failure> {
    let mut signals = Signals::catch()?;
    let log = Log::start(args.log_level.unwrap_or(LogLevel::Info), args.log_format)?;
    // State and sockets are for their owner only, whoever of us and our children makes them.
    umask(Mode::S_IRWXG | Mode::S_IRWXO);
    let config = (args.from.as_deref().unwrap_or(args.spec.path()))
        .display()
        .to_string();
    let pod = args.host.pod_name.clone();
    let prepared = runtime::beside(move || prepare(&args, &log))?;
    let ready = async {
        let mut run = tokio::select! {
            run = prepared => run.map_err(Failure::failed)??,
            failure = give_up(&config) => return Err(failure),
        };
        let spec = &run.loaded.spec;
        cluster::allocate(spec, pod.as_deref(), CLAIM_PATIENCE, &mut run.settings).await;
        Ok(run)
    };
    let stopped = async { while signals.next().await == Signal::Hangup {} };
    let run = tokio::select! {
        biased;
        () = stopped => {
            tracing::info!("ended: stopped before the guest's first instruction");
            return Ok(());
        }
        run = ready => run?,
    };
    serve::supervise(run, signals, caller).await
}

/// Also returns what the VM runs from.
fn load(args: &RunArgs) -> Result<(PathBuf, Loaded, Settings), Failure> {
    let template = args.from.as_deref().map(Template::open).transpose()?;
    let (config, loaded) = match template.as_ref().filter(|_| args.spec.config.is_none()) {
        Some(template) => (template.folder(), template.own_spec()?),
        None => (args.spec.path().to_owned(), args.spec.load()?),
    };
    let name = args.name.as_ref();
    let mut settings = args.host.settings_as(name, &loaded.spec, Some(&config))?;
    let loaded = settings.adapt(loaded);
    known::check_name(&loaded.spec, &settings)?;
    let advertised = args.advertise.as_ref().map(|it| it.port);
    settings.own_ports = Vec::from_iter(
        args.listen
            .map(|it| it.port())
            .into_iter()
            .chain(advertised),
    );
    let loaded = match template {
        Some(template) => template.apply(loaded, &mut settings)?,
        None => loaded,
    };
    Ok((config, loaded, settings))
}

/// Any of this can hang: the spec's storage, the directories, and the database of users.
fn prepare(args: &RunArgs, log: &Log) -> Result<Run, Failure> {
    let (config, loaded, settings) = load(args)?;
    if let (None, Some(level)) = (args.log_level, loaded.spec.log_level) {
        log.set_level(level);
    }
    if args.console {
        terminal::look_at_stdin();
    }
    Ok(Run {
        config,
        settings,
        loaded,
        paused: args.paused,
        console: args.console,
        log_serial: args.log_serial,
        trace_qmp: args.trace_qmp,
        listen: args.listen,
        takes_over: args.take_over,
        advertised: args.advertise.clone(),
    })
}

async fn give_up(config: &str) -> Failure {
    let what = format!("{config}, or a file, directory or user that this run names");
    tokio::time::sleep(SLOW_READ).await;
    tracing::warn!("still waiting for {what}; its storage may hang");
    tokio::time::sleep(READ_TIMEOUT - SLOW_READ).await;
    let seconds = READ_TIMEOUT.as_secs();
    Failure::host(format!(
        "waited {seconds} s in vain for {what}; check its storage"
    ))
}
