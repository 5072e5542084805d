//! The least that firmware boots. Each says `<LETTER>` on the serial port, and halts.

use std::fs;

use crate::support::*;

pub const KEY_PROMPT: &str = "Press a key to boot from CD\n";

/// For a CPU that has the port's number in `dx`.
fn say(text: &[u8]) -> Vec<u8> {
    // mov al, byte; out dx, al
    text.iter().flat_map(|byte| [0xb0, *byte, 0xee]).collect()
}

fn say_and_halt(letter: u8) -> Vec<u8> {
    // cli; hlt
    [say(&[b'<', letter, b'>', b'\n']), vec![0xfa, 0xf4]].concat()
}

pub fn boot_sector(letter: u8) -> Vec<u8> {
    boot_sector_of(say_and_halt(letter))
}

fn boot_sector_of(code: Vec<u8>) -> Vec<u8> {
    // mov dx, 0x3f8
    let mut code = [vec![0xba, 0xf8, 0x03], code].concat();
    code.resize(510, 0);
    code.extend([0x55, 0xaa]);
    // SeaBIOS reads no disk that has less than one cylinder.
    code.resize(1 << 20, 0);
    code
}

/// A PE32+ file with one section.
pub fn efi_program(letter: u8) -> Vec<u8> {
    let mut file = vec![0; 0x2000];
    let mut put = |place: usize, bytes: &[u8]| file[place..][..bytes.len()].copy_from_slice(bytes);
    put(0, b"MZ");
    put(0x40, b"PE");
    put(0x148, b".text");
    for (place, value) in [
        (0x3c, 0x40_u32),     // where the next header is
        (0x44, 0x0001_8664),  // x86-64, and one section
        (0x54, 0x0022_00f0),  // the optional header's size; executable
        (0x58, 0x20b),        // PE32+
        (0x68, 0x1000),       // the entry point
        (0x78, 0x1000),       // the alignment in memory
        (0x7c, 0x1000),       // and in the file
        (0x90, 0x2000),       // the size of all
        (0x94, 0x1000),       // and of the headers
        (0x9c, 10),           // an EFI application
        (0xc4, 16),           // empty directories
        (0x150, 0x1000),      // the section's size
        (0x154, 0x1000),      // and place in memory
        (0x158, 0x1000),      // its size
        (0x15c, 0x1000),      // and place in the file
        (0x16c, 0x6000_0020), // code
    ] {
        put(place, &value.to_le_bytes());
    }
    // mov dx, 0x3f8
    put(0x1000, &[0x66, 0xba, 0xf8, 0x03]);
    put(0x1004, &say_and_halt(letter));
    file
}

pub fn disk(host: &Host, name: &str, firmware: &str, letter: u8) {
    if firmware == "bios" {
        return host.write(name, boot_sector(letter));
    }
    // With a partition, as UEFI takes a disk that gets a bare file system for another disk.
    efi_file_system(host, name, letter);
    let mut table = vec![0; 1 << 20];
    table[450] = 0xef;
    table[454..462].copy_from_slice([2048_u32, 4096].map(u32::to_le_bytes).as_flattened());
    table[510..512].copy_from_slice(&[0x55, 0xaa]);
    host.write(name, [table, host.read(name)].concat());
}

fn efi_file_system(host: &Host, name: &str, letter: u8) {
    host.write(name, vec![0; 2 << 20]);
    host.write(".efi/EFI/BOOT/BOOTX64.EFI", efi_program(letter));
    let image = host.path(name);
    run(&["mkfs.vfat", &image]);
    run(&["mcopy", "-s", "-i", &image, &host.path(".efi/EFI"), "::"]);
}

/// For both kinds of firmware.
pub fn cd(host: &Host, name: &str, letter: u8) {
    cd_with(host, name, boot_sector(letter), letter);
}

/// Under BIOS it says `KEY_PROMPT`, and goes on only once the BIOS has read the space bar.
pub fn cd_that_waits(host: &Host, name: &str, letter: u8) {
    // again: mov ah, 0; int 0x16; cmp al, ' '; jne again
    let wait = vec![0xb4, 0x00, 0xcd, 0x16, 0x3c, b' ', 0x75, 0xf8];
    let code = [say(KEY_PROMPT.as_bytes()), wait, say_and_halt(letter)].concat();
    cd_with(host, name, boot_sector_of(code), letter);
}

fn cd_with(host: &Host, name: &str, boot_sector: Vec<u8>, letter: u8) {
    host.write(".cd/bios", boot_sector);
    efi_file_system(host, ".cd/uefi", letter);
    let options = "genisoimage -quiet -b bios -no-emul-boot -boot-load-size 4 \
                   -eltorito-alt-boot -e uefi -no-emul-boot -o";
    let (image, files) = (host.path(name), host.path(".cd"));
    run(&Vec::from_iter(options.split(' ').chain([&*image, &files])));
    fs::remove_dir_all(files).unwrap();
}

/// The console's output up to `last_words`.
pub fn console(host: &Host, spec: &Value, last_words: &str) -> String {
    host.write_spec(spec);
    let mut vm = host.start(&mut host.run_command());
    vm.expect(last_words);
    vm.client(&["qmp", "quit"]);
    vm.wait_exit();
    vm.output()
}
