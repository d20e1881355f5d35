//! The pcap file of `--capture`.

use std::{fs::File, io::Write, path::Path, time::SystemTime};

use anyhow::{Context, Result};

use crate::background::Pending;

pub(crate) fn create(path: &Path) -> Result<Pending> {
    // Microseconds, version 2.4, no time zone, the longest frame, and Ethernet.
    let header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 1 << 18, 1].map(u32::to_le_bytes);
    let create = || {
        File::create(path).and_then(|mut file| file.write_all(header.as_flattened()).map(|()| file))
    };
    let file = create().with_context(|| format!("cannot create the capture file {path:?}"))?;
    Ok(Pending::new("the capture", file))
}

pub(crate) fn record(frame: &[u8]) -> Vec<u8> {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let header =
        [time.as_secs() as u32, time.subsec_micros(), frame.len() as u32, frame.len() as u32];
    [header.map(u32::to_le_bytes).as_flattened(), frame].concat()
}
