//! `cp`, judged by what the guest's and the host's own tools see.

use crate::ask;
use crate::executing::{block_file_calls, boot, noise, wait_until_tidy, without_shell};
use crate::support::{Finished, Host, Process, Signal, need, run};

/// Every name, kind, mode, link and content below the working directory, and each file's time.
const SURVEY: &str = r"{ find . -exec stat -c '%n %A' {} +; find . -type l -exec readlink {} \; ;
    find . -type f -exec md5sum {} + -exec stat -c '%n %Y' {} +; } | LC_ALL=C sort";

/// In place of `/bin/sh`. It holds a script just before it puts a file `2` in place, and tells when
/// one that deals with a draft has ended.
const HOLDING_SHELL: &str = r#"#!/bin/ash
[ $# = 0 ] || exec /bin/ash "$@"
mv() {
    case $3 in */2) : >/run/held; read -r _ </run/gate ;; esac
    command mv "$@"
}
script=$(cat)
eval "$script"
code=$?
case $script in draft=*) : >/run/ended ;; esac
exit $code
"#;

#[test]
fn exactly_one_path_is_in_the_guest() {
    ask(&["cp", "a", "web:/b"]).assert_failure(2, &[":/tmp", "--name"]);
    ask(&["cp", "a", ":b"]).assert_failure(2, &["absolute"]);
}

#[test]
#[ignore = "boots a guest"]
fn files_and_folders_go_both_ways_and_a_failure_costs_nothing() {
    let host = need!(Host::new());
    let mut vm = boot(&host, "");
    let command = |from: &str, to: &str| {
        let mut command = host.client(&["cp", from, to]);
        command.current_dir(host.path(""));
        command
    };
    let cp = |from: &str, to: &str| Finished::of(&mut command(from, to));
    let here = |script: &str| run(&["sh", "-ec", &format!("cd {}; {script}", host.path(""))]);
    let survey = |folder: &str| format!("cd {folder}; {}", SURVEY.replace('\n', ""));

    host.write("big", noise(1_300_000));
    host.write("src/.hidden/it's a $file", noise(70_000));
    host.write(&format!("src/{0}/{0}", "long".repeat(30)), "");
    host.write("src/run", "new");
    here("chmod 750 big src/run; mkdir -m 1500 src/empty; ln -s /etc src/link; mkdir back");

    cp("big", ":/tmp").success();
    assert_eq!(vm.sh("md5sum </tmp/big"), here("md5sum <big"));
    assert_eq!(vm.sh("stat -c %a /tmp/big"), "750");
    cp(":/tmp/big", "back").success();
    assert_eq!(here("cmp big back/big; stat -c %a back/big"), "750");
    vm.sh("echo old >/tmp/owned; chown 7:8 /tmp/owned; ln -s owned /tmp/link");
    cp("src/run", ":/tmp/link").success();
    assert_eq!(
        vm.sh("stat -c %u:%g /tmp/owned; cat /tmp/owned"),
        "7:8\nnew"
    );

    cp("src", ":/tmp/work").success();
    assert_eq!(vm.sh(&survey("/tmp/work")), here(&survey("src")));
    cp(":/tmp/work", "back").success();
    assert_eq!(here(&survey("back/work")), here(&survey("src")));

    // A folder that is there is added to.
    vm.sh("cd /tmp/work; echo old >run; echo own >.hidden/own; ln .hidden/own twin");
    cp("src/.", ":/tmp/work").success();
    assert_eq!(vm.sh("cd /tmp/work; cat .hidden/own run"), "own\nnew");
    here("echo mine >back/work/mine; echo old >back/work/run");
    cp(":/tmp/work/", "back").success();
    assert_eq!(here("cd back/work; cat mine twin run"), "mine\nown\nnew");

    cp("missing", ":/tmp").assert_failure(1, &["missing", "No such file"]);
    cp(":/missing", "back/big").assert_failure(1, &["/missing", "no such file"]);
    cp("big", ":/no/where").assert_failure(1, &["no folder /no"]);
    cp("big", ":/tmp/new/").assert_failure(1, &["no folder /tmp/new/"]);
    cp("src", ":/tmp/big").assert_failure(1, &["not a folder"]);
    cp(":/dev/zero", "back").assert_failure(1, &["regular file"]);
    vm.sh("mount -t tmpfs -o size=32k none /mnt; echo old >/mnt/big; echo old >/mnt/run");
    cp("big", ":/mnt").assert_failure(1, &["No space"]);
    cp("src/.", ":/mnt").assert_failure(1, &["No space"]);
    assert_eq!(vm.sh("ls -A /mnt; cat /mnt/*"), "big\nrun\nold\nold");

    vm.sh("truncate -s 10G /tmp/huge");
    let mut client = Process::spawn(&mut command(":/tmp/huge", "back/big"));
    crate::support::wait_until("the copy to begin", || {
        !here("find back -name content -size +0").is_empty()
    });
    client.signal(Signal::SIGTERM);
    assert_eq!(client.wait_exit(), 143);
    assert_eq!(here("cmp big back/big; ls -A back"), "big\nwork");
    here("truncate -s 10G huge");
    let mut client = Process::spawn(&mut command("huge", ":/tmp/big"));
    vm.wait_sh("find /tmp -name content -size +0 | wc -l", "1");
    client.signal(Signal::SIGKILL);
    wait_until_tidy(&mut vm);
    assert_eq!(vm.sh("md5sum </tmp/big"), here("md5sum <big"));

    // A folder is all old if `cp` ends while it is on its way, and all new once it has arrived.
    here("mkdir set; for n in 1 2 3; do echo new >set/$n; done; mv huge set/4");
    vm.sh("mkdir /tmp/set; for n in 1 2 3; do echo old >/tmp/set/$n; done");
    let set = "cd /tmp/set; echo $(ls -A) $(cat 1 2 3)";
    let mut client = Process::spawn(&mut command("set", ":/tmp"));
    vm.wait_sh("find /tmp/set -name 4 -size +0 | wc -l", "1");
    client.signal(Signal::SIGTERM);
    assert_eq!(client.wait_exit(), 143);
    assert_eq!(vm.sh(set), "1 2 3 old old old");
    here("rm set/4");
    host.write("holding", HOLDING_SHELL);
    cp("holding", ":/bin").success();
    vm.sh("mkfifo /run/gate; chmod +x /bin/holding; ln -sf holding /bin/sh");
    let mut client = Process::spawn(&mut command("set", ":/tmp"));
    vm.wait_sh("cat /run/held && cat /tmp/set/[123] | xargs", "new old old");
    // The runner then tries to discard the draft.
    client.signal(Signal::SIGKILL);
    vm.wait_sh("cat /run/ended", "");
    vm.sh("ln -sf busybox /bin/sh; echo >/run/gate");
    vm.wait_sh(set, "1 2 3 new new new");

    let there_and_back = |name: &str| {
        cp("src/run", &format!(":/tmp/{name}")).success();
        cp(&format!(":/tmp/{name}"), name).success();
        assert_eq!(host.read(name), b"new");
    };
    without_shell(&mut vm, || there_and_back("shell-less"));
    block_file_calls(&mut vm);
    there_and_back("blocked");
    assert_eq!(vm.sh("stat -c %a /tmp/shell-less /tmp/blocked"), "750\n750");
    wait_until_tidy(&mut vm);
}
