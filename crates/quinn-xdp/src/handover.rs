//! Upgrades with no outage: a new process takes over the ports and the queues of a running one.
//!
//! The crate's root has all of these items too.

pub use qxdp_quic::{Generation, HandoverStats, Phase, SharedListener};

/// Replaces a running server with no outage, or starts the first one.
///
/// [`qxdp_quic::Handover`] has the methods, and explains the steps.
///
/// ```no_run
/// # fn run(config: quinn::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// # async fn serve(_: usize, _: quinn::Endpoint) {}
/// let nic = quinn_xdp::Interface::builder("eth0").standby(true).open()?;
/// let mut handover = quinn_xdp::Handover::connect("/run/example/handover")?;
/// let threads = handover.workers(&nic, &["[::]:4433".parse()?])?.spawn(config, serve)?;
/// let generation = handover.take_over()?;
/// // Exit once `generation.phase()` is `Retired`, and the endpoints have no connections.
/// # Ok(()) }
/// ```
pub type Handover = qxdp_quic::Handover<crate::Quinn>;
