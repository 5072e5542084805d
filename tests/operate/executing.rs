//! `exec` with a build's needs: streams that flow, and a command that can be ended.

use std::fs::File;
use std::io::Read;
use std::process::{Command, Stdio};

use crate::support::{
    BOOT_DISK, Finished, Host, Process, Runner, Signal, assert_contains, json, manifest, need,
};

/// Children of every kind that is hard to find or to end.
const FAMILY: &str = "/bin/sleep 1001 & (setsid /bin/sleep 1002 &); env -i /bin/sleep 1003 & \
    (trap '' TERM; exec /bin/sleep 1004) & trap 'echo last words; exit' TERM; echo began; wait";
const SLEEPERS: &str = "ps -o args | grep -c '^/bin/sleep 100'; true";

pub fn boot<'host>(host: &'host Host, rc: &str) -> Runner<'host> {
    host.guest_disk(BOOT_DISK, rc);
    host.write_spec(&manifest(json!({})));
    let vm = host.boot();
    vm.client(&["wait", "booted"]).success();
    vm
}

/// Of every value, and with no short period.
pub fn noise(length: usize) -> Vec<u8> {
    let step = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    let states = std::iter::successors(Some(1), step).take(length);
    states.map(|state| state.to_be_bytes()[0]).collect()
}

/// No file of ours, no process that the agent has started, and no file that it holds open.
#[track_caller]
pub fn wait_until_tidy(vm: &mut Runner) {
    vm.wait_sh(
        "find / -xdev -name '*vmrunner-*'; ps -o args | grep -x -e /bin/sh -e '{dd} .*'; \
         ls -l /proc/$(pidof qemu-ga)/fd | grep vmrunner-; true",
        "",
    );
}

pub fn block_file_calls(vm: &mut Runner) {
    let before = vm.status()["guest"]["agentConnections"].as_u64().unwrap();
    vm.sh("port-service org.qemu.guest_agent.0 qemu-ga --statedir /run -b guest-file-open --path");
    vm.wait_status("/guest/agentConnections", before + 1);
}

/// `Runner::sh` does not work meanwhile.
pub fn without_shell(vm: &mut Runner, work: impl FnOnce()) {
    vm.send_line("mv /bin/sh /bin/away; echo NO-SHELL");
    vm.expect("NO-SHELL");
    work();
    vm.send_line("mv /bin/away /bin/sh");
    vm.sh("true");
}

fn shell(host: &Host, options: &[&str], script: &str) -> Command {
    host.client(&[&["exec"], options, &["--", "sh", "-c", script]].concat())
}

/// With the file `in` as stdin, `out` as stdout and `err` as stderr.
fn with_files(host: &Host, script: &str) -> Option<i32> {
    let mut command = shell(host, &["-i"], script);
    command.stdin(File::open(host.path("in")).unwrap());
    command.stdout(File::create(host.path("out")).unwrap());
    command.stderr(File::create(host.path("err")).unwrap());
    command.status().unwrap().code()
}

