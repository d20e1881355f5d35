//! One download: connecting, redirects, resuming and the body.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use http::{HeaderName, Request, StatusCode, header};
use indicatif::{ProgressBar, ProgressStyle};
use qxdp_h3::{Client, ClientError, Connection, Response};
use tokio::time::{sleep, timeout};
use url::{Origin, Url};

use super::{
    Exit, check_url,
    output::{Destination, Output},
    partial::{Resumable, Source},
    report::Report,
};

const MAX_REDIRECTS: usize = 10;
const AGENT: &str = concat!("qxdp/", env!("CARGO_PKG_VERSION"));

pub(super) struct Fetcher {
    client: Client,
    connections: Vec<(Origin, Connection)>,
    patience: Duration,
    show_progress: bool,
    /// When the current fetch began, moved on by the time spent connecting.
    started: Instant,
    report: Report,
}

impl Fetcher {
    pub(super) fn new(client: Client, patience: Duration, show_progress: bool) -> Self {
        Self {
            client,
            connections: Vec::new(),
            patience,
            show_progress,
            started: Instant::now(),
            report: Report::default(),
        }
    }

    pub(super) fn disconnect(&mut self) {
        self.connections.clear();
    }

    pub(super) fn into_report(self) -> Report {
        self.report
    }

    pub(super) async fn fetch(
        &mut self,
        url: &Url,
        destination: &Destination,
        resume: bool,
    ) -> Result<()> {
        let mut output = destination.open().context(Exit::Write)?;
        let mut earlier = output.resumable(url).filter(|_| resume);
        if resume && earlier.is_none() {
            tracing::info!(
                "there is nothing that can be resumed safely, so starting from the beginning"
            );
        }
        self.started = Instant::now();
        let (response, offset) = loop {
            let (response, location) = self.follow(url, earlier.as_ref()).await?;
            let status = response.status();
            match earlier.take() {
                Some(earlier) if continues(&response, &earlier) => {
                    break (response, earlier.offset);
                }
                // The range is of no use, so ask again for the whole.
                Some(_)
                    if [StatusCode::PARTIAL_CONTENT, StatusCode::RANGE_NOT_SATISFIABLE]
                        .contains(&status) => {}
                _ if !status.is_success() || status == StatusCode::PARTIAL_CONTENT => {
                    return Err(anyhow!("HTTP {status} for {location}").context(Exit::Http));
                }
                Some(_) => {
                    tracing::info!(
                        "the file has changed or the server cannot resume, so starting over"
                    );
                    break (response, 0);
                }
                None => break (response, 0),
            }
        };
        self.report.first_bytes.push(self.started.elapsed());
        output.begin(offset, || source(url, &response)).context(Exit::Write)?;
        let received = self.receive(response, offset, &mut output).await;
        let elapsed = self.started.elapsed();
        let closed = output.close(received.is_ok()).await.context(Exit::Write);
        // A writer that failed stops the body too, and knows why.
        closed.and(received)?;
        self.report.runs.push(elapsed);
        Ok(())
    }

