//! One download: connecting, redirects, resuming, retrying and the body.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use http::{HeaderName, StatusCode, header};
use indicatif::{ProgressBar, ProgressStyle};
use qxdp_h3::{Client, ClientError, Connection, Response};
use tokio::time::{sleep, timeout};
use url::Url;

use super::{
    Exit, Target,
    headers::Headers,
    output::{Destination, Output},
    partial::{Resumable, Source},
    report::Report,
    retry::{self, Refusal},
};
use crate::failure;

const MAX_REDIRECTS: usize = 10;
/// How often a request that the server did not process is sent again, at once.
const MAX_REJECTIONS: usize = 5;

pub(super) struct Fetcher {
    client: Client,
    /// By host and port.
    connections: Vec<((String, u16), Connection)>,
    headers: Headers,
    retries: u32,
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
            headers: Headers::default(),
            retries: 0,
            patience,
            show_progress,
            started: Instant::now(),
            report: Report::default(),
        }
    }

    pub(super) fn headers(self, headers: Headers) -> Self {
        Self { headers, ..self }
    }

    pub(super) fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    pub(super) fn disconnect(&mut self) {
        self.connections.clear();
    }

    pub(super) fn into_report(self) -> Report {
        self.report
    }

    pub(super) async fn fetch(
        &mut self,
        target: &Target,
        destination: &Destination,
        resume: bool,
    ) -> Result<()> {
        let mut output = destination.open().context(Exit::Write)?;
        let mut earlier = output.resumable(&target.url).filter(|_| resume);
        if resume && earlier.is_none() {
            tracing::info!(
                "there is nothing that can be resumed safely, so starting from the beginning"
            );
        }
        self.started = Instant::now();
        let (mut retries, mut fruitless) = (self.retries, 0);
        loop {
            let before = self.report.bytes;
            let outcome = self.attempt(target, &mut output, earlier.take()).await;
            let elapsed = self.started.elapsed();
            // A writer that failed stops the body too, and knows why.
            output.flush().await.context(Exit::Write)?;
            let Err(error) = outcome else {
                self.report.runs.push(elapsed);
                return output.complete().await.context(Exit::Write);
            };
            if self.report.bytes > before {
                fruitless = 0;
            }
            earlier = output.resumable(&target.url).filter(|_| resume || output.has_begun());
            let possible = retries > 0 && (earlier.is_some() || output.can_start_over());
            let Some(pause) = retry::pause(&error, fruitless).filter(|_| possible) else {
                return Err(error);
            };
            retries -= 1;
            fruitless += 1;
            tracing::warn!(
                "{}; trying again in {pause:?}, with {retries} more tries after that",
                failure::describe(&error)
            );
            self.disconnect();
            sleep(pause).await;
        }
    }

    async fn attempt(
        &mut self,
        target: &Target,
        output: &mut Output,
        mut earlier: Option<Resumable>,
    ) -> Result<()> {
        let wants_part = self.headers.has_range();
        let (response, offset) = loop {
            let (response, location) = self.follow(target, earlier.as_ref()).await?;
            let status = response.status();
            let is_part = status == StatusCode::PARTIAL_CONTENT;
            match earlier.take() {
                Some(earlier) if continues(&response, &earlier) => {
                    break (response, earlier.offset);
                }
                // The range is of no use, so ask again for the whole.
                Some(_) if is_part || status == StatusCode::RANGE_NOT_SATISFIABLE => {}
                _ if !status.is_success() || is_part && !wants_part => {
                    return Err(anyhow!(Refusal::new(&response, location.url)).context(Exit::Http));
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
        if offset == 0 && !output.can_start_over() {
            let problem = "the server no longer has the rest of what was written, and only a file can start over: give -o one";
            return Err(anyhow!(problem).context(Exit::ShortBody));
        }
        if !output.has_begun() {
            self.report.first_bytes.push(self.started.elapsed());
        }
        output
            .begin(offset, source(&target.url, &response).filter(|_| !wants_part))
            .context(Exit::Write)?;
        self.receive(response, offset, output).await
    }

    async fn follow(
        &mut self,
        first: &Target,
        earlier: Option<&Resumable>,
    ) -> Result<(Response, Target)> {
        let mut target = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request =
                self.headers.request(&target.url, target.url.origin() == first.url.origin())?;
            if let Some(Resumable { offset, source }) = earlier {
                request.headers_mut().insert(header::RANGE, format!("bytes={offset}-").try_into()?);
                request
                    .headers_mut()
                    .insert(header::IF_RANGE, source.validator.as_str().try_into()?);
            }
            let response = self.send(&target, request).await?;
            let redirects = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
            let Some(location) = response.headers().get(header::LOCATION).filter(|_| redirects)
            else {
                return Ok((response, target));
            };
            let location = String::from_utf8_lossy(location.as_bytes());
            target = target
                .join(&location)
                .with_context(|| format!("cannot follow the redirect to {location:?}"))?;
        }
        Err(anyhow!("gave up after {MAX_REDIRECTS}, at {}", target.url).context(Exit::Redirects))
    }

    /// Sends a request again if the server rejected it, or had just closed an old connection.
    async fn send(&mut self, target: &Target, request: http::Request<()>) -> Result<Response> {
        let (address, patience) = (target.address(), self.patience);
        for _ in 0..MAX_REJECTIONS {
            let connections = self.report.connects.len();
            let connection = self.connection(&address).await?;
            let sent = timeout(patience, connection.send(request.clone())).await;
            let closed = connection.quic().close_reason().is_some();
            match sent.map_err(|_| ClientError::TimedOut("waiting for the response".into()))? {
                Err(ClientError::Rejected) => {}
                Err(_) if closed && self.report.connects.len() == connections => {}
                outcome => return Ok(outcome?),
            }
            self.connections.retain(|(other, _)| *other != address);
        }
        Err(ClientError::Rejected.into())
    }

    async fn connection(&mut self, address: &(String, u16)) -> Result<&mut Connection> {
        self.connections.retain(|(_, connection)| connection.is_open());
        let index = match self.connections.iter().position(|(open, _)| open == address) {
            Some(index) => index,
            None => {
                let began = Instant::now();
                let connection = self.client.connect(&address.0, address.1).await?;
                self.report.connects.push(began.elapsed());
                self.started += began.elapsed();
                self.connections.truncate(MAX_REDIRECTS);
                self.connections.insert(0, (address.clone(), connection));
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
        // A file could change again within the second that it was both modified and sent in. And
        // Nix, OSTree and zip give every version of a file one date, in 1970 or 1980.
        None => text(response, header::LAST_MODIFIED)
            .filter(|&date| text(response, header::DATE) != Some(date))
            .filter(|date| !date.contains(" 1970 ") && !date.contains(" 1980 ")),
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
