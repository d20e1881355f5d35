//! Reading the files that flags name, any of which may be a pipe.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

const MAX_KEY_FILE_BYTES: u64 = 4 << 10;

/// A pipe gives its contents once, and opening it again could wait for ever.
pub(super) fn can_be_read_again(path: &Path) -> bool {
    path.metadata().ok().is_none_or(|metadata| metadata.is_file() || metadata.is_dir())
}

/// The text of a file that holds keys.
pub(super) fn read_small(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_KEY_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_KEY_FILE_BYTES {
        return Err(io::Error::other("it is over 4 KiB, so it is no file of keys"));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}
