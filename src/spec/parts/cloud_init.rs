//! The files of the cloud-init seed.

use serde_json::{Map, Value};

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
    let user_data = user_data(&section).unwrap_or_else(|| format!("{CLOUD_CONFIG}{{}}\n").into());
    let network_config = given(&section, "networkConfig", "networkConfigFile").bytes("");
    Some(CloudInit {
        meta_data,
        user_data: Secret::new(user_data),
        // An empty one says nothing, and cloud-init's own fallback brings the network up.
        network_config: network_config
            .filter(|config| !matches!(config.trim_ascii(), b"" | b"{}"))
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

fn user_data(section: &Section<'_>) -> Option<Vec<u8>> {
    let given = given(section, "userData", "userDataFile");
    let data = given.bytes(CLOUD_CONFIG)?;
    if !is_recognised(&data) {
        let (Given::Inline(entry) | Given::File(entry)) = given;
        entry.warn("cloud-init ignores data that does not start with `#cloud-config` or `#!`");
    }
    Some(data)
}

/// cloud-init goes by the first line, and also takes gzip and MIME.
fn is_recognised(data: &[u8]) -> bool {
    let start = data.trim_ascii_start();
    let head = String::from_utf8_lossy(&start[..start.len().min(4096)]).to_lowercase();
    let markers = ["#!", "#cloud-", "#include", "#part-handler", "## template:"];
    start.is_empty()
        || start.starts_with(&[0x1f, 0x8b])
        || head.contains("mime-version:")
        || markers.iter().any(|marker| head.starts_with(marker))
}
