//! The flags that `serve` and `get` share: where packets go, and their capture.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use quinn_xdp::{Builder, Datapath, Device, Interface, Wait, XdpMode};
use qxdp_base::QueueList;

use crate::{background::FlushOnDrop, capture, failure::BadFlags};

#[derive(Args)]
#[command(next_help_heading = "Datapath")]
pub(crate) struct Flags {
    /// Attach AF_XDP to this interface, or with `auto` to those of the default routes. May be
    /// repeated. Without it, a kernel socket is used
    #[arg(long, short, value_name = "IF")]
    interface: Vec<String>,
    /// Own only these queues, such as 0-3,8, and leave the others to other processes
    #[arg(long, value_name = "LIST", requires = "interface", value_parser = QueueList::parse)]
    queues: Option<QueueList>,
    /// Keep the rights to bind queues and devices that appear later
    #[arg(long, requires = "interface")]
    follow_devices: bool,
    /// A pinned XDP program that gets all that ours passes
    #[arg(long, value_name = "PATH", requires = "interface")]
    next_program: Option<PathBuf>,
    /// Leave the XDP hook to its owner, and pin our program in this folder for it to call
    #[arg(long, value_name = "DIR", requires = "interface")]
    pin_program: Option<PathBuf>,
    /// How to attach
    #[arg(long, value_enum, default_value = "auto")]
    xdp_mode: ModeFlag,
    /// How to wait for packets
    #[arg(long, value_enum, default_value = "adaptive")]
    wait: WaitFlag,
    /// Use a kernel socket if AF_XDP cannot be had
    #[arg(long)]
    fallback: bool,
    /// Take AF_XDP whatever the host's firewall says. This opens a port that the firewall has
    /// closed. Example: -i eth0 --bypass-host-policy
    #[arg(long, requires = "interface")]
    bypass_host_policy: bool,
    /// Write the packets of both directions to a pcap file
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// Entries in each receive ring, a power of two [default: 2048, or what fits]
    #[arg(long, value_name = "N")]
    rx_ring: Option<u32>,
    /// Entries in each transmit ring, a power of two [default: 256, or what fits]
    #[arg(long, value_name = "N")]
    tx_ring: Option<u32>,
    /// Bytes in a frame, 2048 or 4096 [default: what the mode needs]
    #[arg(long, value_name = "BYTES")]
    frame_size: Option<u32>,
    /// Frames gathered for one system call under load [default: 64]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// The most memory to lock for frames [default: 64 for each NIC, plus what zero-copy needs for the device]
    #[arg(long, value_name = "MIB")]
    memory_budget: Option<u16>,
    /// Make a system call for every batch, whether or not the driver asks
    #[arg(long)]
    no_need_wakeup: bool,
    /// Send IPv4 without UDP checksums
    #[arg(long)]
    no_ipv4_checksum: bool,
    /// Leave checksums to each NIC that can finish them
    #[arg(long)]
    checksum_offload: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ModeFlag {
    Auto,
    ZeroCopy,
    Native,
    Generic,
}

#[derive(Clone, Copy, ValueEnum)]
enum WaitFlag {
    Adaptive,
    Block,
    Spin,
    BusyPoll,
    IrqSuspend,
}

impl Flags {
    /// Opens the interface with the further options of `configure`, and the capture file if any.
    pub(crate) fn open(
        &self,
        configure: impl FnOnce(Builder) -> Builder,
    ) -> Result<(Interface, Option<FlushOnDrop>)> {
        let mode = match (self.interface.first(), self.xdp_mode) {
            (None, ModeFlag::Auto) => XdpMode::Off,
            (None, _) => {
                bail!(BadFlags(
                    "--xdp-mode needs an interface to attach to: add --interface IF".into()
                ))
            }
            (_, ModeFlag::Auto) => XdpMode::Auto,
            (_, ModeFlag::ZeroCopy) => XdpMode::ZeroCopy,
            (_, ModeFlag::Native) => XdpMode::Native,
            (_, ModeFlag::Generic) => XdpMode::Generic,
        };
        let wait = match self.wait {
            WaitFlag::Adaptive => Wait::Adaptive,
            WaitFlag::Block => Wait::Block,
            WaitFlag::Spin => Wait::Spin,
            WaitFlag::BusyPoll => Wait::BusyPoll,
            WaitFlag::IrqSuspend => Wait::IrqSuspend,
        };
        let mut builder = Interface::builder(self.interface.first().map_or("", String::as_str))
            .mode(mode)
            .wait(wait)
            .fallback(self.fallback)
            .bypass_host_policy(self.bypass_host_policy)
            .follow_devices(self.follow_devices)
            .need_wakeup(!self.no_need_wakeup)
            .checksum_offload(self.checksum_offload)
            .ipv4_checksum(!self.no_ipv4_checksum);
        builder =
            self.interface.iter().skip(1).map(String::as_str).fold(builder, Builder::interface);
        builder = self.queues.iter().map(|list| list.0.clone()).fold(builder, Builder::queues);
        builder = self.next_program.iter().fold(builder, Builder::next_program);
        builder = self.pin_program.iter().fold(builder, Builder::pin_program);
        builder = self.rx_ring.into_iter().fold(builder, Builder::rx_ring);
        builder = self.tx_ring.into_iter().fold(builder, Builder::tx_ring);
        builder = self.frame_size.into_iter().fold(builder, Builder::frame_size);
        builder = self.batch_size.into_iter().fold(builder, Builder::batch_size);
        builder = self
            .memory_budget
            .map(|mib| usize::from(mib) << 20)
            .into_iter()
            .fold(builder, Builder::memory_budget);

        let capture = self.capture.as_deref().map(capture::create).transpose()?;
        if let Some(records) = capture.clone() {
            builder = builder.tap(move |_, frame| capture::record(&records, frame));
        }
        let capture = capture.map(FlushOnDrop);
        Ok((configure(builder).open()?, capture))
    }

    /// Says which path is in use.
    pub(crate) fn describe(&self, nic: &Interface) -> String {
        match nic.datapath() {
            Datapath::Kernel if self.interface.is_empty() => {
                "a kernel socket (--interface IF turns on AF_XDP)".into()
            }
            // The library has logged the reason.
            Datapath::Kernel => "a kernel socket".into(),
            mode => match &nic.devices()[..] {
                [only] if only.name == nic.name() => {
                    format!("AF_XDP on {} in {mode} mode", only.name)
                }
                devices => {
                    let each = |it: &Device| format!("{} in {} mode", it.name, it.datapath);
                    let each: Vec<_> = devices.iter().map(each).collect();
                    format!("AF_XDP on {}, by {}", nic.name(), each.join(" and "))
                }
            },
        }
    }
}
