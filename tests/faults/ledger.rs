//! The guest fills one block after another with its number and checksum, and acknowledges each on
//! its console once the disk has flushed it.

use sha2::{Digest, Sha256};

use crate::common::qcow2_content;
use crate::support::*;

pub const FILE: &str = "ledger.qcow2";
const BLOCK: usize = 4096;

#[derive(Default)]
pub struct Ledger {
    pub acknowledged: usize,
}

impl Ledger {
    /// qcow2, as that also loses writes if QEMU's own tables are not flushed.
    pub fn disk() -> Value {
        json!({"file": FILE, "size": "256Mi"})
    }

    /// Returns once a block has been acknowledged.
    pub fn start_writing(&self, vm: &mut Runner) {
        let first = self.acknowledged;
        vm.send_line(&format!(
            "(n={first}; while yes \"$n $(echo $n | sha256sum)\" | head -c {BLOCK} >/run/block && \
             dd if=/run/block of=/dev/vda bs={BLOCK} seek=$n oflag=direct conv=fsync 2>/dev/null; \
             do echo \"ACK<$n>\"; n=$((n + 1)); usleep 20000; done; echo WRITE-FAILED) &"
        ));
        vm.expect(&format!("ACK<{first}>"));
    }

    /// Checks every block that this run or an earlier one has acknowledged. QEMU must have ended.
    pub fn verify(&mut self, host: &Host, console: &str) {
        let while_up = console.split("GUEST-SHUTDOWN").next().unwrap();
        assert!(!while_up.contains("WRITE-FAILED"));
        let numbers = console.split("ACK<").skip(1);
        let numbers = numbers.filter_map(|rest| rest.split_once('>')?.0.parse::<usize>().ok());
        self.acknowledged = numbers.max().map_or(self.acknowledged, |last| last + 1);

        let disk = qcow2_content(host, FILE);
        for number in 0..self.acknowledged {
            let sum = Sha256::digest(format!("{number}\n"));
            let sum: String = sum.iter().map(|byte| format!("{byte:02x}")).collect();
            let line = format!("{number} {sum}  -\n");
            let block = disk[number * BLOCK..][..BLOCK].iter().copied();
            assert!(
                block.eq(line.bytes().cycle().take(BLOCK)),
                "block {number} is lost"
            );
        }
    }
}
