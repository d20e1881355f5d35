//! Serves synthetic bodies from memory.

use std::{net::SocketAddr, thread};

use anyhow::{Result, ensure};
use clap::Args;
use quinn_xdp::{Builder, Workers};
use qxdp_h3::{Identity, Limits, Server, Site};

use super::{
    kernel, noq,
    runner::meter_for_runner,
    setup::{Setup, Stack, keep_polling, pin},
    stock,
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
    #[command(flatten)]
    setup: Setup,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let Options { listen, workers, setup, .. } = options;
    pin(&setup.cores)?;
    ensure!(
        setup.stack.is_ours() || (*workers == 1 && options.max_rate.is_none()),
        "--workers and --max-rate need --stack xdp or --stack fallback"
    );
    let builder =
        options.max_rate.into_iter().fold(setup.builder()?.workers(*workers), Builder::max_rate);
    let (nic, folder) = (builder.open()?, tempfile::tempdir()?);

    if let Some(mib) = options.file_mib {
        qxdp_lab::write_random_file(&folder.path().join("file"), u64::from(mib) << 20)?;
    }

    let (_runtime, client_flags) = match setup.stack {
        // The client runs the server, and this role only meters its core.
        Stack::Memory => {
            (None, setup.cores.iter().take(1).map(|core| format!("--server-core={core}")).collect())
        }
        Stack::Stock => stock::serve(*listen).map(|(runtime, certificate)| {
            (Some(runtime), format!("--certificate={certificate}"))
        })?,
        stack @ (Stack::Noq | Stack::NoqKernel) => {
            (None, format!("--certificate={}", noq::serve(stack, &nic, *listen)?))
        }
        _ => {
            let server = Server::new(Site::open(&folder)?.synthetic(true), Limits::default());
            let identity = Identity::self_signed(["localhost"])?;
            let (config, spin) =
                (server.quic_config(&identity, setup.transport())?, setup.spins_on_kernel());
            let serve = move |_, endpoint| {
                let server = server.clone();
                async move {
                    _ = spin.then(|| tokio::spawn(keep_polling()));
                    server.serve(endpoint).await;
                }
            };
            if setup.stack.is_ours() {
                Workers::bind(&nic, *listen)?
                    .endpoint_config(setup.preset().endpoint_config()?)
                    .spawn(config, serve)?;
            } else {
                // Like a worker: one thread with a current-thread runtime.
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                let endpoint = runtime
                    .block_on(async { kernel::endpoint(*listen, Some(config), setup.mtu) })?;
                thread::spawn(move || runtime.block_on(serve(0, endpoint)));
            }
            (None, String::new())
        }
    };
    meter_for_runner(&nic, setup, &client_flags, || 0)
}
