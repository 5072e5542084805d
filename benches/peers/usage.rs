//! What a process uses, by `/proc`.

use std::fs;

/// In MiB.
pub fn resident(pid: u32) -> f64 {
    field(&format!("/proc/{pid}/smaps_rollup"), "Rss:") / 1024.0
}

/// The most MiB that it has ever had resident.
pub fn peak(pid: u32) -> f64 {
    field(&format!("/proc/{pid}/status"), "VmHWM:") / 1024.0
}

/// The sum over a runner and, where its QEMU needs one, its backstop.
pub fn of_runner(pid: u32, measure: fn(u32) -> f64) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let children =
        threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("children")));
    let children: String = children.flatten().collect();
    let is_backstop = |child: &&str| {
        fs::read_to_string(format!("/proc/{child}/comm")).is_ok_and(|name| name == "vm-backstop\n")
    };
    let backstop = children.split_whitespace().find(is_backstop);
    measure(pid) + backstop.map_or(0.0, |child| measure(child.parse().unwrap()))
}

/// The resident MiB that no other process could share.
pub fn private(pid: u32) -> f64 {
    field(&format!("/proc/{pid}/smaps_rollup"), "Anonymous:") / 1024.0
}

pub fn descriptors(pid: u32) -> f64 {
    let open = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    u32::try_from(open).unwrap().into()
}

/// How often its threads have gone to sleep.
pub fn sleeps(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let files = threads.map(|thread| format!("{}/status", thread.unwrap().path().display()));
    files
        .map(|file| field(&file, "voluntary_ctxt_switches:"))
        .sum()
}

fn field(file: &str, name: &str) -> f64 {
    let text = fs::read_to_string(file).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(name));
    let number = value.expect(name).trim().trim_end_matches(" kB");
    number.parse().unwrap()
}
