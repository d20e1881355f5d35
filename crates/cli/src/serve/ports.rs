//! Opening the interface and binding the ports, so that a port in use never costs an attachment.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use quinn_xdp::{Builder, Handover, Interface, Rules, Workers, XdpMode};

use super::{listeners::Listeners, options::Options};
use crate::background::FlushOnDrop;

pub(super) struct Ports {
    pub(super) nic: Interface,
    pub(super) capture: Option<FlushOnDrop>,
    pub(super) workers: Workers,
    pub(super) listeners: Listeners,
}

impl Ports {
    pub(super) fn open(
        options: &Options,
        rules: Option<Rules>,
        handover: Option<&mut Handover>,
    ) -> Result<Self> {
        let standby = handover.is_some();
        let open = || {
            options.datapath.open(|builder| {
                let builder = builder.workers(options.workers).standby(standby);
                let builder = rules.into_iter().fold(builder, Builder::rules);
                options.max_rate.into_iter().fold(builder, Builder::max_rate)
            })
        };
        if let Some(handover) = handover {
            // In standby, nothing is attached until the process takes over.
            let (nic, capture) = open()?;
            let workers = handover.workers(&nic, &options.listen)?;
            let listeners = Listeners::bind(options, &workers.local_addrs()?, Some(handover))?;
            return Ok(Self { nic, capture, workers, listeners });
        }
        let reservation = reserve(&options.listen)?;
        let addresses = reservation.local_addrs()?;
        let listeners = Listeners::bind(options, &addresses, None)?;
        let (nic, capture) = open()?;
        drop(reservation);
        let workers = Workers::bind_all(&nic, &addresses)?;
        Ok(Self { nic, capture, workers, listeners })
    }
}

/// Binds the UDP ports as the workers will, on an interface that attaches nothing.
fn reserve(addresses: &[SocketAddr]) -> Result<Workers> {
    let detached = Interface::builder("").mode(XdpMode::Off).open();
    Ok(Workers::bind_all(&detached.context("cannot try the UDP ports")?, addresses)?)
}
