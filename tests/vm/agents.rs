//! The guest agent, VM-Operator's login agent, and what else that manager asks of a runner.

use std::io::Write;
use std::os::unix::net::UnixStream;

use crate::format::{Format, in_both_formats};
use crate::support::*;

fn the_agent_reports_the_system_across_a_reset_and_shuts_it_down(format: Format) {
    let spec = |resets: u64| {
        let cloud_init = json!({"userData": {"hostname": "seeded"}});
        let beside_vm = json!({"resetCounter": resets, "cloudInit": cloud_init});
        format.spec(json!({"display": {"outputs": 3}}), beside_vm)
    };
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "touch /run/ignore-power");
    host.write_spec(&spec(5));
    let mut vm = host.boot();

    let status = vm.wait_status("/guest/booted", true);
    assert_eq!(status["guest"]["osinfo"]["id"], "vmrunner-test");
    assert_eq!(
        status["guest"]["osinfo"]["kernel-release"],
        vm.sh("uname -r")
    );
    assert_eq!(vm.sh("show outputs"), "3");
    let user_data = vm.sh("show seed user-data");
    assert!(
        user_data.starts_with("#cloud-config\n") && user_data.contains("seeded"),
        "{user_data}"
    );
    assert_contains(&vm.sh("show seed meta-data"), "instance-id");

    // A lower count is only a new baseline, so that 1 is an increase.
    vm.apply(&spec(0));
    vm.sh("touch /run/first-boot");
    vm.apply(&spec(1));
    vm.wait_ready();
    assert!(vm.try_sh("test -e /run/first-boot").is_err());
    assert_eq!(vm.output().matches("GUEST-READY").count(), 2);

    // The agent is asked anew when its port opens again.
    vm.sh("sed -i s/^ID=.*/ID=upgraded/ /etc/os-release && agent real");
    vm.wait_status("/guest/osinfo/id", "upgraded");
    vm.shut_down();
    assert_contains(&vm.output(), "GUEST-SHUTDOWN by=agent");
}
in_both_formats!(the_agent_reports_the_system_across_a_reset_and_shuts_it_down);

#[test]
#[ignore = "needs QEMU and root"]
fn an_exec_ends_with_its_agent_and_the_next_one_works() {
    const GONE: &str = "the command's result is lost";
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "agent=absent");
    host.write_spec(&manifest(json!({})));
    let mut vm = host.boot();
    let exec = |script: &str| host.client(&["exec", "--", "sh", "-c", script]);
    let finished = |script: &str| Finished::of(&mut exec(script));
    let start_agent = |vm: &mut Runner| {
        vm.sh("agent real");
        vm.client(&["wait", "booted"]).success();
    };
    let start_sleeper = |vm: &mut Runner| {
        let client = Process::spawn(&mut exec("touch /run/began; exec sleep 1000"));
        vm.wait_sh("rm /run/began", "");
        client
    };
    finished("true").assert_failure(125, &["install qemu-guest-agent"]);

    start_agent(&mut vm);
    let mut client = start_sleeper(&mut vm);
    vm.sh("agent absent");
    assert_eq!(client.wait_exit(), 125);
    assert_contains(&client.log(), GONE);

    // A client that has missed the change does not ask the next agent about its process id.
    start_agent(&mut vm);
    let mut client = start_sleeper(&mut vm);
    client.signal(Signal::SIGSTOP);
    vm.sh("agent real");
    vm.wait_status("/guest/agentConnections", 3);
    client.signal(Signal::SIGCONT);
    assert_eq!(client.wait_exit(), 125);
    assert_contains(&client.log(), GONE);

    // The question of a client that has left does not stay in the next one's way.
    vm.sh("killall -STOP qemu-ga");
    let mut left = UnixStream::connect(host.path("run/control.sock")).unwrap();
    let unanswered = json!({"command": "agent", "name": "guest-shutdown", "arguments": {},
        "timeoutSeconds": 1000});
    writeln!(left, "{unanswered}").unwrap();
    vm.status();
    drop(left);
    vm.sh("killall -CONT qemu-ga");
    assert_eq!(finished("echo next").success(), "next");

    finished("reboot -f").assert_failure(125, &[GONE]);
    let away = finished("true");
    away.assert_failure(125, &["not connected at the moment"]);
    assert!(!away.stderr.contains("install"));
    vm.wait_ready();
    start_agent(&mut vm);
    assert_eq!(finished("echo back").success(), "back");
    vm.shut_down();
}

fn the_wanted_user_is_logged_in(format: Format) {
    let spec = |user: Option<&str>, cpus: u64| {
        let display = json!({"outputs": 1, "loggedInUser": user});
        format.spec(json!({"display": display, "currentCpus": cpus}), json!({}))
    };
    let commands = "cat /run/vmop.log";
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "vmop=absent");
    host.write_spec(&spec(Some("alice"), 1));
    let mut vm = host.boot();
    assert_eq!(vm.status()["guest"]["login"], "VmopAgentDisconnected");

    // Nobody is logged in before the agent confirms it.
    vm.sh("touch /run/vmop-hold && vmop real");
    vm.wait_sh(commands, "login alice");
    let guest = &vm.status()["guest"];
    assert_eq!(guest["vmopAgentConnected"], true);
    assert_eq!(guest["login"], "Processing");
    assert_eq!(guest["loggedInUser"], Value::Null);
    vm.sh("rm /run/vmop-hold");
    assert_eq!(
        vm.wait_status("/guest/loggedInUser", "alice")["guest"]["login"],
        "LoggedIn"
    );

    // Another edit must not repeat the command, which would end the user's desktop.
    vm.apply(&spec(Some("alice"), 2));
    vm.apply(&spec(Some("bob"), 2));
    vm.wait_status("/guest/loggedInUser", "bob");
    assert_eq!(vm.sh(commands), "login alice\nlogin bob");

    vm.sh("rm /run/vmop.log && vmop real");
    vm.wait_sh(commands, "login bob");

    vm.apply(&spec(None, 2));
    vm.wait_sh(commands, "login bob\nlogout");
    vm.wait_status("/guest/loggedInUser", Value::Null);
    vm.wait_status("/guest/login", "NotRequested");

    vm.apply(&spec(Some("root"), 2));
    vm.expect_log("root may not log in");
    assert_eq!(vm.status()["guest"]["loggedInUser"], Value::Null);
    vm.shut_down();
}
in_both_formats!(the_wanted_user_is_logged_in);
