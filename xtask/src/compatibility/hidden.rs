//! Refuses `#[doc(hidden)]`. A hidden item is still public, but cargo-semver-checks skips it.

use std::{fs, path::Path};

use anyhow::{Result, ensure};

use crate::shell::workspace;

pub(crate) fn check_nothing_is_hidden() -> Result<()> {
    let mut places = Vec::new();
    for member in fs::read_dir(workspace().join("crates"))? {
        search(&member?.path().join("src"), &mut places)?;
    }
    places.sort();
    ensure!(
        places.is_empty(),
        "#[doc(hidden)] keeps public items from the API check: make them private, or move them \
         to an unstable crate\n{}",
        places.join("\n")
    );
    Ok(())
}

fn search(path: &Path, places: &mut Vec<String>) -> Result<()> {
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            search(&entry?.path(), places)?;
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let name = path.strip_prefix(workspace()).unwrap_or(path).display();
        for (index, line) in fs::read_to_string(path)?.lines().enumerate() {
            if line.contains("doc(hidden") && !line.trim_start().starts_with("//") {
                places.push(format!("{name}:{}", index + 1));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_found_and_comments_are_not() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("nested/a.rs");
        fs::create_dir(folder.path().join("nested")).unwrap();
        fs::write(&file, "// #[doc(hidden)]\n#[doc(hidden)]\n#[cfg_attr(unix, doc(hidden))]")
            .unwrap();
        let mut places = Vec::new();
        search(folder.path(), &mut places).unwrap();
        assert_eq!(places, [2, 3].map(|line| format!("{}:{line}", file.display())));
    }
}
