//! Serves synthetic bodies from memory.

use std::net::SocketAddr;

use anyhow::Result;
use clap::Args;
use quinn_xdp::{Builder, Rules, Workers};
use qxdp_h3::{Identity, Limits, Server, Site};
use serde_json::json;

use super::{Setup, Stack, await_runner, keep_polling, pin, stock, usage::Meter};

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
    #[arg(long)]
    deny: Option<String>,
    #[command(flatten)]
    setup: Setup,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let Options { listen, workers, setup, .. } = options;
    pin(&setup.cores)?;
    let mut builder =
        options.max_rate.into_iter().fold(setup.builder().workers(*workers), Builder::max_rate);
    if let Some(prefix) = &options.deny {
        builder = builder.rules(Rules::new().deny(prefix)?.clone());
    }
    let (nic, empty) = (builder.open()?, tempfile::tempdir()?);

    let (_runtime, certificate) = match setup.stack {
        Stack::Stock => {
            stock::serve(*listen).map(|(runtime, certificate)| (Some(runtime), certificate))?
        }
        _ => {
            let server = Server::new(Site::open(&empty)?.synthetic(true), Limits::default());
            let identity = Identity::self_signed(["localhost"])?;
            let (config, spin) =
                (server.quic_config(&identity, setup.transport())?, setup.spins_on_kernel());
            Workers::bind(&nic, *listen)?.spawn(config, move |_, endpoint| {
                let server = server.clone();
                async move {
                    _ = spin.then(|| tokio::spawn(keep_polling()));
                    server.serve(endpoint).await;
                }
            })?;
            (None, String::new())
        }
    };
    println!("{}", json!({ "certificate": certificate }));

    await_runner();
    let meter = Meter::start(&nic, &setup.cores);
    await_runner();
    println!("{}", json!(meter.stop()));
    Ok(())
}
