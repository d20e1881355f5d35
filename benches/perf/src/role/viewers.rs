//! Many clients that each download a file over a slow path of their own, as viewers of a video do.
//!
//! One thread drives all the connections through quinn-proto, and models their paths. tokio's timer
//! would release their acknowledgements in bursts, once a millisecond, and a server would then wake
//! far less often than real viewers make it.

mod response;
mod tls;
mod viewer;

use std::{
    collections::BTreeMap,
    fs,
    io::IoSliceMut,
    net::SocketAddr,
    os::fd::OwnedFd,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::BytesMut;
use clap::{Args, value_parser};
use quinn::udp::RecvMeta;
use quinn_proto::EcnCodepoint;
use qxdp_lab::Path;
use rustix::event::{Timespec, epoll};
use serde::{Deserialize, Serialize};

use super::{
    process::{pin, raise_file_limit},
    runner::{await_start, report, report_warm},
    usage::process_seconds,
};
use viewer::Viewer;

pub(crate) const PATH: Path = Path::new(2.0, Duration::from_millis(40), Duration::from_millis(100));
/// Headers take 5% of a full path, and BBR leaves a little of the rest unused.
const LEAST_MEAN_USE: f64 = 0.85;
const LEAST_SINGLE_USE: f64 = 0.5;
/// The viewers start this far apart, so that their handshakes do not wait for each other.
const START_GAP: Duration = Duration::from_millis(1);
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A datagram is read at most this late, which is far less than its time on the path.
const READ_INTERVAL: Duration = Duration::from_millis(1);

/// Download a file on many slow paths, once a line of input has come
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long)]
    target: SocketAddr,
    /// A copy of the server's file, which has the same name there. Every byte is compared with it
    #[arg(long)]
    file: PathBuf,
    #[arg(long, value_parser = value_parser!(u32).range(1..=10_000))]
    viewers: u32,
    /// Milliseconds from the last viewer's first byte to the measurement
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u64).range(..=60_000))]
    warm_up: u64,
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u64).range(1..=100_000))]
    milliseconds: u64,
    /// The cores to run on [default: any]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u16).range(..1024))]
    cores: Vec<u16>,
}

/// What the viewers received while they were measured.
#[derive(Deserialize, Serialize)]
pub(crate) struct Viewing {
    pub(crate) seconds: f64,
    /// The bytes of the file that each viewer got.
    pub(crate) bytes: Vec<u64>,
    pub(crate) received_packets: u64,
    pub(crate) sent_packets: u64,
    /// The share of a core that this process took.
    pub(crate) process_share: f64,
}

impl Viewing {
    pub(crate) fn total_bytes(&self) -> u64 {
        self.bytes.iter().sum()
    }

    /// The share of the paths' rate that the file's bytes took.
    pub(crate) fn mean_use(&self) -> f64 {
        self.use_of(self.total_bytes()) / self.bytes.len() as f64
    }

    /// A server that falls behind finds more work each time that it wakes, and so seems cheaper.
    pub(crate) fn check_paths_were_full(&self) -> Result<()> {
        let mean = self.mean_use();
        let least = self.use_of(self.bytes.iter().copied().min().unwrap_or(0));
        ensure!(
            mean >= LEAST_MEAN_USE && least >= LEAST_SINGLE_USE,
            "the run is void: the paths were {:.0}% full, and the emptiest {:.0}%, while the \
             viewers took {:.0}% of a core",
            100.0 * mean,
            100.0 * least,
            100.0 * self.process_share
        );
        Ok(())
    }

    fn use_of(&self, bytes: u64) -> f64 {
        8.0 * bytes as f64 / self.seconds / PATH.bits_per_second
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    pin(&options.cores)?;
    raise_file_limit();
    let file = &options.file;
    let contents = fs::read(file).with_context(|| format!("cannot read {file:?}"))?;
    let name = file.file_name().context("--file needs a file")?.to_string_lossy();
    await_start();

    let mut audience = Audience::new(options, &format!("/{name}"), &contents)?;
    let deadline = Instant::now() + START_TIMEOUT;
    while audience.viewers.iter().any(|viewer| viewer.body_bytes() == 0) {
        ensure!(Instant::now() < deadline, "a viewer got no byte in {START_TIMEOUT:?}");
        audience.run_for(Duration::from_millis(10))?;
    }
    audience.run_for(Duration::from_millis(options.warm_up))?;
    report_warm();
    report(&audience.measure(Duration::from_millis(options.milliseconds))?)
}

struct Datagram {
    payload: BytesMut,
    ecn: Option<EcnCodepoint>,
}

enum Event {
    /// A datagram of the server has come to the end of the viewer's path.
    Arrival(Datagram),
    /// One of the viewer's has come to the server's end.
    Departure(Datagram),
    Timer,
}

/// The events to come, each with the index of its viewer.
#[derive(Default)]
struct Agenda {
    /// A key's serial number keeps the events of one moment in order.
    events: BTreeMap<(Instant, u64), (usize, Event)>,
    next_serial: u64,
}

impl Agenda {
    fn add(&mut self, due: Instant, viewer: usize, event: Event) {
        self.events.insert((due, self.next_serial), (viewer, event));
        self.next_serial += 1;
    }

