//! The disk from which cloud-init's NoCloud source reads.

use std::io::{self, Cursor, Write};

use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};
use serde_json::Value as Json;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::context::Context;
use super::device::Device;
use super::part::{Descriptor, Part, Value};
use crate::spec::CloudInit;

pub(super) const SEED: &str = "cloud-init";
const FLOPPY: usize = 1440 * 1024;

pub(super) fn devices(cx: &Context) -> Vec<Device> {
    let Some(cloud_init) = &cx.spec.cloud_init else {
        return Vec::new();
    };
    let node = Part::of("blockdev")
        .set("node-name", "seed")
        .set("driver", "raw")
        .set("file.driver", "file")
        .set("file.filename", Value::PathOf(Descriptor::Seed));
    let disk = Part::device("virtio-blk-pci")
        .set("drive", "seed")
        .set("num-queues", 1);
    let seed = Device::new(SEED, "spec.cloudInit")
        .wish("", digest(cloud_init, cx.spec.directories.data_in_home))
        .backend([node]);
    vec![seed.on_bus(cx, disk)]
}

/// Stands for the content, which may be secret. The manager's `instance-id` is `v` and the object's
/// generation, so it changes with every edit, a live one too. That is nothing to wait for.
fn digest(cloud_init: &CloudInit, is_managed: bool) -> Vec<u8> {
    let is_generation = |id: &Json| {
        let digits = id.as_str().and_then(|id| id.strip_prefix('v'));
        is_managed && digits.is_some_and(|digits| digits.parse::<u64>().is_ok())
    };
    let mut meta_data = cloud_init.meta_data.clone();
    meta_data.retain(|key, value| key != "instance-id" || !is_generation(value));
    let network_config = cloud_init.network_config.as_ref();
    Sha256::new()
        .chain_update(Json::from(meta_data).to_string())
        .chain_update(Sha256::digest(cloud_init.user_data.expose()))
        .chain_update(network_config.map_or(&[][..], |data| data.expose()))
        .finalize()
        .to_vec()
}

pub fn image(cloud_init: &CloudInit, uuid: Uuid) -> io::Result<Vec<u8>> {
    let mut meta_data = cloud_init.meta_data.clone();
    // A new id makes cloud-init replace the SSH host keys, so it follows the machine alone.
    meta_data
        .entry("instance-id")
        .or_insert_with(|| uuid.to_string().into());
    let meta_data = serde_json::to_vec(&meta_data)?;

    let mut files = vec![
        ("meta-data", &meta_data),
        ("user-data", cloud_init.user_data.expose()),
    ];
    files.extend(
        cloud_init
            .network_config
            .as_ref()
            .map(|data| ("network-config", data.expose())),
    );

    let content: usize = files.iter().map(|(_, data)| data.len()).sum();
    let mut image = vec![0; (2 * content).max(FLOPPY).next_multiple_of(512)];
    let options = FormatVolumeOptions::new().volume_label(*b"CIDATA     ");
    fatfs::format_volume(Cursor::new(&mut image[..]), options)?;
    let file_system = FileSystem::new(Cursor::new(&mut image[..]), FsOptions::new())?;
    for (name, data) in files {
        file_system.root_dir().create_file(name)?.write_all(data)?;
    }
    file_system.unmount()?;
    Ok(image)
}
