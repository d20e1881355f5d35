//! An open-loop traffic generator.
//!
//! Each datagram has a deadline that nothing moves, and its latency counts from there. So a stall
//! anywhere shows in every packet that it delays.

use std::{
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::{Args, ValueEnum, value_parser};
use hdrhistogram::Histogram;
use quinn_xdp::Interface;

use super::{
    outcome::{Latency, Outcome, Traffic},
    port::Port,
    process::{pin, runtime, wildcard_for},
    runner::{await_start, report, report_warm},
    setup::Setup,
    usage::{Meter, Usage},
};
use crate::sys::BATCH;

/// How long replies may take after the last datagram.
const LINGER_NS: u64 = 200_000_000;
/// The generator yields this often, so that the interface's own task can run.
const YIELD_INTERVAL_NS: u64 = 1_000_000;
/// A payload starts with its serial number and its deadline, and the rest is all ones.
const STAMP_BYTES: usize = 16;
/// The serial number in a payload that was never stamped, as those that warm the path are.
const WARMING: u64 = u64::MAX;

/// Send numbered datagrams to a reflector, once a line of input has come
#[derive(Args)]
#[command(group = clap::ArgGroup::new("bound").required(true).multiple(true))]
pub(crate) struct Options {
    #[arg(long)]
    target: SocketAddr,
    /// Packets a second [default: as many as can be sent]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    #[arg(long, value_enum, default_value = "constant")]
    pattern: Pattern,
    /// Packets in each burst
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u64).range(1..=65_536))]
    burst: u64,
    /// Bytes of payload
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(16..=1472))]
    len: u16,
    /// Write the numbers straight into zeroed frames, with `send_in_place`
    #[arg(long)]
    in_place: bool,
    /// Stop after this many packets
    #[arg(long, group = "bound", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this time
    #[arg(long, group = "bound", value_parser = value_parser!(u64).range(1..=86_400_000))]
    milliseconds: Option<u64>,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Clone, Copy, ValueEnum)]
enum Pattern {
    Constant,
    Poisson,
    Burst,
}

pub(crate) fn run(options: Options) -> Result<()> {
    pin(&options.setup.cores)?;
    let nic = options.setup.builder()?.open()?;
    let runtime = runtime()?;
    await_start();
    report(&runtime.block_on(runtime.spawn(generate(options, nic)))??)
}

