//! Disks and CD drives.

use std::path::{Path, PathBuf};

use crate::spec::fields::{Field, Kind, Shape, field};
use crate::spec::limits;
use crate::spec::model::{
    Bus, Cdrom, Disk, DiskFormat, DiskKind, Location, SectorSize, Source, VmSpec,
};
use crate::spec::quantity::Bytes;
use crate::spec::reader::{Entry, Section};
use crate::spec::syntax::json::Scalars;
use crate::spec::values::{Url, is_word, scheme_of};

pub const FILE: Field =
    field("file", Kind::Text).about("An image file, which size or source may make.");

pub const BOOTINDEX: Field =
    field("bootindex", Kind::Int(0, i32::MAX as i64)).about("The firmware tries the lowest first.");

pub const SETTINGS: &[Field] = &[
    field("name", Kind::Text)
        .about("A lasting identity, and the disk's serial in the guest. At most 20 bytes."),
    BOOTINDEX,
    field("format", Kind::Choice(&["raw", "qcow2"]))
        .about("Never probed. The default is qcow2 for a name that ends in .qcow2, else raw."),
    field("bus", Kind::Choice(&["virtio", "scsi", "sata", "nvme"]))
        .about("How the disk is attached. A guest needs no virtio driver for sata and nvme.")
        .or("virtio"),
    field("readOnly", Kind::Bool)
        .about("The guest cannot write to the disk, and other VMs may share it.")
        .or("false"),
    field("sectorSize", Kind::Int(512, 4096))
        .about("The bytes in a sector, as the guest sees it: 512 or 4096. A partition table fits only one.")
        .or("512"),
    field("size", Kind::Quantity).about(
        "A missing file is created sparse, and a smaller one grows; followed live. Nothing is ever \
         shrunk.",
    ),
    field("source", Kind::Text)
        .about("A path or an http(s) URL that a missing file is made from, once."),
    field(
        "sha256",
        Kind::Pattern(r"^\s*(sha256:)?[0-9a-fA-F]{64}\s*$"),
    )
    .about("The checksum that the source must have, as it is downloaded."),
    field(
        "sha512",
        Kind::Pattern(r"^\s*(sha512:)?[0-9a-fA-F]{128}\s*$"),
    )
    .about("As sha256, for those who publish SHA-512."),
];

const CDROM: Shape =
    Shape::new(&[&[field("image", Kind::Text)
        .about("A path or a URL; empty for an empty drive. Followed live.")]]);

const ITEM: Shape = Shape::new(&[
    &[
        FILE,
        field("hostDevice", Kind::Text).about("A block device or a regular file that exists."),
        field("volumeClaimTemplate", Kind::Object)
            .about("A claim, whose device is /dev/NAME-disk, or /dev/disk-N without a name."),
        field("cdrom", Kind::Map(&CDROM)).about("A CD drive."),
    ],
    SETTINGS,
])
.one_of(&["file", "hostDevice", "volumeClaimTemplate", "cdrom"]);

pub const MOST_DRIVES: usize = limits::PCI_SLOTS + limits::CDROMS;

pub const DISKS: Field =
    field("disks", Kind::List(&Kind::Map(&ITEM), MOST_DRIVES)).about("The disks and CD drives.");

/// Adds a list in the manifest's form.
pub fn read_list(list: &Entry<'_>, spec: &mut VmSpec) {
    let mut claims = 0;
    for item in list.items() {
        let item = Section::open(item);
        match item.choice() {
            Some(("cdrom", entry)) => spec
                .cdroms
                .push(cdrom(&item, &Section::open(entry).get("image"))),
            Some(("file", entry)) => spec.disks.push(disk(&item, &entry, DiskKind::File)),
            Some(("hostDevice", entry)) => {
                spec.disks.push(disk(&item, &entry, DiskKind::HostDevice))
            }
            Some((_, entry)) => {
                spec.disks.extend(claimed_disk(&item, &entry, claims));
                claims += 1;
            }
            None => {}
        }
    }
}

