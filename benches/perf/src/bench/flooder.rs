//! A flood from a second address of a lab's client, on the client's core.

use std::net::SocketAddr;

use anyhow::Result;

use super::options::Options;
use crate::testbed::{Role, Testbed};

pub(super) const ADDRESS: &str = "192.0.2.66";

/// It starts on its first line of input.
pub(super) fn prepare(
    options: &Options,
    testbed: &Testbed<'_>,
    target: SocketAddr,
    milliseconds: u64,
) -> Result<Role> {
    let (client, rate, core) = (&testbed.lab()?.client, options.flood_rate, testbed.cores[1]);
    client.configure("eth0", &[&format!("{ADDRESS}/24")])?;
    let line = format!(
        "flood --target {target} --source {ADDRESS} --rate {rate} --milliseconds {milliseconds} \
         --cores {core}"
    );
    Ok(Role::start(client.command(std::env::current_exe()?).args(line.split(' ')))?.0)
}
