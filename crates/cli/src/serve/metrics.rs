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
use quinn_xdp::{Generation, Interface};
use qxdp_h3::{Access, ConnectionStats, Identities, Listener, Server};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

/// The upper bounds of the durations' buckets, in seconds.
const DURATIONS: [f64; 12] =
    [0.001, 0.004, 0.016, 0.064, 0.25, 1.0, 4.0, 15.0, 60.0, 240.0, 900.0, 3600.0];
const MAX_SCRAPERS: usize = 16;
const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// While `retired`, it leaves the listener to a newer process.
pub(super) async fn serve(
    mut listener: impl Listener,
    registry: Arc<Registry>,
    mut retired: watch::Receiver<bool>,
) {
    let mut scrapers = JoinSet::new();
    loop {
        while scrapers.len() >= MAX_SCRAPERS {
            scrapers.join_next().await;
        }
        _ = retired.wait_for(|retired| !retired).await;
        let accepted = tokio::select! {
            biased;
            Ok(()) = retired.changed() => continue,
            accepted = poll_fn(|cx| listener.poll_accept(cx)) => accepted,
        };
        let Ok((stream, _)) = accepted else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let registry = registry.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(&request, &registry)))
        });
        let mut builder = http1::Builder::new();
        let connection = builder.keep_alive(false).serve_connection(TokioIo::new(stream), service);
        scrapers.spawn(timeout(Duration::from_secs(5), connection));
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
        let durations = Family::<_, _>::new_with_constructor(|| Histogram::new(DURATIONS));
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
    /// One for each identity.
    pub(super) labels: Vec<String>,
    pub(super) reload_failures: Arc<AtomicU64>,
    pub(super) generation: Option<Generation>,
}

impl Metrics {
    pub(super) fn registry(self, requests: Requests) -> Registry {
        let mut all = Registry::default();
        self.nic.register_metrics(&mut all);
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

    fn encode_handovers(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let Some(stats) = self.generation.as_ref().map(Generation::stats) else {
            return Ok(());
        };
        let metrics = [
            (
                "handover_generation",
                "The number in this process's connection IDs.",
                true,
                stats.generation.into(),
            ),
            (
                "handover_older_processes",
                "Older processes that still have connections.",
                true,
                stats.older_processes as u64,
            ),
            ("handover_forwarded", "Datagrams that were passed to them.", false, stats.forwarded),
            (
                "handover_dropped",
                "Datagrams for a process or worker with too many waiting.",
                false,
                stats.dropped,
            ),
            (
                "handover_failures",
                "New processes that were refused, failed or died.",
                false,
                stats.failures,
            ),
        ];
        metrics.into_iter().try_for_each(|(name, help, is_gauge, value)| {
            single(encoder, name, help, is_gauge, value)
        })
    }

    fn encode_connections(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let stats = self.server.stats();
        let transports = [("quic", stats.quic), ("tcp", stats.tcp)];
        let each = |value: fn(&ConnectionStats) -> u64| {
            transports.map(|(transport, stats)| ([("transport", transport)], value(&stats)))
        };
        family(encoder, "connections", "Open connections.", true, each(|stats| stats.open as u64))?;
        family(
            encoder,
            "connections_refused",
            "Connections over the limit.",
            false,
            each(|stats| stats.refused),
        )?;
        let handshakes = transports.into_iter().flat_map(|(transport, stats)| {
            let outcomes = [
                ("completed", stats.handshakes_completed),
                ("failed", stats.handshakes_failed),
                ("retried", stats.retries),
            ];
            outcomes
                .map(|(outcome, count)| ([("transport", transport), ("outcome", outcome)], count))
        });
        family(
            encoder,
            "handshakes",
            "TLS handshakes, and clients asked to prove their address.",
            false,
            handshakes,
        )?;
        for (name, help, is_gauge, value) in [
            (
                "connections_evicted",
                "Stalled connections that were closed to make room.",
                false,
                stats.evictions,
            ),
            (
                "response_memory_bytes",
                "The memory that responses hold.",
                true,
                stats.response_memory as u64,
            ),
            (
                "descriptors",
                "The descriptors that responses and TCP connections hold.",
                true,
                stats.descriptors as u64,
            ),
            (
                "descriptor_limit",
                "The most descriptors that they may hold.",
                true,
                stats.descriptor_limit as u64,
            ),
        ] {
            single(encoder, name, help, is_gauge, value)?;
        }
        Ok(())
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let modes =
            [("datapath", self.nic.datapath().to_string()), ("wait", self.nic.wait().to_string())];
        family(&mut encoder, "modes", "The modes in effect.", true, [(modes, 1)])?;
        self.encode_connections(&mut encoder)?;
        self.encode_handovers(&mut encoder)?;
        let expiries = self.labels.iter().zip(self.identities.all()).enumerate().filter_map(
            |(index, (label, identity))| {
                let seconds = identity.expiry()?.duration_since(UNIX_EPOCH).ok()?.as_secs();
                (!self.labels[..index].contains(label))
                    .then_some(([("file", label.as_str())], seconds))
            },
        );
        family(
            &mut encoder,
            "certificate_expiry_timestamp_seconds",
            "When each certificate in use expires.",
            true,
            expiries,
        )?;
        let failures = self.reload_failures.load(Relaxed);
        single(
            &mut encoder,
            "reload_failures",
            "Files that could not be taken in place of older ones.",
            false,
            failures,
        )
    }
}

fn single(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    is_gauge: bool,
    value: u64,
) -> fmt::Result {
    let kind = if is_gauge { MetricType::Gauge } else { MetricType::Counter };
    let mut encoder = encoder.encode_descriptor(name, help, None, kind)?;
    match is_gauge {
        true => encoder.encode_gauge(&(value as i64)),
        false => encoder.encode_counter::<NoLabelSet, _, u64>(&value, None),
    }
}

fn family<L: EncodeLabelSet>(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    is_gauge: bool,
    values: impl IntoIterator<Item = (L, u64)>,
) -> fmt::Result {
    let kind = if is_gauge { MetricType::Gauge } else { MetricType::Counter };
    let mut encoder = encoder.encode_descriptor(name, help, None, kind)?;
    values.into_iter().try_for_each(|(labels, value)| match is_gauge {
        true => encoder.encode_family(&labels)?.encode_gauge(&(value as i64)),
        false => encoder.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&value, None),
    })
}
