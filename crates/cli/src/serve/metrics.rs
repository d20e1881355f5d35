//! The counters over HTTP, for Prometheus.

use std::{
    convert::Infallible,
    fmt,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, UNIX_EPOCH},
};

use http::{Request, Response, StatusCode, Version, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeLabelSet, NoLabelSet, text},
    metrics::{MetricType, counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};
use quinn_xdp::{Generation, Interface, Phase};
use qxdp_h3::{Access, ConnectionStats, Identities, Listener, Server};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::upgrade::until_phase;

/// The upper bounds of the durations' buckets, in seconds.
const DURATION_BUCKETS_SECONDS: [f64; 12] =
    [0.001, 0.004, 0.016, 0.064, 0.25, 1.0, 4.0, 15.0, 60.0, 240.0, 900.0, 3600.0];
const MAX_SCRAPERS: usize = 16;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(5);
const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Answers scrapes. While the process is retired, the listener is left to a newer one.
pub(super) async fn serve(
    mut listener: impl Listener,
    registry: Arc<Registry>,
    mut generation: Option<Generation>,
) {
    let mut scrapers = JoinSet::new();
    loop {
        while scrapers.len() >= MAX_SCRAPERS {
            scrapers.join_next().await;
        }
        let accepted = tokio::select! {
            biased;
            () = until_phase(&mut generation, Phase::Retired) => {
                until_phase(&mut generation, Phase::Serving).await;
                continue;
            }
            accepted = poll_fn(|cx| listener.poll_accept(cx)) => accepted,
        };
        let Ok((stream, _)) = accepted else {
            // The process is most likely out of descriptors, and retrying at once would spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let registry = registry.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(&request, &registry)))
        });
        let mut builder = http1::Builder::new();
        let connection = builder.keep_alive(false).serve_connection(TokioIo::new(stream), service);
        scrapers.spawn(timeout(SCRAPE_TIMEOUT, connection));
    }
}

