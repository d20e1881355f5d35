//! Counters. Every packet that is dropped has one that names the reason.

use std::{
    iter::Sum,
    ops::AddAssign,
    sync::atomic::{AtomicU64, Ordering},
};

use qxdp_wire::ParseError;

/// Declares each statistic once, for the public [`Stats`] and for the [`Counters`] behind them.
///
/// The shards keep those that are `counted`. The `kernel` ones and the `gauges` are read on demand.
macro_rules! stats {
    (
        counted { $(#[doc = $counted_help:literal] $counted:ident,)* }
        kernel { $(#[doc = $kernel_help:literal] $kernel:ident,)* }
        gauges { $(#[doc = $gauge_help:literal] $gauge:ident,)* }
    ) => {
        /// The counters of an interface and all its sockets, since it opened.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $(#[doc = $counted_help] pub $counted: u64,)*
            $(#[doc = $kernel_help] pub $kernel: u64,)*
            $(#[doc = $gauge_help] pub $gauge: u64,)*
        }

        impl Stats {
            /// Every field with its name and meaning, for exporters.
            pub fn metrics(&self) -> impl Iterator<Item = Metric> + use<> {
                self.worker_metrics().chain([
                    $(Metric::new(stringify!($kernel), $kernel_help, false, self.$kernel),)*
                    $(Metric::new(stringify!($gauge), $gauge_help, true, self.$gauge),)*
                ])
            }

            /// Those of the [`metrics`](Self::metrics) that each worker counts for itself.
            pub fn worker_metrics(&self) -> impl Iterator<Item = Metric> + use<> {
                [$(Metric::new(stringify!($counted), $counted_help, false, self.$counted),)*]
                    .into_iter()
            }
        }

        /// Adds field by field, as for the total of several interfaces.
        impl AddAssign for Stats {
            fn add_assign(&mut self, other: Self) {
                $(self.$counted += other.$counted;)*
                $(self.$kernel += other.$kernel;)*
                $(self.$gauge += other.$gauge;)*
            }
        }

        /// One shard's counters, on cache lines of their own. Any thread may read them at any time.
        #[derive(Debug, Default)]
        #[repr(align(128))]
        pub struct Counters {
            $(#[doc = $counted_help] pub $counted: Counter,)*
        }

        impl Counters {
            /// The values so far. The fields that no shard counts are 0.
            pub fn snapshot(&self) -> Stats {
                Stats { $($counted: self.$counted.get(),)* ..Stats::default() }
            }
        }
    };
}

stats! {
    counted {
        /// Datagrams received through AF_XDP.
        rx_xdp_packets,
        /// Payload bytes received through AF_XDP.
        rx_xdp_bytes,
        /// Datagrams received through the companion kernel socket.
        rx_kernel_packets,
        /// Payload bytes received through the companion kernel socket.
        rx_kernel_bytes,
        /// Datagrams sent through AF_XDP.
        tx_xdp_packets,
        /// Payload bytes sent through AF_XDP.
        tx_xdp_bytes,
        /// Datagrams sent through the companion kernel socket.
        tx_kernel_packets,
        /// Payload bytes sent through the companion kernel socket.
        tx_kernel_bytes,
        /// Those of the kernel's datagrams that could have taken AF_XDP, but cost less in trains.
        tx_chosen_kernel_packets,
        /// Times that transmits which had been held to join others were sent through the kernel.
        tx_trains,
        /// Times that a flow moved between the rings and trains.
        tx_path_switches,
        /// Frames dropped because their lengths disagree.
        rx_dropped_malformed,
        /// Frames dropped for a wrong checksum.
        rx_dropped_checksum,
        /// Datagrams dropped because their socket had closed.
        rx_dropped_no_socket,
        /// Datagrams dropped because their socket or worker fell behind while others read.
        rx_dropped_inbox_full,
        /// Datagrams dropped at a companion, as of its latest read, or before it under a flood.
        rx_dropped_companion,
        /// Packets dropped by a deny rule.
        rx_dropped_denied,
        /// Packets dropped because their source was over its rate.
        rx_dropped_source_rate,
        /// Packets that matched an allow rule.
        rx_allowed,
        /// Datagrams that arrived at one worker and were handed to another.
        rx_handed_over,
        /// Times that the kernel signalled packets on a receive ring.
        rx_wakeups,
        /// System calls made to wake the driver for receiving.
        rx_system_calls,
        /// Frames that the device dropped because its queue was full or its link down.
        tx_dropped_device,
        /// Datagrams not sent for want of a route.
        tx_dropped_no_route,
        /// Datagrams not sent because they exceed the MTU, as MTU probes may.
        tx_dropped_too_large,
        /// Datagrams that the kernel refused for another reason.
        tx_dropped_other,
        /// Times that a sender was told to wait.
        tx_blocked,
        /// Times that a transmit ring stopped moving and the kernel took over.
        tx_stalls,
        /// System calls made to send frames.
        tx_system_calls,
        /// Routes looked up over netlink.
        path_lookups,
        /// Lookups put off by their rate limit or by a full path cache.
        path_lookups_deferred,
        /// Datagrams that their sender gave up when it was told to wait.
        tx_dropped_blocked,
    }
    kernel {
        /// Packets that the kernel dropped for want of a free frame.
        rx_dropped_no_frame,
        /// Packets dropped because a receive ring was full.
        rx_dropped_ring_full,
        /// Packets that the XDP program redirected and no socket received, a chain by its frames.
        rx_dropped_undelivered,
        /// Packets left to the kernel because they arrived by a device beneath the interface.
        rx_other_device,
        /// Packets that overflowed a ring, and went to a socket's larger buffer in the kernel.
        rx_spilled,
        /// Times that the kernel found a fill ring empty.
        ring_fill_empty,
        /// Invalid receive descriptors that the kernel saw.
        ring_rx_invalid,
        /// Invalid transmit descriptors that the kernel saw.
        ring_tx_invalid,
        /// Times that the kernel found a transmit ring empty.
        ring_tx_empty,
    }
    gauges {
        /// 1 while the interface is up and has a carrier.
        link_up,
        /// Receive queues with an AF_XDP socket.
        queues,
        /// Receive queues that did not deliver to their socket, and were left to the kernel.
        queues_deaf,
        /// Bytes of frames, all locked in memory.
        frame_memory_bytes,
        /// The part of the frame memory that is on huge pages.
        huge_page_bytes,
        /// Frames of all queues.
        frames,
        /// Frames that are queued or with the device for sending.
        frames_sending,
        /// Frames that no pool, queue or ring accounts for. Anything but 0 is a bug.
        frames_lost,
    }
}

impl Stats {
    /// The share of all datagrams, sent and received, that took AF_XDP: from 0 to 1.
    ///
    /// Under the mode `Auto`, a sender of bulk has a low share where trains are cheaper. To check
    /// that all is well, use [`fallback_share`](Self::fallback_share).
    pub fn xdp_share(&self) -> f64 {
        self.share(self.rx_xdp_packets + self.tx_xdp_packets)
    }

    /// The share of all datagrams that took the kernel because AF_XDP was not open to them: from 0
    /// to 1. It is near 0 when all is well.
    pub fn fallback_share(&self) -> f64 {
        let sent = self.tx_kernel_packets.saturating_sub(self.tx_chosen_kernel_packets);
        self.share(self.rx_kernel_packets + sent)
    }

    /// The share of all datagrams that left in trains by choice: from 0 to 1. The three shares add
    /// up to 1.
    pub fn train_share(&self) -> f64 {
        self.share(self.tx_chosen_kernel_packets)
    }

    fn share(&self, datagrams: u64) -> f64 {
        let received = self.rx_xdp_packets + self.rx_kernel_packets;
        let sent = self.tx_xdp_packets + self.tx_kernel_packets;
        datagrams as f64 / (received + sent).max(1) as f64
    }
}

/// The counters of one receive queue of a NIC, since it was bound.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// The NIC's name.
    pub device: String,
    /// The queue's number there.
    pub queue: u32,
    /// The worker that reads it.
    pub worker: usize,
    /// Frames that the XDP program gave it. A jumbo packet has several.
    pub rx_frames: u64,
    /// Its part of [`Stats::rx_dropped_ring_full`].
    pub rx_dropped_ring_full: u64,
    /// Its part of [`Stats::rx_dropped_no_frame`].
    pub rx_dropped_no_frame: u64,
    /// Its part of [`Stats::ring_fill_empty`].
    pub ring_fill_empty: u64,
}

impl QueueStats {
    /// Every counter with its name and meaning, for exporters.
    pub fn metrics(&self) -> impl Iterator<Item = Metric> + use<> {
        [
            ("rx_frames", "Frames that the XDP program gave the queue.", self.rx_frames),
            (
                "rx_dropped_ring_full",
                "Packets dropped at its full ring.",
                self.rx_dropped_ring_full,
            ),
            (
                "rx_dropped_no_frame",
                "Packets dropped for want of a frame.",
                self.rx_dropped_no_frame,
            ),
            ("ring_fill_empty", "Times that its fill ring was empty.", self.ring_fill_empty),
        ]
        .into_iter()
        .map(|(name, help, value)| Metric::new(name, help, false, value))
    }
}

/// One field of [`Stats`] or [`QueueStats`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metric {
    /// The field's name.
    pub name: &'static str,
    /// One sentence on what it counts.
    pub help: &'static str,
    /// Whether the value can fall.
    pub is_gauge: bool,
    /// The value.
    pub value: u64,
}

impl Metric {
    fn new(name: &'static str, help: &'static str, is_gauge: bool, value: u64) -> Self {
        Self { name, help: help.trim(), is_gauge, value }
    }
}

impl Counters {
    /// Counts a packet that is dropped because it cannot be parsed.
    pub fn count_unreadable(&self, error: ParseError) {
        match error {
            ParseError::Checksum => self.rx_dropped_checksum.add(1),
            _ => self.rx_dropped_malformed.add(1),
        }
    }
}

/// A count that only grows.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds to the count. Adding nothing costs nothing.
    #[inline]
    pub fn add(&self, count: usize) {
        if count != 0 {
            self.0.fetch_add(count as u64, Ordering::Relaxed);
        }
    }

    /// The count so far.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Where the frames of some rings are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameCount {
    /// All of them.
    pub total: usize,
    /// Queued, or with the device for sending.
    pub sending: usize,
    /// Not accounted for, which is a bug.
    pub lost: usize,
}

impl Sum for FrameCount {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |all, one| Self {
            total: all.total + one.total,
            sending: all.sending + one.sending,
            lost: all.lost + one.lost,
        })
    }
}
