//! The guest with real cloud-init and sshd, run by a user who is not root.

use std::time::Duration;

use crate::server::Server;
use crate::support::fixtures::{PROJECT, VMRUNNER};
use crate::support::wait::wait_within;
use crate::support::{Finished, Host, Process, Signal, assert_contains, need, run, skip, try_run};
use crate::user::User;
use crate::{cloud_guest, host_port, names_in, project_file, replaced, sha256};

const DEBIAN: &str =
    "https://cloud.debian.org/images/cloud/trixie/latest/debian-13-genericcloud-amd64.qcow2";
/// Emulated, on a busy machine, Debian takes minutes.
const BOOT: Duration = Duration::from_secs(600);

/// YAML 1.1, which cloud-init reads, takes the MAC for a number and a bare `no` for false.
const SPEC: &str = r#"
apiVersion: vmoperator.jdrupes.org/v1
kind: VirtualMachine
metadata: {name: web-1}
spec:
  vm:
    firmware: bios
    currentCpus: 1
    maximumRam: 512Mi
    disks:
      - {file: disk.qcow2, source: "@URL@", sha256: "@SUM@", size: 3Gi}
    networks:
      - user:
          mac: 52:54:00:12:34:56
          forwards: [{hostPort: 0, guestPort: 22}]
  cloudInit:
    userData:
      users:
        - name: tester
          ssh_authorized_keys: ["@KEY@"]
      write_files:
        - {path: /etc/answer, content: "no", permissions: "0644"}
        - {path: /etc/private, content: 52:54:00:12:34:56, permissions: "0604"}
    networkConfig:
      version: 1
      config:
        - type: physical
          name: lan7
          mac_address: 52:54:00:12:34:56
          subnets:
            - {type: static, address: 10.0.2.15/24}
"#;

fn finish(process: &mut Process) -> i32 {
    wait_within(BOOT, "the process to end", || {
        (!process.is_alive()).then_some(()).ok_or_else(String::new)
    });
    process.wait_exit()
}

/// Returns with the host's port for SSH, once that is served.
fn boot(user: &User) -> (Process, u64) {
    let mut vm = Process::spawn(&mut user.vmrunner(&["-c", "vm.yaml", "--console"]));
    let mut waiter = Process::spawn(&mut user.vmrunner(&["wait", "--port", "22"]));
    wait_within(BOOT, "sshd", || {
        vm.assert_alive("sshd listened");
        (!waiter.is_alive()).then_some(()).ok_or_else(String::new)
    });
    assert_eq!(waiter.wait_exit(), 0);
    let status = Finished::of(&mut user.vmrunner(&["status", "--json"])).json();
    (vm, host_port(&status, 22))
}

#[test]
#[ignore = "boots a guest"]
fn a_cloud_image_gives_a_login_and_keeps_its_host_key() {
    let host = need!(Host::new());
    let image = need!(cloud_guest());
    need!(skip::program("ssh"));
    let (server, sum) = (Server::http(&image), sha256(&image));
    run(&[
        "ssh-keygen",
        "-t",
        "ed25519",
        "-N",
        "",
        "-f",
        &host.path("key"),
    ]);
    let key = String::from_utf8(host.read("key.pub")).unwrap();
    let spec = replaced(SPEC, "@URL@", &server.url("/debian.img"));
    let spec = replaced(&replaced(&spec, "@SUM@", &sum), "@KEY@", key.trim());
    host.write("vm.yaml", &spec);
    let user = User::own(&host);
    let ssh = |port: u64, new_keys: &str, command: &str| {
        let mut ssh = user.command("ssh");
        ssh.args(["-F", "none", "-i", "key", "-p", &port.to_string()])
            .args(["-oBatchMode=yes", "-oUserKnownHostsFile=known_hosts"])
            .arg("-oHostKeyAlias=vm")
            .arg(format!("-oStrictHostKeyChecking={new_keys}"))
            .args(["tester@127.0.0.1", command]);
        Finished::of(&mut ssh).success()
    };
    let root_gib = "echo $(($(stat -f -c '%b * %S' /) >> 30))";

    let (mut vm, port) = boot(&user);
    let report = format!(
        "id -un; hostname; {root_gib}; stat -c %a /etc/answer /etc/private; \
         grep -h . /etc/answer /etc/private /sys/class/net/lan7/address; ip -4 -o address show lan7"
    );
    let report = ssh(port, "accept-new", &report);
    let lines: Vec<_> = report.lines().collect();
    let mac = "52:54:00:12:34:56";
    assert_eq!(
        lines[..8],
        ["tester", "web-1", "2", "644", "604", "no", mac, mac]
    );
    assert_contains(lines[8], "10.0.2.15/24");
    assert!(!lines[8].contains("dynamic"), "{report}");
    vm.signal(Signal::SIGTERM);
    assert_eq!(finish(&mut vm), 0);

    host.write("vm.yaml", replaced(&spec, "size: 3Gi", "size: 6Gi"));
    let (mut vm, port) = boot(&user);
    assert_eq!(ssh(port, "yes", root_gib), "5");
    vm.signal(Signal::SIGTERM);
    assert_eq!(finish(&mut vm), 0);

    assert_eq!(server.requests(), ["GET /debian.img"]);
    assert_eq!(sha256(&image), sum);
    host.assert_nothing_left();
}

/// The fenced block of the page whose first or second line is `# NAME`.
fn block<'page>(page: &'page str, name: &str) -> &'page str {
    let blocks = page.split("```").skip(1).step_by(2);
    let mut texts = blocks.map(|block| block.split_once('\n').unwrap().1);
    let title = format!("# {name}");
    let is_it = |text: &&str| text.lines().take(2).any(|line| line == title);
    texts.find(is_it).expect(name)
}

#[test]
#[ignore = "boots a guest"]
fn the_documented_ci_recipe_returns_the_status_of_the_tests() {
    let host = need!(Host::new());
    let image = need!(cloud_guest());
    let server = Server::http(&image);
    let page = project_file("docs/guides/ci-job.md");
    let spec = replaced(block(&page, "ci.yaml"), DEBIAN, &server.url("/debian.img"));
    let small = "  vm:\n    firmware: bios\n    currentCpus: 1\n";
    host.write("ci.yaml", replaced(&spec, "  vm:\n", small));
    host.write("ci.sh", block(&page, "ci.sh"));
    host.write("test.sh", "echo \"tested on $(hostname)\"\nexit 42\n");
    crate::support::run(&["chmod", "+x", &host.path("test.sh")]);
    let user = User::own(&host);
    let before = names_in(&host, "");

    let mut job = Process::spawn(user.command("sh").arg("ci.sh"));
    assert_eq!(finish(&mut job), 42);
    assert_contains(&job.output(), "status: done");
    assert_contains(&job.output(), "tested on ci-");
    host.assert_nothing_left();
    std::fs::remove_dir(host.path("results")).unwrap();
    assert_eq!(names_in(&host, ""), before);
    assert_eq!(names_in(&host, "tmp"), [""; 0]);
}

#[test]
fn the_sample_is_valid_and_names_the_image_of_the_recipe() {
    let sample = format!("{PROJECT}/config-samples/cloud-image.yaml");
    let check = [VMRUNNER, "check", "--json", "-c", &sample];
    let checked = try_run(&check);
    assert_eq!(checked.stderr, "");
    assert_contains(&checked.success(), DEBIAN);
}
