//! Seeded contents for transfers, in which any misplaced byte shows.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

const BLOCK_BYTES: usize = 1 << 20;

/// The same bytes for the same seed.
pub fn random_bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Writes a file of any size in bounded memory.
///
/// # Errors
///
/// Fails if the file cannot be written.
pub fn write_random_file(path: &Path, len: u64) -> io::Result<()> {
    let mut file = File::create(path)?;
    for start in (0..len).step_by(BLOCK_BYTES) {
        file.write_all(&random_bytes((len - start).min(BLOCK_BYTES as u64) as usize, start))?;
    }
    Ok(())
}

/// Compares two files of any size in bounded memory.
///
/// # Errors
///
/// Fails if either file cannot be read.
pub fn same_contents(first: &Path, second: &Path) -> io::Result<bool> {
    let files = [File::open(first)?, File::open(second)?];
    let mut blocks = [Vec::new(), Vec::new()];
    loop {
        for (file, block) in files.iter().zip(&mut blocks) {
            block.clear();
            file.take(BLOCK_BYTES as u64).read_to_end(block)?;
        }
        if blocks[0] != blocks[1] || blocks[0].is_empty() {
            return Ok(blocks[0] == blocks[1]);
        }
    }
}
