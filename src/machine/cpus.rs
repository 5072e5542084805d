//! Accelerator, CPU model and topology.

use super::board::Board;
use super::context::Context;
use super::device::{Device, Setting};
use super::part::{Part, split_model};
use crate::spec::{Topology, VmSpec};

pub(super) const CPUS: &str = "cpus";
/// Those of QEMU's `docs/system/i386/hyperv.rst` that need nothing special of the host.
const HYPERV: &str = "hv-relaxed=on,hv-vapic=on,hv-spinlocks=0x1fff,hv-vpindex=on,hv-runtime=on,\
    hv-time=on,hv-synic=on,hv-stimer=on,hv-tlbflush=on,hv-ipi=on,hv-frequencies=on";

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let (accelerator, model) = match (cx.has_kvm(), split_model(&cx.board.cpu_model).0) {
        (true, model) => (Part::new("accel", "kvm"), model),
        // With a single thread, removing a CPU aborts QEMU.
        (false, model) => (
            Part::new("accel", "tcg").set("thread", "multi"),
            if model == "host" { "max" } else { model },
        ),
    };
    let hyperv = [HYPERV, cx.revision().more_hyperv].join(",");
    let hyperv = if cx.has_kvm() && cx.board.hyperv {
        &hyperv
    } else {
        ""
    };
    let properties = split_model(&cx.board.cpu_model).1;
    let cpus = Device::built_in(CPUS)
        .backend([accelerator])
        .guest([Part::new("cpu", model).raw(hyperv).raw(properties)])
        .guest((cx.board.maximum_cpus > 1).then(|| smp(cx.board)));
    // Not `current`, which an edited maximum caps although that is for the next start.
    vec![cpus.live(Some(Setting::Cpus(cx.spec.cpus.asked)))]
}

fn smp(board: &Board) -> Part {
    let given = |level: fn(Topology) -> u32| board.cpu_topology.map(level).filter(|n| *n > 0);
    Part::new("smp", &board.first_cpus.to_string())
        .set("maxcpus", board.maximum_cpus)
        .set_some("sockets", given(|topology| topology.sockets))
        .set_some("dies", given(|topology| topology.dies))
        .set_some("cores", given(|topology| topology.cores))
        .set_some("threads", given(|topology| topology.threads))
}

/// What the spec asks for that only KVM can give.
pub fn notes_without_kvm(spec: &VmSpec) -> Vec<&'static str> {
    let host_model = split_model(&spec.cpus.model).0 == "host";
    let model = host_model.then_some("cpuModel `host` needs KVM; using `max`");
    let hyperv = spec.hyperv.then_some("`hyperv` needs KVM and is left out");
    model.into_iter().chain(hyperv).collect()
}
