//! The access log: a line for each response.

use std::{io, path::Path, time::SystemTime};

use anyhow::{Context, Result};
use clap::ValueEnum;
use http::header;
use qxdp_h3::Access;
use serde_json::json;

use crate::background::Records;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    Text,
    /// One object on each line, with the host, the user agent and the referrer too
    Json,
}

#[derive(Clone)]
pub(super) struct AccessLog {
    records: Records,
    format: Format,
}

impl AccessLog {
    pub(super) fn open(path: &Path, format: Format) -> Result<Self> {
        const NAME: &str = "the access log";
        let records = if path == Path::new("-") {
            Records::to_stream(NAME, io::stdout())
        } else {
            Records::to_path(NAME, "lines", path, false)
        };
        Ok(Self {
            records: records.with_context(|| format!("cannot open {NAME} {path:?}"))?,
            format,
        })
    }

    pub(super) fn records(&self) -> &Records {
        &self.records
    }

    pub(super) fn write(&self, access: &Access<'_>) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1e3;
        let line = match self.format {
            Format::Text => format!("{time:.3} {access}"),
            Format::Json => to_json(time, access),
        };
        self.records.push(&[line.as_bytes(), b"\n"]);
    }
}

fn to_json(time: f64, access: &Access<'_>) -> String {
    let request = access.request;
    let text =
        |name| request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let record = json!({
        "time": time,
        "client": access.peer.ip().to_canonical().to_string(),
        "client_port": access.peer.port(),
        "protocol": format!("{:?}", request.version()),
        "method": request.method().as_str(),
        "host": request.uri().authority().map(|host| host.as_str().into()).or_else(|| text(header::HOST)),
        "target": request.uri().path_and_query().map(|target| target.as_str()),
        "status": access.status.as_u16(),
        "bytes": access.bytes,
        "seconds": access.elapsed.as_micros() as f64 / 1e6,
        "complete": access.complete,
        "user_agent": text(header::USER_AGENT),
        "referrer": text(header::REFERER),
    });
    // JSON allows characters in a string that terminals act on, or that end a line for some readers.
    let mut line = String::new();
    for unit in record.to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => line.push(byte.into()),
            _ => line += &format!("\\u{unit:04x}"),
        }
    }
    line
}
