//! Which device of the host an allocated device is.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::DeviceAttribute;
use serde::Deserialize;

use crate::spec::{Claim, Vfio};
use crate::text::printable;

const PCI: &str = "resource.kubernetes.io/pciBusID";
const MDEV: &str = "mdevUUID";

/// As a metadata file has it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Allocated {
    pub driver: String,
    pub name: String,
    pub attributes: BTreeMap<String, DeviceAttribute>,
}

/// A result of a request with alternatives is named `request/alternative`.
pub(super) fn is_asked_for(claim: &Claim, request: &str) -> bool {
    let main = request.split('/').next();
    claim.request.as_deref().is_none_or(|it| main == Some(it))
}

impl Allocated {
    /// A name without a domain is in the driver's.
    fn text(&self, name: &str) -> Option<&str> {
        let qualified = format!("{}/{name}", self.driver);
        let attribute = self
            .attributes
            .get(name)
            .or(self.attributes.get(&qualified));
        attribute?.string.as_deref()
    }

    pub fn device(&self) -> Result<Vfio, String> {
        // A mediated device may also name the card that it is a part of.
        let problem = match (self.text(MDEV), self.text(PCI)) {
            (Some(uuid), _) => Vfio::mdev(uuid).ok_or(format!("`{uuid}` as its {MDEV}")),
            (_, Some(address)) => Vfio::pci(address).ok_or(format!("`{address}` as its {PCI}")),
            (None, None) => {
                let names = Vec::from_iter(self.attributes.keys().map(String::as_str));
                Err(format!(
                    "neither {PCI} nor {MDEV} among its attributes [{}]",
                    names.join(", ")
                ))
            }
        };
        problem.map_err(|has| {
            let text = format!(
                "the device `{}` of the driver {} has {has}; claim one whose driver prepares it \
                 for VFIO",
                self.name, self.driver
            );
            printable(text.as_bytes())
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_mediated_device_is_not_taken_for_its_card() {
        let uuid = "6f1c2f0e-41d7-4a53-9a55-0c6a3f6f2b11";
        let device = |attributes| {
            let json = json!({"driver": "gpu.test", "name": "a", "attributes": attributes});
            from_value::<Allocated>(json).unwrap().device()
        };
        let card = json!({"string": "0000:0A:00.0"});
        assert_eq!(
            device(json!({PCI: card})),
            Ok(Vfio::Pci("0000:0a:00.0".into()))
        );
        for name in [MDEV, "gpu.test/mdevUUID"] {
            let both = json!({PCI: card, name: {"string": uuid}});
            assert_eq!(device(both).ok(), Vfio::mdev(uuid));
        }
        let bad = device(json!({PCI: card, MDEV: {"string": "../x"}}));
        assert!(bad.unwrap_err().contains("`../x` as its mdevUUID"));
    }
}