    fn next_due(&self) -> Option<Instant> {
        self.events.first_key_value().map(|(&(due, _), _)| due)
    }

    fn take_due(&mut self, now: Instant) -> Option<(Instant, usize, Event)> {
        let first = self.events.first_entry().filter(|first| first.key().0 <= now)?;
        let ((due, _), (viewer, event)) = first.remove_entry();
        Some((due, viewer, event))
    }
}

struct Audience<'a> {
    viewers: Vec<Viewer<'a>>,
    agenda: Agenda,
    epoll: OwnedFd,
    /// Room for the datagrams that GRO has merged.
    buffer: Vec<u8>,
}

impl<'a> Audience<'a> {
    fn new(options: &Options, path: &str, contents: &'a [u8]) -> Result<Self> {
        let config = tls::client_config()?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let mut viewers = Vec::new();
        for index in 0..options.viewers as usize {
            let viewer = Viewer::new(index, options.target, config.clone(), path, contents)?;
            let data = epoll::EventData::new_u64(index as u64);
            epoll::add(&epoll, viewer.socket(), data, epoll::EventFlags::IN)?;
            viewers.push(viewer);
        }
        let mut agenda = Agenda::default();
        let started = Instant::now();
        for index in 0..options.viewers {
            agenda.add(started + START_GAP * index, index as usize, Event::Timer);
        }
        Ok(Self { viewers, agenda, epoll, buffer: vec![0; 1 << 16] })
    }

    fn measure(&mut self, length: Duration) -> Result<Viewing> {
        let before = self.totals();
        let started = Instant::now();
        let cpu_before = process_seconds();
        self.run_for(length)?;
        let seconds = started.elapsed().as_secs_f64();
        let after = self.totals();
        Ok(Viewing {
            seconds,
            bytes: after.bytes.iter().zip(before.bytes).map(|(now, then)| now - then).collect(),
            received_packets: after.received_packets - before.received_packets,
            sent_packets: after.sent_packets - before.sent_packets,
            process_share: (process_seconds() - cpu_before) / seconds,
        })
    }

    fn totals(&self) -> Totals {
        Totals {
            bytes: self.viewers.iter().map(Viewer::body_bytes).collect(),
            received_packets: self
                .viewers
                .iter()
                .map(|viewer| viewer.stats().udp_rx.datagrams)
                .sum(),
            sent_packets: self.viewers.iter().map(|viewer| viewer.stats().udp_tx.datagrams).sum(),
        }
    }

    fn run_for(&mut self, length: Duration) -> Result<()> {
        let end = Instant::now() + length;
        let mut next_read = Instant::now();
        while let now = Instant::now()
            && now < end
        {
            if now >= next_read {
                self.read_sockets()?;
                next_read = now + READ_INTERVAL;
            }
            while let Some((due, index, event)) = self.agenda.take_due(now) {
                self.viewers[index].handle(due, event, &mut self.agenda)?;
            }
            // The sockets do not wake this thread, so a server's core never pays for doing that.
            let wake_at = self.agenda.next_due().map_or(next_read, |due| due.min(next_read));
            thread::sleep(wake_at.saturating_duration_since(Instant::now()));
        }
        Ok(())
    }

    /// Puts all that the server has sent on the viewers' paths.
    fn read_sockets(&mut self) -> Result<()> {
        let mut ready = Vec::with_capacity(self.viewers.len());
        // A server that sends faster than this reads must not keep the agenda waiting for ever.
        let deadline = Instant::now() + READ_INTERVAL;
        while Instant::now() < deadline {
            ready.clear();
            let space = rustix::buffer::spare_capacity(&mut ready);
            if epoll::wait(&self.epoll, space, Some(&Timespec::default()))? == 0 {
                break;
            }
            for event in &ready {
                let viewer = &mut self.viewers[event.data.u64() as usize];
                let mut meta = [RecvMeta::default()];
                viewer.receive(&mut [IoSliceMut::new(&mut self.buffer)], &mut meta)?;
                let [RecvMeta { len, stride, ecn, .. }] = meta;
                let ecn = ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8));
                for payload in self.buffer[..len].chunks(stride.max(1)) {
                    viewer.enter_path(Datagram { payload: payload.into(), ecn }, &mut self.agenda);
                }
            }
        }
        Ok(())
    }
}

/// The counts since the start.
struct Totals {
    bytes: Vec<u64>,
    received_packets: u64,
    sent_packets: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slack_paths_or_one_starved_viewer_void_the_run() {
        let check = |bytes: Vec<u64>| {
            Viewing {
                seconds: 1.0,
                bytes,
                received_packets: 0,
                sent_packets: 0,
                process_share: 0.0,
            }
            .check_paths_were_full()
        };
        check(vec![235_000; 40]).unwrap();
        assert!(check(vec![200_000; 40]).unwrap_err().to_string().contains("80% full"));
        let one_starved = [vec![235_000; 39], vec![25_000]].concat();
        assert!(check(one_starved).unwrap_err().to_string().contains("emptiest 10%"));
    }
}
