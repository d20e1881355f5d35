//! What an interface says of itself.

use qxdp_device::{Attached, Ethtool, NicSummary};

use super::state::{Backend, InterfaceState};
use crate::{
    modes::{Datapath, Device, Wait},
    stats::Stats,
};

impl InterfaceState {
    pub(crate) fn workers(&self) -> usize {
        self.parts().shards.all.len()
    }

    pub(crate) fn datapath(&self) -> Datapath {
        let carries_some = |attached: &&Attached| {
            !matches!(attached.kernel_reason(self.parts().shards.traffic()), Some((_, true)))
        };
        let attached = self.attached().filter(carries_some);
        let slowest = attached.and_then(|it| it.summaries().iter().map(|nic| nic.datapath).max());
        slowest.map_or(Datapath::Kernel, Datapath::from_device)
    }

    pub(crate) fn devices(&self) -> Vec<Device> {
        let device = |NicSummary { name, datapath, queues, checksum_offload }| Device {
            name,
            datapath: Datapath::from_device(datapath),
            queues,
            checksum_offload,
        };
        self.attached().into_iter().flat_map(|it| it.summaries()).map(device).collect()
    }

    pub(crate) fn kernel_reason(&self) -> Option<String> {
        let parts = self.parts();
        match &parts.backend {
            Backend::Xdp(device) => {
                device.attached().kernel_reason(parts.shards.traffic()).map(|(reason, _)| reason)
            }
            Backend::Kernel { reason, .. } => Some(reason.clone()),
        }
    }

    pub(crate) fn wait(&self) -> Wait {
        match self.attached().map(|attached| self.parts().waiting.in_effect(attached)) {
            None | Some(qxdp_engine::Wait::Block) => Wait::Block,
            Some(qxdp_engine::Wait::Adaptive) => Wait::Adaptive,
            Some(qxdp_engine::Wait::Spin) => Wait::Spin,
            Some(qxdp_engine::Wait::BusyPoll) => Wait::BusyPoll,
            Some(qxdp_engine::Wait::IrqSuspend) => Wait::IrqSuspend,
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        let (parts, mut stats) = (self.parts(), Stats::default());
        for shard in &parts.shards.all {
            shard.refusals.expire(parts.shards.now());
            stats.add_counters(&shard.counters);
        }
        for count in parts.shards.count_frames() {
            stats.frames += count.total as u64;
            stats.frames_sending += count.sending as u64;
            stats.frames_lost += count.lost as u64;
        }
        match &parts.backend {
            Backend::Xdp(device) => stats.add_device(&device.attached().stats()),
            Backend::Kernel { devices, .. } => {
                let running = |device: &Ethtool| device.is_running().unwrap_or(false);
                stats.link_up = (devices.is_empty() || devices.iter().any(running)).into();
            }
        }
        stats
    }
}
