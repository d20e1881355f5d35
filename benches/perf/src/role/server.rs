//! Serves HTTP/3, with bodies from memory or from files.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Result, ensure};
use clap::Args;
use quinn::{ServerConfig, TransportConfig};
use quinn_xdp::{Interface, Workers};
use qxdp_h3::{Identity, Limits, Server, Site};

use super::{
    kernel,
    process::{keep_polling, pin, runtime},
    runner::meter_server,
    setup::{Setup, Stack},
};

/// Serve /synthetic/SIZE. One line of input starts the measurement, and the next ends it
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long)]
    listen: SocketAddr,
    #[arg(long, default_value_t = 1)]
    workers: usize,
    /// Bits a second
    #[arg(long)]
    max_rate: Option<u64>,
    /// Also serve /file, of this size
    #[arg(long)]
    file_mib: Option<u16>,
    /// Also serve the files in this folder
    #[arg(long, conflicts_with = "file_mib")]
    folder: Option<PathBuf>,
    #[command(flatten)]
    setup: Setup,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let setup = &options.setup;
    ensure!(
        setup.stack.is_ours() || (options.workers == 1 && options.max_rate.is_none()),
        "--workers and --max-rate need --stack xdp or --stack fallback"
    );
    pin(&setup.cores)?;
    let mut builder = setup.builder()?.workers(options.workers);
    if let Some(rate) = options.max_rate {
        builder = builder.max_rate(rate);
    }
    let nic = builder.open()?;

    let scratch = tempfile::tempdir()?;
    if let Some(mib) = options.file_mib {
        qxdp_lab::write_random_file(&scratch.path().join("file"), u64::from(mib) << 20)?;
    }
    let client_flags = match setup.stack {
        Stack::Xdp | Stack::Fallback | Stack::Kernel | Stack::KernelPlain => {
            serve(options, &nic, options.folder.as_deref().unwrap_or(scratch.path()))?;
            String::new()
        }
        // The client's process runs the server, and this role only meters the server's core.
        Stack::Memory => {
            setup.cores.first().map(|core| format!("--server-core={core}")).unwrap_or_default()
        }
        #[cfg(feature = "full")]
        Stack::Stock => format!("--certificate={}", super::stock::serve(options.listen)?),
        #[cfg(feature = "full")]
        Stack::Noq | Stack::NoqKernel => {
            format!("--certificate={}", super::noq::serve(setup.stack, &nic, options.listen)?)
        }
        #[cfg(not(feature = "full"))]
        _ => anyhow::bail!("this stack needs the feature `full`"),
    };
    meter_server(&nic, &setup.cores, &client_flags, || 0)
}

/// A server of `folder` and of synthetic bodies, and its settings with a self-signed certificate.
pub(super) fn http3(folder: &Path, transport: TransportConfig) -> Result<(Server, ServerConfig)> {
    let server = Server::new(Site::open(folder)?.synthetic(true), Limits::default());
    let config = server.quic_config(&Identity::self_signed(["localhost"])?, transport)?;
    Ok((server, config))
}

/// Serves on other threads, until the process ends.
fn serve(options: &Options, nic: &Interface, folder: &Path) -> Result<()> {
    let setup = &options.setup;
    let (server, config) = http3(folder, setup.transport())?;
    let spins = setup.spins_on_kernel();
    let worker = move |_, endpoint| {
        let server = server.clone();
        async move {
            if spins {
                tokio::spawn(keep_polling());
            }
            server.serve(endpoint).await;
        }
    };
    if setup.stack.is_ours() {
        Workers::bind(nic, options.listen)?
            .endpoint_config(setup.preset().endpoint_config()?)
            .spawn(config, worker)?;
    } else {
        // The baseline gets what a worker gets: one thread with a runtime of its own.
        let runtime = runtime()?;
        let endpoint = runtime
            .block_on(async { kernel::endpoint(options.listen, Some(config), setup.mtu) })?;
        thread::spawn(move || runtime.block_on(worker(0, endpoint)));
    }
    Ok(())
}
