//! Opening the interface and binding the ports, so that a port in use never costs an attachment.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use quinn_xdp::{Handover, Interface, Rules, Workers, XdpMode};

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
                let mut builder = builder.workers(options.workers).standby(standby);
                if let Some(rules) = rules {
                    builder = builder.rules(rules);
                }
                if let Some(rate) = options.max_rate {
                    builder = builder.max_rate(rate);
                }
                builder
            })
        };
        if let Some(handover) = handover {
            // In standby, nothing is attached until the process takes over.
            let (nic, capture) = open()?;
            let workers = handover.workers(&nic, &options.listen)?;
            let listeners = Listeners::bind(options, workers.local_addrs(), Some(handover))?;
            return Ok(Self { nic, capture, workers, listeners });
        }
        let reservation = reserve(&options.listen)?;
        let addresses = reservation.local_addrs().to_vec();
        let listeners = Listeners::bind(options, &addresses, None)?;
        let (nic, capture) = open()?;
        drop(reservation);
        let workers = bind_all(&nic, &addresses)?;
        Ok(Self { nic, capture, workers, listeners })
    }
}

/// Binds the UDP ports as the workers will, on an interface that attaches nothing.
fn reserve(addresses: &[SocketAddr]) -> Result<Workers> {
    let detached = Interface::builder("").mode(XdpMode::Off).open();
    bind_all(&detached.context("cannot try the UDP ports")?, addresses)
}

fn bind_all(nic: &Interface, addresses: &[SocketAddr]) -> Result<Workers> {
    let (&first, others) = addresses.split_first().context("there is no address to bind")?;
    Ok(others.iter().copied().try_fold(Workers::bind(nic, first)?, Workers::address)?)
}
