//! A congestion controller that ignores the path, so that a test knows how much can be in flight.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use quinn::{
    TransportConfig,
    congestion::{Controller, ControllerFactory},
};
use quinn_proto::RttEstimator;

/// A window that goes round a list of sizes, and keeps each for two windows of data.
#[derive(Clone)]
pub(crate) struct ScriptedWindow {
    sizes: Vec<u64>,
    acknowledged_at_size: u64,
    /// The bytes that were acknowledged while quinn had room to send, and nothing to send.
    pub(crate) app_limited_bytes: Arc<AtomicU64>,
}

impl ScriptedWindow {
    pub(crate) fn new(sizes: &[u64]) -> Self {
        Self { sizes: sizes.into(), acknowledged_at_size: 0, app_limited_bytes: Arc::default() }
    }

    pub(crate) fn transport(&self) -> TransportConfig {
        let mut transport = TransportConfig::default();
        transport.congestion_controller_factory(Arc::new(self.clone()));
        transport
    }
}

impl ControllerFactory for ScriptedWindow {
    fn build(self: Arc<Self>, _: Instant, _: u16) -> Box<dyn Controller> {
        self.clone_box()
    }
}

impl Controller for ScriptedWindow {
    fn on_ack(&mut self, _: Instant, _: Instant, bytes: u64, app_limited: bool, _: &RttEstimator) {
        if app_limited {
            self.app_limited_bytes.fetch_add(bytes, Relaxed);
        }
        self.acknowledged_at_size += bytes;
        if self.acknowledged_at_size >= 2 * self.window() {
            self.acknowledged_at_size = 0;
            self.sizes.rotate_left(1);
        }
    }

    fn on_congestion_event(&mut self, _: Instant, _: Instant, _: bool, _: u64) {}

    fn on_mtu_update(&mut self, _: u16) {}

    fn window(&self) -> u64 {
        self.sizes[0]
    }

    fn initial_window(&self) -> u64 {
        self.window()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
