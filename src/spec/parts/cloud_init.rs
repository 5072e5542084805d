//! The files of the cloud-init seed.

use serde_json::{Map, Value};

use super::cloud_init_checks as checks;
use crate::spec::fields::{Kind, Shape, field};
use crate::spec::model::CloudInit;
use crate::spec::reader::{Entry, Section};
use crate::spec::syntax::json::{self, Scalars};
use crate::spec::values::{Secret, VmName};

pub const SHAPE: Shape = Shape::new(&[&[
    field("userData", Kind::ObjectOrText)
        .about("A cloud-config map, or a string that is passed on byte for byte."),
    field("userDataFile", Kind::Text)
        .about("A file that is passed on byte for byte, in place of userData."),
    field("metaData", Kind::Object)
        .about("local-hostname defaults to the VM's name, and instance-id to its UUID."),
    field("metaDataFile", Kind::Text)
        .about("A YAML or JSON file with that map, in place of metaData."),
    field("networkConfig", Kind::ObjectOrText)
        .about("cloud-init's network configuration, as a map or a string."),
    field("networkConfigFile", Kind::Text)
        .about("A file that is passed on byte for byte, in place of networkConfig."),
]]);

const CLOUD_CONFIG: &str = "#cloud-config\n";

enum Given<'a> {
    Inline(Entry<'a>),
    File(Entry<'a>),
}

pub fn read(entry: &Entry<'_>, name: &VmName) -> Option<CloudInit> {
    if !entry.is_written() {
        return None;
    }
    let section = Section::open(entry.clone());
    let mut meta_data = meta_data(&section).unwrap_or_default();
    meta_data
        .entry("local-hostname")
        .or_insert(name.as_str().into());
    let user_data = given(&section, "userData", "userDataFile")
        .checked(CLOUD_CONFIG, checks::user_data)
        .unwrap_or_else(|| format!("{CLOUD_CONFIG}{{}}\n").into());
    // An empty one says nothing, and cloud-init's own fallback brings the network up.
    let says_something = |config: &[u8]| !matches!(config.trim_ascii(), b"" | b"{}");
    let network_config = given(&section, "networkConfig", "networkConfigFile")
        .checked("", |config| {
            checks::network_config(config).filter(|_| says_something(config))
        });
    Some(CloudInit {
        meta_data,
        user_data: Secret::new(user_data),
        network_config: network_config
            .filter(|config| says_something(config))
            .map(Secret::new),
    })
}

fn given<'a>(section: &Section<'a>, inline: &'static str, file: &'static str) -> Given<'a> {
    let (inline, file) = (section.get(inline), section.get(file));
    if !file.is_written() {
        return Given::Inline(inline);
    }
    if inline.is_written() {
        file.error(format!("{} is set too; keep one", inline.path));
    }
    Given::File(file)
}

impl Given<'_> {
    /// Warns of what the guest will not get.
    fn checked(&self, header: &str, check: impl Fn(&[u8]) -> Option<String>) -> Option<Vec<u8>> {
        let (Self::Inline(entry) | Self::File(entry)) = self;
        let data = self.bytes(header);
        let is_map_or_null = entry.is_present() && !entry.is_scalar();
        let lost = is_map_or_null.then(|| checks::lost_header(&entry.comments()));
        if let Some(problem) = lost.flatten().or_else(|| check(data.as_ref()?)) {
            entry.warn(problem);
        }
        data
    }

    /// A map is written as JSON after `header`.
    fn bytes(&self, header: &str) -> Option<Vec<u8>> {
        match self {
            Self::File(file) => file.file_content(),
            Self::Inline(text) if text.is_scalar() => Some(text.verbatim()?.into()),
            Self::Inline(map) => {
                Some(format!("{header}{}\n", map.json_text(Scalars::Typed)?).into())
            }
        }
    }
}

fn meta_data(section: &Section<'_>) -> Option<Map<String, Value>> {
    let file = match given(section, "metaData", "metaDataFile") {
        Given::Inline(map) => return map.json(Scalars::Typed),
        Given::File(file) => file,
    };
    let path = file.file_path()?;
    let sheet = file.context().parse(&path, &file.file_content()?)?;
    let text = json::write(sheet.documents.first()?, Scalars::Typed).ok();
    let map = text.and_then(|text| serde_json::from_str(&text).ok());
    map.filter(|_| sheet.documents.len() == 1)
        .or_else(|| file.refuse(format!("{} must hold one plain map", path.display())))
}
