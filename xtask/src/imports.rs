//! Checks that no source files of a crate import each other in a circle.
//!
//! One file imports another when it names an item that the other defines, directly or through
//! re-exports. Declaring a module is no import, and neither is a re-export that the file does not
//! use itself. Test code is exempt. A method call names no item, so it is not seen.

mod mentions;
mod modules;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::shell::{Run, cargo, workspace};
use modules::Modules;

/// For each file, the files that it imports, and the items that it takes from each.
type Graph<'a> = BTreeMap<&'a Path, BTreeMap<&'a Path, BTreeSet<String>>>;

pub(crate) fn check() -> Result<()> {
    let mut count = 0;
    for root in crate_roots()? {
        for circle in circles(&root, workspace())? {
            println!("{circle}\n");
            count += 1;
        }
    }
    ensure!(
        count == 0,
        "files import each other in {count} circles: move what they share to a file of its own"
    );
    Ok(())
}

/// The first file of each library and program in a member's `src`.
fn crate_roots() -> Result<Vec<PathBuf>> {
    let metadata = cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let path = |value: &Value| PathBuf::from(value.as_str().unwrap_or_default());
    let mut roots = Vec::new();
    for package in metadata["packages"].as_array().into_iter().flatten() {
        let source = path(&package["manifest_path"]).with_file_name("src");
        let targets = package["targets"].as_array().into_iter().flatten();
        let files = targets.map(|target| path(&target["src_path"]));
        roots.extend(files.filter(|file| file.starts_with(&source)));
    }
    Ok(roots)
}

/// Describes the circles of the crate that starts at `root`, with paths relative to `base`.
///
/// A tangle holds very many circles, so this gives the shortest ones that cover all its imports.
fn circles(root: &Path, base: &Path) -> Result<Vec<String>> {
    let modules = Modules::read(root)?;
    let mut graph = Graph::new();
    for (from, to, item) in modules.imports() {
        graph.entry(from).or_default().entry(to).or_default().insert(item);
    }

    let edges = graph.iter().flat_map(|(&from, files)| files.keys().map(move |&to| (from, to)));
    let mut circles: Vec<_> =
        edges.filter_map(|(from, to)| shortest_circle(&graph, from, to)).collect();
    circles.sort_by_key(Vec::len);
    let mut covered = BTreeSet::new();
    circles.retain(|circle| {
        let before = covered.len();
        covered.extend(circle.iter().copied());
        covered.len() > before
    });

    let name = |file: &Path| file.strip_prefix(base).unwrap_or(file).display().to_string();
    let describe = |&(from, to): &(&Path, &Path)| {
        let items: Vec<_> = graph[from][to].iter().map(String::as_str).collect();
        format!("{} -> {}: {}", name(from), name(to), items.join(", "))
    };
    Ok(circles
        .iter()
        .map(|circle| circle.iter().map(describe).collect::<Vec<_>>().join("\n"))
        .collect())
}

/// The edges of the shortest circle that starts with the edge from `start` to `next`.
fn shortest_circle<'a>(
    graph: &Graph<'a>,
    start: &'a Path,
    next: &'a Path,
) -> Option<Vec<(&'a Path, &'a Path)>> {
    let mut seen = BTreeSet::from([next]);
    let mut routes = VecDeque::from([(next, vec![(start, next)])]);
    while let Some((file, route)) = routes.pop_front() {
        if file == start {
            return Some(route);
        }
        for &to in graph.get(file).into_iter().flat_map(BTreeMap::keys) {
            if seen.insert(to) {
                routes.push_back((to, [&route[..], &[(file, to)]].concat()));
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn circles_in(files: &[(&str, &str)]) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        circles(&folder.path().join("lib.rs"), folder.path()).unwrap()
    }

    /// Whether `parent` closes a circle with a child that imports it.
    fn imports_child(parent: &str) -> bool {
        let parent = format!("mod child; struct Parent; {parent}");
        let child = "use super::Parent; pub struct Child; pub fn make() {} pub enum Kind { A }";
        !circles_in(&[("lib.rs", &parent), ("child.rs", child)]).is_empty()
    }

    #[test]
    fn a_circle_is_printed_once_with_its_items() {
        let found = circles_in(&[
            ("lib.rs", "mod a; mod b; mod c; fn f() { a::A; }"),
            ("a.rs", "use crate::b::{B, Other}; pub struct A;"),
            ("b.rs", "pub struct B(super::c::C); pub struct Other;"),
            ("c/mod.rs", "pub struct C; impl crate::a::A {}"),
        ]);
        assert_eq!(found, ["a.rs -> b.rs: B, Other\nb.rs -> c/mod.rs: C\nc/mod.rs -> a.rs: A"]);
    }

    #[test]
    fn re_exports_lead_to_the_defining_file() {
        let found = circles_in(&[
            ("lib.rs", "mod a; mod b; pub use a::*; pub use b::Inner as B;"),
            ("a.rs", "use crate::B; pub struct A;"),
            ("b.rs", "mod inner; pub use self::inner::Inner;"),
            ("b/inner.rs", "pub struct Inner(crate::A);"),
        ]);
        assert_eq!(found, ["a.rs -> b/inner.rs: Inner\nb/inner.rs -> a.rs: A"]);
    }

    #[test]
    fn a_parent_imports_the_child_whose_items_it_names() {
        for parent in [
            "use child::Child;",
            "use child::Kind::*;",
            "pub use child::Child; fn f(_: Child) {}",
            "use child::*; fn f() { make() }",
            "use child::{self as c}; fn f() { c::make() }",
            "fn f() { use self::child::Child; }",
            "fn f() { assert!(matches!(x, child::Kind::A)); }",
            "macro_rules! m { () => { $crate::child::make() } }",
            "#[arg(value_parser = child::make)] struct S;",
            "mod inline { fn f() { super::child::make() } }",
            "#[cfg(not(test))] use child::Child;",
            "use child::MadeByMacro;",
        ] {
            assert!(imports_child(parent), "{parent}");
        }
    }

    #[test]
    fn declarations_re_exports_and_tests_import_nothing() {
        for parent in [
            "",
            "pub use child::Child; pub(crate) use child::*;",
            "pub use child::make; fn f(make: u8) -> u8 { make }",
            "pub use child::make; fn f() { m!(x.make(), S { make: 1 }) }",
            "/// [`child::Child`]\nfn f(_: std::process::Child) {}",
            "#[cfg(test)] mod tests { use super::child::Child; }",
            "#[cfg(all(test, unix))] mod absent;",
            "impl Parent { #[cfg(test)] fn f() { child::make() } }",
        ] {
            assert!(!imports_child(parent), "{parent}");
        }
    }

    #[test]
    fn a_function_may_have_the_name_of_its_module() {
        let found = circles_in(&[
            ("lib.rs", r#"mod a; #[path = "x/y.rs"] mod run; pub use run::run;"#),
            ("a.rs", "use crate::run; pub struct A;"),
            ("x/y.rs", "pub fn run(_: crate::a::A) {}"),
        ]);
        assert_eq!(found, ["a.rs -> x/y.rs: run\nx/y.rs -> a.rs: A"]);
    }

    #[test]
    fn a_macro_in_textual_scope_is_an_import() {
        let found = circles_in(&[
            ("lib.rs", "macro_rules! m { () => {} } mod a; use a::A;"),
            ("a.rs", "pub struct A; m!();"),
        ]);
        assert_eq!(found, ["a.rs -> lib.rs: m\nlib.rs -> a.rs: A"]);
    }
}
