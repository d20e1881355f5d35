//! The TCP listeners, for HTTPS and for the redirect to it.

use std::net::SocketAddr;

use anyhow::Result;
use quinn_xdp::Handover;
use qxdp_h3::{Identities, Server};
use tokio::task::JoinSet;

use super::{Options, listener::Bound};

pub(super) struct Listeners {
    /// Each with the port that its `Alt-Svc` names.
    https: Vec<(Bound, u16)>,
    /// Each with the port that it redirects to.
    redirects: Vec<(Bound, u16)>,
}

impl Listeners {
    /// `quic` is the UDP addresses, as they were bound.
    pub(super) fn bind(
        options: &Options,
        quic: &[SocketAddr],
        mut handover: Option<&mut Handover>,
    ) -> Result<Self> {
        let addresses = match options.tcp {
            Some(Some(chosen)) => vec![chosen],
            Some(None) => quic.into(),
            None => Vec::new(),
        };
        let mut listen = |address, flag, all: &[SocketAddr], targets: &[SocketAddr]| {
            let port = options.alt_svc_port.unwrap_or_else(|| nearest_port(address, targets));
            anyhow::Ok((Bound::new(address, flag, all, handover.as_deref_mut())?, port))
        };
        let mut https = Vec::new();
        let mut targets = Vec::new();
        for &address in &addresses {
            let (listener, h3_port) = listen(address, "--tcp", &addresses, quic)?;
            targets.push(listener.local_addr()?);
            https.push((listener, h3_port));
        }
        if targets.is_empty() && !options.redirect.is_empty() {
            tracing::warn!(
                "browsers follow --redirect over TCP: add --tcp, unless another server has that port"
            );
            targets = quic.into();
        }
        let mut redirects = Vec::new();
        for &address in &options.redirect {
            redirects.push(listen(address, "--redirect", &options.redirect, &targets)?);
        }
        Ok(Self { https, redirects })
    }

    /// The tasks end once the server has stopped and drained.
    pub(super) fn serve(
        self,
        server: &Server,
        identities: &Identities,
    ) -> Result<JoinSet<Result<()>>> {
        let mut tasks = JoinSet::new();
        for (listener, h3_port) in self.https {
            tracing::info!("browsers can start at https://{}/ over TCP", listener.local_addr()?);
            let server = server.clone();
            let identities = identities.clone();
            let listener = listener.register()?;
            tasks.spawn(async move { Ok(server.serve_tcp(listener, &identities, h3_port).await?) });
        }
        for (listener, https_port) in self.redirects {
            tracing::info!(
                "redirecting http://{}/ to HTTPS on port {https_port}",
                listener.local_addr()?
            );
            let server = server.clone();
            let listener = listener.register()?;
            tasks.spawn(async move {
                server.serve_redirects(listener, https_port).await;
                Ok(())
            });
        }
        Ok(tasks)
    }
}

/// The port of the target that a client of `address` is likeliest to reach.
fn nearest_port(address: SocketAddr, targets: &[SocketAddr]) -> u16 {
    // The same address is best, then the same IP address, and then a wildcard.
    let distance = |target: &&SocketAddr| {
        (**target != address, target.ip() != address.ip(), !target.ip().is_unspecified())
    };
    targets.iter().min_by_key(distance).map_or(443, SocketAddr::port)
}
