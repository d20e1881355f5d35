//! A bounded flood, for measuring the filter.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::{Args, value_parser};
use quinn::udp::{Transmit, UdpSocketState};
use serde_json::json;

use super::{
    process::pin,
    runner::{await_start, report},
    usage::process_seconds,
};

const PACKET_BYTES: usize = 1200;
const BATCH: usize = 32;
/// Where the destination connection ID lies in each packet.
const CONNECTION_ID: Range<usize> = 6..14;
/// This delay lets a client that starts at the same moment connect first. A lost handshake would
/// otherwise move its measurement past the end of the flood.
const START_DELAY: Duration = Duration::from_millis(200);

/// Send packets that look like QUIC Initials at a fixed rate, for a fixed time
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long)]
    target: SocketAddr,
    /// An address of this host
    #[arg(long)]
    source: IpAddr,
    /// Packets a second
    #[arg(long, value_parser = value_parser!(u32).range(1..=1_000_000))]
    rate: u32,
    #[arg(long, value_parser = value_parser!(u64).range(1..=60_000))]
    milliseconds: u64,
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u16).range(..1024))]
    cores: Vec<u16>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    pin(&options.cores)?;
    let socket = UdpSocket::bind((options.source, 0))?;
    let state = UdpSocketState::new((&socket).into())?;
    let mut contents = initial_packet().repeat(BATCH);
    await_start();
    thread::sleep(START_DELAY);

    let cpu_before = process_seconds();
    let started = Instant::now();
    let mut due = Duration::ZERO;
    let mut sent = 0;
    while started.elapsed() < Duration::from_millis(options.milliseconds) {
        thread::sleep(due.saturating_sub(started.elapsed()));
        // quinn handles a repeated connection ID more cheaply than the new ones of a real flood.
        for packet in contents.chunks_mut(PACKET_BYTES) {
            fastrand::fill(&mut packet[CONNECTION_ID]);
        }
        let transmit = Transmit {
            destination: options.target,
            ecn: None,
            contents: &contents,
            segment_size: Some(PACKET_BYTES),
            src_ip: None,
        };
        if state.try_send((&socket).into(), &transmit).is_ok() {
            sent += BATCH;
        }
        due += Duration::from_secs(BATCH as u64) / options.rate;
    }
    let seconds = started.elapsed().as_secs_f64();
    report(&json!({
        "packets_per_second": sent as f64 / seconds,
        "cpu_share": (process_seconds() - cpu_before) / seconds,
    }))
}

/// An Initial of QUIC version 1 (RFC 9000, section 17.2.2), whose payload fails to decrypt.
fn initial_packet() -> Vec<u8> {
    let mut packet = vec![0xc0, 0, 0, 0, 1, CONNECTION_ID.len() as u8];
    packet.resize(CONNECTION_ID.end, 0);
    // There is no source connection ID, and no token.
    packet.extend([0, 0]);
    // The length of the rest is a variable-length integer of two bytes.
    let rest = (PACKET_BYTES - packet.len() - 2) as u16;
    packet.extend((0x4000 | rest).to_be_bytes());
    packet.resize(PACKET_BYTES, 0x55);
    packet
}
