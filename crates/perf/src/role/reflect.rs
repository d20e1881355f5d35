//! Sends each datagram back, or only counts it.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
};

use anyhow::Result;
use clap::Args;

use super::{
    port::Port,
    runner::meter_for_runner,
    setup::{Setup, pin},
};
use crate::sys::BATCH;

static PACKETS: AtomicU64 = AtomicU64::new(0);

/// Reflect UDP datagrams. One line of input starts the measurement, and the next ends it
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long)]
    listen: SocketAddr,
    /// Count datagrams without answering
    #[arg(long)]
    sink: bool,
    #[command(flatten)]
    setup: Setup,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let setup = &options.setup;
    pin(&setup.cores)?;
    let (nic, runtime) = (
        setup.builder()?.open()?,
        tokio::runtime::Builder::new_current_thread().enable_all().build()?,
    );
    let port = runtime.block_on(async { Port::bind(setup.stack, &nic, options.listen) })?;
    let task = runtime.spawn(reflect(port, options.sink, !setup.spins_on_kernel()));
    thread::spawn(move || eprintln!("the reflector stopped: {:?}", runtime.block_on(task)));
    meter_for_runner(&nic, setup, "", || PACKETS.load(Relaxed))
}

async fn reflect(mut port: Port, sink: bool, wait: bool) -> Result<()> {
    let mut held: [_; BATCH] = std::array::from_fn(|_| (Vec::new(), SocketAddr::from(([0; 4], 0))));
    loop {
        let mut slots = held.iter_mut().filter(|_| !sink);
        let keep = |payload: &[u8], source| {
            if let Some((bytes, peer)) = slots.next() {
                payload.clone_into(bytes);
                *peer = source;
            }
        };
        let count = port.receive(wait, keep).await?;
        PACKETS.fetch_add(count as u64, Relaxed);
        let mut sent = if sink { count } else { 0 };
        while sent < count {
            let replies = held.each_ref().map(|(bytes, peer)| (&bytes[..], *peer));
            // A reply that cannot be sent shows as loss at the generator.
            sent += port.send(&replies[sent..count]).await.unwrap_or(1);
        }
    }
}
