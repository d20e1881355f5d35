//! Prepares a device for the wait mode `irq-suspend`.

use anyhow::{Context, Result};
use clap::Args;

/// Change the settings of a device's NAPI instances, as `ynl --do napi-set` does
#[derive(Args)]
pub(crate) struct Options {
    interface: String,
    defer_hard_irqs: u32,
    /// In nanoseconds
    gro_flush_timeout: u32,
    /// In nanoseconds
    irq_suspend_timeout: u32,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let settings =
        [options.defer_hard_irqs, options.gro_flush_timeout, options.irq_suspend_timeout];
    qxdp_lab::set_napi(&options.interface, settings)
        .context("cannot change the device's NAPI settings, which needs Linux 6.13 and root")
}
