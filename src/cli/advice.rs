//! What to say to a word that is none of our commands.

use clap::error::{ContextKind, ContextValue};

/// A likeness in spelling is reason enough only for these: `reboot` and `delete` resemble `reset`,
/// which costs the guest its unsaved data.
const HARMLESS: &str = "check completions console doctor exec help list logs man manifest plan probe \
                        qmp resize resume run schema screenshot status view wait";

/// The words of virsh, docker, multipass, systemctl and Vagrant, and the way to do it here.
const FOREIGN: &[(&str, &str)] = &[
    (
        "reboot restart",
        "to reboot the guest cleanly, use 'vmrunner exec -- reboot', which needs its agent; to \
         start the VM anew, use 'vmrunner stop' and then 'vmrunner run -c FILE'",
    ),
    (
        "delete del remove undefine purge prune",
        "'vmrunner rm --name NAME' removes a stopped VM with its TPM's keys, and with '--disks' its \
         disks; it lists what will go, and asks",
    ),
    (
        "destroy kill terminate",
        "'vmrunner stop' powers the guest down; with '--force' it pulls the plug, and unsaved \
         data is lost. Neither deletes anything",
    ),
    (
        "shutdown poweroff powerdown halt down off quit",
        "to power the guest down cleanly, use 'vmrunner stop'",
    ),
    (
        "start up boot launch create define new init",
        "to start a VM from its spec, use 'vmrunner run -c FILE'; a first start creates it",
    ),
    (
        "ps ls list-units",
        "to see the running VMs, use 'vmrunner list'; '--all' adds the others",
    ),
    (
        "info inspect show describe state stats top ip port is-active dominfo domstate domifaddr",
        "to see a VM's state, addresses and ports, use 'vmrunner status'",
    ),
    (
        "ssh shell sh login attach",
        "use ssh itself, with an address or port from 'vmrunner status'; 'vmrunner console' \
         attaches to the serial port, and 'vmrunner exec -- COMMAND' runs one command",
    ),
    (
        "suspend freeze",
        "'vmrunner pause' halts the guest's CPUs, and 'vmrunner save' writes it to disk",
    ),
    (
        "unpause unfreeze thaw continue cont",
        "to let a paused guest go on, use 'vmrunner resume'",
    ),
    (
        "managedsave hibernate checkpoint",
        "'vmrunner save' writes the guest to disk, and the next 'vmrunner run' resumes it",
    ),
    (
        "migrate move",
        "start a standby with 'vmrunner run --take-over', and then use 'vmrunner handover'",
    ),
    (
        "snapshot-create snapshot-create-as snapshot-revert backup backup-begin commit clone",
        "'vmrunner snapshot DIR' copies a VM, and 'vmrunner restore DIR -c FILE' puts it back or, \
         with '--as-new', makes another of it",
    ),
    (
        "edit apply reload daemon-reload update set",
        "edit the spec file; the runner follows it, and 'vmrunner status' shows what needs a restart",
    ),
    (
        "setvcpus setmem scale",
        "to change CPUs or RAM, use 'vmrunner resize'",
    ),
    (
        "log journal",
        "'vmrunner logs' prints the log of 'run --detach'; otherwise it is the runner's stderr",
    ),
    (
        "enable disable autostart",
        "to start a VM with the host, run it from a systemd unit",
    ),
    (
        "copy transfer scp push pull",
        "to copy files, use 'vmrunner cp FROM TO', and write the guest's side as ':/path'",
    ),
    (
        "validate lint verify",
        "to validate a spec, use 'vmrunner check -c FILE'",
    ),
    (
        "send-key sendkey sendkeys type",
        "to press keys in the guest, use 'vmrunner send-keys'",
    ),
    ("version", "use 'vmrunner --version'"),
];

pub fn for_foreign_word(word: &str) -> Option<&'static str> {
    let is_meant = |words: &str| words.split(' ').any(|it| it.eq_ignore_ascii_case(word));
    let (_, advice) = FOREIGN.iter().find(|(words, _)| is_meant(words))?;
    Some(advice)
}

/// Takes back those of clap's guesses that would do harm if they were wrong.
pub fn drop_harmful_guesses(error: &mut clap::Error) {
    if let Some(ContextValue::Strings(mut names)) = error.remove(ContextKind::SuggestedSubcommand) {
        names.retain(|name| HARMLESS.split(' ').any(|harmless| harmless == name));
        if !names.is_empty() {
            error.insert(
                ContextKind::SuggestedSubcommand,
                ContextValue::Strings(names),
            );
        }
    }
    let guess = error.get(ContextKind::SuggestedArg);
    if guess.is_some_and(|option| option.to_string() == "--force") {
        error.remove(ContextKind::SuggestedArg);
        // It has the guess filled in.
        error.remove(ContextKind::Usage);
    }
}
