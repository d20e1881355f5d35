//! The counters over HTTP, for Prometheus.

use std::{convert::Infallible, fmt, time::Duration};

use http::{Request, Response, StatusCode, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text},
    metrics::MetricType,
    registry::Registry,
};
use quinn_xdp::Interface;
use tokio::{
    net::TcpListener,
    task::JoinSet,
    time::{sleep, timeout},
};

const MAX_SCRAPERS: usize = 16;
const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) async fn serve(listener: TcpListener, nic: Interface) {
    let mut scrapers = JoinSet::new();
    loop {
        while scrapers.len() >= MAX_SCRAPERS {
            scrapers.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let nic = nic.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(&request, &nic)))
        });
        let mut builder = http1::Builder::new();
        let connection = builder.keep_alive(false).serve_connection(TokioIo::new(stream), service);
        scrapers.spawn(timeout(Duration::from_secs(5), connection));
    }
}

fn respond<B>(request: &Request<B>, nic: &Interface) -> Response<String> {
    let mut response = Response::new(String::new());
    if !["/", "/metrics"].contains(&request.uri().path()) {
        *response.status_mut() = StatusCode::NOT_FOUND;
        return response;
    }
    let mut registry = Registry::with_prefix("qxdp");
    registry.register_collector(Box::new(Counters(nic.clone())));
    _ = text::encode(response.body_mut(), &registry);
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, header::HeaderValue::from_static(CONTENT_TYPE));
    response
}

#[derive(Debug)]
struct Counters(Interface);

impl Collector for Counters {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let labels =
            [("datapath", self.0.datapath().to_string()), ("wait", self.0.wait().to_string())];
        let mut modes =
            encoder.encode_descriptor("modes", "The modes in effect.", None, MetricType::Gauge)?;
        modes.encode_family(&labels)?.encode_gauge(&1i64)?;
        for metric in self.0.stats().metrics() {
            let kind = if metric.is_gauge { MetricType::Gauge } else { MetricType::Counter };
            let mut encoder = encoder.encode_descriptor(metric.name, metric.help, None, kind)?;
            match metric.is_gauge {
                true => encoder.encode_gauge(&(metric.value as i64))?,
                false => encoder
                    .encode_counter::<prometheus_client::encoding::NoLabelSet, _, u64>(
                        &metric.value,
                        None,
                    )?,
            }
        }
        Ok(())
    }
}
