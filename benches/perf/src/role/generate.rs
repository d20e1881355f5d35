//! An open-loop traffic generator.
//!
//! Each datagram has a deadline that nothing moves, and its latency counts from there. So a stall
//! anywhere shows in every packet that it delays.

use std::{net::SocketAddr, time::Instant};

use anyhow::Result;
use clap::{Args, ValueEnum, value_parser};
use hdrhistogram::Histogram;
use quinn_xdp::Interface;

use super::{
    outcome::{Latency, Outcome, Traffic},
    port::Port,
    runner::await_runner,
    setup::{Setup, pin},
    usage::Meter,
};
use crate::sys::BATCH;

/// How long replies may take after the last datagram, and how long the path is warmed.
const LINGER: u64 = 200_000_000;
/// The driver's task gets a turn this often.
const TURN: u64 = 1_000_000;
/// The serial number of the datagrams that warm the path.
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
    let (nic, runtime) = (
        options.setup.builder()?.open()?,
        tokio::runtime::Builder::new_current_thread().enable_all().build()?,
    );
    println!("{{}}");
    await_runner();
    let outcome = runtime.block_on(runtime.spawn(generate(options, nic)))??;
    println!("{}", serde_json::to_string(&outcome)?);
    Ok(())
}

async fn generate(options: Options, nic: Interface) -> Result<Outcome> {
    let any = if options.target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }.parse()?;
    let (mut port, target) = (Port::bind(options.setup.stack, &nic, any)?, options.target);
    let mut payloads = vec![vec![0xff; options.len.into()]; BATCH];
    for _ in 0..20 {
        port.send(&[(&payloads[0], target)]).await?;
        tokio::time::sleep(std::time::Duration::from_nanos(LINGER / 20)).await;
    }
    println!("{{}}");

    let (meter, started) = (Meter::start(&nic, &options.setup.cores), Instant::now());
    let clock = || started.elapsed().as_nanos() as u64;
    let (count, end) = (
        options.count.unwrap_or(u64::MAX),
        options.milliseconds.map_or(u64::MAX, |ms| ms * 1_000_000),
    );
    let mut schedule = Schedule::new(&options);
    let (mut replies, mut gaps) = (Replies::new()?, Latency::histogram()?);
    let (mut sent, mut lateness, mut last_sent, mut next_turn) = (0, 0u64, 0, 0);
    while let now = clock()
        && sent < count
        && now < end
    {
        let mut ready = 0;
        while ready < BATCH && sent < count && schedule.due() <= now {
            let due = if options.rate.is_some() { schedule.due() } else { now };
            payloads[ready][..16].copy_from_slice([sent, due].map(u64::to_be_bytes).as_flattened());
            // A gap is wrong by as much as the lateness changed.
            gaps.saturating_record(std::mem::replace(&mut lateness, now - due).abs_diff(now - due));
            schedule.advance();
            (ready, sent, last_sent) = (ready + 1, sent + 1, now);
        }
        let mut taken = 0;
        if let (Port::Xdp(socket), true) = (&port, options.in_place && ready > 0) {
            let fill = |index: usize, payload: &mut [u8]| {
                payload[..16].copy_from_slice(&payloads[index][..16]);
            };
            socket.send_in_place(target, ready, options.len.into(), fill).await?;
            taken = ready;
        }
        while taken < ready {
            let datagrams: [_; BATCH] = std::array::from_fn(|index| (&payloads[index][..], target));
            taken += port.send(&datagrams[taken..ready]).await?;
        }
        if options.rate.is_some() || now >= next_turn {
            port.receive(false, |payload, _| replies.record(payload, clock())).await?;
        }
        if now >= next_turn {
            next_turn = now + TURN;
            tokio::task::yield_now().await;
        }
    }
    let (mut usage, stopped) = (meter.stop(), clock());
    while options.rate.is_some() && replies.latency.len() < sent && clock() < stopped + LINGER {
        port.receive(false, |payload, _| replies.record(payload, clock())).await?;
        tokio::task::yield_now().await;
    }

    let achieved = (sent - 1.min(sent)) as f64 * 1e9 / last_sent.max(1) as f64;
    let traffic = Traffic {
        sent,
        lost: sent.saturating_sub(replies.latency.len()),
        reordered: replies.reordered,
        rate_error: options
            .rate
            .filter(|_| last_sent > 0)
            .map(|rate| achieved / f64::from(rate) - 1.0),
        gap_error: options.rate.map(|_| Latency::of(&gaps)),
        waiting_share: None,
    };
    usage.packets = sent + replies.latency.len();
    Ok(Outcome {
        bytes: Vec::new(),
        requests: replies.latency.len(),
        failed: 0,
        latency: Latency::of(&replies.latency),
        usage,
        traffic: Some(traffic),
    })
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
    fn new() -> Result<Self> {
        Ok(Self { latency: Latency::histogram()?, highest: 0, reordered: 0 })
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
        let mut replies = Replies::new().unwrap();
        for serial in [0, 2, 1, 3, WARMING] {
            replies.record([serial, 400].map(u64::to_be_bytes).as_flattened(), 1000);
        }
        replies.record(b"short", 1000);
        assert_eq!((replies.latency.len(), replies.latency.max(), replies.reordered), (4, 600, 1));
    }
}
