//! Which failures may pass, and how long to wait for that.

use std::time::Duration;

use http::{StatusCode, header};
use qxdp_h3::{ClientError, Response};
use url::Url;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The most that a server's `Retry-After` is believed.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);

/// A response that is not the file.
#[derive(Debug, thiserror::Error)]
#[error("HTTP {status} for {url}")]
pub(super) struct Refusal {
    status: StatusCode,
    url: Url,
    retry_after: Duration,
}

impl Refusal {
    pub(super) fn new(response: &Response, url: Url) -> Self {
        let value = response.headers().get(header::RETRY_AFTER);
        let seconds = value.and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0);
        Self { status: response.status(), url, retry_after: Duration::from_secs(seconds) }
    }
}

/// The pause before the next try, or `None` if that would fail in the same way.
///
/// `fruitless` counts the earlier tries in a row that brought no data.
pub(super) fn pause(error: &anyhow::Error, fruitless: u32) -> Option<Duration> {
    let backoff = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(fruitless)).min(LONGEST_PAUSE);
    if let Some(refusal) = error.downcast_ref::<Refusal>() {
        let may_pass = matches!(refusal.status.as_u16(), 408 | 429 | 500 | 502..=504);
        let asked_for = refusal.retry_after.min(LONGEST_RETRY_AFTER);
        return may_pass.then_some(backoff.max(asked_for));
    }
    match error.downcast_ref::<ClientError>()? {
        ClientError::Certificate(_) => None,
        _ => Some(backoff),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_a_limit_and_only_for_failures_that_pass() {
        let cut = ClientError::ShortBody(String::new()).into();
        let seconds = [0, 1, 2, 6, u32::MAX].map(|tries| pause(&cut, tries).unwrap().as_secs_f64());
        assert_eq!(seconds, [0.5, 1.0, 2.0, 30.0, 30.0]);
        for lasting in
            [ClientError::Certificate(String::new()).into(), anyhow::anyhow!("the disk is full")]
        {
            assert_eq!(pause(&lasting, 0), None);
        }
    }
}
