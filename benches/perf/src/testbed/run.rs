//! One measurement, and the figures that follow from it.

use serde::Serialize;

use super::End;
use crate::role::{
    outcome::{Latency, Outcome},
    usage::Usage,
};

/// One measurement, as both ends saw it.
#[derive(Clone, Serialize)]
pub(crate) struct Run {
    pub(crate) server: Usage,
    pub(crate) client: Outcome,
    /// On `wire`, the share of a core that the server's NAPI threads took, and the client's.
    pub(crate) napi_shares: Option<[f64; 2]>,
}

impl Run {
    pub(crate) fn goodput_mbps(&self) -> f64 {
        self.client.goodput_mbps()
    }

    pub(crate) fn gib_per_second(&self) -> f64 {
        self.client.total_bytes() / f64::from(1 << 30) / self.client.usage.seconds
    }

    pub(crate) fn requests_per_second(&self) -> f64 {
        self.client.requests as f64 / self.client.usage.seconds
    }

    pub(crate) fn datagrams_per_second(&self) -> f64 {
        self.server.packets as f64 / self.server.seconds
    }

    /// The share of a core that the server's process and its NAPI threads took together.
    pub(crate) fn server_thread_share(&self) -> f64 {
        self.server.process_share() + self.napi_shares.unwrap_or_default()[End::Server as usize]
    }

    pub(crate) fn latency(&self) -> Latency {
        self.client.latency()
    }

    /// The index is 1 if all connections got the same, and 1/n if one got everything.
    pub(crate) fn jain_index(&self) -> f64 {
        let shares = &self.client.bytes;
        let squares: f64 = shares.iter().map(|&bytes| (bytes as f64).powi(2)).sum();
        self.client.total_bytes().powi(2) / (shares.len() as f64 * squares)
    }
}
