//! `qxdp serve`.
//!
//! The order of the start matters. Signals and limits come first, since reading the inputs can take
//! long. Whatever can be refused comes before attaching, which may reset the link. Whatever needs a
//! capability comes before the workers' threads, which must have none. Taking over from an older
//! process comes last, so that any failure leaves that one serving.

mod access_log;
mod balancer;
mod certificate;
mod cores;
mod filter;
mod folders;
mod input_file;
mod listener;
mod listeners;
mod memory;
mod metrics;
mod options;
mod ports;
mod reload;
mod running;
mod signals;
mod state;
mod supervisor;
mod systemd;
mod upgrade;
mod workers;

use std::sync::Arc;

use anyhow::{Context, Result};
use quinn_xdp::{Handover, Rules};
use qxdp_h3::{Server, Site};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{background::FlushOnDrop, privileges};
use access_log::AccessLog;
use balancer::Balancer;
use certificate::Certificates;
use filter::{Filter, TcpFilter};
use listener::Bound;
use memory::Memory;
use metrics::Requests;
pub(crate) use options::Options;
use ports::Ports;
use reload::{Reloadable, Reloader};
use running::Running;
use signals::StartupWatch;
use state::Keys;
use workers::WorkerKeys;

pub(crate) fn run(mut options: Options) -> Result<()> {
    let startup = StartupWatch::begin().context("cannot watch for signals")?;
    raise_descriptor_limit();
    let memory = Memory::apportion(&mut options);
    let Inputs { site, certificates, filter, rules, balancer, keys, access_log } =
        Inputs::read(&options)?;
    let _flush_log = access_log.as_ref().map(|log| FlushOnDrop(log.records().clone()));

    // Bind the ports, and attach unless an older process has the queues.
    let mut handover = options.handover.as_deref().map(Handover::connect).transpose()?;
    let metrics_listener = match options.metrics {
        Some(address) => Some(Bound::new(address, "--metrics", &[], handover.as_mut())?),
        None => None,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let Ports { nic, capture: _capture, workers, listeners } =
        Ports::open(&options, rules, handover.as_mut())?;
    let has_predecessor = handover.as_ref().is_some_and(Handover::has_predecessor);
    let workers = workers::configure(workers, &options, keys, &balancer, has_predecessor);
    let addresses = workers.local_addrs().to_vec();

    // Start the one thread that may keep a capability, and drop them for all later threads.
    let identities = certificates.identities().clone();
    let certificate_labels = certificates.labels();
    let self_signed = certificates.self_signed();
    let nic = Arc::new(nic);
    let server =
        Server::new(site, memory.limits(&options)).source_filter(TcpFilter(Arc::downgrade(&nic)));
    let reloader = Reloader::start(Reloadable {
        certificates,
        filter,
        balancer,
        nic: Arc::downgrade(&nic),
        rotation: workers.id_rotation(),
        server: server.clone(),
    })?;
    privileges::drop_all().context("cannot drop capabilities")?;
    options.site.warn_of_secrets();

    // Start the workers, and take the traffic.
    let metrics = metrics_listener.map(|listener| (listener, Requests::default()));
    let requests = metrics.as_ref().map(|(_, requests)| requests.clone());
    let server = record_responses(server, access_log.clone(), requests);
    let threads = workers::spawn(workers, &nic, &server, &identities, options.congestion)?;
    let generation = handover.map(Handover::take_over).transpose()?;
    let signals = startup.end().context("cannot watch for signals")?;
    let _certificate_file =
        self_signed.and_then(|identity| certificate::explain(&identity, addresses[0]));

    let running = Running { nic, server, identities, generation, reloader, access_log };
    runtime.block_on(async {
        tokio::spawn(memory::release_forever());
        let tcp_tasks = listeners.serve(&running.server, &running.identities)?;
        if let Some((listener, requests)) = metrics {
            running.serve_metrics(listener, requests, certificate_labels)?;
        }
        for address in &addresses {
            let datapath = options.datapath.describe(&running.nic);
            tracing::info!("listening on {address} through {datapath}");
        }
        systemd::notify_ready();
        running.until_stopped(signals, threads, tcp_tasks).await
    })
}

/// All that the flags name, read and checked before anything is bound or attached.
struct Inputs {
    site: Site,
    certificates: Certificates,
    filter: Filter,
    rules: Option<Rules>,
    balancer: Balancer,
    keys: WorkerKeys,
    access_log: Option<AccessLog>,
}

impl Inputs {
    fn read(options: &Options) -> Result<Self> {
        // The first try tells a folder that is missing from one that only capabilities can open.
        drop(options.site.open()?);
        let site = privileges::without_any(|| options.site.open())
            .context("cannot drop capabilities")?
            .context("after dropping its capabilities, even root needs permission")?;
        qxdp_quic::check_cores(&cores::expand(&options.cores))?;
        let certificates = Certificates::obtain(options)?;
        let mut filter = options.filter.source();
        let rules = filter.rules()?;

        let stored = Keys::obtain(options.state_dir.as_deref())?;
        let mut balancer = options.balancer.source();
        let ids = balancer.first_ids(stored.connection_ids)?;
        let keys = WorkerKeys { ids, reset_secret: stored.resets };

        let access_log = match &options.access_log {
            Some(path) => Some(AccessLog::open(path, options.access_log_format)?),
            None => None,
        };
        Ok(Self { site, certificates, filter, rules, balancer, keys, access_log })
    }
}

/// Allows as many descriptors as the hard limit does, since each response holds its file open.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Has `server` report each response to the access log and to the metrics, if either is wanted.
fn record_responses(server: Server, log: Option<AccessLog>, requests: Option<Requests>) -> Server {
    // A server that reports nothing need not follow a response until it is acknowledged.
    if log.is_none() && requests.is_none() {
        return server;
    }
    server.access_log(move |access| {
        if let Some(log) = &log {
            log.write(access);
        }
        if let Some(requests) = &requests {
            requests.count(access);
        }
    })
}
