//! Plays the gateways in front of many peers, whose datagrams a reflector echoes.
//!
//! It builds every frame from nothing and keeps no state for a peer, so a million cost it no more
//! than one. The loop is closed: a reflector that was offered more than it can echo would spend
//! its core on receiving packets that it then drops.

use std::{
    net::SocketAddr,
    num::NonZero,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use quinn_xdp::{Interface, XdpMode};
use qxdp_umem::{Bind, Layout, Queue, Tx};
use qxdp_wire::{Datagram, Ecn, Flow, Template, Verify};

use super::{
    outcome::{Outcome, Traffic},
    population::{Population, REFLECTOR_MAC, scatter},
    process::pin,
    runner::{await_start, report, report_warm},
    usage::Meter,
};
use crate::sys::{BATCH, FrameCounter};

const PAYLOAD_BYTES: usize = 64;
/// With the headers of Ethernet, IPv6 and UDP.
const FRAME_BYTES: usize = 14 + 40 + 8 + PAYLOAD_BYTES;
const PEER_PORT: u16 = 50_000;
/// The most datagrams without an echo. veth's ring holds this many, so it drops none.
const WINDOW: u64 = 256;
/// The sleep while the window is full. It is far shorter than the time to echo a window.
const PAUSE: Duration = Duration::from_micros(30);
/// With no echo for this long, the datagrams in the window are taken for lost.
const LOSS_TIMEOUT: Duration = Duration::from_millis(50);
/// One echo is read and checked each time that this number of datagrams has been sent.
const DATAGRAMS_PER_SAMPLE: u64 = 256;

/// Send raw frames from many IPv6 peers to a reflector in a lab, and count the echoes
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long)]
    target: SocketAddr,
    /// Spread the datagrams over this many ports, from that of `--target` upwards
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    ports: u16,
    #[command(flatten)]
    population: Population,
    /// Milliseconds of traffic before the measurement
    #[arg(long, default_value_t = 300, value_parser = value_parser!(u64).range(..=600_000))]
    warm_up: u64,
    #[arg(long, value_parser = value_parser!(u64).range(1..=600_000))]
    milliseconds: u64,
    #[arg(long)]
    interface: String,
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u16).range(..1024))]
    cores: Vec<u16>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    ensure!(options.target.is_ipv6(), "the peers are IPv6: give --target an IPv6 address");
    ensure!(
        options.target.port().checked_add(options.ports - 1).is_some(),
        "the ports pass 65535: lower --ports"
    );
    pin(&options.cores)?;
    // The default slack of 50 µs would more than double each pause.
    rustix::thread::set_current_timer_slack(NonZero::new(1000))?;
    let (queue, _socket) = Queue::open(&Bind::new(&options.interface, 0), Layout::default())?;
    let mut exchange = Exchange {
        options,
        tx: queue.tx,
        echoes: FrameCounter::open(&options.interface, FRAME_BYTES as u32)
            .context("cannot open a packet socket")?,
        sent: 0,
        echoed: 0,
        given_up: 0,
        checked: 0,
        waited: Duration::ZERO,
    };
    // The meter needs an interface, although this role has rings of its own.
    let unattached = Interface::builder("").mode(XdpMode::Off).open()?;
    await_start();
    exchange.run_for(options.warm_up)?;
    report_warm();

    let Exchange { sent, echoed, checked, waited, .. } = exchange;
    let unanswered = exchange.unanswered();
    let meter = Meter::start(&unattached, &options.cores);
    exchange.run_for(options.milliseconds)?;
    let mut usage = meter.stop();
    let sent = exchange.sent - sent;
    let echoed = exchange.echoed - echoed;
    usage.packets = sent + echoed;
    ensure!(exchange.checked > checked, "no echo came back: check the reflector's routes");
    let waiting_share = Some((exchange.waited - waited).as_secs_f64() / usage.seconds);
    report(&Outcome {
        requests: echoed,
        usage,
        traffic: Some(Traffic {
            sent,
            // Up to a window may still be on its way.
            lost: exchange.unanswered().saturating_sub(unanswered + WINDOW),
            waiting_share,
            ..Traffic::default()
        }),
        ..Outcome::default()
    })
}