    async fn follow(&mut self, url: &Url, earlier: Option<&Resumable>) -> Result<(Response, Url)> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::get(url.as_str()).header(header::USER_AGENT, AGENT);
            if let Some(Resumable { offset, source }) = earlier {
                request = request
                    .header(header::RANGE, format!("bytes={offset}-"))
                    .header(header::IF_RANGE, &source.validator);
            }
            let request = request
                .body(())
                .context("the URL cannot be sent: percent-encode its special characters")?;
            let patience = self.patience;
            let response = timeout(patience, self.connection(&url).await?.send(request)).await;
            let response = response
                .map_err(|_| ClientError::TimedOut("waiting for the response".into()))??;
            let redirects = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
            let Some(location) = response.headers().get(header::LOCATION).filter(|_| redirects)
            else {
                return Ok((response, url));
            };
            let location = String::from_utf8_lossy(location.as_bytes());
            let next = url.join(&location).map_err(Into::into).and_then(check_url);
            url = next.with_context(|| format!("cannot follow the redirect to {location:?}"))?;
        }
        Err(anyhow!("gave up after {MAX_REDIRECTS}, at {url}").context(Exit::Redirects))
    }

    async fn connection(&mut self, url: &Url) -> Result<&mut Connection> {
        let origin = url.origin();
        self.connections.retain(|(_, connection)| connection.quic().close_reason().is_none());
        let index = match self.connections.iter().position(|(open, _)| *open == origin) {
            Some(index) => index,
            None => {
                let (host, began) = (url.host_str().unwrap_or_default(), Instant::now());
                let connection = self.client.connect(host, url.port().unwrap_or(443)).await?;
                self.report.connects.push(began.elapsed());
                self.started += began.elapsed();
                self.connections.truncate(MAX_REDIRECTS);
                self.connections.insert(0, (origin, connection));
                0
            }
        };
        Ok(&mut self.connections[index].1)
    }

    async fn receive(
        &mut self,
        mut response: Response,
        offset: u64,
        output: &mut Output,
    ) -> Result<()> {
        let progress = self.show_progress.then(|| progress_bar(offset, response.content_length()));
        // One timer, looked at a few times in each period, costs less than one for every chunk.
        let mut check = pin!(sleep(self.patience / 8));
        let mut quiet_checks = 0;
        loop {
            let chunk = tokio::select! {
                biased;
                chunk = response.chunk() => chunk?,
                () = &mut check => {
                    quiet_checks += 1;
                    if quiet_checks > 8 {
                        return Err(ClientError::TimedOut("waiting for the rest of the body".into()).into());
                    }
                    check.set(sleep(self.patience / 8));
                    continue;
                }
            };
            let Some(chunk) = chunk else {
                return Ok(());
            };
            quiet_checks = 0;
            self.report.bytes += chunk.len() as u64;
            if let Some(progress) = progress.as_ref().filter(|progress| !progress.is_hidden()) {
                progress.inc(chunk.len() as u64);
            }
            output.write(&chunk).await.context(Exit::Write)?;
        }
    }
}

/// Whether `response` is the rest of the very file that was begun.
fn continues(response: &Response, earlier: &Resumable) -> bool {
    let Source { length, validator, .. } = &earlier.source;
    let range = format!("bytes {}-{}/{length}", earlier.offset, length - 1);
    // A server may honour Range and ignore If-Range, so the validator is compared here too.
    response.status() == StatusCode::PARTIAL_CONTENT
        && text(response, header::CONTENT_RANGE) == Some(&range)
        && response.content_length() == Some(length - earlier.offset)
        && [header::ETAG, header::LAST_MODIFIED]
            .into_iter()
            .any(|name| text(response, name) == Some(validator))
}

/// What identifies the file in `response`, if anything does.
fn source(url: &Url, response: &Response) -> Option<Source> {
    let validator = match text(response, header::ETAG) {
        Some(tag) => Some(tag).filter(|tag| tag.starts_with('"')),
        // A file could change again within the second that it was both modified and sent in.
        None => text(response, header::LAST_MODIFIED)
            .filter(|&date| text(response, header::DATE) != Some(date)),
    };
    Some(Source {
        url: url.to_string(),
        validator: validator?.into(),
        length: response.content_length()?,
    })
}

fn text(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// Draws only on a terminal.
fn progress_bar(offset: u64, len: Option<u64>) -> ProgressBar {
    let (bar, template) = match len {
        Some(len) => (
            ProgressBar::new(offset + len),
            "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        ),
        None => (ProgressBar::no_length(), "{bytes} {bytes_per_sec}"),
    };
    let bar = bar.with_style(
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
    );
    bar.set_position(offset);
    bar.reset_eta();
    bar.with_finish(indicatif::ProgressFinish::Abandon)
}
