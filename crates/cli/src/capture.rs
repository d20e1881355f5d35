//! The pcap file of `--capture`.

use std::{path::Path, time::SystemTime};

use anyhow::{Context, Result};

use crate::background::Records;

pub(crate) fn create(path: &Path) -> Result<Records> {
    // Microseconds, version 2.4, no time zone, the longest frame, and Ethernet.
    let header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 1 << 18, 1].map(u32::to_le_bytes);
    let records = Records::to_path("the capture", "packets", path, true)
        .with_context(|| format!("cannot create the capture file {path:?}"))?;
    records.push(&[header.as_flattened()]);
    Ok(records)
}

pub(crate) fn record(records: &Records, frame: &[u8]) {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let header =
        [time.as_secs() as u32, time.subsec_micros(), frame.len() as u32, frame.len() as u32];
    records.push(&[header.map(u32::to_le_bytes).as_flattened(), frame]);
}
