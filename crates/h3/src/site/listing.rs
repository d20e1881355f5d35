//! The page that lists a folder.

use std::{fmt::Write, io, os::unix::ffi::OsStringExt};

use cap_std::fs::Dir;

use super::target::{Target, encode};

/// The most names on one page.
const MAX_ENTRIES: usize = 10_000;

pub(super) fn page(folder: &Dir, target: &Target) -> io::Result<String> {
    let mut entries = Vec::new();
    for entry in folder.entries()?.take(MAX_ENTRIES + 1) {
        let entry = entry?;
        let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
        entries.push((!is_folder, entry.file_name().into_vec()));
    }
    entries.sort();

    let title =
        target.names.iter().fold("/".to_owned(), |path, name| format!("{path}{}/", escape(name)));
    let mut page = format!(
        "<!doctype html>\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n\
         <title>{title}</title>\n<h1>{title}</h1>\n<ul>\n"
    );
    if !target.names.is_empty() {
        page.push_str("<li><a href=\"../\">../</a>\n");
    }
    for (is_file, name) in entries.iter().take(MAX_ENTRIES) {
        let slash = if *is_file { "" } else { "/" };
        _ = writeln!(page, "<li><a href=\"{}{slash}\">{}{slash}</a>", encode(name), escape(name));
    }
    page.push_str("</ul>\n");
    if entries.len() > MAX_ENTRIES {
        _ = writeln!(page, "<p>Only {MAX_ENTRIES} entries are shown.");
    }
    Ok(page)
}

fn escape(name: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(name).chars() {
        match character {
            '&' => text.push_str("&amp;"),
            '<' => text.push_str("&lt;"),
            '>' => text.push_str("&gt;"),
            '"' => text.push_str("&quot;"),
            '\'' => text.push_str("&#39;"),
            _ if character.is_control() => text.push(char::REPLACEMENT_CHARACTER),
            _ => text.push(character),
        }
    }
    text
}
