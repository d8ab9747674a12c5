//! Finds modules that use each other in a circle. In each folder, the files and folders must have an
//! order in which each uses only those after it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use syn::{Item, UseTree, visit::Visit};

use crate::cargo::ROOT;

/// Each crate's root, and the order that its top-level modules must keep, if it has one.
const CRATES: [(&str, &[&str]); 5] = [
    ("lb-core/src/lib.rs", &[]),
    ("lb-kube/src/lib.rs", &[]),
    ("lb-plugin/src/lib.rs", &[]),
    ("lb-agent/src/lib.rs", &["agent", "config", "ctl", "serve", "tasks", "kernel"]),
    ("lb-ebpf/src/main.rs", &["hooks", "flow", "pick", "packet", "sys"]),
];

type Name = Vec<String>;

/// The paths that one file names, from the crate's root.
struct Uses<'a> {
    module: &'a [String],
    found: Vec<Name>,
}

impl Uses<'_> {
    fn add(&mut self, path: &[String]) {
        let ups = path.iter().take_while(|it| *it == "super").count();
        let (base, rest) = match path {
            [first, rest @ ..] if first == "crate" => (&[][..], rest),
            [first, rest @ ..] if first == "self" => (self.module, rest),
            _ => (&self.module[..self.module.len().saturating_sub(ups)], &path[ups..]),
        };
        self.found.push([base, rest].concat());
    }

    fn add_tree(&mut self, start: &[String], tree: &UseTree) {
        let then = |name: &syn::Ident| [start, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_tree(&then(&path.ident), &path.tree),
            UseTree::Group(group) => group.items.iter().for_each(|it| self.add_tree(start, it)),
            UseTree::Name(syn::UseName { ident })
            | UseTree::Rename(syn::UseRename { ident, .. }) => self.add(&then(ident)),
            UseTree::Glob(_) => self.add(start),
        }
    }
}

impl Visit<'_> for Uses<'_> {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add(&path.segments.iter().map(|it| it.ident.to_string()).collect::<Name>());
    }

    // Tests may use anything.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}
}

/// Adds what a file and the files below it use, by their modules.
fn read(file: &Path, module: &[String], all: &mut BTreeMap<Name, Vec<Name>>) -> Result<()> {
    let syntax =
        syn::parse_file(&fs::read_to_string(file)?).with_context(|| file.display().to_string())?;
    let mut uses = Uses { module, found: Vec::new() };
    uses.visit_file(&syntax);
    all.insert(module.into(), uses.found);
    for item in &syntax.items {
        if let Item::Mod(syn::ItemMod { ident, content: None, .. }) = item {
            let mut places =
                [file.with_extension(""), file.with_file_name("")].into_iter().flat_map(|dir| {
                    [dir.join(format!("{ident}.rs")), dir.join(format!("{ident}/mod.rs"))]
                });
            let place =
                places.find(|it| it.exists()).with_context(|| format!("no module {ident}"))?;
            read(&place, &[module, &[ident.to_string()]].concat(), all)?;
        }
    }
    Ok(())
}

/// The module that defines what a path names, through any re-exports.
fn home<'a>(path: &'a [String], all: &'a BTreeMap<Name, Vec<Name>>) -> &'a [String] {
    let length = (0..=path.len()).rfind(|length| all.contains_key(&path[..*length])).unwrap_or(0);
    let (module, item) = (&path[..length], path.get(length));
    let is_source = |it: &&Name| {
        it.len() > length + 1
            && it.last() == item
            && all.contains_key(&it[..=length])
            && it.starts_with(module)
    };
    all[module].iter().find(is_source).map_or(module, |source| home(source, all))
}

pub(super) fn check() -> Result<()> {
    let mut circles = Vec::new();
    for (root, order) in CRATES {
        let mut all = BTreeMap::new();
        read(&Path::new(ROOT).join(root), &[], &mut all)?;
        let mut arrows: BTreeSet<_> =
            order.windows(2).map(|pair| (pair[0].to_owned(), pair[1].to_owned())).collect();
        for (from, to) in all.iter().flat_map(|(from, uses)| uses.iter().map(move |to| (from, to)))
        {
            let to = home(to, &all);
            if let Some(fork) = from.iter().zip(to).position(|(a, b)| a != b) {
                arrows.insert((from[..=fork].join("::"), to[..=fork].join("::")));
            }
        }
        // What remains when the ends are taken away again and again is circles.
        loop {
            let before = arrows.clone();
            arrows.retain(|(from, to)| {
                before.iter().any(|it| it.0 == *to) && before.iter().any(|it| it.1 == *from)
            });
            if arrows == before {
                break;
            }
        }
        if !arrows.is_empty() {
            let arrows: Vec<_> =
                arrows.iter().map(|(from, to)| format!("{from} -> {to}")).collect();
            circles.push(format!("the modules under {root} form a circle: {}", arrows.join(", ")));
        }
    }
    ensure!(circles.is_empty(), "{}", circles.join("\n"));
    Ok(())
}
