//! Each limit lets through what is at it, and refuses what is past it.

use super::{
    assert_refused, assert_warned, from_text, spec_of, vm, with_files, with_spec, with_vm,
};
use crate::spec::limits;

fn list(count: usize, item: impl Fn(usize) -> String) -> String {
    format!("[{}]", (0..count).map(item).collect::<Vec<_>>().join(","))
}

/// A valid manifest, but for what `status` holds.
fn with_status(status: &str) -> String {
    format!("{}status: {status}\n", with_vm(""))
}

#[test]
fn file_size() {
    let padded = |size: usize| {
        let yaml = with_vm("");
        "#".repeat(size - yaml.len() - 1) + "\n" + &yaml
    };
    spec_of(&padded(limits::FILE_BYTES));
    assert_refused(
        from_text(&padded(limits::FILE_BYTES + 1)),
        "the limit is 1 MiB",
    );
    let yaml = with_spec("vm: {}, cloudInit: {userDataFile: u}");
    let large = vec![b'#'; limits::FILE_BYTES + 1];
    assert_refused(
        with_files(yaml.as_bytes(), &[("u", &large)]),
        "the limit is 1 MiB",
    );
}

#[test]
fn nesting() {
    let nested = |depth: usize| with_status(&("[".repeat(depth - 1) + &"]".repeat(depth - 1)));
    spec_of(&nested(limits::NESTING));
    assert_refused(
        from_text(&nested(limits::NESTING + 1)),
        "the limit is 64 levels",
    );
    assert_refused(from_text(&"- ".repeat(1000)), "the limit is 64 levels");
    assert_refused(from_text("&a [*a]"), "the limit is 64 levels");
}

#[test]
fn deep_brackets_are_refused_through_any_disguise() {
    for level in [
        "[",
        "{a: ",
        "[\"]\",",
        "[']',",
        "['a'']',",
        "[\"\\\"]\",",
        "[#]\n",
        "[a #]\n,",
        "[a'b,",
        "[a\"b,",
        "[a#,",
        "[&a ']',",
        "[?']':",
        "[\"a\":']',",
        "[a: ']',",
        "[#\u{85}",
        "[a:'b,",
        "[a 'b,",
    ] {
        assert_refused(from_text(&level.repeat(1000)), "the limit is 64 levels");
    }
    for level in ["[!<]> a,", "[!a'b c,"] {
        assert!(from_text(&level.repeat(1000)).is_err());
    }
}

/// Each text has too many marks, so any other refusal was made before all of it was parsed.
#[test]
fn deep_brackets_are_refused_before_the_rest_is_parsed() {
    let deep = "[']',".repeat(limits::PUNCTUATION);
    for (start, words) in [
        ("a: ", "the limit is 64 levels"),
        ("a: b\n---\na: ", "the limit is 64 levels"),
        ("a: !!int x\nb: ", "does not fit its `!!` tag"),
        ("a: !x y\nb: ", "tags are not supported"),
    ] {
        assert_refused(from_text(&format!("{start}{deep}")), words);
    }
}

#[test]
fn many_shallow_brackets_load_wherever_the_text_is_cut() {
    let item = "- {a: 'x, [y', b: http://c, d: [\"{\"]} # [\n";
    for shift in 0..5 {
        let start = "- []\n".repeat(shift);
        spec_of(&with_status(&format!("\n{start}{}", item.repeat(1500))));
    }
}

#[test]
fn brackets_in_scripts_do_not_add_up() {
    let script = "  [ \"${a[0]}\" = ']' ] && echo \"it's {\" # [x]\n  f() { echo ${#a[@]} $#; }\n  printf '\\033[0m'\n";
    spec_of(&with_status(&format!("|\n{}", script.repeat(2000))));
}

#[test]
fn values_and_aliases() {
    spec_of(&with_status(&list(limits::VALUES - 100, |_| "1".into())));
    let many = |count| from_text(&with_status(&list(count, |_| "1".into())));
    assert_refused(many(limits::VALUES), "the limit is 100000");
    assert_refused(many(limits::PUNCTUATION), "the limit is 150000");

    let level = |n: usize| format!("&a{} {}", n + 1, list(9, |_| format!("*a{n}")));
    assert_refused(
        from_text(&format!("[&a0 x, {}]", list(12, level))),
        "aliases expanded",
    );
    for long in ["x".repeat(100_000), format!("0.{}1", "0".repeat(100_000))] {
        let yaml = format!("[&a {long}, {}]", list(100, |_| "*a".into()));
        assert_refused(from_text(&yaml), "more than 8 MiB");
    }
    assert_refused(from_text("%TAG !a! b\n---\na"), "`%TAG` is not supported");
}

