//! Measures a release build beside its peers. `scripts/bench` runs this, and
//! `docs/performance.md` has the method and the figures.

// A failure here is a failed benchmark.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "../../tests/pod/cluster.rs"]
mod cluster;
#[allow(dead_code)]
#[path = "../../tests/pod/operator.rs"]
mod operator;
#[allow(dead_code)]
#[path = "../../tests/pod/podman.rs"]
mod podman;
#[path = "../../tests/support/mod.rs"]
mod support;

mod by_hand;
mod by_qmp;
mod devices;
mod edits;
mod figures;
mod footprint;
mod forks;
mod guest_io;
mod helpers;
mod kubernetes;
mod libvirt;
mod machine;
mod moves;
mod probe;
mod scale;
mod snapshots;
mod sources;
mod start;
mod transfers;
mod usage;

use std::env;
use std::process::ExitCode;

use figures::Table;
use support::Host;

type Part = fn(&Host, &mut Table);

const PARTS: [(&str, Part); 22] = [
    ("start", start::start_and_exit),
    ("cpu", edits::new_cpu),
    ("plug", devices::new_disk),
    ("cycles", devices::cycles),
    ("boot", devices::boot),
    ("moves", moves::saves_and_moves),
    ("snapshots", snapshots::pause_and_copies),
    ("forks", forks::start_and_memory),
    ("edits", edits::many_edits),
    ("vms", scale::vms),
    ("disks", scale::disks),
    ("idle", footprint::alone),
    ("cluster-idle", kubernetes::footprint),
    ("password", kubernetes::password),
    ("disk-io", guest_io::disk),
    ("network-io", guest_io::network),
    ("pod-io", helpers::pod_network),
    ("share-io", helpers::share),
    ("free-pages", guest_io::free_pages),
    ("sources", sources::compressed),
    ("cp", transfers::copies),
    ("exec-memory", transfers::exec_memory),
];

fn main() -> ExitCode {
    let Ok(binary) = env::var("VMRUNNER_BENCH_BINARY") else {
        eprintln!("The benchmark is run by scripts/bench.");
        return ExitCode::SUCCESS;
    };
    let chosen: Vec<_> = env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let names = PARTS.map(|(name, _)| name);
    if let Some(unknown) = chosen.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("error: no part `{unknown}`; there are: {}", names.join(" "));
        return ExitCode::from(2);
    }

    let mut table = Table::default();
    for (name, part) in PARTS {
        if chosen.is_empty() || chosen.iter().any(|other| other == name) {
            let mut host = Host::for_waiting().unwrap();
            host.binary.clone_from(&binary);
            println!("\n==== {name}");
            part(&host, &mut table);
        }
    }
    table.finish()
}