struct Exchange<'a> {
    options: &'a Options,
    tx: Tx,
    echoes: FrameCounter,
    sent: u64,
    echoed: u64,
    /// Unanswered datagrams that no longer take a place in the window.
    given_up: u64,
    checked: u64,
    waited: Duration,
}

impl Exchange<'_> {
    fn run_for(&mut self, milliseconds: u64) -> Result<()> {
        let mut last_progress = Instant::now();
        let end = last_progress + Duration::from_millis(milliseconds);
        let mut next_sample = self.sent;
        while let now = Instant::now()
            && now < end
        {
            let echoed = self.echoes.take_count()?;
            self.echoed += echoed;
            // A datagram that was given up may be answered after all.
            self.given_up = self.given_up.min(self.unanswered());
            if echoed > 0 {
                last_progress = now;
            } else if now > last_progress + LOSS_TIMEOUT {
                self.given_up = self.unanswered();
                last_progress = now;
            }
            if echoed > 0 && self.sent >= next_sample {
                next_sample = self.sent + DATAGRAMS_PER_SAMPLE;
                self.check_an_echo()?;
            }
            let room = WINDOW.saturating_sub(self.unanswered() - self.given_up);
            if room >= BATCH as u64 {
                self.send(room)?;
            } else {
                thread::sleep(PAUSE);
                self.waited += now.elapsed();
            }
        }
        Ok(())
    }

    fn unanswered(&self) -> u64 {
        self.sent.saturating_sub(self.echoed)
    }

    fn send(&mut self, count: u64) -> Result<()> {
        self.tx.reclaim();
        for _ in 0..count {
            let template =
                Template::new(&self.flow(self.sent)).context("the flow has no headers")?;
            let payload = payload(self.sent);
            let len = template.header_len() + payload.len();
            let Some(mut frame) = self.tx.take(len) else { break };
            self.tx.pool().build(&mut frame, &template, &payload, Ecn::NotEct)?;
            self.tx.submit(frame)?;
            self.sent += 1;
        }
        self.tx.kick()?;
        Ok(())
    }

    /// An echo must go to its own peer through that peer's gateway, from the port that was dialled.
    fn check_an_echo(&mut self) -> Result<()> {
        let mut buffer = [0; FRAME_BYTES];
        let Some(frame) = self.echoes.sample(&mut buffer) else { return Ok(()) };
        // On veth, the kernel's own path leaves the checksum unfinished.
        let echo = Datagram::parse(frame, Verify::Headers)?;
        let serial = u64::from_be_bytes(*echo.payload.first_chunk().context("an echo is short")?);
        let flow = self.flow(serial);
        ensure!(
            (echo.source, echo.destination) == (flow.destination, flow.source)
                && frame.starts_with(&flow.source_mac)
                && echo.payload == payload(serial),
            "the run is void: {flow:?} was answered by {frame:02x?}"
        );
        self.checked += 1;
        Ok(())
    }

    fn flow(&self, serial: u64) -> Flow {
        let Options { mut target, ports, population, .. } = *self.options;
        let (peer, gateway) = population.peer(serial);
        target.set_port(target.port() + scatter(serial, ports.into()) as u16);
        let mut flow = Flow::new((peer, PEER_PORT).into(), target);
        flow.source_mac = gateway.mac;
        flow.destination_mac = REFLECTOR_MAC;
        flow
    }
}

fn payload(serial: u64) -> [u8; PAYLOAD_BYTES] {
    let mut payload = [0x55; PAYLOAD_BYTES];
    payload[..8].copy_from_slice(&serial.to_be_bytes());
    payload
}