#[test]
fn pci_slots() {
    let devices = |nics, disks| {
        let nics = list(nics, |_| "{user: {}}".into());
        format!(
            "networks: {nics}, disks: {}",
            list(disks, |n| format!("{{file: d{n}}}"))
        )
    };
    assert_eq!(vm(&devices(4, 68)).disks.len(), 68);
    assert_refused(
        from_text(&with_vm(&devices(5, 68))),
        "need 73 PCI slots: the limit is 72",
    );
    let with_seed = with_spec(&format!("cloudInit: {{}}, vm: {{{}}}", devices(4, 68)));
    assert_refused(from_text(&with_seed), "and the cloud-init seed need 73");
    assert_refused(
        from_text(&with_vm(&devices(0, 5000))),
        "5000 items are too many",
    );
}

#[test]
fn cd_drives_and_forwards() {
    let drives = |count| format!("disks: {}", list(count, |_| "{cdrom: {}}".into()));
    assert_eq!(vm(&drives(6)).cdroms.len(), 6);
    assert_refused(from_text(&with_vm(&drives(7))), "the limit is 6");
    let forwards = |count| {
        let items = list(count, |n| format!("{{hostPort: {n}, guestPort: 1}}"));
        format!("networks: [{{user: {{forwards: {items}}}}}]")
    };
    vm(&forwards(256));
    assert_refused(from_text(&with_vm(&forwards(257))), "the limit is 256");
}

#[test]
fn counts_sizes_and_lengths() {
    let arguments = |count| format!("extraArgs: {}", list(count, |_| "a".into()));
    let line = |bytes: usize| format!("cpuModel: {}", "a".repeat(bytes));
    let disk = |fields: &str| format!("disks: [{{file: a, {fields}}}]");
    let name = |bytes: usize| disk(&format!("name: {}", "a".repeat(bytes)));
    let spice = |fields: &str| format!("displays: [{{spice: {{{fields}}}}}]");
    let ticket = |bytes: usize| spice(&format!("ticket: {}", "a".repeat(bytes)));
    for (at, past, words) in [
        (arguments(1024), arguments(1025), "1024"),
        (line(4095), line(4096), "4095"),
        (disk("size: 1Pi"), disk("size: 1025Ti"), "1024Ti"),
        (disk("size: 64Ki"), disk("size: 63Ki"), "size"),
        (name(20), name(21), "20"),
        (ticket(60), ticket(61), "60"),
        (spice("usbRedirects: 14"), spice("usbRedirects: 15"), "14"),
        (
            "display: {outputs: 16}".into(),
            "display: {outputs: 17}".into(),
            "16",
        ),
        (
            "maximumCpus: 1024".into(),
            "maximumCpus: 1025".into(),
            "1024",
        ),
        (
            "minimumRam: 1G".into(),
            "minimumRam: 1Gi".into(),
            "above the `maximumRam`",
        ),
        (
            "hardwareRevision: 2".into(),
            "hardwareRevision: 3".into(),
            "0 to 2",
        ),
        ("maximumRam: 16Ti".into(), "maximumRam: 17Ti".into(), "16Ti"),
        (
            "maximumRam: 16Mi".into(),
            "maximumRam: 15Mi".into(),
            "maximumRam",
        ),
    ] {
        vm(&at);
        assert_refused(from_text(&with_vm(&past)), words);
    }
}

#[test]
fn what_qemu_does_only_in_part_gets_a_warning() {
    let topology = |sockets, cores| {
        format!("cpuTopology: {{sockets: {sockets}, coresPerDie: {cores}, threadsPerCore: 2}}")
    };
    let forward = |protocol| {
        let rule = format!("{{hostPort: 53, guestPort: 53, protocol: {protocol}}}");
        format!("networks: [{{user: {{restrict: true, forwards: [{rule}]}}}}]")
    };
    for (fine, odd, words) in [
        (topology(2, 63), topology(3, 36), "CPU ids"),
        (forward("tcp"), forward("udp"), "replies on a UDP forward"),
    ] {
        assert!(from_text(&with_vm(&fine)).unwrap().warnings.is_empty());
        assert_warned(&from_text(&with_vm(&odd)).unwrap(), &[words]);
    }
}

#[test]
fn messages() {
    let keys: String = (0..1000).map(|n| format!("k{n}: 1,")).collect();
    let errors = from_text(&with_vm(&keys)).unwrap_err().0;
    assert_eq!(errors.len(), limits::MESSAGES + 1);
    assert_eq!(errors.last().unwrap(), "and 900 more");
}
