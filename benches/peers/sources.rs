//! From exec until a disk is made of a compressed source, beside that format's tool and qemu-img.

use std::fs;

use crate::figures::{Samples, Table, capped, interleaved};
use crate::machine::Vm;
use crate::probe::now;
use crate::support::{Host, json, manifest, run};

const ROUNDS: usize = 5;
const DATA_MIB: u64 = 512;
const DISK: &str = "disk.qcow2";

fn sh(host: &Host, script: &str) -> f64 {
    let began = now();
    let mut shell = std::process::Command::new("sh");
    let status = shell.args(["-ec", script]).current_dir(host.path(""));
    assert!(status.status().unwrap().success(), "{script}");
    now() - began
}

pub fn compressed(host: &Host, table: &mut Table) {
    let data = capped("VMRUNNER_BENCH_SOURCE_MIB", DATA_MIB);
    // Programs and libraries, and as much free space, as in an appliance. The first sector keeps
    // it from being an archive.
    let image = format!(
        "{{ head -c 1M /dev/zero; tar -c /usr 2>/dev/null; }} | head -c {data}M >image
         truncate -s {}M image",
        2 * data
    );
    sh(host, &image);
    for tool in ["gzip", "xz", "zstd", "bzip2"] {
        sh(host, &format!("{tool} <image >source"));
        let disk = json!({"file": DISK, "source": "source"});
        host.write_spec(&manifest(json!({"disks": [disk]})));
        let [mut ours, mut by_hand, mut synced] = <[Samples; 3]>::default();
        for turn in interleaved(2, ROUNDS) {
            sh(host, &format!("rm -f {DISK} unpacked; sync"));
            if turn == 0 {
                let start = || {
                    let (vm, time) = Vm::paused(host, ".");
                    vm.stop();
                    time
                };
                // The second start has its disk, and is what the first takes besides.
                ours.add(start() - start());
                run(&["qemu-img", "compare", &host.path("image"), &host.path(DISK)]);
            } else {
                let convert = format!("qemu-img convert -f raw -O qcow2 unpacked {DISK}");
                let time = sh(host, &format!("{tool} -dc source >unpacked; {convert}"));
                by_hand.add(time);
                synced.add(time + sh(host, &format!("sync {DISK}")));
            }
        }
        table.row(&format!("{tool}: vmrunner, which syncs"), &ours, "ms");
        table.row(&format!("{tool} and qemu-img convert"), &by_hand, "ms");
        table.row(&format!("{tool}, qemu-img convert and sync"), &synced, "ms");
        let ratio = ours.median() / by_hand.median();
        table.at_most(&format!("times {tool} and qemu-img"), ratio, 1.25);
        fs::remove_file(host.path("source")).unwrap();
    }
}
