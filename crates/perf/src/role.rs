//! The processes that a benchmark is made of.
//!
//! A role prints one line of JSON when it is ready, and one with its results. It starts on a line
//! of standard input, or at its end, so it can be run by hand or through `ssh`.

pub(crate) mod client;
pub(crate) mod flood;
pub(crate) mod server;
mod stock;
pub(crate) mod usage;

use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use quinn::TransportConfig;
use quinn_xdp::{Builder, Interface, Wait, XdpMode};
use rustix::thread::{CpuSet, sched_setaffinity};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Stack {
    /// This project's socket
    Xdp,
    /// The same program on quinn's own socket, with GSO, GRO and 8 MiB buffers
    Kernel,
    /// `kernel`, with one datagram for each send call
    KernelPlain,
    /// quinn, h3 and tokio with every default
    Stock,
}

/// How one end sends and receives.
#[derive(Args)]
pub(crate) struct Setup {
    #[arg(long, value_enum)]
    stack: Stack,
    #[arg(long, default_value = "eth0")]
    interface: String,
    /// The cores to run on [default: any]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(..1024))]
    cores: Vec<u16>,
    /// Never sleep. On a kernel socket, this polls epoll without pause
    #[arg(long)]
    spin: bool,
    /// Microseconds to spin after traffic; 0 blocks at once [default: the library's]
    #[arg(long)]
    spin_time: Option<u64>,
    #[arg(long)]
    batch_size: Option<usize>,
    #[arg(long)]
    rx_ring: Option<u32>,
    #[arg(long)]
    tx_ring: Option<u32>,
}

impl Setup {
    fn builder(&self) -> Builder {
        let mode = if self.stack == Stack::Xdp { XdpMode::Auto } else { XdpMode::Off };
        let wait = match self.spin_time {
            _ if self.spin => Wait::Spin,
            Some(0) => Wait::Block,
            _ => Wait::Adaptive,
        };
        let mut builder = Interface::builder(&self.interface).mode(mode).wait(wait);
        builder =
            self.spin_time.map(Duration::from_micros).into_iter().fold(builder, Builder::spin_time);
        builder = self.batch_size.into_iter().fold(builder, Builder::batch_size);
        builder = self.rx_ring.into_iter().fold(builder, Builder::rx_ring);
        self.tx_ring.into_iter().fold(builder, Builder::tx_ring)
    }

    /// Every contestant but `stock` gets the same QUIC settings.
    fn transport(&self) -> TransportConfig {
        let mut transport = quinn_xdp::transport_preset();
        transport.enable_segmentation_offload(self.stack != Stack::KernelPlain);
        transport
    }

    fn spins_on_kernel(&self) -> bool {
        self.spin && self.stack != Stack::Xdp
    }
}

fn pin(cores: &[u16]) -> Result<()> {
    if !cores.is_empty() {
        let mut set = CpuSet::new();
        cores.iter().for_each(|&core| set.set(core.into()));
        sched_setaffinity(None, &set)?;
    }
    Ok(())
}

/// Waits for a line from the runner. False once standard input has ended.
fn await_runner() -> bool {
    std::io::stdin().read_line(&mut String::new()).is_ok_and(|len| len > 0)
}

async fn keep_polling() {
    loop {
        tokio::task::yield_now().await;
    }
}