#[test]
#[ignore = "boots a guest"]
fn streams_flow_and_the_command_ends_with_its_client() {
    let host = need!(Host::new());
    let mut vm = boot(&host, "");

    // Two conversations at once, and a freeze in the middle of them.
    let echo = "while read -r line; do printf '<%s>' $line; echo $line >&2; done; exit 3";
    let mut talks = [(); 2].map(|()| Process::spawn(&mut shell(&host, &["-i"], echo)));
    for word in ["before", "after"] {
        for (index, talk) in talks.iter_mut().enumerate() {
            talk.send_line(&format!("{word}{index}"));
            talk.expect(&format!("<{word}{index}>"));
        }
        if word == "before" {
            let agent = |name| {
                let request = json!({"command": "agent", "name": name, "arguments": {},
                    "timeoutSeconds": 100});
                let mut reply = String::new();
                let mut client = crate::raw_client(&host, &format!("{request}\n"));
                client.read_to_string(&mut reply).unwrap();
                assert_contains(&reply, "return");
            };
            agent("guest-fsfreeze-freeze");
            let mut late = Process::spawn(&mut shell(&host, &[], "echo late"));
            vm.sh("show summary");
            agent("guest-fsfreeze-thaw");
            assert_eq!((late.wait_exit(), late.log()), (0, String::new()));
        }
    }
    for (index, talk) in talks.iter_mut().enumerate() {
        talk.close_input();
        assert_eq!(talk.wait_exit(), 3);
        assert_eq!(talk.log(), format!("before{index}\nafter{index}\n"));
    }

    let bytes = noise(2_500_000);
    host.write("in", &bytes);
    assert_eq!(with_files(&host, "tee /proc/self/fd/2"), Some(0));
    assert!(host.read("out") == bytes && host.read("err") == bytes);
    assert_eq!(with_files(&host, "head -c 5"), Some(0));
    assert_eq!(host.read("out"), bytes[..5]);
    let starve = "head -c 1 >/dev/null; killall cat; wc -c";
    assert_eq!(with_files(&host, starve), Some(125));

    // A reader that stalls holds the command up, and one that leaves ends it.
    let mut flood = shell(&host, &[], "echo $$ >/run/flood; exec cat /dev/zero");
    let mut flood = flood.stdout(Stdio::piped()).spawn().unwrap();
    let mut reader = flood.stdout.take().unwrap();
    reader.read_exact(&mut [0]).unwrap();
    vm.wait_sh("pidof dd | wc -w", "1");
    let kibibytes: u32 = vm.sh("du -sk /run/vmrunner-* | cut -f1").parse().unwrap();
    assert!(kibibytes <= 2100, "{kibibytes}");
    drop(reader);
    assert_eq!(flood.wait().unwrap().code(), Some(141));
    assert!(vm.try_sh("kill -0 $(cat /run/flood)").is_err());

    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut client = Process::spawn(&mut shell(&host, &[], FAMILY));
        client.expect("began");
        vm.wait_sh(SLEEPERS, "4");
        client.signal(signal);
        assert_eq!(client.wait_exit(), 128 + signal as i32);
        if signal != Signal::SIGKILL {
            assert_eq!(client.output(), "began\nlast words\n");
            assert_eq!(vm.sh(SLEEPERS), "0");
        }
        vm.wait_sh(SLEEPERS, "0");
    }
    let slow = "printf so; printf far >&2; /bin/sleep 1000";
    let late = Finished::of(&mut shell(&host, &["--timeout", "3"], slow));
    late.assert_failure(125, &["far", "timed out"]);
    assert_eq!((&*late.stdout, &*vm.sh(SLEEPERS)), ("so", "0"));

    Finished::of(&mut shell(&host, &[], "/bin/sleep 1000 >/dev/null 2>&1 &")).success();
    assert_eq!(vm.sh(SLEEPERS), "1");
    // As `pgrep -f` would, it finds its words in no process but itself.
    let search = "exec /bin/grep -ls these-words /proc/[0-9]*/cmdline";
    let found = Finished::of(&mut shell(&host, &[], search)).stdout;
    assert_eq!(found.lines().count(), 1, "{found}");
    vm.sh("echo '#!/no/such/shell' >/run/script; chmod +x /run/script");
    (vm.client(&["exec", "--", "/run/script"])).assert_failure(125, &["/run/script"]);
    wait_until_tidy(&mut vm);

    let mut client = Process::spawn(&mut shell(&host, &[], "echo began; exec cat /dev/zero >&2"));
    client.expect("began");
    vm.shut_down();
    assert_eq!(client.wait_exit(), 125);
}

#[test]
#[ignore = "boots a guest"]
fn a_guest_that_cannot_stream_still_runs_commands_and_no_cut_is_a_success() {
    let host = need!(Host::new());
    let mut vm = boot(&host, "");
    let falls_back = |why: &str| {
        let mut client = Process::spawn(&mut host.client(&["exec", "-i", "--", "cat"]));
        client.send_line("passed");
        client.close_input();
        assert_eq!((client.wait_exit(), &*client.output()), (0, "passed\n"));
        assert_contains(&client.log(), why);
    };

    without_shell(&mut vm, || falls_back("no /bin/sh"));

    vm.sh("mount -t tmpfs -o size=64k none /run; mount -r -t tmpfs none /tmp");
    let flood = ["exec", "--", "dd", "if=/dev/zero", "bs=1M", "count=1"];
    vm.client(&flood).assert_failure(125, &["/run"]);
    vm.send_line("mount -o remount,ro /run; echo READ-ONLY");
    vm.expect("READ-ONLY");
    falls_back("/run is full or read-only");
    vm.send_line("umount /run");

    block_file_calls(&mut vm);
    falls_back("file commands are blocked");
    let mut client = Process::spawn(&mut shell(&host, &[], "echo so far; /bin/sleep 1000; true"));
    vm.wait_sh(SLEEPERS, "1");
    client.signal(Signal::SIGTERM);
    assert_eq!((client.wait_exit(), &*client.output()), (143, "so far\n"));
    assert_eq!(vm.sh(SLEEPERS), "0");
    host.write("in", noise(3 << 20));
    assert_eq!(with_files(&host, "touch /run/ran"), Some(125));
    assert!(vm.try_sh("ls /run/ran").is_err());

    let cut = vm.client(&["exec", "--", "dd", "if=/dev/zero", "bs=1M", "count=17"]);
    assert_eq!((cut.code, cut.stdout.len()), (125, 16 << 20));
    assert_contains(&cut.stderr, "cut the output short");
    wait_until_tidy(&mut vm);
}
