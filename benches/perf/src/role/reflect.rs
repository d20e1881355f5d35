//! Sends each datagram back, or only counts it.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use tokio::task::JoinSet;

use super::{
    port::Port,
    process::{pin, raise_file_limit, runtime},
    runner::meter_server,
    setup::Setup,
};
use crate::sys::BATCH;

static PACKETS: AtomicU64 = AtomicU64::new(0);

/// Reflect UDP datagrams. One line of input starts the measurement, and the next ends it
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long)]
    listen: SocketAddr,
    /// Bind this many ports from that of `--listen` upwards, each with a task of its own
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=10_000))]
    sockets: u16,
    /// Count datagrams without answering
    #[arg(long)]
    sink: bool,
    #[command(flatten)]
    setup: Setup,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let setup = &options.setup;
    ensure!(
        options.sockets == 1 || setup.stack.is_ours(),
        "a kernel socket blocks its thread, so --sockets needs --stack xdp or --stack fallback"
    );
    pin(&setup.cores)?;
    raise_file_limit();
    let nic = setup.builder()?.open()?;
    let runtime = runtime()?;
    let mut tasks = JoinSet::new();
    // The first port is bound in the middle, so that no order of searching favours it.
    for turn in 0..options.sockets {
        let offset = (turn + options.sockets / 2) % options.sockets;
        let number = options.listen.port().checked_add(offset);
        let mut address = options.listen;
        address.set_port(number.context("the ports pass 65535: lower --sockets")?);
        let _entered = runtime.enter();
        let port = Port::bind(setup.stack, &nic, address)?;
        tasks.spawn(reflect(port, options.sink, !setup.spins_on_kernel()));
    }
    thread::spawn(move || {
        eprintln!("the reflector stopped: {:?}", runtime.block_on(tasks.join_next()))
    });
    meter_server(&nic, &setup.cores, "", || PACKETS.load(Relaxed))
}

async fn reflect(mut port: Port, sink: bool, wait: bool) -> Result<()> {
    // A batch is copied out before it is answered, into buffers that are used again.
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
