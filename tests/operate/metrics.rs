//! `--listen`, and `probe`, which gives the same answers.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use nix::sys::signal::kill;

use crate::support::network::HOST_ON_BRIDGE;
use crate::support::{
    BOOT_DISK, Finished, Host, MIB, PATIENCE, Runner, SPEC, Signal, assert_contains, fixtures,
    json, manifest, need, wait_for,
};
use crate::{diskless, manual, qemu_pid, start_paused, unattended};

const ADDRESS: &str = "127.0.0.1:9100";

/// The status code and the body.
fn http(request: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(ADDRESS).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let request = format!("{request} HTTP/1.1\r\nHost: test\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), body.to_owned())
}

struct Page(String);

impl Page {
    fn scrape() -> Self {
        let (code, body) = http("GET /metrics");
        assert_eq!(code, 200);
        Self(body)
    }

    fn find(&self, series: &str) -> Option<u64> {
        let start = format!("vmrunner_{series} ");
        let mut lines = self.0.lines();
        lines.find_map(|line| line.strip_prefix(&start)?.parse().ok())
    }

    #[track_caller]
    fn get(&self, series: &str) -> u64 {
        match self.find(series) {
            Some(value) => value,
            None => panic!("no {series} in:\n{}", self.0),
        }
    }

    /// Scrapes until `holds`. What QEMU or the guest is slow to tell is left out of a page.
    #[track_caller]
    fn when(series: &str, holds: impl Fn(u64) -> bool) -> u64 {
        wait_for(series, || {
            let page = Self::scrape();
            page.find(series)
                .filter(|value| holds(*value))
                .ok_or(page.0)
        })
    }
}

#[test]
#[ignore = "boots a guest"]
fn metrics_pass_promtool_and_move_with_the_guest() {
    let promtool = need!(fixtures::fixture(
        "promtool/promtool",
        "scripts/unpack-promtool"
    ));
    let host = need!(Host::new());
    host.network.add_bridge("br0", 1500);
    host.guest_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({
        "networks": [{"name": "lan", "tap": {"bridge": "br0"}}],
        "disks": [{"file": BOOT_DISK}, {"file": "odd \"name\\.raw", "size": "16Mi"}],
    })));
    let mut vm = host.boot_with(&["--listen", ADDRESS]);
    vm.client(&["wait", "booted"]).success();

    let disk = format!(r#"{{disk="{}"}}"#, host.path(r#"odd \"name\\.raw"#));
    let grows_by = |vm: &mut Runner, series: &str, mib: u64, work: &mut dyn FnMut(&mut Runner)| {
        let before = Page::when(series, |_| true);
        work(vm);
        let growth = Page::when(series, |value| value >= before + mib * MIB) - before;
        assert!(growth < (mib + 1) * MIB, "{series} grew by {growth}");
    };
    grows_by(
        &mut vm,
        &format!("disk_written_bytes_total{disk}"),
        3,
        &mut |vm| {
            vm.sh("dd if=/dev/zero of=/dev/vdb bs=1M count=3 oflag=direct");
        },
    );
    grows_by(
        &mut vm,
        &format!("disk_read_bytes_total{disk}"),
        5,
        &mut |vm| {
            vm.sh("dd if=/dev/vdb of=/dev/null bs=1M count=5 iflag=direct");
        },
    );
    let server = TcpListener::bind((HOST_ON_BRIDGE, 7001)).unwrap();
    let transfer = |vm: &mut Runner, command: &str, serve: fn(TcpStream)| {
        vm.sh(&format!(
            "nc {HOST_ON_BRIDGE} 7001 -e {command} >/dev/null 2>&1 &"
        ));
        server.set_nonblocking(true).unwrap();
        let (stream, _) = wait_for("the guest", || server.accept().map_err(|e| e.to_string()));
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        serve(stream);
    };
    grows_by(
        &mut vm,
        r#"network_transmit_bytes_total{network="lan"}"#,
        2,
        &mut |vm| {
            transfer(vm, "head -c 2097152 /dev/zero", |mut stream| {
                stream.read_exact(&mut vec![0; 2 << 20]).unwrap();
            });
        },
    );
    grows_by(
        &mut vm,
        r#"network_receive_bytes_total{network="lan"}"#,
        1,
        &mut |vm| {
            transfer(vm, "dd of=/dev/null", |mut stream| {
                stream.write_all(&vec![0; 1 << 20]).unwrap();
            });
        },
    );

    let total: u64 = vm.sh("show ram").parse().unwrap();
    Page::when("guest_memory_total_bytes", |bytes| bytes / MIB == total);
    let available = Page::when("guest_memory_available_bytes", |_| true);
    vm.sh("dd if=/dev/zero of=/tmp/ballast bs=1M count=64");
    Page::when("guest_memory_available_bytes", |now| {
        now + 40 * MIB < available
    });
    // Nothing goes on asking the guest between requests.
    let timer =
        json!({"path": "/machine/peripheral/balloon", "property": "guest-stats-polling-interval"});
    wait_for("QEMU's timer to be off", || {
        let seconds = vm.client(&["qmp", "qom-get", &timer.to_string()]).success();
        if seconds == "0" { Ok(()) } else { Err(seconds) }
    });

    vm.client(&["resize", "--cpus", "2", "--ram", "384Mi", "--wait"])
        .success();
    host.write(SPEC, "{");
    let status = vm.wait_status("/specsRefused", 1);
    let page = Page::scrape();
    for (series, value) in [
        (r#"state{state="running"}"#, 1),
        (r#"state{state="paused"}"#, 0),
        ("cpus_current", 2),
        ("cpus_desired", 2),
        ("cpus_maximum", 4),
        ("ram_current_bytes", 384 * MIB),
        ("ram_desired_bytes", 384 * MIB),
        ("spec_error", 1),
        ("spec_errors_total", 1),
        ("guest_agent_connected", 1),
        ("start_time_seconds", status["startTime"].as_u64().unwrap()),
    ] {
        assert_eq!(page.get(series), value, "{series}");
    }
    let manual = manual();
    for line in page
        .0
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE vmrunner_"))
    {
        let name = line.split(' ').next().unwrap();
        assert!(
            manual.contains(&format!("`{name}")),
            "the manual lacks {name}"
        );
    }

    let check = |text: &str| {
        host.write("page", text);
        let mut command = Command::new("sh");
        command.args([
            "-c",
            r#""$0" check metrics <"$1""#,
            &promtool,
            &host.path("page"),
        ]);
        Finished::of(&mut command)
    };
    assert_eq!(check(&page.0).success(), "");
    assert_ne!(check(&page.0.replace("panics_total", "panics")).code, 0);
    vm.shut_down();
}

#[test]
#[ignore = "starts QEMU"]
fn metrics_show_each_device_as_wanted_against_actual() {
    let host = need!(Host::new());
    let disk = |name, size| json!({"name": name, "file": name, "size": size});
    let spec = |disks| diskless(json!({"disks": disks}));
    host.write_spec(&spec(json!([disk("a", "1Mi"), disk("b", "1Mi")])));
    let mut vm = start_paused(&host, &["--listen", ADDRESS]);
    vm.apply(&spec(json!([disk("a", "2Mi"), {"name": "c", "file": "c"}])));
    let of = |metric, name| format!(r#"device_{metric}{{kind="disk",device="{name}"}}"#);
    Page::when(&of("size_bytes", "a"), |size| size == 2 * MIB);
    let failed = r#"device_state{kind="disk",device="c",state="failed"}"#;
    Page::when(failed, |value| value == 1);
    // A guest that does not run lets go of nothing.
    let page = Page::scrape();
    let pair = |name| ["wanted", "present"].map(|metric| page.get(&of(metric, name)));
    assert_eq!(["a", "b", "c"].map(pair), [[1, 1], [0, 1], [1, 0]]);
    assert_eq!(page.get("pending_changes"), 1);
}

#[test]
#[ignore = "starts QEMU"]
fn health_and_readiness_follow_qemu() {
    let host = need!(Host::new());
    host.write_spec(&diskless(json!({})));
    let taken = TcpListener::bind(ADDRESS).unwrap();
    Finished::of(unattended(&host).args(["--listen", ADDRESS])).assert_failure(3, &[ADDRESS]);
    drop(taken);

    let mut vm = start_paused(&host, &["--listen", ":9100"]);
    let _idle = TcpStream::connect(ADDRESS).unwrap();
    let assert_answers = |vm: &Runner, live: bool, ready: bool| {
        for (path, probe, good) in [("/healthz", "live", live), ("/readyz", "ready", ready)] {
            let expected = if good { (200, 0) } else { (503, 1) };
            let code = http(&format!("GET {path}")).0;
            assert_eq!(
                (code, vm.client(&["probe", probe]).code),
                expected,
                "{path}"
            );
        }
    };
    assert_answers(&vm, true, false);
    assert_contains(&http("GET /readyz").1, "paused");
    assert_eq!(Page::scrape().get(r#"state{state="paused"}"#), 1);
    assert_eq!(http("HEAD /healthz"), (200, String::new()));
    assert_eq!((http("POST /healthz").0, http("GET /stop").0), (405, 404));
    vm.client(&["resume"]).success();
    assert_answers(&vm, true, true);

    let qemu = qemu_pid(&vm);
    kill(qemu, Signal::SIGSTOP).unwrap();
    vm.wait_status("/responsive", false);
    assert_answers(&vm, false, false);
    assert_eq!(Page::scrape().get("qemu_responsive"), 0);
    kill(qemu, Signal::SIGCONT).unwrap();
    vm.wait_status("/responsive", true);
    assert_answers(&vm, true, true);
}
