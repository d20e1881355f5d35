//! The flags and the key file that make connection IDs for a QUIC-LB load balancer.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use quinn_xdp::ConnectionIds;

use super::input_file::{can_be_read_again, read_small};
use crate::units;

#[derive(Args, Clone)]
#[command(next_help_heading = "QUIC-LB load balancer")]
pub(super) struct BalancerFlags {
    /// This host's server ID, in hex
    #[arg(long, value_name = "HEX", requires = "lb_key_file")]
    lb_host_id: Option<String>,
    /// A file with the balancer's key: 32 hex digits, after `N:` to set its configuration ID too.
    /// SIGHUP reads it again. Without it, the key is random
    #[arg(long, value_name = "FILE", requires = "lb_host_id")]
    lb_key_file: Option<PathBuf>,
    /// The balancer's configuration ID, 0 to 6
    #[arg(long, value_name = "N", default_value_t = 0)]
    lb_config_id: u8,
    /// Bytes in the nonce
    #[arg(long, value_name = "N", default_value_t = 6)]
    lb_nonce_len: usize,
    /// How often a connection replaces its IDs, and so how soon it follows a new --lb-key-file
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = units::seconds)]
    lb_id_lifetime: Duration,
}

impl BalancerFlags {
    pub(super) fn source(&self) -> Balancer {
        Balancer { flags: self.clone(), in_use: None }
    }
}

pub(super) struct Balancer {
    flags: BalancerFlags,
    /// The key that was last read from the file.
    in_use: Option<Key>,
}

#[derive(Clone, Copy, PartialEq)]
struct Key {
    config_id: u8,
    bytes: [u8; 16],
}

impl Balancer {
    /// The IDs to start with. A host without a balancer makes them under `own_key`.
    pub(super) fn first_ids(&mut self, own_key: [u8; 16]) -> Result<ConnectionIds> {
        match self.read()? {
            Some(ids) => Ok(ids),
            None => self.ids(&[0, 0], Key { config_id: self.flags.lb_config_id, bytes: own_key }),
        }
    }

    /// `None` unless the file holds another key than before.
    pub(super) fn changed_ids(&mut self) -> Result<Option<ConnectionIds>> {
        if self.file().is_some_and(can_be_read_again) { self.read() } else { Ok(None) }
    }

    pub(super) fn file(&self) -> Option<&Path> {
        self.flags.lb_key_file.as_deref()
    }

    /// `None` without a balancer, since the key then never changes.
    pub(super) fn id_lifetime(&self) -> Option<Duration> {
        self.file().map(|_| self.flags.lb_id_lifetime)
    }

    fn read(&mut self) -> Result<Option<ConnectionIds>> {
        let Some((host_id, path)) = self.flags.lb_host_id.as_ref().zip(self.file()) else {
            return Ok(None);
        };
        let host_id = units::hex(host_id)
            .context("--lb-host-id is not hex: write whole bytes, such as 002a")?;
        let text =
            read_small(path).with_context(|| format!("cannot read the key file {path:?}"))?;
        let key = self.parse_key(&text).with_context(|| {
            format!("{path:?} must hold 32 hex digits: make it with `openssl rand -hex 16`")
        })?;
        let ids = self.ids(&host_id, key)?;
        if self.in_use == Some(key) {
            return Ok(None);
        }
        if self.in_use.is_some_and(|old| old.config_id == key.config_id) {
            let same = key.config_id;
            let next = (same + 1) % 7;
            tracing::warn!(
                "the new key has configuration ID {same} like the old one, so a balancer cannot \
                 route both: write another before the key in {path:?}, such as `{next}:`"
            );
        }
        self.in_use = Some(key);
        Ok(Some(ids))
    }

    fn parse_key(&self, text: &str) -> Option<Key> {
        let (config_id, hex) = match text.split_once(':') {
            Some((config_id, hex)) => (config_id.trim().parse().ok()?, hex),
            None => (self.flags.lb_config_id, text),
        };
        Some(Key { config_id, bytes: units::hex(hex.trim())?.try_into().ok()? })
    }

    fn ids(&self, host_id: &[u8], key: Key) -> Result<ConnectionIds> {
        let ids = ConnectionIds::new(host_id, key.bytes)?;
        Ok(ids.config_id(key.config_id)?.nonce_len(self.flags.lb_nonce_len)?)
    }
}
