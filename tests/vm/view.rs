//! `vmrunner view`, in a real browser.

use crate::support::browser::{self, Browser};
use crate::support::*;

/// Whether most of the screen has this colour: 0 is red, and 2 is blue.
fn is_mostly(colour: usize) -> String {
    format!(
        "{{ const screen = document.querySelector('#noVNC_container canvas');
            const all = screen.getContext('2d').getImageData(0, 0, screen.width, screen.height).data;
            const lit = all.filter((it, at) => at % 4 == {colour} && it > 100);
            lit.length > all.length / 8 }}"
    )
}

#[test]
#[ignore = "needs QEMU, root, noVNC and Chromium"]
fn the_browser_shows_the_screen_of_a_vm_without_a_display_and_its_keys_arrive() {
    let host = need!(Host::new());
    need!(skip::program(browser::PROGRAM));
    // A kernel that is booted directly has no text console.
    host.bootable_disk(BOOT_DISK, "");
    host.write_spec(&manifest(json!({})));
    let mut vm = host.boot();
    assert_eq!(run(&["ss", "-Hltn"]), "");
    let mut view = Process::spawn(&mut host.client(&["view"]));
    view.expect("\n");
    let url = view.output().trim().to_owned();
    assert!(url.starts_with("http://127.0.0.1:"), "{url}");

    let mut browser = Browser::open(&host, &url);
    browser.wait_until(browser::IS_CONNECTED);
    for (colour, code) in [(0, 41), (2, 44)] {
        vm.sh(&format!(r"printf '\033[{code}m\033[2J' >/dev/tty1"));
        browser.wait_until(&is_mostly(colour));
    }
    vm.sh("exec 7</dev/tty1; head -n1 <&7 >/tmp/typed 2>&1 & true");
    browser.wait_until("document.activeElement.tagName == 'CANVAS'");
    for (key, code) in [("h", "KeyH"), ("i", "KeyI"), ("Enter", "Enter")] {
        browser.press(key, code);
    }
    vm.wait_sh("cat /tmp/typed", "hi");

    browser.call("Page.navigate", json!({"url": url}));
    browser.wait_until("document.body.innerText.includes('has been used')");
}

#[test]
#[ignore = "needs QEMU and root"]
fn what_keeps_the_screen_from_a_browser_is_named() {
    let host = need!(Host::new());
    host.guest_disk(BOOT_DISK, "");
    host.write("novnc/vnc.html", "");
    host.write_spec(&manifest(json!({"extraArgs": ["-display", "none"]})));
    let mut vm = host.start(host.run_command().arg("--paused"));
    vm.wait_status("/state", "paused");
    assert_contains(
        &Finished::of(host.vmrunner().arg("doctor")).stdout,
        "ok    view",
    );
    let view = |folder| vm.client(&["view", "--novnc", &host.path(folder)]);
    view("nowhere").assert_failure(3, &["install novnc"]);
    view("novnc").assert_failure(1, &["add `display.vnc`"]);
}