fn respond<B>(request: &Request<B>, registry: &Registry) -> Response<String> {
    let mut response = Response::new(String::new());
    if !["/", "/metrics"].contains(&request.uri().path()) {
        *response.status_mut() = StatusCode::NOT_FOUND;
        return response;
    }
    _ = text::encode(response.body_mut(), registry);
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, header::HeaderValue::from_static(CONTENT_TYPE));
    response
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct ByProtocol {
    protocol: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct ByStatus {
    protocol: &'static str,
    status: u16,
}

/// The metrics of responses that have ended. No label holds a client's text.
#[derive(Clone)]
pub(super) struct Requests {
    count: Family<ByStatus, Counter>,
    cut: Family<ByProtocol, Counter>,
    bytes: Family<ByProtocol, Counter>,
    durations: Family<ByProtocol, Histogram>,
}

impl Default for Requests {
    fn default() -> Self {
        let durations =
            Family::<_, _>::new_with_constructor(|| Histogram::new(DURATION_BUCKETS_SECONDS));
        Self {
            count: Family::default(),
            cut: Family::default(),
            bytes: Family::default(),
            durations,
        }
    }
}

impl Requests {
    pub(super) fn count(&self, access: &Access<'_>) {
        let protocol = match access.request.version() {
            Version::HTTP_3 => "h3",
            Version::HTTP_2 => "h2",
            _ => "http/1.1",
        };
        self.count.get_or_create(&ByStatus { protocol, status: access.status.as_u16() }).inc();
        let labels = ByProtocol { protocol };
        self.cut.get_or_create(&labels).inc_by((!access.complete).into());
        self.bytes.get_or_create(&labels).inc_by(access.bytes);
        self.durations.get_or_create(&labels).observe(access.elapsed.as_secs_f64());
    }
}

/// What is read at each scrape.
#[derive(Debug)]
pub(super) struct Metrics {
    pub(super) nic: Interface,
    pub(super) server: Server,
    pub(super) identities: Identities,
    /// A name for each identity.
    pub(super) certificate_labels: Vec<String>,
    pub(super) reload_failures: Arc<AtomicU64>,
    pub(super) generation: Option<Generation>,
}

impl Metrics {
    pub(super) fn registry(self, requests: Requests) -> Registry {
        let mut all = Registry::default();
        self.nic.register_metrics(&mut all);
        if let Some(generation) = &self.generation {
            generation.register_metrics(&mut all);
        }
        let registry = all.sub_registry_with_prefix("qxdp");
        registry.register("http_requests", "Responses that have ended", requests.count);
        registry.register(
            "http_responses_cut",
            "Responses that were not delivered whole",
            requests.cut,
        );
        registry.register(
            "http_response_bytes",
            "Bytes of bodies that were delivered",
            requests.bytes,
        );
        registry.register(
            "http_request_duration_seconds",
            "The time from a request to the end of its response",
            requests.durations,
        );
        registry.register_collector(Box::new(self));
        all
    }

    fn encode_connections(&self, page: &mut Page<'_>) -> fmt::Result {
        let stats = self.server.stats();
        let transports = [("quic", stats.quic), ("tcp", stats.tcp)];
        let by_transport = |value: fn(&ConnectionStats) -> u64| {
            transports.map(|(transport, stats)| ([("transport", transport)], value(&stats)))
        };
        let open = by_transport(|stats| stats.open as u64);
        page.family(Kind::Gauge, "connections", "Open connections.", open)?;
        let refused = by_transport(|stats| stats.refused);
        page.family(Kind::Counter, "connections_refused", "Connections over the limit.", refused)?;

        let mut handshakes = Vec::new();
        for (transport, stats) in transports {
            for (outcome, count) in [
                ("completed", stats.handshakes_completed),
                ("failed", stats.handshakes_failed),
                ("retried", stats.retries),
            ] {
                handshakes.push(([("transport", transport), ("outcome", outcome)], count));
            }
        }
        let help = "TLS handshakes, and clients asked to prove their address.";
        page.family(Kind::Counter, "handshakes", help, handshakes)?;

        let help = "Stalled connections that were closed to make room.";
        page.counter("connections_evicted", help, stats.evictions)?;
        let help = "The memory that responses hold.";
        page.gauge("response_memory_bytes", help, stats.response_memory)?;
        let help = "The descriptors that responses and TCP connections hold.";
        page.gauge("descriptors", help, stats.descriptors)?;
        let help = "The most descriptors that they may hold.";
        page.gauge("descriptor_limit", help, stats.descriptor_limit)
    }

    fn encode_certificates(&self, page: &mut Page<'_>) -> fmt::Result {
        let labels = &self.certificate_labels;
        let mut expiries = Vec::new();
        for (index, (label, identity)) in labels.iter().zip(self.identities.all()).enumerate() {
            // A file may be named twice, but a series may appear only once.
            if !labels[..index].contains(label)
                && let Some(expiry) = identity.expiry()
                && let Ok(since_epoch) = expiry.duration_since(UNIX_EPOCH)
            {
                expiries.push(([("file", label.as_str())], since_epoch.as_secs()));
            }
        }
        let help = "When each certificate in use expires.";
        page.family(Kind::Gauge, "certificate_expiry_timestamp_seconds", help, expiries)
    }
}

impl Collector for Metrics {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut page = Page { encoder };
        let modes =
            [("datapath", self.nic.datapath().to_string()), ("wait", self.nic.wait().to_string())];
        page.family(Kind::Gauge, "modes", "The modes in effect.", [(modes, 1)])?;
        self.encode_connections(&mut page)?;
        self.encode_certificates(&mut page)?;
        let help = "Files that could not be taken in place of older ones.";
        page.counter("reload_failures", help, self.reload_failures.load(Relaxed))
    }
}

/// The answer to one scrape, as it is being written.
struct Page<'a> {
    encoder: DescriptorEncoder<'a>,
}

enum Kind {
    Counter,
    Gauge,
}

impl Page<'_> {
    fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        let mut metric = self.encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
        metric.encode_counter::<NoLabelSet, _, u64>(&value, None)
    }

    fn gauge(&mut self, name: &str, help: &str, value: usize) -> fmt::Result {
        let mut metric = self.encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        metric.encode_gauge(&(value as i64))
    }

    /// Writes a metric that has a value for each set of labels.
    fn family<L: EncodeLabelSet>(
        &mut self,
        kind: Kind,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (L, u64)>,
    ) -> fmt::Result {
        let metric_type = match kind {
            Kind::Counter => MetricType::Counter,
            Kind::Gauge => MetricType::Gauge,
        };
        let mut metric = self.encoder.encode_descriptor(name, help, None, metric_type)?;
        for (labels, value) in values {
            let mut series = metric.encode_family(&labels)?;
            match kind {
                Kind::Counter => series.encode_counter::<NoLabelSet, _, u64>(&value, None)?,
                Kind::Gauge => series.encode_gauge(&(value as i64))?,
            }
        }
        Ok(())
    }
}
