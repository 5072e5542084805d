//! Gets an ephemeral run ready to be a copy of a snapshot.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::api::Failure;
use crate::host::{Fork, Memory, Settings, programs, spec_file};
use crate::machine::carried::Carried;
use crate::qemu::extra_args;
use crate::spec::{Loaded, Text};
use crate::store::marks;
use crate::store::snapshots::manifest::{
    DEVICES_FILE, Hardware, MANIFEST_FILE, RAM_FILE, SPEC_FILE,
};
use crate::store::snapshots::{Snapshot, identity};

pub struct Template {
    snapshot: Snapshot,
    hardware: Hardware<Carried>,
}

impl Template {
    /// To read the images and the RAM for their checksums would take longer than a boot.
    pub fn open(folder: &Path) -> Result<Self, Failure> {
        let snapshot = Snapshot::open(folder)?;
        snapshot.identity()?;
        if snapshot.manifest.memory {
            snapshot.verify_file(DEVICES_FILE, |_| true)?;
        }
        Ok(Self {
            hardware: snapshot.hardware()?,
            snapshot,
        })
    }

    pub fn folder(&self) -> PathBuf {
        self.snapshot.folder.clone()
    }

    /// For a run without `-c`. The snapshot's own spec is never loaded, as it can name any file.
    pub fn own_spec(&self) -> Result<Loaded, Failure> {
        let bare = spec_file::example(&self.snapshot.manifest.name, "vm: {}");
        let bare = bare.map_err(|_| {
            self.snapshot
                .damaged(MANIFEST_FILE, "no VM can have its name")
        })?;
        let (spec, left_out) = self.hardware.machine.own_spec(&bare.spec);
        let warning =
            |it| format!("this copy goes without {it}; name a spec with -c to give it more");
        Ok(Loaded {
            spec,
            warnings: left_out.into_iter().map(warning).collect(),
            text: Text(self.snapshot.read(SPEC_FILE)?.into()),
        })
    }

    /// Returns the spec to run.
    pub fn apply(self, mut loaded: Loaded, settings: &mut Settings) -> Result<Loaded, Failure> {
        let Self { snapshot, hardware } = self;
        // What else the spec lacks is for the start to say.
        let spec = hardware
            .machine
            .with_images(&loaded.spec, &snapshot.images());
        if let Some(guest) = hardware
            .machine
            .confined(&spec)
            .ok()
            .filter(|_| snapshot.manifest.memory)
        {
            marks::check_read_only(&guest, &hardware.marks, &settings.node()).map_err(|why| {
                Failure::host(format!("the snapshot's guest cannot go on: {why}"))
            })?;
        }
        let raw = [&loaded.spec.extra_args[..], &settings.extras.arguments].concat();
        let memory = snapshot.manifest.memory.then(|| Memory {
            devices: snapshot.folder.join(DEVICES_FILE),
            ram: (hardware.ram_place).map(|place| (snapshot.folder.join(RAM_FILE), place)),
            is_shared: !extra_args::effects(&raw).may_provide_ram
                && programs::can_share_ram(&settings.qemu),
            arguments: hardware.arguments,
        });
        if memory.is_some() && !hardware.machine.record.revision().is_portable {
            let text = "the guest is not told that it is a copy, and so all copies start with the same \
                        random numbers; take the snapshot of a VM with `hardwareRevision: 2`";
            loaded.warnings.push(text.into());
        }
        settings.copy_of = Some(snapshot.folder.join(identity::FOLDER));
        settings.fork = Some(Arc::new(Fork {
            machine: hardware.machine,
            images: snapshot.images(),
            memory,
        }));
        Ok(Loaded { spec, ..loaded })
    }
}
