//! How a wire format is declared. The reader takes each field's name, type, range and default
//! from such a table, and the JSON Schema is printed from it, so the two cannot drift apart.

#[derive(Clone, Copy)]
pub struct Field {
    pub name: &'static str,
    pub aliases: &'static [&'static str],
    pub kind: Kind,
    pub default: Option<&'static str>,
    pub required: bool,
    pub description: &'static str,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Bool,
    /// From and to.
    Int(i64, i64),
    /// One line. Spaces around it are dropped, and an empty one counts as left out.
    Text,
    /// [`Kind::Text`] with a pattern, by which an editor flags the common mistakes early.
    Pattern(&'static str),
    /// [`Kind::Text`] that holds an amount of bytes.
    Quantity,
    /// Text that is taken exactly as written.
    Verbatim,
    /// In any letter case.
    Choice(&'static [&'static str]),
    Map(&'static Shape),
    /// The items, and the most that there may be.
    List(&'static Kind, usize),
    /// A map that is passed on.
    Object,
    ObjectOrText,
    /// For someone else to read.
    Ignored,
}

pub struct Shape {
    /// In groups, so that the formats can share some.
    pub groups: &'static [&'static [Field]],
    /// Exactly one of these must be written.
    pub one_of: &'static [&'static str],
    /// Any other key is accepted.
    pub open: bool,
}

impl Shape {
    pub const fn new(groups: &'static [&'static [Field]]) -> Self {
        Self {
            groups,
            one_of: &[],
            open: false,
        }
    }

    pub const fn one_of(self, one_of: &'static [&'static str]) -> Self {
        Self { one_of, ..self }
    }

    pub const fn open(self) -> Self {
        Self { open: true, ..self }
    }

    pub fn fields(&self) -> impl Iterator<Item = &'static Field> + use<> {
        self.groups.iter().copied().flatten()
    }

    /// Every field in and below this map, each with the path of the map that holds it.
    pub fn walk(&self, path: &str) -> Vec<(String, &'static Field)> {
        let mut all = Vec::new();
        for field in self.fields() {
            all.push((path.to_owned(), field));
            let below = join(path, field.name);
            match field.kind {
                Kind::Map(shape) => all.extend(shape.walk(&below)),
                Kind::List(Kind::Map(shape), _) => all.extend(shape.walk(&(below + "[]"))),
                _ => {}
            }
        }
        all
    }
}

pub fn join(path: &str, key: &str) -> String {
    match path {
        "" => key.to_owned(),
        _ => format!("{path}.{key}"),
    }
}

pub const fn field(name: &'static str, kind: Kind) -> Field {
    Field {
        name,
        aliases: &[],
        kind,
        default: None,
        required: false,
        description: "",
    }
}

impl Field {
    /// For the schema, which only the manifest has.
    pub const fn about(self, description: &'static str) -> Self {
        Self {
            description,
            ..self
        }
    }

    pub const fn or(self, default: &'static str) -> Self {
        Self {
            default: Some(default),
            ..self
        }
    }

    pub const fn also(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    pub const fn required(self) -> Self {
        Self {
            required: true,
            ..self
        }
    }

    pub fn spellings(&self) -> impl Iterator<Item = &'static str> + use<> {
        [self.name].into_iter().chain(self.aliases.iter().copied())
    }

    pub fn is_spelled(&self, key: &str) -> bool {
        self.spellings().any(|spelling| spelling == key)
    }
}
