//! Keeps a bond up while its ports are attached and detached.
//!
//! Most drivers reset the link for a change of XDP program, and it can take seconds to return. So
//! the ports take turns: none is changed until the one before it is back in service.

use std::{
    collections::HashMap,
    thread,
    time::{Duration, Instant},
};

use crate::host::{Link, Netlink, carriers};

/// The longest wait for a port. Copper at 10 Gbit/s takes several seconds, and LACP a few more.
const RETURN_TIME: Duration = Duration::from_secs(15);
/// A port must stay up this long, since a driver can drop the carrier late, and a bond usually
/// looks at its ports only every 100 ms.
const STEADY_TIME: Duration = Duration::from_millis(250);
/// A port that is down this long after its turn is down for some other reason.
const MEMORY_TIME: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const ACTIVE_BACKUP: u8 = 1;

/// The ports that have had their turn and have not been seen to return, by index.
#[derive(Default)]
pub(super) struct PortResets(HashMap<u32, Turn>);

#[derive(Clone, Copy)]
struct Turn {
    began: Instant,
    /// The bond must use the port again, and not only see its carrier.
    must_rejoin: bool,
}

impl PortResets {
    /// Blocks until the NIC may be reset, and notes that it will be. Only a bond's port has to wait.
    pub(super) fn wait_for_turn(&mut self, netlink: &mut Netlink, index: u32) {
        self.0.retain(|_, turn| turn.began.elapsed() < MEMORY_TIME);
        let links = Link::all(netlink).unwrap_or_default();
        let Some((port, bond)) = port_and_bond(&links, index) else {
            return;
        };
        for other in &links {
            if other.controller == port.controller
                && other.index != index
                && let Some(turn) = self.0.remove(&other.index)
            {
                wait_for_return(netlink, other, turn);
            }
        }

        let began = Instant::now();
        if let Some(turn) = self.0.get_mut(&index) {
            turn.began = began;
        } else if port.running {
            // Under active-backup, a port that returns stands by for the one that took over.
            let must_rejoin = bond.bond_mode != Some(ACTIVE_BACKUP) && port.in_service;
            self.0.insert(index, Turn { began, must_rejoin });
        }
    }
}

/// Whether a bond sends by this NIC now. Such ports go last, so that a bond fails over only once.
pub(super) fn is_active_port(links: &[Link], index: u32) -> bool {
    port_and_bond(links, index).is_some_and(|(_, bond)| {
        carriers(links, bond).iter().any(|carrier| carrier.link.index == index && carrier.active)
    })
}

fn port_and_bond(links: &[Link], index: u32) -> Option<(&Link, &Link)> {
    let port = links.iter().find(|link| link.index == index)?;
    let bond = links.iter().find(|link| Some(link.index) == port.controller)?;
    bond.bond_mode.and(Some((port, bond)))
}

fn wait_for_return(netlink: &mut Netlink, port: &Link, turn: Turn) {
    let deadline = Instant::now() + RETURN_TIME;
    let mut last_down = Instant::now();
    while last_down.elapsed() < STEADY_TIME {
        let now = Link::named(netlink, &port.name);
        // A port that has been set down or has left the bond will not return.
        let Some(now) = now.filter(|now| now.up && now.controller == port.controller) else {
            return;
        };
        if !now.running || turn.must_rejoin && !now.in_service {
            last_down = Instant::now();
        }
        if Instant::now() > deadline {
            tracing::warn!(
                interface = port.name,
                "this port is not back in its bond {RETURN_TIME:?} after its reset, and the next \
                 port is reset all the same"
            );
            return;
        }
        thread::sleep(POLL_INTERVAL);
    }
}
