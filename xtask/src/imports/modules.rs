//! A crate's tree of modules, and which of them defines the item at the end of a path.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use syn::{Expr, ExprLit, Item, ItemMod, Lit, visit::Visit};

use super::mentions::{Mentions, is_test_only};

const ROOT: usize = 0;

pub(super) struct Modules {
    modules: Vec<Module>,
    /// The module of each `macro_rules!`.
    macros: BTreeMap<String, usize>,
}

#[derive(Default)]
struct Module {
    file: PathBuf,
    parent: usize,
    children: BTreeMap<String, usize>,
    items: BTreeSet<String>,
    mentions: Mentions,
}

/// One meaning of a name. A function and a module can share theirs.
#[derive(Clone)]
enum Meaning {
    Module(usize),
    Item { module: usize, name: String },
    OtherCrate,
}

/// The names that are being looked up, since `use` declarations can refer to each other.
type Lookups = Vec<(usize, String)>;

impl Modules {
    pub(super) fn read(root: &Path) -> Result<Self> {
        let mut modules = Self { modules: Vec::new(), macros: BTreeMap::new() };
        modules.add_file(ROOT, root, &root.with_file_name(""))?;
        Ok(modules)
    }

    /// Each importing file, with the file that it imports and the item's name.
    pub(super) fn imports(&self) -> Vec<(&Path, &Path, String)> {
        let mut imports = Vec::new();
        for (index, Module { file, mentions, .. }) in self.modules.iter().enumerate() {
            let named =
                mentions.paths.iter().flat_map(|path| self.resolve(index, path, &mut Vec::new()));
            let called = mentions.macros.iter().filter_map(|name| {
                Some(Meaning::Item { module: *self.macros.get(name)?, name: name.clone() })
            });
            for meaning in named.chain(called) {
                if let Meaning::Item { module, name } = meaning
                    && self.modules[module].file != *file
                {
                    imports.push((&**file, &*self.modules[module].file, name));
                }
            }
        }
        imports
    }

    /// Adds the module in `file`, whose children are in `folder`.
    fn add_file(&mut self, parent: usize, file: &Path, folder: &Path) -> Result<usize> {
        let text = fs::read_to_string(file).with_context(|| format!("cannot read {file:?}"))?;
        let syntax = syn::parse_file(&text).with_context(|| format!("cannot parse {file:?}"))?;
        let items = if is_test_only(&syntax.attrs) { &[] } else { &syntax.items[..] };
        self.add(parent, file, folder, items)
    }

    fn add(&mut self, parent: usize, file: &Path, folder: &Path, items: &[Item]) -> Result<usize> {
        let index = self.modules.len();
        self.modules.push(Module { file: file.into(), parent, ..Module::default() });
        for item in items {
            match item {
                Item::Mod(child) if is_test_only(&child.attrs) => {}
                Item::Mod(child) => {
                    let added = self.add_child(index, file, folder, child)?;
                    self.modules[index].children.insert(child.ident.to_string(), added);
                }
                _ => {
                    if let Item::Macro(_) = item {
                        self.macros.extend(name_of(item).map(|name| (name, index)));
                    }
                    self.modules[index].items.extend(name_of(item));
                    self.modules[index].mentions.visit_item(item);
                }
            }
        }
        Ok(index)
    }

    fn add_child(
        &mut self,
        parent: usize,
        file: &Path,
        folder: &Path,
        child: &ItemMod,
    ) -> Result<usize> {
        let folder = folder.join(child.ident.to_string().trim_start_matches("r#"));
        if let Some((_, items)) = &child.content {
            return self.add(parent, file, &folder, items);
        }
        if let Some(path) = path_attribute(child) {
            let file = file.with_file_name(path);
            return self.add_file(parent, &file, &file.with_file_name(""));
        }
        let nested = folder.join("mod.rs");
        let file = if nested.exists() { nested } else { folder.with_extension("rs") };
        self.add_file(parent, &file, &folder)
    }

    /// Follows `path` from `module` as far as the first item, so a variant leads to its enum.
    fn resolve(&self, mut module: usize, path: &[String], lookups: &mut Lookups) -> Vec<Meaning> {
        for (position, name) in path.iter().enumerate() {
            let meanings = match name.as_str() {
                "crate" => vec![Meaning::Module(ROOT)],
                "self" => vec![Meaning::Module(module)],
                "super" => vec![Meaning::Module(self.modules[module].parent)],
                _ => self.look_up(module, name, lookups),
            };
            if meanings.is_empty() {
                return match position {
                    0 => vec![Meaning::OtherCrate],
                    // The code compiles, so a macro must define it.
                    _ => vec![Meaning::Item { module, name: name.clone() }],
                };
            }
            match meanings.iter().find(|meaning| matches!(meaning, Meaning::Module(_))) {
                Some(&Meaning::Module(next)) if position + 1 < path.len() => module = next,
                _ => return meanings,
            }
        }
        Vec::new()
    }

    fn look_up(&self, module: usize, name: &str, lookups: &mut Lookups) -> Vec<Meaning> {
        let Module { children, items, mentions, .. } = &self.modules[module];
        let child = children.get(name).map(|&child| Meaning::Module(child));
        let item = items.get(name).map(|name| Meaning::Item { module, name: name.clone() });
        let mut meanings: Vec<_> = child.into_iter().chain(item).collect();
        let lookup = (module, name.to_owned());
        if lookups.contains(&lookup) {
            return meanings;
        }
        lookups.push(lookup);
        for (_, path) in mentions.aliases.iter().filter(|(alias, _)| alias == name) {
            meanings.extend(self.resolve(module, path, lookups));
        }
        for glob in &mentions.globs {
            if meanings.is_empty()
                && let Some(&Meaning::Module(source)) = self.resolve(module, glob, lookups).first()
            {
                meanings = self.look_up(source, name, lookups);
            }
        }
        lookups.pop();
        meanings
    }
}

fn name_of(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    (name != "_").then(|| name.to_string())
}

fn path_attribute(module: &ItemMod) -> Option<String> {
    let attribute = module.attrs.iter().find(|attribute| attribute.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) => Some(path.value()),
        _ => None,
    }
}
