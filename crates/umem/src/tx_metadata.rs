//! The request that goes before a frame, in a queue that has TX metadata.

/// The size of `xsk_tx_metadata`, which lies just before a frame's data.
pub(crate) const METADATA_LEN: u32 = 24;
const XDP_TXMD_FLAGS_CHECKSUM: u64 = 1 << 1;

/// The metadata that asks for a checksum at a template's `checksum_position`, or else for nothing.
#[inline]
pub(crate) fn request(checksum: Option<(usize, usize)>) -> [u8; METADATA_LEN as usize] {
    let mut metadata = [0; METADATA_LEN as usize];
    if let Some((start, offset)) = checksum {
        metadata[..8].copy_from_slice(&XDP_TXMD_FLAGS_CHECKSUM.to_ne_bytes());
        metadata[8..10].copy_from_slice(&(start as u16).to_ne_bytes());
        metadata[10..12].copy_from_slice(&(offset as u16).to_ne_bytes());
    }
    metadata
}
