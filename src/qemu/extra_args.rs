//! Sorts the user's own arguments for QEMU into those that a trial may pass, and the rest.

use crate::machine::FIRST_SLOT_OF_PORTS;
use crate::machine::facts::ExtraArgs;

/// These neither write nor take anything of the host. Each takes a value.
const HARMLESS: [&str; 19] = [
    "acpitable",
    "action",
    "append",
    "bios",
    "boot",
    "cpu",
    "fw_cfg",
    "global",
    "initrd",
    "k",
    "kernel",
    "L",
    "M",
    "m",
    "machine",
    "name",
    "rtc",
    "smbios",
    "smp",
];
const HARMLESS_SWITCHES: [&str; 3] = ["no-hpet", "no-reboot", "no-shutdown"];
/// Properties of `-machine` that write, or lock memory.
const HARMFUL_PROPERTIES: [&str; 2] = ["dumpdtb", "memory-backend"];

/// Each option with its values.
#[derive(Debug, Default, PartialEq)]
pub struct Sorted<'a> {
    pub harmless: Vec<&'a [String]>,
    pub left_out: Vec<&'a [String]>,
}

impl<'a> Sorted<'a> {
    pub fn new(mut arguments: &'a [String]) -> Self {
        let mut sorted = Self::default();
        while let Some((first, rest)) = arguments.split_first() {
            let name = option_name(first).unwrap_or_default();
            let (values, is_harmless) = match rest.first() {
                Some(value) if HARMLESS.contains(&name) => {
                    (1, !HARMFUL_PROPERTIES.iter().any(|it| value.contains(it)))
                }
                _ if HARMLESS_SWITCHES.contains(&name) => (0, true),
                next => (
                    usize::from(next.is_some_and(|it| !it.starts_with('-'))),
                    false,
                ),
            };
            let option;
            (option, arguments) = arguments.split_at(1 + values);
            if is_harmless {
                sorted.harmless.push(option);
            } else {
                sorted.left_out.push(option);
            }
        }
        // Without what it refers to, an option would fail for no fault of its own.
        let ids: Vec<_> = (sorted.left_out.iter().flat_map(|it| properties(it)))
            .filter_map(|(key, id)| ["id", "node-name"].contains(&key).then_some(id))
            .collect();
        let refers = |it: &mut &[String]| properties(it).any(|(_, value)| ids.contains(&value));
        (sorted.left_out).extend(sorted.harmless.extract_if(.., refers));
        sorted
    }

    /// The model of each `-device`, and the names of its properties.
    pub fn devices(&self) -> impl Iterator<Item = (&'a str, Vec<&'a str>)> {
        self.left_out.iter().filter_map(|option| {
            let [name, value] = option else { return None };
            let model = value.split(',').next()?;
            let is_plain = !model.contains(['=', '{']) && !value.contains(",,");
            let keys = properties(option).map(|(key, _)| key).collect();
            (option_name(name) == Some("device") && is_plain).then_some((model, keys))
        })
    }
}

/// Whether these arguments may size the guest's RAM, or take it from somewhere else.
pub fn may_provide_ram(arguments: &[impl AsRef<str>]) -> bool {
    arguments.iter().map(AsRef::as_ref).any(|argument| {
        argument.contains("memory-backend")
            || option_name(argument)
                .is_some_and(|it| ["m", "mem-path", "numa", "readconfig"].contains(&it))
    })
}

pub fn effects(arguments: &[String]) -> ExtraArgs {
    ExtraArgs {
        may_provide_ram: may_provide_ram(arguments),
        name_memory_backend: arguments.iter().any(|it| it.contains("memory-backend")),
        sets_boot_order: arguments.iter().any(|it| option_name(it) == Some("boot")),
        adds_vmgenid: arguments.iter().any(|it| it.contains("vmgenid")),
        choose_display: arguments.iter().any(|it| {
            it.contains("gl=") || option_name(it).is_some_and(|it| ["display", "vnc"].contains(&it))
        }),
        count_on_flat_bus: arguments.iter().any(|it| counts_on_flat_bus(it)),
    }
}

fn counts_on_flat_bus(argument: &str) -> bool {
    let slot = |property: &str| {
        let address = property.strip_prefix("addr=")?.trim_start_matches("0x");
        u8::from_str_radix(address.split('.').next()?, 16).ok()
    };
    argument.split(',').any(|it| {
        it == "if=virtio" || it.starts_with("virtio-blk") || slot(it) >= Some(FIRST_SLOT_OF_PORTS)
    })
}

fn option_name(argument: &str) -> Option<&str> {
    argument.strip_prefix("--").or(argument.strip_prefix('-'))
}

fn properties(option: &[String]) -> impl Iterator<Item = (&str, &str)> {
    let pieces = option.iter().skip(1).flat_map(|value| value.split(','));
    pieces.filter_map(|piece| piece.split_once('='))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_known_to_be_harmless_is_passed() {
        let line = "-D log --cpu max -append -D -no-reboot disk.img -M dumpdtb=x -snapshot \
                    -machine pflash0=f -blockdev file,node-name=f -device edu,addr=9 -m";
        let arguments: Vec<_> = line.split(' ').map(str::to_owned).collect();
        let sorted = Sorted::new(&arguments);
        assert_eq!(
            sorted.harmless.concat().join(" "),
            "--cpu max -append -D -no-reboot"
        );
        assert_eq!(sorted.left_out.len(), 8);
        assert_eq!(Vec::from_iter(sorted.devices()), [("edu", vec!["addr"])]);
    }
}