/// `place` is the field that holds the path.
pub fn disk(item: &Section<'_>, place: &Entry<'_>, kind: DiskKind) -> Disk {
    let path = place
        .file_path()
        .map(|path| (path, place.string().unwrap_or_default()));
    with_settings(item, place, kind, path)
}

/// `rank` counts the claims before this one.
fn claimed_disk(item: &Section<'_>, place: &Entry<'_>, rank: usize) -> Option<Disk> {
    let template: serde_json::Value = place.json(Scalars::Text)?;
    let device = match template["metadata"]["name"].as_str() {
        None | Some("") => format!("/dev/disk-{rank}"),
        Some(name) if is_word(name) => format!("/dev/{name}-disk"),
        Some(name) => {
            return place.refuse_value(name, "cannot name a claim; use letters, digits and `-`");
        }
    };
    let path = Some((PathBuf::from(&device), device));
    Some(with_settings(item, place, DiskKind::Claim(template), path))
}

fn with_settings(
    item: &Section<'_>,
    place: &Entry<'_>,
    kind: DiskKind,
    path: Option<(PathBuf, String)>,
) -> Disk {
    if let Some((path, _)) = &path {
        place.claim("the disk", path.display());
    }
    let (path, written_path) = path.unwrap_or_default();
    let (size, source) = if kind == DiskKind::File {
        (item.get("size").parse(Bytes::parse_disk_size), source(item))
    } else {
        let for_files = ["size", "source", "sha256", "sha512"];
        refuse_settings(item, &for_files, "only a `file` disk has this");
        (None, None)
    };
    let read_only = item.get("readOnly").flag();
    if let Some(Location::Path(origin)) = source.as_ref().map(|source| &source.location) {
        keep_apart(&item.get("source"), origin, "source", "target");
    }
    if !read_only || size.is_some() || source.is_some() {
        keep_apart(place, &path, "target", "source");
    }
    let format_by_name = match written_path.to_ascii_lowercase().ends_with(".qcow2") {
        true => DiskFormat::Qcow2,
        false => DiskFormat::Raw,
    };
    let disk = Disk {
        name: name(&item.get("name")),
        path,
        written_path,
        kind,
        format: item.get("format").variant().unwrap_or(format_by_name),
        bus: item.get("bus").variant().unwrap_or_default(),
        read_only,
        sector_size: sector_size(&item.get("sectorSize")).unwrap_or_default(),
        bootindex: bootindex(item),
        size,
        source,
        field: place.path.clone(),
    };
    check_bus(&disk, item);
    disk
}

fn check_bus(disk: &Disk, item: &Section<'_>) {
    let (read_only, sector_size) = (item.get("readOnly"), item.get("sectorSize"));
    match disk.bus {
        Bus::Sata if disk.read_only => read_only
            .error("a `sata` disk cannot be read-only; use `bus: scsi` or `virtio`, or a `cdrom`"),
        Bus::Nvme if disk.read_only => read_only.warn(
            "`nvme` cannot tell the guest so, whose writes will fail; mount the disk read-only, or \
             use `bus: scsi` or `virtio`",
        ),
        _ => {}
    }
    if disk.bus == Bus::Sata && disk.sector_size != SectorSize::Small {
        sector_size
            .error("a `sata` disk has sectors of 512 bytes; use `bus: nvme`, `scsi` or `virtio`");
    }
}

/// Reports a file that one field has as a source and another as a disk to write to.
fn keep_apart(entry: &Entry<'_>, path: &Path, role: &str, other_role: &str) {
    let key = |role: &str| format!("{role} {}", path.display());
    if let Some(other) = entry.context().holder(&key(other_role)) {
        entry.error(format!(
            "is the same file as {other}, but a source is never written"
        ));
    }
    entry.context().hold(key(role), &entry.path);
}

