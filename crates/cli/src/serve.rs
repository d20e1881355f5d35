//! `qxdp serve`.

mod access_log;
mod balancer;
mod certificate;
mod filter;
mod folders;
mod input_file;
mod listener;
mod listeners;
mod metrics;
mod options;
mod ports;
mod reload;
mod state;
mod supervisor;
mod systemd;
mod upgrade;

use std::sync::Arc;

use anyhow::{Context, Result};
use quinn_xdp::{Datapath, Generation, Handover, Interface, JumboPreset, Workers};
use qxdp_h3::Server;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
    task::JoinSet,
};

use crate::{background::FlushOnDrop, log, privileges};
use access_log::AccessLog;
use certificate::Certificates;
use filter::TcpFilter;
use listener::Bound;
use metrics::Metrics;
pub(crate) use options::Options;
use ports::Ports;
use reload::{Reloadable, Reloader};
use state::Keys;
use supervisor::Supervisor;

pub(crate) fn run(options: Options) -> Result<()> {
    // Whatever can be refused comes before attaching, which may reset the link.
    drop(options.site.open()?);
    let site = privileges::without_any(|| options.site.open())
        .context("cannot drop capabilities")?
        .context("after dropping its capabilities, even root needs permission")?;
    qxdp_quic::check_cores(&options.cores)?;
    let certificates = Certificates::obtain(&options)?;
    let mut filter = options.filter.source();
    let rules = filter.rules()?;
    let keys = Keys::obtain(options.state_dir.as_deref())?;
    let mut balancer = options.balancer.source();
    let ids = balancer.first_ids(keys.connection_ids)?;
    let access_log = options
        .access_log
        .as_deref()
        .map(|path| AccessLog::open(path, options.access_log_format))
        .transpose()?;
    let _flush_log = access_log.as_ref().map(|log| FlushOnDrop(log.records().clone()));
    // Each response holds its file open.
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let mut handover = options.handover.as_deref().map(Handover::connect).transpose()?;
    let metrics_listener = options
        .metrics
        .map(|address| Bound::new(address, "--metrics", &[], handover.as_mut()))
        .transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut signals = runtime.block_on(async { Signals::new() })?;

    let Ports { nic, capture: _capture, mut workers, listeners } =
        Ports::open(&options, rules, handover.as_mut())?;
    let preset = JumboPreset::of(&nic);
    workers = workers.endpoint_config(preset.endpoint_config()?);
    // Keys that were made for this run give way to those of the old process.
    let own_keys =
        options.state_dir.is_some() || !handover.as_ref().is_some_and(Handover::has_predecessor);
    if own_keys || balancer.file().is_some() {
        workers = workers.connection_ids(ids);
    }
    if own_keys {
        workers = workers.reset_key(keys.resets);
    }
    workers = balancer.id_lifetime().into_iter().fold(workers, Workers::id_lifetime);
    if !options.cores.is_empty() || options.workers == 1 {
        workers = workers.cores(options.cores.iter().copied());
    }
    let addresses = workers.local_addrs()?;
    let (identities, labels, made) =
        (certificates.identities().clone(), certificates.labels(), certificates.made());
    let shared_nic = Arc::new(nic.clone());
    let mut server = Server::new(site, options.limits.get())
        .source_filter(TcpFilter(Arc::downgrade(&shared_nic)));
    let reloader = Reloader::start(Reloadable {
        certificates,
        filter,
        balancer,
        nic: Arc::downgrade(&shared_nic),
        rotation: workers.id_rotation(),
        server: server.clone(),
    })?;

    // Every thread from here on inherits this.
    privileges::drop_all().context("cannot drop capabilities")?;
    options.site.warn_of_secrets();
    let requests = metrics_listener.is_some().then(metrics::Requests::default);
    if access_log.is_some() || requests.is_some() {
        let (log, requests) = (access_log.clone(), requests.clone());
        server = server.access_log(move |access| {
            log.iter().for_each(|log| log.write(access));
            requests.iter().for_each(|requests| requests.count(access));
        });
    }
    let config = server.quic_config(&identities, quinn_xdp::transport_preset())?;
    let mut jumbo = config.clone();
    jumbo.transport = server.quic_config(&identities, preset.transport())?.transport;
    let jumbo = Arc::new(jumbo);
    server = server.choose_config(move |client| {
        preset.suits(client.local_ip(), client.remote_address().ip()).then(|| jumbo.clone())
    });
    let supervisor = Arc::new(Supervisor::new({
        let server = server.clone();
        move || server.shutdown()
    }));
    let threads = workers.spawn_all(config, {
        let (server, supervisor) = (server.clone(), supervisor.clone());
        move |worker, endpoints| {
            let serve = |endpoint| {
                let (server, supervisor) = (server.clone(), supervisor.clone());
                async move { supervisor.watch(worker, server.serve(endpoint)).await }
            };
            endpoints.into_iter().map(serve).collect::<JoinSet<_>>().join_all()
        }
    })?;

    let generation = handover.map(Handover::take_over).transpose()?;

    let _certificate_file = made.and_then(|identity| certificate::explain(&identity, addresses[0]));
    runtime.block_on(async {
        let retired = watch::Sender::new(false);
        let tcp = listeners.serve(&server, &identities)?;
        if let Some((listener, requests)) = metrics_listener.zip(requests) {
            tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
            let reload_failures = reloader.failures();
            let (nic, server, generation) = (nic.clone(), server.clone(), generation.clone());
            let metrics = Metrics { nic, server, identities, labels, reload_failures, generation };
            let listener = listener.register()?;
            let registry = Arc::new(metrics.registry(requests));
            tokio::spawn(metrics::serve(listener, registry, retired.subscribe()));
        }
        for address in &addresses {
            tracing::info!("listening on {address} through {}", options.datapath.describe(&nic));
        }
        systemd::notify_ready();
        if let Some(generation) = generation.clone() {
            let followed = upgrade::follow(generation, server.clone(), retired.clone());
            let supervisor = supervisor.clone();
            tokio::spawn(async move {
                followed.await;
                supervisor.stop();
            });
        }

        let mut ended = tokio::spawn({
            let supervisor = supervisor.clone();
            async move {
                let joined = tokio::task::spawn_blocking(move || supervisor.join(threads)).await?;
                tcp.join_all().await.into_iter().collect::<Result<()>>()?;
                joined
            }
        });
        let mut stopping = false;
        let outcome = loop {
            tokio::select! {
                outcome = &mut ended => break outcome?,
                _ = signals.hangup.recv() => {
                    access_log.iter().for_each(|log| log.records().reopen());
                    reloader.reload();
                }
                _ = async { tokio::select! { _ = signals.terminate.recv() => {}, _ = signals.interrupt.recv() => {} } } => {
                    if std::mem::replace(&mut stopping, true) {
                        tracing::warn!("stopping at once");
                        log::exit(1);
                    }
                    tracing::info!("finishing the open requests; a second signal stops at once");
                    generation.iter().for_each(Generation::stop);
                    supervisor.stop();
                }
            }
        };
        report(&nic, *retired.borrow());
        outcome
    })
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }
}

fn report(nic: &Interface, retired: bool) {
    match nic.datapath() {
        Datapath::Kernel if !retired || nic.stats().xdp_share() == 0.0 => tracing::info!("stopped"),
        _ => tracing::info!(
            "stopped; {:.2}% of packets took AF_XDP",
            100.0 * nic.stats().xdp_share()
        ),
    }
}