async fn generate(options: Options, nic: Interface) -> Result<Outcome> {
    let mut port = Port::bind(options.setup.stack, &nic, wildcard_for(options.target))?;
    let mut payloads = vec![vec![0xff; options.len.into()]; BATCH];
    // These datagrams have the neighbour resolved and the route looked up.
    for _ in 0..20 {
        port.send(&[(&payloads[0], options.target)]).await?;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    report_warm();

    let meter = Meter::start(&nic, &options.setup.cores);
    let started = Instant::now();
    // Every time below is in nanoseconds on this clock.
    let clock = || started.elapsed().as_nanos() as u64;
    let end = options.milliseconds.map_or(u64::MAX, |ms| ms * 1_000_000);
    let count = options.count.unwrap_or(u64::MAX);
    let is_paced = options.rate.is_some();

    let mut schedule = Schedule::new(&options);
    let mut replies = Replies::new();
    let mut gap_errors = Latency::histogram();
    let mut sent = 0;
    let mut last_sent_at = 0;
    let mut last_lateness: u64 = 0;
    let mut next_yield = 0;
    while let now = clock()
        && sent < count
        && now < end
    {
        let mut ready = 0;
        while ready < BATCH && sent < count && schedule.due() <= now {
            let due = if is_paced { schedule.due() } else { now };
            let stamp = [sent, due].map(u64::to_be_bytes);
            payloads[ready][..STAMP_BYTES].copy_from_slice(stamp.as_flattened());
            // A gap is wrong by as much as the lateness changed.
            gap_errors.saturating_record(last_lateness.abs_diff(now - due));
            last_lateness = now - due;
            last_sent_at = now;
            schedule.advance();
            ready += 1;
            sent += 1;
        }
        if ready > 0 {
            send(&port, &options, &payloads, ready).await?;
        }
        // A generator at full speed seldom looks for replies, since that would slow it.
        if is_paced || now >= next_yield {
            port.receive(false, |payload, _| replies.record(payload, clock())).await?;
        }
        if now >= next_yield {
            next_yield = now + YIELD_INTERVAL_NS;
            tokio::task::yield_now().await;
        }
    }
    let usage = meter.stop();

    let last_reply_due = clock() + LINGER_NS;
    while is_paced && replies.latency.len() < sent && clock() < last_reply_due {
        port.receive(false, |payload, _| replies.record(payload, clock())).await?;
        tokio::task::yield_now().await;
    }

    let answered = replies.latency.len();
    // The first datagram leaves at time zero, so the rate comes from the gaps after it.
    let rate_error = |rate| {
        let achieved = (sent - 1) as f64 * 1e9 / last_sent_at as f64;
        achieved / f64::from(rate) - 1.0
    };
    Ok(Outcome {
        requests: answered,
        latency: Latency::of(&replies.latency),
        usage: Usage { packets: sent + answered, ..usage },
        traffic: Some(Traffic {
            sent,
            lost: sent.saturating_sub(answered),
            reordered: replies.reordered,
            rate_error: options.rate.filter(|_| last_sent_at > 0).map(rate_error),
            gap_error: is_paced.then(|| Latency::of(&gap_errors)),
            waiting_share: None,
        }),
        ..Outcome::default()
    })
}

/// Sends the first `count` of a whole batch of payloads.
async fn send(
    port: &Port,
    options: &Options,
    payloads: &[Vec<u8>],
    count: usize,
) -> io::Result<()> {
    if options.in_place
        && let Port::Xdp(socket) = port
    {
        let fill = |index: usize, payload: &mut [u8]| {
            payload[..STAMP_BYTES].copy_from_slice(&payloads[index][..STAMP_BYTES]);
        };
        socket.send_in_place(options.target, count, options.len.into(), fill).await?;
        return Ok(());
    }
    let datagrams: [_; BATCH] = std::array::from_fn(|index| (&payloads[index][..], options.target));
    let mut sent = 0;
    while sent < count {
        sent += port.send(&datagrams[sent..count]).await?;
    }
    Ok(())
}

/// The deadlines, in nanoseconds from the start.
struct Schedule {
    pattern: Pattern,
    mean_gap: f64,
    burst: u64,
    index: u64,
    due: f64,
    rng: fastrand::Rng,
}

impl Schedule {
    fn new(options: &Options) -> Self {
        let mean_gap = options.rate.map_or(0.0, |rate| 1e9 / f64::from(rate));
        Self {
            pattern: options.pattern,
            mean_gap,
            burst: options.burst,
            index: 0,
            due: 0.0,
            rng: fastrand::Rng::with_seed(1),
        }
    }

    fn due(&self) -> u64 {
        self.due as u64
    }

    fn advance(&mut self) {
        self.index += 1;
        self.due = match self.pattern {
            Pattern::Constant => self.index as f64 * self.mean_gap,
            Pattern::Burst => (self.index - self.index % self.burst) as f64 * self.mean_gap,
            // The gaps of a Poisson process have an exponential distribution.
            Pattern::Poisson => self.due - (1.0 - self.rng.f64()).ln() * self.mean_gap,
        };
    }
}

struct Replies {
    latency: Histogram<u64>,
    highest: u64,
    reordered: u64,
}

impl Replies {
    fn new() -> Self {
        Self { latency: Latency::histogram(), highest: 0, reordered: 0 }
    }

    fn record(&mut self, payload: &[u8], now: u64) {
        if let [serial, due, ..] = payload.as_chunks().0
            && let serial = u64::from_be_bytes(*serial)
            && serial != WARMING
        {
            self.latency.saturating_record(now.saturating_sub(u64::from_be_bytes(*due)));
            self.reordered += u64::from(serial < self.highest);
            self.highest = self.highest.max(serial);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pattern_keeps_the_mean_rate_with_its_own_spread() {
        for (pattern, spread) in
            [(Pattern::Constant, 0.0), (Pattern::Poisson, 1.0), (Pattern::Burst, 3.0)]
        {
            let mut schedule = Schedule {
                pattern,
                mean_gap: 1000.0,
                burst: 10,
                index: 0,
                due: 0.0,
                rng: fastrand::Rng::with_seed(1),
            };
            let gap = |_| {
                let before = schedule.due;
                schedule.advance();
                (schedule.due - before) / 1000.0
            };
            let variance = (0..100_000).map(gap).map(|gap| (gap - 1.0).powi(2)).sum::<f64>() / 1e5;
            assert!(
                (schedule.due / 1e8 - 1.0).abs() < 0.01 && (variance.sqrt() - spread).abs() < 0.02
            );
        }
    }

    #[test]
    fn replies_are_timed_from_their_deadline_and_checked_for_order() {
        let mut replies = Replies::new();
        for serial in [0, 2, 1, 3, WARMING] {
            replies.record([serial, 400].map(u64::to_be_bytes).as_flattened(), 1000);
        }
        replies.record(b"short", 1000);
        assert_eq!((replies.latency.len(), replies.latency.max(), replies.reordered), (4, 600, 1));
    }
}
