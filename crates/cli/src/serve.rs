//! `qxdp serve`.

mod certificate;
mod filter;
mod metrics;
mod options;

use std::{
    fs::File,
    io,
    net::{SocketAddr, TcpListener},
    path::Path,
    thread::JoinHandle,
    time::SystemTime,
};

use anyhow::{Context, Result, anyhow};
use quinn_xdp::{Builder, Datapath, Interface, Workers};
use qxdp_h3::{Identity, Server, Site};
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs},
};
use tokio::signal::unix::{SignalKind, signal};

use crate::background::Pending;
pub(crate) use options::Options;

pub(crate) fn run(options: Options) -> Result<()> {
    // Whatever can be refused comes before attaching, which may reset the link.
    let folder = &options.folder;
    let open_site = || {
        Site::open(folder).with_context(|| {
            format!("cannot serve {folder:?}: name a folder that this user may read")
        })
    };
    drop(open_site()?);
    let (identity, made) = certificate::obtain(&options)?;
    let rules = options.filter.rules()?;
    let ids = options.balancer.connection_ids()?;
    let access_log = options.access_log.as_deref().map(open_log).transpose()?;
    let metrics = options.metrics.map(|address| listen_tcp(address, "--metrics")).transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let kinds = [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()];
    let [terminate, interrupt, hangup] = runtime.block_on(async { kinds.map(signal) });
    let (mut terminate, mut interrupt, mut hangup) = (terminate?, interrupt?, hangup?);

    let (nic, capture) = options.datapath.open(|builder| {
        let builder = rules.into_iter().fold(builder.workers(options.workers), Builder::rules);
        options.max_rate.into_iter().fold(builder, Builder::max_rate)
    })?;
    let mut workers = Workers::bind(&nic, options.listen)?.connection_ids(ids);
    if !options.cores.is_empty() || options.workers == 1 {
        workers = workers.cores(options.cores.iter().copied());
    }
    let address = workers.local_addr()?;
    let tcp =
        options.tcp.map(|chosen| listen_tcp(chosen.unwrap_or(address), "--tcp")).transpose()?;

    // Every thread from here on inherits this. Reopening shows whether the folder is still readable.
    drop_privileges().context("cannot drop capabilities")?;
    let site =
        open_site().context("after dropping its capabilities, even root needs permission")?;
    let mut server = Server::new(
        site.listings(options.listings).synthetic(options.synthetic),
        options.limits.get(),
    );
    if let Some(records) = access_log.as_ref().map(Pending::records) {
        server = server.access_log(move |access| {
            let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
            records.push(format!("{time:.3} {access}\n").into());
        });
    }
    let _writers = [capture, access_log]
        .into_iter()
        .flatten()
        .map(Pending::start)
        .collect::<io::Result<Vec<_>>>()?;
    let config = server.quic_config(&identity, quinn_xdp::transport_preset())?;
    let shared = server.clone();
    let threads = workers.spawn(config, move |_, endpoint| {
        let server = shared.clone();
        async move { server.serve(endpoint).await }
    })?;

    let _certificate_file = made.then(|| certificate::explain(&identity, address));
    runtime.block_on(async {
        let tcp = tcp.map(|listener| serve_tcp(&server, listener, identity, address)).transpose()?;
        if let Some(listener) = metrics {
            tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
            tokio::spawn(metrics::serve(tokio::net::TcpListener::from_std(listener)?, nic.clone()));
        }
        tracing::info!("listening on {address} through {}", options.datapath.describe(&nic));

        let mut workers = tokio::task::spawn_blocking(|| threads.into_iter().try_for_each(JoinHandle::join));
        let mut stopping = false;
        let joined = loop {
            tokio::select! {
                joined = &mut workers => break joined?,
                _ = hangup.recv() => options.filter.reload(&nic),
                _ = async { tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} } } => {
                    if std::mem::replace(&mut stopping, true) {
                        tracing::warn!("stopping at once");
                        std::process::exit(1);
                    }
                    tracing::info!("finishing the open requests; a second signal stops at once");
                    server.shutdown();
                }
            }
        };
        server.shutdown();
        if let Some(tcp) = tcp {
            tcp.await??;
        }
        report(&nic);
        joined.map_err(|_| anyhow!("a worker failed"))
    })
}

fn listen_tcp(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(address);
    let listener = listener
        .with_context(|| format!("cannot listen on TCP {address}: give {flag} another address"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn serve_tcp(
    server: &Server,
    listener: TcpListener,
    identity: Identity,
    h3: SocketAddr,
) -> Result<tokio::task::JoinHandle<Result<()>>> {
    tracing::info!("browsers can start at https://{}/ over TCP", listener.local_addr()?);
    let (server, listener) = (server.clone(), tokio::net::TcpListener::from_std(listener)?);
    Ok(tokio::spawn(async move { Ok(server.serve_tcp(listener, &identity, h3.port()).await?) }))
}

fn open_log(path: &Path) -> Result<Pending> {
    if path == Path::new("-") {
        return Ok(Pending::new("the access log", io::stdout()));
    }
    let file = File::options().create(true).append(true).open(path);
    Ok(Pending::new(
        "the access log",
        file.with_context(|| format!("cannot open the access log {path:?}"))?,
    ))
}

fn drop_privileges() -> io::Result<()> {
    // Each response holds its file open.
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let none = CapabilitySet::empty();
    set_no_new_privs(true)?;
    Ok(set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?)
}

fn report(nic: &Interface) {
    match nic.datapath() {
        Datapath::Kernel => tracing::info!("stopped"),
        _ => tracing::info!(
            "stopped; {:.2}% of packets took AF_XDP",
            100.0 * nic.stats().xdp_share()
        ),
    }
}
