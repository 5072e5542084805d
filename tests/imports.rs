//! Keeps the source in layers: a module imports only from the rows above its own, and no file
//! imports itself by way of others. `scripts/test lint` runs this. Tests may import anything.

// A failure in a helper is a failed test.
#![allow(clippy::panic, clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Item, UseTree};

const ROWS: &[&[&str]] = &[
    &["text", "framing"],
    &["api"],
    &["spec"],
    &["machine"],
    &["lifecycle"],
    &["sys"],
    &["qemu"],
    &["host"],
    &["store"],
    &["supervisor"],
    &["control", "http", "kube", "systemd"],
    &["snapshots", "view"],
    &["cli"],
];

/// A file by its module's path, such as `["spec", "reader"]`.
type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

/// Every path that a file writes, in a `use` or anywhere else, and the modules that it declares.
#[derive(Default)]
struct Mentions {
    paths: Vec<Vec<String>>,
    children: Vec<String>,
}

impl Mentions {
    fn add_tree(&mut self, mut path: Vec<String>, tree: &UseTree) {
        match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                self.add_tree(path, &step.tree);
            }
            UseTree::Group(group) => {
                group
                    .items
                    .iter()
                    .for_each(|item| self.add_tree(path.clone(), item));
            }
            UseTree::Name(syn::UseName { ident })
            | UseTree::Rename(syn::UseRename { ident, .. }) => {
                path.extend((ident != "self").then(|| ident.to_string()));
                self.paths.push(path);
            }
            UseTree::Glob(_) => self.paths.push(path),
        }
    }
}

fn is_for_tests(attributes: &[syn::Attribute]) -> bool {
    let mut lists = attributes
        .iter()
        .filter_map(|it| it.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}

impl Visit<'_> for Mentions {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(it) if is_for_tests(&it.attrs) => {}
            Item::Use(it) if is_for_tests(&it.attrs) => {}
            Item::Mod(it) if it.content.is_none() => self.children.push(it.ident.to_string()),
            Item::Use(it) => self.add_tree(Vec::new(), &it.tree),
            _ => visit::visit_item(self, item),
        }
    }

    // `pub(super)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(
                path.segments
                    .iter()
                    .map(|it| it.ident.to_string())
                    .collect(),
            );
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        let code = call.tokens.to_string().replace(" :: ", "::");
        let words = code.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
        let paths = words.filter(|word| word.contains("::"));
        self.paths
            .extend(paths.map(|path| path.split("::").map(str::to_owned).collect()));
    }
}

fn read_tree(
    module: Module,
    source_of: &dyn Fn(&Module) -> String,
    all: &mut BTreeMap<Module, Mentions>,
) {
    let mut mentions = Mentions::default();
    mentions.visit_file(&syn::parse_file(&source_of(&module)).unwrap());
    for child in &mentions.children {
        read_tree(
            [module.clone(), vec![child.clone()]].concat(),
            source_of,
            all,
        );
    }
    all.insert(module, mentions);
}

/// A path counts as an import of the last file that it names, even if that only passes the item on.
fn imports(source_of: &dyn Fn(&Module) -> String) -> Imports {
    let mut files = BTreeMap::new();
    read_tree(Module::new(), source_of, &mut files);
    let target = |from: &Module, path: &Vec<String>| {
        let mut at = from.clone();
        for step in path {
            match step.as_str() {
                "self" => {}
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                _ if files[&at].children.contains(step) => at.push(step.clone()),
                _ => break,
            }
        }
        (at != *from).then_some(at)
    };
    let of = |(file, mentions): (&Module, &Mentions)| {
        let targets = mentions.paths.iter().filter_map(|path| target(file, path));
        (file.clone(), targets.collect())
    };
    files.iter().map(of).collect()
}

fn way_back(imports: &Imports, way: &mut Vec<Module>, seen: &mut BTreeSet<Module>) -> bool {
    for next in &imports[way.last().unwrap()] {
        way.push(next.clone());
        if *next == way[0] || seen.insert(next.clone()) && way_back(imports, way, seen) {
            return true;
        }
        way.pop();
    }
    false
}

fn problems(imports: &Imports) -> Vec<String> {
    let row = |module: &Module| {
        let top = module.first().map_or("main", String::as_str);
        let row = ROWS.iter().position(|row| row.contains(&top));
        assert!(row.is_some() || top == "main", "give `{top}` a row");
        row.unwrap_or(ROWS.len())
    };
    let mut problems = Vec::new();
    for (file, targets) in imports {
        let is_upward = |to: &&Module| to.first() != file.first() && row(to) >= row(file);
        for to in targets.iter().filter(is_upward) {
            problems.push(format!(
                "{} must not import {}",
                file.join("::"),
                to.join("::")
            ));
        }
        let mut way = vec![file.clone()];
        if way_back(imports, &mut way, &mut BTreeSet::new()) {
            let names: Vec<_> = way.iter().map(|module| module.join("::")).collect();
            problems.push(format!("a circle: {}", names.join(" -> ")));
        }
    }
    problems
}

#[test]
fn the_source_is_in_layers() {
    let source_of = |module: &Module| {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("src")
            .join(module.join("/"));
        let candidates = [
            path.join("mod.rs"),
            path.join("main.rs"),
            path.with_extension("rs"),
        ];
        candidates
            .iter()
            .find_map(|it| fs::read_to_string(it).ok())
            .unwrap()
    };
    let problems = problems(&imports(&source_of));
    assert!(problems.is_empty(), "\n{}", problems.join("\n"));
}

#[test]
fn an_upward_import_and_a_circle_are_found() {
    let source_of = |module: &Module| match module.join("::").as_str() {
        "" => "mod api; mod spec;".to_owned(),
        "api" => "fn f() { println!(\"{}\", crate::spec::a::NAME) }".to_owned(),
        "spec" => "mod a; mod b; pub use a::A;".to_owned(),
        "spec::a" => "use super::b::{self, B};".to_owned(),
        _ => "fn f(_: super::A) {}".to_owned(),
    };
    assert_eq!(
        problems(&imports(&source_of))[..2],
        [
            "api must not import spec::a",
            "a circle: spec -> spec::a -> spec::b -> spec"
        ]
    );
}
