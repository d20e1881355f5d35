//! The pcap file of `--capture`.

use std::{path::Path, time::SystemTime};

use anyhow::{Context, Result};

use crate::background::Records;

const MAGIC_MICROSECONDS: u32 = 0xa1b2_c3d4;
const VERSION_2_4: u32 = 0x0004_0002;
const MAX_FRAME_BYTES: u32 = 1 << 18;
const LINKTYPE_ETHERNET: u32 = 1;

pub(crate) fn create(path: &Path) -> Result<Records> {
    // The two zeros are reserved fields.
    let header = [MAGIC_MICROSECONDS, VERSION_2_4, 0, 0, MAX_FRAME_BYTES, LINKTYPE_ETHERNET]
        .map(u32::to_le_bytes);
    let records = Records::to_path("the capture", "packets", path, true)
        .with_context(|| format!("cannot create the capture file {path:?}"))?;
    records.push(&[header.as_flattened()]);
    Ok(records)
}

pub(crate) fn record(records: &Records, frame: &[u8]) {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    // The frame is captured whole, so its captured and its original length are the same.
    let len = frame.len() as u32;
    let header = [time.as_secs() as u32, time.subsec_micros(), len, len];
    records.push(&[header.map(u32::to_le_bytes).as_flattened(), frame]);
}
