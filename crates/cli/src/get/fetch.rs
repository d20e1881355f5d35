//! One download: connecting, redirects, resuming, retrying and the body.
//!
//! A *fetch* makes attempts until one succeeds or `--retry` is used up. An *attempt* follows the
//! redirects to a response, decides where in the output that response belongs, and reads its body.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use http::{StatusCode, header};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use qxdp_h3::{Client, ClientError, Connection, Response};
use tokio::time::{sleep, timeout};

use super::{
    Exit, Target,
    headers::Headers,
    output::{Destination, Output},
    proxy,
    report::Report,
    resume::{Resumable, Source},
    retry::{self, Refusal},
};
use crate::failure;

const MAX_REDIRECTS: usize = 10;
/// How often a request that the server did not process is sent, without `--retry` or a pause.
const MAX_REJECTIONS: usize = 5;
/// How often in each `--timeout` a body is checked for progress.
const CHECKS_PER_TIMEOUT: u32 = 8;
const WAITING_FOR_BODY: &str = "waiting for the rest of the body";

/// A host and a port.
type Address = (String, u16);

/// A response that is to be saved.
struct Body {
    response: Response,
    /// Where its first new byte belongs in the output.
    offset: u64,
    /// The length of the whole output, if that is known.
    total_len: Option<u64>,
    /// New bytes that have been read from the response already.
    start: Vec<u8>,
}

pub(super) struct Fetcher {
    client: Client,
    /// The open connections, newest first.
    connections: Vec<(Address, Connection)>,
    headers: Headers,
    retries: u32,
    /// The longest time without data.
    timeout: Duration,
    show_progress: bool,
    /// When the current fetch began, moved on by the time spent connecting.
    started: Instant,
    report: Report,
}

