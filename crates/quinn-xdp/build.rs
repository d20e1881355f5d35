//! Turns the pages in `guides` into the modules of `quinn_xdp::guide`, which only rustdoc compiles.
//!
//! The pages are links to the repository's `docs`, and are written to be read there. Their links
//! and code fences need small changes to mean the same in rustdoc.

use std::{env, error::Error, fmt::Write, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    let mut pages = Vec::new();
    for entry in fs::read_dir("guides")? {
        pages.push(entry?.file_name().to_string_lossy().into_owned());
    }
    pages.retain(|page| page.ends_with(".md"));
    pages.sort();

    println!("cargo::rerun-if-changed=guides");
    let mut modules = String::new();
    for page in &pages {
        let text = for_rustdoc(&fs::read_to_string(Path::new("guides").join(page))?, &pages);
        writeln!(modules, "#[doc = {text:?}]\npub mod {} {{}}", module_name(page))?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("guides.rs"), modules)?)
}

fn module_name(page: &str) -> String {
    page.trim_end_matches(".md").replace('-', "_")
}

fn for_rustdoc(markdown: &str, pages: &[String]) -> String {
    let mut text = String::new();
    for (index, part) in markdown.split("```").enumerate() {
        let is_code = index % 2 == 1;
        if is_code {
            // rustdoc would take a block that names no language for Rust.
            let language = if part.starts_with(['\r', '\n']) { "text" } else { "" };
            text += &format!("```{language}{part}```");
        } else {
            text += &relink(part, pages);
        }
    }
    text
}

/// Points each link to a guide at its module, and spells out the path of any other file.
fn relink(mut prose: &str, pages: &[String]) -> String {
    let mut text = String::new();
    while let Some((before, after)) = prose.split_once("](")
        && let Some((before, label)) = before.rsplit_once('[')
        && let Some((target, rest)) = after.split_once(')')
    {
        let (file, anchor) = target.split_at(target.find('#').unwrap_or(target.len()));
        text += before;
        text += &if file.is_empty() || file.contains("://") {
            format!("[{label}]({target})")
        } else if pages.iter().any(|page| page == file) {
            format!("[{label}](crate::guide::{}{anchor})", module_name(file))
        } else {
            let path = file.strip_prefix("../").map_or(format!("docs/{file}"), str::to_owned);
            format!("{label} (`{path}` in the repository)")
        };
        prose = rest;
    }
    text + prose
}
