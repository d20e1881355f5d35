//! The paths, files, clients and servers of `wan`, and the flags that choose among them.

use std::{collections::BTreeSet, fmt, time::Duration};

use clap::{Args, ValueEnum, builder::PossibleValuesParser, value_parser};
use qxdp_lab::{Path, Queue};

use crate::bench::servers::Server;

/// Ours comes first, and the baseline's default second.
pub(super) const SERVERS: [(&str, Server); 3] = [
    ("qxdp", Server::Xdp),
    ("gtlsserver", CUBIC),
    ("gtlsserver --cc=bbr2", Server::Gtlsserver("-q --cc=bbr2")),
];
/// The baseline's default, which also sends the other flow on a shared path.
pub(super) const CUBIC: Server = Server::Gtlsserver("-q --cc=cubic");

pub(super) const SHORT_FILE_BYTES: usize = 256 << 10;
/// A download may take this much longer than a long file takes at the path's rate.
const GRACE: Duration = Duration::from_secs(5);

const WIFI: Path = Path::new(50.0, ms(40), ms(100));
const MOBILE: Path = Path::new(30.0, ms(40), ms(40));

static SCENARIOS: [Scenario; 10] = [
    Scenario::alone("fibre", 5, Path::new(300.0, ms(10), ms(10))),
    Scenario::alone("home", 1, Path::new(20.0, ms(40), ms(1000))),
    Scenario::alone("wifi-0.1", 3, Path { loss: 0.001, ..WIFI }),
    Scenario::alone("wifi-1", 12, Path { loss: 0.01, ..WIFI }),
    Scenario::alone("mobile-late", 6, Path { reordering: 0.02, lateness: ms(3), ..MOBILE }),
    Scenario::alone("mobile-jitter", 3, Path { jitter: ms(30), ..MOBILE }),
    Scenario::alone("far", 1, Path::new(100.0, ms(300), ms(300))),
    Scenario::alone(
        "policed",
        4,
        Path { queue: Queue::Policer(64_000), ..Path::new(10.0, ms(40), Duration::ZERO) },
    ),
    Scenario::shared("shared-40ms", 6, Path::new(20.0, ms(40), ms(40))),
    Scenario::shared("shared-2ms", 6, Path::new(20.0, ms(40), ms(2))),
];

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// gtlsserver makes up the response for a name that is only a number.
pub(super) fn file_name(bytes: usize) -> String {
    format!("file-{bytes}")
}

/// By default, the whole matrix runs.
#[derive(Args, Clone)]
#[command(next_help_heading = "A part of `wan`")]
pub(in crate::bench) struct Selection {
    /// Only these paths
    #[arg(long, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(SCENARIOS.iter().map(|scenario| scenario.name)))]
    path: Vec<String>,
    /// Only this file
    #[arg(long)]
    file: Option<Length>,
    /// Only this client
    #[arg(long)]
    client: Option<Client>,
    /// The long file's size, in seconds at a path's rate
    #[arg(long, default_value_t = 9, value_parser = value_parser!(u32).range(1..=60))]
    long_seconds: u32,
}

impl Selection {
    pub(super) fn scenarios(&self) -> impl Iterator<Item = &'static Scenario> {
        let is_chosen = |name| self.path.is_empty() || self.path.iter().any(|path| path == name);
        SCENARIOS.iter().filter(move |scenario| is_chosen(scenario.name))
    }

    pub(super) fn lengths(&self) -> Vec<Length> {
        self.file.map_or(Length::value_variants().into(), |length| vec![length])
    }

    pub(super) fn clients(&self) -> Vec<Client> {
        self.client.map_or(Client::value_variants().into(), |client| vec![client])
    }

    /// A download that takes longer is cut off.
    pub(super) fn time_limit(&self) -> Duration {
        Duration::from_secs(self.long_seconds.into()) + GRACE
    }

    pub(super) fn file_bytes(&self, scenario: &Scenario, length: Length) -> usize {
        match length {
            Length::Short => SHORT_FILE_BYTES,
            Length::Long => scenario.bytes_in(Duration::from_secs(self.long_seconds.into())),
        }
    }

    /// The other flow on a shared path needs a file that outlasts any run of a working server.
    pub(super) fn neighbour_bytes(&self, scenario: &Scenario) -> usize {
        scenario.bytes_in(3 * self.time_limit())
    }

    /// The sizes of all the files that the servers need.
    pub(super) fn file_sizes(&self) -> BTreeSet<usize> {
        let mut sizes = BTreeSet::from([SHORT_FILE_BYTES]);
        for scenario in self.scenarios() {
            for length in self.lengths() {
                sizes.insert(self.file_bytes(scenario, length));
            }
            if scenario.is_shared {
                sizes.insert(self.neighbour_bytes(scenario));
            }
        }
        sizes
    }
}

/// A row of the matrix.
pub(super) struct Scenario {
    pub(super) name: &'static str,
    pub(super) path: Path,
    /// Whether a long Cubic download crosses the same bottleneck.
    pub(super) is_shared: bool,
    /// The short downloads in a run. The more that chance decides their times, the more it takes.
    pub(super) short_fetches: u32,
}

impl Scenario {
    const fn alone(name: &'static str, short_fetches: u32, path: Path) -> Self {
        Self { name, path, is_shared: false, short_fetches }
    }

    const fn shared(name: &'static str, short_fetches: u32, path: Path) -> Self {
        Self { name, path, is_shared: true, short_fetches }
    }

    /// An estimate of the cores that a run keeps busy, with its server, relay and client.
    pub(super) fn cores(&self, length: Length) -> f64 {
        const CORES_PER_FLOW: f64 = 0.04;
        const CORES_PER_MBPS: f64 = 0.0021;
        /// Most of this goes into starting the client.
        const SHORT_CPU_SECONDS: f64 = 0.05;
        const SHORT_ROUND_TRIPS: f64 = 7.0;

        let long = CORES_PER_FLOW + CORES_PER_MBPS * self.path.bits_per_second / 1e6;
        let short_seconds =
            SHORT_CPU_SECONDS + SHORT_ROUND_TRIPS * self.path.round_trip.as_secs_f64();
        let short = SHORT_CPU_SECONDS / short_seconds;
        match length {
            Length::Long => long,
            // The other flow is long, and short downloads beside it take twice their time.
            Length::Short if self.is_shared => long + short / 2.0,
            Length::Short => short,
        }
    }

    fn bytes_in(&self, time: Duration) -> usize {
        (self.path.bits_per_second / 8.0 * time.as_secs_f64()) as usize
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Length {
    /// 256 KiB
    Short,
    /// As much as the path carries in --long-seconds
    Long,
}

impl Length {
    /// A long download evens out most of its own luck, and takes most of the benchmark's time.
    pub(super) fn rounds(self, asked: u32) -> u32 {
        match self {
            Self::Short => asked,
            Self::Long => asked.div_ceil(3),
        }
    }
}

impl fmt::Display for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Short => "short",
            Self::Long => "long",
        })
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Client {
    /// ngtcp2's example client
    Gtlsclient,
    /// `qxdp get`, on a kernel socket
    Qxdp,
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gtlsclient => "gtlsclient",
            Self::Qxdp => "qxdp get",
        })
    }
}
