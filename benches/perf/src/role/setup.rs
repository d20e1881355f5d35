//! The flags that choose a role's stack, and its cores.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use quinn::{AckFrequencyConfig, Endpoint, TransportConfig, VarInt};
use quinn_xdp::{Builder, Interface, JumboPreset, Rules, Wait, XdpMode};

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
    /// Stacks without AF_XDP also get an interface, in the mode `Off`, so that all report alike.
    pub(super) fn builder(&self) -> Result<Builder> {
        let mut builder = Interface::builder(&self.interface)
            .mode(self.mode())
            .wait(self.wait())
            .need_wakeup(!self.no_need_wakeup)
            .ipv4_checksum(!self.no_ipv4_checksum)
            .checksum_offload(self.checksum_offload);
        if let Some(microseconds) = self.spin_time {
            builder = builder.spin_time(Duration::from_micros(microseconds));
        }
        if let Some(frames) = self.batch_size {
            builder = builder.batch_size(frames);
        }
        if let Some(entries) = self.rx_ring {
            builder = builder.rx_ring(entries);
        }
        if let Some(entries) = self.tx_ring {
            builder = builder.tx_ring(entries);
        }
        if let Some(bytes) = self.frame_size {
            builder = builder.frame_size(bytes);
        }
        if let Some(prefix) = &self.deny {
            ensure!(self.stack.is_ours(), "--deny needs --stack xdp or --stack fallback");
            builder = builder.rules(Rules::new().deny(prefix)?.clone());
        }
        Ok(builder)
    }

    fn mode(&self) -> XdpMode {
        if !matches!(self.stack, Stack::Xdp | Stack::Noq) {
            return XdpMode::Off;
        }
        match self.xdp_mode {
            Mode::Auto => XdpMode::Auto,
            Mode::ZeroCopy => XdpMode::ZeroCopy,
            Mode::Native => XdpMode::Native,
            Mode::Generic => XdpMode::Generic,
        }
    }

    fn wait(&self) -> Wait {
        if self.busy_poll {
            Wait::BusyPoll
        } else if self.irq_suspend {
            Wait::IrqSuspend
        } else if self.spin {
            Wait::Spin
        } else if self.spin_time == Some(0) {
            Wait::Block
        } else {
            Wait::Adaptive
        }
    }

    /// Every contestant on quinn but `stock` gets the same QUIC settings.
    pub(super) fn transport(&self) -> TransportConfig {
        let mut transport = self.preset().transport();
        if let Some(packets) = self.ack_every {
            // The threshold counts the packets that may go unacknowledged, which is one fewer.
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

    /// Whether the role must do its own spinning, since a kernel socket has no wait mode.
    pub(super) fn spins_on_kernel(&self) -> bool {
        self.spin && !self.stack.is_ours()
    }

    /// A client's endpoint on the chosen stack. Call it inside a tokio runtime.
    pub(super) fn client(&self, nic: &Interface, address: SocketAddr) -> io::Result<Endpoint> {
        if self.stack.is_ours() {
            self.preset().client(nic, address)
        } else {
            kernel::endpoint(address, None, self.mtu)
        }
    }
}
