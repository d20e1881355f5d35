//! A server that has started: its metrics, its signals and its end.

use std::{pin::pin, sync::Arc};

use anyhow::Result;
use quinn_xdp::{Datapath, Generation, Interface};
use qxdp_h3::{Identities, Server};
use tokio::task::{JoinSet, spawn_blocking};

use super::{
    access_log::AccessLog,
    listener::Bound,
    metrics::{self, Metrics, Requests},
    reload::Reloader,
    signals::{Request, Signals},
    upgrade,
    workers::Threads,
};
use crate::log;

/// What the main thread keeps while the workers serve.
pub(super) struct Running {
    /// Present with `--handover`. It alone says which phase of an upgrade the process is in.
    pub(super) generation: Option<Generation>,
    pub(super) reloader: Reloader,
    pub(super) server: Server,
    pub(super) identities: Identities,
    pub(super) access_log: Option<AccessLog>,
    pub(super) nic: Arc<Interface>,
}

impl Running {
    /// Starts the task that answers scrapes.
    pub(super) fn serve_metrics(
        &self,
        listener: Bound,
        requests: Requests,
        certificate_labels: Vec<String>,
    ) -> Result<()> {
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        let metrics = Metrics {
            nic: Interface::clone(&self.nic),
            server: self.server.clone(),
            identities: self.identities.clone(),
            certificate_labels,
            reload_failures: self.reloader.failures(),
            generation: self.generation.clone(),
        };
        let registry = Arc::new(metrics.registry(requests));
        tokio::spawn(metrics::serve(listener.register()?, registry, self.generation.clone()));
        Ok(())
    }

    /// Follows signals and upgrades, until the workers and the TCP listeners have ended.
    pub(super) async fn until_stopped(
        &self,
        mut signals: Signals,
        Threads { supervisor, handles }: Threads,
        tcp_tasks: JoinSet<Result<()>>,
    ) -> Result<()> {
        if let Some(generation) = self.generation.clone() {
            let server = self.server.clone();
            let supervisor = supervisor.clone();
            tokio::spawn(async move {
                upgrade::follow(generation, server).await;
                supervisor.stop();
            });
        }

        let mut ended = pin!(async {
            let supervisor = supervisor.clone();
            let workers_outcome = spawn_blocking(move || supervisor.join(handles)).await?;
            for tcp_outcome in tcp_tasks.join_all().await {
                tcp_outcome?;
            }
            workers_outcome
        });
        let mut is_stopping = false;
        let outcome = loop {
            let request = tokio::select! {
                outcome = &mut ended => break outcome,
                request = signals.next() => request,
            };
            match request {
                Request::Reload => self.reload(),
                Request::Stop if is_stopping => {
                    tracing::warn!("stopping at once");
                    log::exit(1);
                }
                Request::Stop => {
                    is_stopping = true;
                    tracing::info!("finishing the open requests; a second signal stops at once");
                    if let Some(generation) = &self.generation {
                        generation.stop();
                    }
                    supervisor.stop();
                }
            }
        };
        self.report();
        outcome
    }

    fn reload(&self) {
        if let Some(log) = &self.access_log {
            log.records().reopen();
        }
        self.reloader.reload();
    }

    fn report(&self) {
        // A process that has handed over is on the kernel's datapath by now, but still has a share.
        let stats = self.nic.stats();
        let share = stats.xdp_share();
        if self.nic.datapath() == Datapath::Kernel && share == 0.0 {
            tracing::info!("stopped");
        } else {
            let percent = |xdp: u64, kernel: u64| 100.0 * xdp as f64 / (xdp + kernel).max(1) as f64;
            let trains = match stats.train_share() {
                0.0 => String::new(),
                share => format!("; {:.2}% left in trains, which cost less", 100.0 * share),
            };
            tracing::info!(
                "stopped; {:.2}% of packets took AF_XDP: {:.2}% of those received, and {:.2}% of those sent{trains}",
                100.0 * share,
                percent(stats.rx_xdp_packets, stats.rx_kernel_packets),
                percent(stats.tx_xdp_packets, stats.tx_kernel_packets),
            );
        }
    }
}
