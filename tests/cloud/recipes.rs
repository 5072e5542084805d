//! The recipes of the README and of the guide to appliances, as they are written.

use std::fs;

use crate::server::Server;
use crate::support::{
    Finished, Host, Process, Signal, assert_contains, json, manifest, merged, need, run, wait_until,
};
use crate::user::User;
use crate::{project_file, replaced};

#[test]
#[ignore = "boots a guest"]
fn the_readmes_recipe_reaches_its_own_vm_and_ends_at_a_failure() {
    let host = need!(Host::new());
    let readme = project_file("README.md");
    let blocks = readme.split("```").skip(1).step_by(2);
    let mut blocks = blocks.skip_while(|block| !block.starts_with("yaml"));
    let mut block = || blocks.next().unwrap().split_once('\n').unwrap().1;
    let (spec, recipe) = (block(), block());
    let url = spec.split_whitespace().find(|it| it.starts_with("https:"));
    let spec = replaced(spec, url.unwrap(), "guest.raw");
    let spec = replaced(
        &spec,
        "currentCpus: 2",
        "currentCpus: 1\n    firmware: bios",
    );
    let spec = replaced(&spec, "2Gi", "512Mi");

    host.bootable_disk("guest.raw", "setsid nc -ll -p 22 -e echo from the guest &");
    let namesake = json!({"metadata": {"name": "debian"}});
    let other = merged(manifest(json!({"disks": []})), namesake);
    host.write("other.yaml", other.to_string());
    let user = User::own(&host);
    // The test guest has no sshd.
    host.write("ssh", "#!/bin/bash\nhead -n 1 </dev/tcp/127.0.0.1/$2\n");
    run(&["install", &host.path("ssh"), &host.path("bin/ssh")]);
    let mut other = user.vmrunner(&["-c", "other.yaml", "--paused", "--ephemeral"]);
    let mut other = Process::spawn(&mut other);
    Finished::of(&mut user.vmrunner(&["wait", "paused"])).success();
    let follow = |spec: &str| {
        fs::write(host.path("vm.yaml"), spec).unwrap();
        Finished::of(user.command("sh").args(["-c", recipe]))
    };

    // `doctor` passes the last of these, which only a start finds.
    for (old, new, code) in [
        ("maximumRam", "maximumRom", 2),
        ("guest.raw", "missing.raw", 3),
        ("firmware: bios", "extraArgs: [-drive, file=missing]", 1),
    ] {
        let failed = follow(&replaced(&spec, old, new));
        failed.assert_failure(code, &[]);
        assert!(!failed.stderr.contains("ssh"), "{}", failed.stderr);
    }
    assert_contains(&follow(&spec).success(), "from the guest");

    let list = Finished::of(&mut user.vmrunner(&["list", "--json"])).json();
    assert_eq!(list.as_array().unwrap().len(), 1);
    assert_eq!(list[0]["state"], "paused");
    other.signal(Signal::SIGTERM);
    assert_eq!(other.wait_exit(), 0);
    host.assert_nothing_left();
}

#[test]
#[ignore = "boots a guest"]
fn the_guide_takes_an_appliance_from_its_download_to_its_port() {
    let host = need!(Host::new());
    let guide = project_file("docs/guides/appliance.md");
    let mut blocks = guide.split("```").skip(1).step_by(2);
    let mut block = || blocks.next().unwrap().split_once('\n').unwrap().1;
    let (spec, start, stop) = (block(), block(), block());

    host.bootable_disk("guest.raw", "setsid nc -ll -p 8123 -e echo welcome &");
    let (raw, image) = (host.path("guest.raw"), host.path("image"));
    run(&["qemu-img", "convert", "-O", "qcow2", &raw, &image]);
    run(&["xz", "-0", &image]);
    let server = Server::tagged(&host.path("image.xz"));
    let url = spec.split_whitespace().find(|it| it.starts_with("https:"));
    let spec = replaced(spec, url.unwrap(), &server.url("/home.qcow2.xz"));
    let spec = replaced(&spec, "Cpus: 2", "Cpus: 1\n    firmware: bios");
    host.write("home.yaml", replaced(&spec, "2Gi", "512Mi"));
    let user = User::own(&host);
    let follow = |text: &str| Finished::of(user.command("bash").args(["-ec", text])).success();

    follow(start);
    assert_eq!(follow("head -n 1 </dev/tcp/127.0.0.1/8123"), "welcome");
    assert_contains(&follow(stop), "home.qcow2 (qcow2, 64Gi)");
    wait_until("the runner to end", || host.command_lines().is_empty());
}
