//! The runner has no library, so its pure parsers are compiled here from their sources.

#[path = "../../src/qemu/agent/protocol.rs"]
pub mod agent;
#[path = "../../src/api/mod.rs"]
pub mod api;
#[path = "../../src/control/protocol.rs"]
pub mod control;
#[path = "../../src/framing.rs"]
pub mod framing;
#[path = "../../src/qemu/qmp/message.rs"]
pub mod qmp;
#[path = "../../src/spec/mod.rs"]
pub mod spec;
#[path = "../../src/text.rs"]
pub mod text;
#[path = "../../src/machine/variables.rs"]
pub mod variables;

/// The text can neither forge a line of the log nor drive a terminal.
pub fn assert_printable(text: &str) {
    assert!(!text.contains(char::is_control), "{text:?}");
}
