//! The guest writes record n to its first disk, then to its second, and only then record n + 1.

use crate::support::*;

const BLOCK: usize = 4096;
/// They wrap around, so that the guest overwrites what a snapshot has yet to copy.
const PLACES: usize = 1024;

/// Returns once some are written.
pub fn start_writing(vm: &mut Runner, first: usize) {
    let write = |disk| {
        format!(
            "echo $n | dd of=/dev/{disk} bs={BLOCK} seek=$((n * 67 % {PLACES})) oflag=direct conv=sync,fsync 2>&-"
        )
    };
    vm.send_line(&format!(
        "(n={first}; while {} && {}; do echo $n >/run/n; n=$((n + 1)); done; echo WRITE-FAILED) &",
        write("vda"),
        write("vdb")
    ));
    goes_on(vm);
}

/// Returns the number of a record that is on both disks.
pub fn goes_on(vm: &mut Runner) -> usize {
    // At any pause, QEMU 10.0 can lose a disk's interrupt, which the next request makes up for.
    const READ: &str =
        "for disk in a b; do dd if=/dev/vd$disk of=/dev/null count=1 iflag=direct 2>&-; done";
    let mut last = || {
        assert!(!vm.output().contains("WRITE-FAILED"));
        let number = vm.try_sh(&format!("{READ}; cat /run/n"));
        number.ok().and_then(|it| it.parse::<usize>().ok())
    };
    let before = wait_for("a record", || last().ok_or_else(String::new));
    wait_until("more records", || last() > Some(before + 1));
    before
}

/// Returns the last record, after checking that each before it is there until it is overwritten.
fn last_of(disk: &[u8]) -> usize {
    let number = |block: &[u8]| {
        let text = String::from_utf8_lossy(&block[..16]);
        text.trim_end_matches(['\0', '\n']).parse::<usize>().ok()
    };
    let numbers = Vec::from_iter(disk.chunks(BLOCK).take(PLACES).map(number));
    let last = *numbers.iter().flatten().max().unwrap();
    for wanted in last.saturating_sub(PLACES - 1)..=last {
        assert_eq!(
            numbers[wanted * 67 % PLACES],
            Some(wanted),
            "the last is {last}"
        );
    }
    last
}

/// Returns the last record that both have.
#[track_caller]
pub fn assert_of_one_instant(first: &[u8], second: &[u8]) -> usize {
    let (first, second) = (last_of(first), last_of(second));
    assert!(
        first == second || first == second + 1,
        "{first} and {second}"
    );
    second
}
