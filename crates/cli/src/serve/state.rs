//! The keys that let a server answer for its predecessor's connections.
//!
//! `--state-dir` holds them in `keys.json`: `version` (1), and `connection_ids` and `resets` in hex.

use std::{
    fs::DirBuilder,
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use super::input_file::read_small;
use crate::units;

const FILE: &str = "keys.json";
const VERSION: u64 = 1;

#[derive(Debug, PartialEq)]
pub(super) struct Keys {
    pub(super) connection_ids: [u8; 16],
    pub(super) resets: [u8; 64],
}

impl Keys {
    /// Reads the keys in `folder`, or makes them and stores them there.
    pub(super) fn obtain(folder: Option<&Path>) -> Result<Self> {
        let mut keys = Self { connection_ids: [0; 16], resets: [0; 64] };
        for key in [&mut keys.connection_ids[..], &mut keys.resets] {
            getrandom::fill(key).map_err(|error| anyhow!("cannot make keys: {error}"))?;
        }
        let Some(folder) = folder else {
            return Ok(keys);
        };
        let path = folder.join(FILE);
        if !path.exists() {
            keys.store(folder).with_context(|| {
                format!(
                    "cannot write {path:?}: give --state-dir a folder that this user may write to"
                )
            })?;
        }
        let text = read_small(&path).with_context(|| format!("cannot read {path:?}"))?;
        Self::parse(&text)
            .with_context(|| format!("cannot use {path:?}: delete it, and new keys will be made"))
    }

    /// The file appears whole or not at all, and only its owner can read it.
    fn store(&self, folder: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        let record = json!({
            "version": VERSION,
            "connection_ids": hex(&self.connection_ids),
            "resets": hex(&self.resets),
        });
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(file, "{record}")?;
        file.as_file().sync_all()?;
        // If another process has stored its keys meanwhile, both go on with those.
        match file.persist_noclobber(folder.join(FILE)) {
            Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => {
                Err(failure.error)
            }
            _ => Ok(()),
        }
    }

    fn parse(text: &str) -> Result<Self> {
        let record: Value = serde_json::from_str(text).context("it is not JSON")?;
        ensure!(
            record["version"] == VERSION,
            "its version is not {VERSION}, so another release of qxdp wrote it"
        );
        let key = |name: &str| units::hex(record[name].as_str()?);
        let keys = || {
            Some(Self {
                connection_ids: key("connection_ids")?.try_into().ok()?,
                resets: key("resets")?.try_into().ok()?,
            })
        };
        keys().context("a key in it is damaged")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_the_file_opens_and_others_are_refused() {
        let stored = format!(
            r#"{{"connection_ids":"{}","resets":"{}","version":1}}"#,
            "01".repeat(16),
            "fe".repeat(64)
        );
        assert_eq!(
            Keys::parse(&stored).unwrap(),
            Keys { connection_ids: [1; 16], resets: [0xfe; 64] }
        );
        for damaged in [stored.replace(":1}", ":2}"), stored.replace("0101", "01"), String::new()] {
            assert!(Keys::parse(&damaged).is_err());
        }
    }
}
