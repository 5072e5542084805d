//! The rules for CPUs, RAM and quantities.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{assert_refused, assert_warned, from_text, vm, with_vm};
use crate::spec::Bytes;

const MI: u64 = 1 << 20;
const GI: u64 = 1 << 30;

#[test]
fn cpu_rules() {
    for (fields, current, maximum, has_topology) in [
        ("", 2, 4, false),
        ("maximumCpus: 1", 1, 1, false),
        ("maximumCpus: 8", 2, 8, false),
        ("currentCpus: 6", 6, 6, false),
        ("maximumCpus: 1, currentCpus: 3", 3, 3, false),
        ("cpuTopology: {}", 2, 4, false),
        ("cpuTopology: {sockets: 0, coresPerSocket: 0}", 2, 4, false),
        ("cpuTopology: {sockets: 1}", 1, 1, true),
        (
            "cpuTopology: {coresPerDie: 3, threadsPerCore: 2}",
            2,
            6,
            true,
        ),
        (
            "cpuTopology: {coresPerSocket: 3, threadsPerSocket: 2}",
            2,
            6,
            true,
        ),
        (
            "cpuTopology: {sockets: 2, diesPerSocket: 3}, currentCpus: 6",
            6,
            6,
            true,
        ),
        ("cpuTopology: {sockets: 6}, maximumCpus: 6", 2, 6, true),
        ("cpuTopology: {sockets: 6}, maximumCpus: 4", 2, 6, true),
        ("cpuTopology: {sockets: 2}, maximumCpus: 4", 2, 2, true),
        ("cpuTopology: {sockets: 1}, currentCpus: 4", 4, 4, true),
        (
            "cpuTopology: {sockets: 1}, maximumCpus: 4, currentCpus: 3",
            3,
            3,
            true,
        ),
        ("cpuTopology: {sockets: 2}, maximumCpus: 8", 2, 8, true),
        (
            "cpuTopology: {sockets: 2}, maximumCpus: 8, currentCpus: 3",
            3,
            8,
            true,
        ),
        (
            "cpuTopology: {sockets: 2}, maximumCpus: 8, currentCpus: 6",
            6,
            8,
            true,
        ),
        (
            "cpuTopology: {sockets: 2}, maximumCpus: 1, currentCpus: 6",
            6,
            6,
            true,
        ),
        (
            "cpuTopology: {sockets: 2, coresPerDie: 2}, currentCpus: 8",
            8,
            8,
            true,
        ),
    ] {
        let cpus = vm(fields).cpus;
        let found = (cpus.current, cpus.maximum, cpus.topology.is_some());
        assert_eq!(found, (current, maximum, has_topology), "{fields}");
    }
}

#[test]
fn cpu_mistakes() {
    for (fields, words) in [
        (
            "cpuTopology: {sockets: 6}, maximumCpus: 8",
            "`maximumCpus` is 8, but `cpuTopology` multiplies to 6",
        ),
        (
            "cpuTopology: {sockets: 2}, currentCpus: 3",
            "currentCpus: 3 is more than the 2 CPUs",
        ),
        (
            "cpuTopology: {sockets: 255, coresPerDie: 255}",
            "the limit is 1024",
        ),
        (
            "cpuTopology: {coresPerDie: 2, coresPerSocket: 4}",
            "means the same as",
        ),
        (
            "cpuTopology: {sockets: 2}, maximumCpus: 6, currentCpus: 7",
            "7 is more than the 6 CPUs of `cpuTopology`; use a multiple of 2",
        ),
        (
            "cpuTopology: {sockets: 2}, maximumCpus: 7, currentCpus: 4",
            "`maximumCpus` is 7",
        ),
        (
            "cpuTopology: {sockets: 4}, maximumCpus: 2, currentCpus: 4",
            "`maximumCpus` is 2",
        ),
        (
            "cpuTopology: {sockets: 1, coresPerDie: 2, threadsPerCore: 1}, currentCpus: 4",
            "4 is more than the 2 CPUs of `cpuTopology`; lower it",
        ),
        (
            "cpuTopology: {sockets: 1, coresPerDie: 2, threadsPerCore: 1}, maximumCpus: 8",
            "multiplies to 2; remove one",
        ),
        ("currentCpus: 0", "use 1 to 1024"),
        ("maximumCpus: 1025", "use 1 to 1024"),
        ("maximumCpus: 99999999999999999999", "use 1 to 1024"),
        ("maximumCpus: 1.5", "not a whole number"),
        ("maximumCpus: 010", "octal"),
    ] {
        assert_refused(from_text(&with_vm(fields)), words);
    }
}