pub fn cdrom(item: &Section<'_>, image: &Entry<'_>) -> Cdrom {
    let for_disks = ["format", "sectorSize", "size", "source", "sha256", "sha512"];
    refuse_settings(item, &for_disks, "a CD drive does not have this");
    let bus = item.get("bus");
    if bus.is_written() && bus.variant().is_some_and(|it: Bus| it != Bus::Sata) {
        bus.error("a CD drive is always on `sata`; remove it");
    }
    // Both are harmless on a CD drive, but must still be valid.
    name(&item.get("name"));
    item.get("readOnly").flag();
    Cdrom {
        image: location(image),
        bootindex: bootindex(item),
        field: image.path.clone(),
    }
}

fn refuse_settings(item: &Section<'_>, names: &[&'static str], reason: &str) {
    for entry in names
        .iter()
        .map(|name| item.get(name))
        .filter(Entry::is_written)
    {
        entry.error(format!("{reason}; remove it"));
    }
}

fn name(entry: &Entry<'_>) -> Option<String> {
    let name = entry.text()?;
    if name.len() > limits::DISK_NAME_BYTES {
        let limit = limits::DISK_NAME_BYTES;
        let problem = format!("is too long for a disk's serial: the limit is {limit} bytes");
        return entry.refuse_value(name, problem);
    }
    entry.claim("the disk name", name);
    Some(name.to_owned())
}

fn sector_size(entry: &Entry<'_>) -> Option<SectorSize> {
    let known = |text: &str| {
        let bytes: u32 = text.strip_suffix(".0").unwrap_or(text).parse().ok()?;
        SectorSize::ALL.into_iter().find(|it| it.bytes() == bytes)
    };
    entry.convert(known, "is neither 512 nor 4096")
}

pub fn bootindex(item: &Section<'_>) -> Option<u32> {
    let entry = item.get("bootindex");
    entry.int().inspect(|index| entry.claim("bootindex", index))
}

fn source(item: &Section<'_>) -> Option<Source> {
    let entry = item.get("source");
    let sha256 = checksum(item, "sha256", 64);
    let sha512 = checksum(item, "sha512", 128);
    match location(&entry)? {
        Location::Url(url) if !matches!(scheme_of(url.expose()), Some("http" | "https")) => {
            entry.refuse_value(url.expose(), "is neither a path nor an http(s) URL")
        }
        location => Some(Source {
            location,
            sha256,
            sha512,
        }),
    }
}

fn checksum(item: &Section<'_>, name: &'static str, length: usize) -> Option<String> {
    let (entry, has_source) = (item.get(name), item.get("source").is_written());
    if entry.is_written() && !has_source {
        return entry.refuse("there is no `source` to check; add one or remove this");
    }
    if has_source && entry.is_present() && !entry.is_written() {
        // A template with a missing value must not turn the check off.
        entry.error("is empty; give the checksum, or remove the field");
    }
    let digits = |text: &str| {
        let digits = text.strip_prefix(&format!("{name}:")).unwrap_or(text);
        let is_hex = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        (is_hex && digits.len() == length).then(|| digits.to_ascii_lowercase())
    };
    let problem = format!("is not {length} hex digits, as `{name}sum` prints them");
    entry.convert(digits, &problem)
}

fn location(entry: &Entry<'_>) -> Option<Location> {
    let text = entry.text()?;
    match scheme_of(text) {
        None => entry.file_path().map(Location::Path),
        Some(scheme) if scheme.eq_ignore_ascii_case("file") => entry
            .accept(file_url(&text["file://".len()..]))
            .map(Location::Path),
        Some(_) => entry.accept(Url::parse(text)).map(Location::Url),
    }
}

fn file_url(rest: &str) -> Result<PathBuf, String> {
    let path = rest.strip_prefix("localhost").unwrap_or(rest);
    let bytes: Vec<u8> = percent_encoding::percent_decode_str(path).collect();
    match String::from_utf8(bytes) {
        Ok(path) if path.starts_with('/') && !path.contains(char::is_control) => Ok(path.into()),
        _ => Err("a file URL has the form file:///absolute/path".into()),
    }
}
