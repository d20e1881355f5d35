//! The flags that choose a role's stack, and its cores.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use quinn::{AckFrequencyConfig, Endpoint, TransportConfig, VarInt};
use quinn_xdp::{Builder, Interface, JumboPreset, Rules, Wait, XdpMode};
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CpuSet, sched_setaffinity},
};

use super::kernel;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Stack {
    /// This project's socket
    Xdp,
    /// This project's socket with the mode `Off`, as after a fallback to the kernel
    Fallback,
    /// The same program on quinn's own socket, with GSO, GRO and 8 MiB buffers
    Kernel,
    /// `kernel`, with one datagram for each send call
    KernelPlain,
    /// quinn, h3 and tokio with every default
    Stock,
    /// quinn on in-memory rings, with the server inside the client's process
    Memory,
    /// noq on this project's socket, with plain streams
    Noq,
    /// The same on noq's own socket, with GSO, GRO and 8 MiB buffers
    NoqKernel,
}

impl Stack {
    /// Whether quinn's packets pass through this project's socket.
    pub(super) fn is_ours(self) -> bool {
        matches!(self, Self::Xdp | Self::Fallback)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    Auto,
    ZeroCopy,
    Native,
    Generic,
}

/// How one end sends and receives.
#[derive(Args)]
pub(crate) struct Setup {
    #[arg(long, value_enum)]
    pub(super) stack: Stack,
    #[arg(long, default_value = "")]
    interface: String,
    /// The cores to run on [default: any]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(..1024))]
    pub(super) cores: Vec<u16>,
    #[arg(long, value_enum, default_value = "auto")]
    xdp_mode: Mode,
    #[arg(long)]
    busy_poll: bool,
    /// The wait mode `irq-suspend`
    #[arg(long)]
    irq_suspend: bool,
    #[arg(long)]
    checksum_offload: bool,
    #[arg(long)]
    no_need_wakeup: bool,
    #[arg(long)]
    no_ipv4_checksum: bool,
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
    #[arg(long)]
    frame_size: Option<u32>,
    /// Ask for an acknowledgement after this many packets; 0 does not ask [default: the preset's]
    #[arg(long)]
    ack_every: Option<u32>,
    /// The receive window in KiB [default: the preset's]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    window: Option<u32>,
    /// Let QUIC's packets grow to this MTU. A benchmark gives its link the same
    #[arg(long, default_value_t = 1500)]
    pub(super) mtu: u16,
    /// Drop packets from this prefix
    #[arg(long)]
    deny: Option<String>,
}

impl Setup {
    pub(super) fn builder(&self) -> Result<Builder> {
        let mode = match self.xdp_mode {
            _ if !matches!(self.stack, Stack::Xdp | Stack::Noq) => XdpMode::Off,
            Mode::Auto => XdpMode::Auto,
            Mode::ZeroCopy => XdpMode::ZeroCopy,
            Mode::Native => XdpMode::Native,
            Mode::Generic => XdpMode::Generic,
        };
        let wait = match self.spin_time {
            _ if self.busy_poll => Wait::BusyPoll,
            _ if self.irq_suspend => Wait::IrqSuspend,
            _ if self.spin => Wait::Spin,
            Some(0) => Wait::Block,
            _ => Wait::Adaptive,
        };
        let mut builder = Interface::builder(&self.interface).mode(mode).wait(wait);
        builder = builder.need_wakeup(!self.no_need_wakeup).ipv4_checksum(!self.no_ipv4_checksum);
        builder = builder.checksum_offload(self.checksum_offload);
        builder =
            self.spin_time.map(Duration::from_micros).into_iter().fold(builder, Builder::spin_time);
        builder = self.batch_size.into_iter().fold(builder, Builder::batch_size);
        builder = self.rx_ring.into_iter().fold(builder, Builder::rx_ring);
        builder = self.frame_size.into_iter().fold(builder, Builder::frame_size);
        if let Some(prefix) = &self.deny {
            ensure!(self.stack.is_ours(), "--deny needs --stack xdp or --stack fallback");
            builder = builder.rules(Rules::new().deny(prefix)?.clone());
        }
        Ok(self.tx_ring.into_iter().fold(builder, Builder::tx_ring))
    }

    /// Every contestant but `stock` gets the same QUIC settings.
    pub(super) fn transport(&self) -> TransportConfig {
        let mut transport = self.preset().transport();
        if let Some(packets) = self.ack_every {
            transport.ack_frequency_config(packets.checked_sub(1).map(|threshold| {
                let mut acks = AckFrequencyConfig::default();
                acks.ack_eliciting_threshold(threshold.into());
                acks.max_ack_delay(Some(Duration::from_millis(1)));
                acks
            }));
        }
        if let Some(window) = self.window.map(|kib| VarInt::from(kib << 10)) {
            transport.stream_receive_window(window).receive_window(window);
        }
        transport.enable_segmentation_offload(self.stack != Stack::KernelPlain);
        transport
    }

    pub(super) fn preset(&self) -> JumboPreset {
        JumboPreset::new(self.mtu.into())
    }

    pub(super) fn spins_on_kernel(&self) -> bool {
        self.spin && !self.stack.is_ours()
    }

    /// Call it inside a tokio runtime.
    pub(super) fn client(&self, nic: &Interface, address: SocketAddr) -> io::Result<Endpoint> {
        match self.stack.is_ours() {
            true => self.preset().client(nic, address),
            false => kernel::endpoint(address, None, self.mtu),
        }
    }
}

pub(crate) fn pin(cores: &[u16]) -> Result<()> {
    if !cores.is_empty() {
        let mut set = CpuSet::new();
        cores.iter().for_each(|&core| set.set(core.into()));
        sched_setaffinity(None, &set)?;
    }
    Ok(())
}

/// For roles with a thousand sockets.
pub(crate) fn raise_file_limit() {
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

pub(super) async fn keep_polling() {
    loop {
        tokio::task::yield_now().await;
    }
}