#[test]
fn gaps_are_looked_for_in_what_qemu_fills_in() {
    let with = |maximum| format!("cpuTopology: {{sockets: 3}}, maximumCpus: {maximum}");
    assert_warned(&from_text(&with_vm(&with(192))).unwrap(), &[]);
    assert_warned(&from_text(&with_vm(&with(195))).unwrap(), &["gaps"]);
}

#[test]
fn ram_rules() {
    for (fields, current, maximum, warnings) in [
        ("", 954 * MI, 954 * MI, &[][..]),
        ("maximumRam: 1Gi", GI, GI, &[]),
        ("maximumRam: 1G, currentRam: 1G", 954 * MI, 954 * MI, &[]),
        ("maximumRam: 1Gi, currentRam: 500M", 500_000_000, GI, &[]),
        (
            "maximumRam: 1Gi, currentRam: 2Gi",
            GI,
            GI,
            &["2Gi is above `maximumRam`"],
        ),
        ("currentRam: 512Mi", 512 * MI, 954 * MI, &[]),
        ("currentRam: 2Gi", 2 * GI, 2 * GI, &[]),
        ("currentRam: 2G", 1908 * MI, 1908 * MI, &[]),
        ("maximumRam: 1073741825", GI + MI, GI + MI, &[]),
    ] {
        let loaded = from_text(&with_vm(fields)).unwrap();
        let ram = loaded.spec.ram;
        assert_eq!(
            (ram.current, ram.maximum),
            (Some(Bytes(current)), Bytes(maximum)),
            "{fields}"
        );
        assert_warned(&loaded, warnings);
    }
}

#[test]
fn quantities() {
    for (spellings, bytes) in [
        (
            &[
                "1G", "1g", "1 GB", "1gb", "1e9", "1E9", "1000M", "1000mb", "+1G",
            ][..],
            1_000_000_000,
        ),
        (
            &[
                "1Gi", "1gi", "1 GiB", "1GIB", "1024Mi", "1024mi", " 1Gi ", "1.0Gi",
            ],
            GI,
        ),
        (
            &["1073741824", "1073741824 B", "1,073,741,824", "1048576Ki"],
            GI,
        ),
        (&["1.5Gi", "1536 MiB"], 1536 * MI),
        (&[".5Gi", "0.50Gi"], 512 * MI),
        (&["1.1Gi", "1,181,116,006.4"], 1_181_116_007),
        (&["20000k", "20000K", "20000 kB", "20000KB"], 20_000_000),
        (&["16Ti"], 16 << 40),
    ] {
        for spelling in spellings {
            assert_eq!(Bytes::parse_ram(spelling), Ok(Bytes(bytes)), "{spelling}");
        }
    }
}

#[test]
fn quantity_mistakes() {
    for (text, words) in [
        ("512m", "did you mean `512Mi`?"),
        ("2048", "did you mean `2048Mi`?"),
        ("8", "did you mean `8Gi`?"),
        ("0", "too little"),
        ("512Ki", "the least is 16Mi"),
        ("17Ti", "the limit is 16Ti"),
        ("1E", "the limit is 16Ti"),
        ("99Ei", "out of range"),
        ("1e999", "out of range"),
        ("1,5Gi", "comma"),
        ("1,024Mi", "comma"),
        ("-1Gi", "not a quantity"),
        ("1.2.3Gi", "not a quantity"),
        ("Gi", "not a quantity"),
        ("4 gigs", "not a quantity"),
        ("", "not a quantity"),
    ] {
        let message = Bytes::parse_ram(text).unwrap_err();
        assert!(message.contains(words), "{text}: {message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_quantity_round_trips(number: u64, shift in 0..64_u32) {
        for bytes in [Bytes(number << shift), Bytes(number >> shift)] {
            prop_assert_eq!(Bytes::parse(&bytes.to_string()), Ok(bytes));
        }
    }

    #[test]
    fn a_fraction_is_exact_and_rounds_up(thousandths in 0..10_000_000_u64) {
        let text = format!("{}.{:03}Gi", thousandths / 1000, thousandths % 1000);
        prop_assert_eq!(Bytes::parse(&text), Ok(Bytes((thousandths * GI).div_ceil(1000))));
    }
}