impl Fetcher {
    pub(super) fn new(client: Client, timeout: Duration, show_progress: bool) -> Self {
        Self {
            client,
            connections: Vec::new(),
            headers: Headers::default(),
            retries: 0,
            timeout,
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

    /// Downloads `target`. With `resume`, it goes on from what an earlier run has left.
    pub(super) async fn fetch(
        &mut self,
        target: &Target,
        destination: &Destination,
        resume: bool,
    ) -> Result<()> {
        let mut output = destination.open().context(Exit::Write)?;
        let mut earlier = if resume { output.resumable(&target.url) } else { None };
        if resume && earlier.is_none() {
            tracing::info!(
                "there is nothing that can be resumed safely, so starting from the beginning"
            );
        }
        self.started = Instant::now();
        let mut retries = self.retries;
        let mut fruitless_tries = 0;
        loop {
            let bytes_before = self.report.bytes;
            let outcome = self.attempt(target, &mut output, earlier.take()).await;
            let elapsed = self.started.elapsed();
            // A writer that fails also makes the attempt fail, and only the writer knows the cause.
            output.flush().await.context(Exit::Write)?;
            let Err(error) = outcome else {
                self.report.runs.push(elapsed);
                return output.complete().await.context(Exit::Write);
            };

            if self.report.bytes > bytes_before {
                fruitless_tries = 0;
            }
            // Without --continue, only what this run has written may be resumed.
            if resume || output.has_begun() {
                earlier = output.resumable(&target.url);
            }
            if retries == 0 || earlier.is_none() && !output.can_start_over() {
                return Err(error);
            }
            let Some(pause) = retry::pause(&error, fruitless_tries) else {
                return Err(error);
            };
            retries -= 1;
            fruitless_tries += 1;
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
        earlier: Option<Resumable>,
    ) -> Result<()> {
        let body = self.request_body(target, earlier).await?;
        if body.offset == 0 && !output.can_start_over() {
            let problem = "the server no longer has the rest of what was written, and only a file \
                           can start over: give -o one";
            return Err(anyhow!(problem).context(Exit::ShortBody));
        }
        if !output.has_begun() {
            self.report.first_bytes.push(self.started.elapsed());
        }
        // A range that the user asked for is not the whole file, so it cannot be resumed.
        let source =
            if self.headers.has_range() { None } else { Source::of(&target.url, &body.response) };
        output.begin(body.offset, source).context(Exit::Write)?;
        self.receive(body, output).await
    }

    /// Gets a response with a body to save.
    async fn request_body(
        &mut self,
        target: &Target,
        mut earlier: Option<Resumable>,
    ) -> Result<Body> {
        loop {
            let (mut response, location) = self.follow(target, earlier.as_ref()).await?;
            let status = response.status();
            let is_part = status == StatusCode::PARTIAL_CONTENT;
            if let Some(resumable) = &earlier {
                if resumable.is_continued_by(&response)
                    && let Some(start) = self.skip_overlap(&mut response, resumable).await?
                {
                    let total_len = Some(resumable.source.length);
                    return Ok(Body { response, offset: resumable.offset, total_len, start });
                }
                if is_part || status == StatusCode::RANGE_NOT_SATISFIABLE {
                    // The range is of no use, so the next request asks for the whole file.
                    tracing::info!("the server's range does not fit the part, so starting over");
                    earlier = None;
                    continue;
                }
            }
            if !status.is_success() || is_part && !self.headers.has_range() {
                return Err(anyhow!(Refusal::new(&response, location.url)).context(Exit::Http));
            }
            if earlier.is_some() {
                tracing::info!(
                    "the file has changed or the server cannot resume, so starting over"
                );
            }
            let total_len = response.content_length();
            return Ok(Body { response, offset: 0, total_len, start: Vec::new() });
        }
    }

    /// Reads the overlap, and returns the new bytes that came with it. `None` if it is not the part's.
    async fn skip_overlap(
        &self,
        response: &mut Response,
        earlier: &Resumable,
    ) -> Result<Option<Vec<u8>>> {
        let mut received = Vec::new();
        while received.len() < earlier.overlap.len() {
            let Ok(chunk) = timeout(self.timeout, response.chunk()).await else {
                return Err(ClientError::TimedOut(WAITING_FOR_BODY.into()).into());
            };
            let Some(chunk) = chunk? else { break };
            received.extend_from_slice(&chunk);
        }
        Ok(received.strip_prefix(&earlier.overlap[..]).map(Vec::from))
    }

    /// Follows redirects, and returns the last response with the place that gave it.
    async fn follow(
        &mut self,
        first: &Target,
        earlier: Option<&Resumable>,
    ) -> Result<(Response, Target)> {
        let mut target = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let is_first_origin = target.url.origin() == first.url.origin();
            let mut request = self.headers.request(&target.url, is_first_origin)?;
            if let Some(earlier) = earlier {
                earlier.ask_for_rest(request.headers_mut())?;
            }
            let response = self.send(&target, request).await?;
            let Some(location) = redirect_location(&response) else {
                return Ok((response, target));
            };
            target = target
                .join(&location)
                .with_context(|| format!("cannot follow the redirect to {location:?}"))?;
        }
        Err(anyhow!("gave up after {MAX_REDIRECTS}, at {}", target.url).context(Exit::Redirects))
    }

    /// Sends a request, and sends it again if the server rejected it or had just closed an old
    /// connection.
    async fn send(&mut self, target: &Target, request: http::Request<()>) -> Result<Response> {
        let address = target.address();
        for _ in 0..MAX_REJECTIONS {
            let reused = self.open_connection(&address);
            let is_reused = reused.is_some();
            let mut connection = match reused {
                Some(connection) => connection,
                None => {
                    proxy::ensure_direct(&target.url)?;
                    self.connect(&address).await?
                }
            };
            let Ok(outcome) = timeout(self.timeout, connection.send(request.clone())).await else {
                return Err(ClientError::TimedOut("waiting for the response".into()).into());
            };
            match outcome {
                Err(ClientError::Rejected) => {}
                Err(_) if is_reused && connection.quic().close_reason().is_some() => {}
                outcome => return Ok(outcome?),
            }
            self.connections.retain(|(other, _)| *other != address);
        }
        Err(ClientError::Rejected.into())
    }

    fn open_connection(&mut self, address: &Address) -> Option<Connection> {
        self.connections.retain(|(_, connection)| connection.is_open());
        let (_, connection) = self.connections.iter().find(|(other, _)| other == address)?;
        Some(connection.clone())
    }

    async fn connect(&mut self, address: &Address) -> Result<Connection> {
        let (host, port) = address;
        let began = Instant::now();
        let connection = self.client.connect(host, *port).await?;
        let elapsed = began.elapsed();
        self.report.connects.push(elapsed);
        self.started += elapsed;
        // Enough connections are kept for --repeat to reuse a whole chain of redirects.
        self.connections.truncate(MAX_REDIRECTS);
        self.connections.insert(0, (address.clone(), connection.clone()));
        Ok(connection)
    }

    async fn receive(&mut self, body: Body, output: &mut Output) -> Result<()> {
        let Body { mut response, offset, total_len, start } = body;
        self.report.bytes += start.len() as u64;
        output.write(&start).await.context(Exit::Write)?;
        let position = offset + start.len() as u64;
        let progress = self.show_progress.then(|| progress_bar(position, total_len));
        let progress = progress.filter(|progress| !progress.is_hidden());
        // One timer that fires a few times in each time-out costs less than a timer for each chunk.
        let check_period = self.timeout / CHECKS_PER_TIMEOUT;
        let mut check = pin!(sleep(check_period));
        let mut quiet_checks = 0;
        loop {
            let chunk = tokio::select! {
                biased;
                chunk = response.chunk() => chunk?,
                () = &mut check => {
                    quiet_checks += 1;
                    if quiet_checks > CHECKS_PER_TIMEOUT {
                        return Err(ClientError::TimedOut(WAITING_FOR_BODY.into()).into());
                    }
                    check.set(sleep(check_period));
                    continue;
                }
            };
            let Some(chunk) = chunk else {
                return Ok(());
            };
            quiet_checks = 0;
            self.report.bytes += chunk.len() as u64;
            if let Some(progress) = &progress {
                progress.inc(chunk.len() as u64);
            }
            output.write(&chunk).await.context(Exit::Write)?;
        }
    }
}

fn redirect_location(response: &Response) -> Option<String> {
    if !matches!(response.status().as_u16(), 301..=303 | 307 | 308) {
        return None;
    }
    let location = response.headers().get(header::LOCATION)?;
    Some(String::from_utf8_lossy(location.as_bytes()).into())
}

/// A bar that is hidden unless standard error is a terminal.
fn progress_bar(position: u64, total_len: Option<u64>) -> ProgressBar {
    let (bar, template) = match total_len {
        Some(len) => {
            (ProgressBar::new(len), "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
        }
        None => (ProgressBar::no_length(), "{bytes} {bytes_per_sec}"),
    };
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = bar.with_style(style).with_finish(ProgressFinish::Abandon);
    // What an earlier run fetched must not count towards the rate.
    bar.set_position(position);
    bar.reset_eta();
    bar
}
