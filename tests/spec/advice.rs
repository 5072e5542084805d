//! What the binary says to the words of other tools.

use std::process::Command;

use super::{BINARY, stderr};

fn refusal(line: &str) -> String {
    let mut command = Command::new(BINARY);
    let output = command.env_clear().args(line.split(' ')).output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{line}");
    stderr(&output)
}

#[test]
fn the_words_of_other_tools_get_the_way_to_do_it_here() {
    for (line, advice) in [
        ("reboot", "'vmrunner exec -- reboot'"),
        ("restart web", "'vmrunner stop' and then 'vmrunner run"),
        ("help reboot", "'vmrunner exec -- reboot'"),
        ("delete web", "'vmrunner rm --name NAME'"),
        ("destroy", "unsaved data is lost"),
        ("kill", "'--force'"),
        ("Shutdown", "'vmrunner stop'"),
        ("start", "'vmrunner run -c FILE'"),
        ("ps -a", "'vmrunner list'"),
        ("ssh", "'vmrunner console'"),
        ("unpause", "'vmrunner resume'"),
    ] {
        let text = refusal(line);
        assert!(text.contains(advice), "{line}: {text}");
        assert!(
            !text.contains("reset") && !text.contains("similar"),
            "{text}"
        );
    }
}

#[test]
fn spelling_alone_suggests_nothing_harmful() {
    for line in [
        "rest",
        "resett",
        "resum",
        "rebot",
        "delet",
        "setup",
        "stp",
        "stop --format",
    ] {
        let text = refusal(line);
        for harmful in ["'reset'", "'rm'", "'stop'", "'pause'", "--force"] {
            assert!(!text.contains(harmful), "{line}: {text}");
        }
    }
    assert!(refusal("staus").contains("'status'"));
    assert!(refusal("resum").contains("'resume'"));
}
