//! Setting up the QUIC workers, and starting their threads.

use std::{sync::Arc, thread::JoinHandle};

use anyhow::Result;
use clap::ValueEnum;
use quinn::congestion::{ControllerFactory, CubicConfig};
use quinn_xdp::{BbrConfig, ConnectionIds, Interface, JumboPreset, Workers};
use qxdp_h3::{Identities, Server};

use super::{Options, balancer::Balancer, cores, supervisor::Supervisor};

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Congestion {
    /// After BBRv3: fills a lossy path, and keeps its queue short
    Bbr,
    /// quinn's standard Cubic
    Cubic,
}

impl Congestion {
    fn factory(self) -> Arc<dyn ControllerFactory + Send + Sync> {
        match self {
            Self::Bbr => Arc::new(BbrConfig::default()),
            Self::Cubic => Arc::new(CubicConfig::default()),
        }
    }
}

/// The keys that the flags name, or else ones that were made for this run.
pub(super) struct WorkerKeys {
    pub(super) ids: ConnectionIds,
    pub(super) reset_secret: [u8; 64],
}

/// The workers' threads, which run until their supervisor stops them.
pub(super) struct Threads {
    pub(super) supervisor: Arc<Supervisor>,
    pub(super) handles: Vec<JoinHandle<Vec<()>>>,
}

pub(super) fn configure(
    mut workers: Workers,
    options: &Options,
    keys: WorkerKeys,
    balancer: &Balancer,
    has_predecessor: bool,
) -> Workers {
    // Keys that were made for this run give way to those of the old process.
    let keeps_own_keys = options.state_dir.is_some() || !has_predecessor;
    if keeps_own_keys || balancer.file().is_some() {
        workers = workers.connection_ids(keys.ids);
    }
    if keeps_own_keys {
        workers = workers.reset_key(keys.reset_secret);
    }
    if let Some(lifetime) = balancer.id_lifetime() {
        workers = workers.id_lifetime(lifetime);
    }
    // A lone worker is pinned only if --cores asks for it.
    if !options.cores.is_empty() || options.workers == 1 {
        workers = workers.cores(cores::expand(&options.cores));
    }
    workers
}

/// Has each worker serve HTTP/3 on each of its endpoints.
pub(super) fn spawn(
    workers: Workers,
    nic: &Interface,
    server: &Server,
    identities: &Identities,
    congestion: Congestion,
) -> Result<Threads> {
    let mut transport = quinn_xdp::transport_preset();
    transport.congestion_controller_factory(congestion.factory());
    let config = server.quic_config(identities, transport)?;

    // Only a client that jumbo packets may reach pays for the search for a larger MTU.
    let preset = JumboPreset::of(nic);
    let jumbo_transport = preset.transport_with(congestion.factory());
    let mut jumbo_config = config.clone();
    jumbo_config.transport = server.quic_config(identities, jumbo_transport)?.transport;
    let jumbo_config = Arc::new(jumbo_config);
    let server = server.clone().choose_config(move |client| {
        preset.suits(client.local_ip(), client.remote_address().ip()).then(|| jumbo_config.clone())
    });

    let supervisor = Arc::new(Supervisor::new({
        let server = server.clone();
        move || server.shutdown()
    }));
    let work = {
        let server = server.clone();
        let supervisor = supervisor.clone();
        move |worker, endpoint| {
            let server = server.clone();
            let supervisor = supervisor.clone();
            tokio::spawn(super::memory::release_forever());
            // As a task, the accept loop takes its turn among the connections. The supervisor hears
            // of a panic in it.
            let task = tokio::spawn(async move {
                supervisor.watch(worker, server.serve(endpoint)).await;
            });
            async { _ = task.await }
        }
    };
    let handles = workers.endpoint_config(preset.endpoint_config()?).spawn(config, work)?;
    Ok(Threads { supervisor, handles })
}
