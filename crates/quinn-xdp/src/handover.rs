//! Upgrades with no outage: a new process takes over the ports and the queues of a running one.
//!
//! The crate's root has all of these items too.

pub use qxdp_quic::{Generation, HandoverStats, Phase, SharedListener};

/// Replaces a running server with no outage, or starts the first one.
///
/// [`qxdp_quic::Handover`] has the methods, and explains the steps.
///
/// ```no_run
/// # async fn run(config: quinn::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// # async fn serve(_: quinn::Endpoint) {}
/// let nic = quinn_xdp::Interface::builder("eth0").standby(true).open_async().await?;
/// let mut handover = quinn_xdp::Handover::connect_async("/run/example/handover").await?;
/// let endpoint = handover.endpoint(&nic, "[::]:4433".parse()?, Default::default(), config)?;
/// let generation = handover.take_over_async().await?;
/// tokio::spawn(serve(endpoint.clone()));
/// generation.until_finished(|| endpoint.wait_idle()).await;
/// # Ok(()) }
/// ```
pub type Handover = qxdp_quic::Handover<crate::Quinn>;
