//! Reading the files that flags name, any of which may be a pipe.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// A pipe gives its contents once, and opening it again could wait for ever.
pub(super) fn can_be_read_again(path: &Path) -> bool {
    path.metadata().ok().is_none_or(|metadata| metadata.is_file() || metadata.is_dir())
}

/// The text at the start of a file that holds keys.
pub(super) fn read_small(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(4096).read_to_end(&mut bytes)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}
