//! A bounded flood, for measuring the filter.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::{Args, value_parser};
use quinn::udp::{Transmit, UdpSocketState};
use serde_json::json;

use super::{runner::await_runner, setup::pin, usage::process_seconds};

const LEN: usize = 1200;
const BATCH: usize = 32;
/// Lets a client that starts at the same moment connect first. A lost handshake would otherwise
/// move its measurement past the end of the flood.
const DELAY: Duration = Duration::from_millis(200);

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
    // Version 1, an 8-byte connection ID, no token, and a payload that fails to decrypt.
    let mut packet = [
        &[0xc0, 0, 0, 0, 1, 8, 1, 2, 3, 4, 5, 6, 7, 8, 0, 0][..],
        &(0x4000 | (LEN as u16 - 18)).to_be_bytes(),
    ]
    .concat();
    packet.resize(LEN, 0x55);
    let mut contents = packet.repeat(BATCH);
    println!("{{}}");
    await_runner();
    thread::sleep(DELAY);

    let (started, cpu, duration) =
        (Instant::now(), process_seconds(), Duration::from_millis(options.milliseconds));
    let (mut due, mut sent) = (Duration::ZERO, 0);
    while started.elapsed() < duration {
        thread::sleep(due.saturating_sub(started.elapsed()));
        // quinn handles a repeated connection ID more cheaply than the new ones of a real flood.
        contents.chunks_mut(LEN).for_each(|packet| fastrand::fill(&mut packet[6..14]));
        let transmit = Transmit {
            destination: options.target,
            ecn: None,
            contents: &contents,
            segment_size: Some(LEN),
            src_ip: None,
        };
        sent += if state.try_send((&socket).into(), &transmit).is_ok() { BATCH } else { 0 };
        due += Duration::from_secs(BATCH as u64) / options.rate;
    }
    let seconds = started.elapsed().as_secs_f64();
    println!(
        "{}",
        json!({ "packets_per_second": sent as f64 / seconds, "cpu_share": (process_seconds() - cpu) / seconds })
    );
    Ok(())
}
