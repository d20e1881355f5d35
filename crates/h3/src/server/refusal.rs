//! The answer to a request that cannot be read (RFC 9114, section 4.1.2).

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode, header};
use tokio::{sync::oneshot, time::timeout};

use super::{exchange::QuicClient, limits::REQUEST_TIMEOUT, response_stream::ResponseStream};
use crate::{
    budget::HeadSpace,
    protocol::{Code, Violation, head},
    site::date_now,
};

/// Sends a 400 or a 431 where one applies, since a response tells the client more than a reset
/// does. `request` is what the log is told of.
pub(super) async fn refuse(
    client: &QuicClient,
    stream: &mut ResponseStream<'_>,
    violation: Violation,
    request: Request<()>,
) {
    if violation.code != Code::H3_REQUEST_REJECTED {
        client.broken_requests.fetch_add(1, Relaxed);
    }
    let status = match violation.code {
        Code::H3_MESSAGE_ERROR => StatusCode::BAD_REQUEST,
        Code::H3_EXCESSIVE_LOAD => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        code => {
            stream.reset(code);
            return;
        }
    };
    // The budget has not admitted this request, so while it waits it counts as an unfinished head.
    let mut space = HeadSpace::new(&client.account, &client.heads);
    if !space.grow_to(0) {
        stream.reset(violation.code);
        return;
    }
    let mut entry = client.log_entry(request);
    entry.status = status;
    let headers = [(header::CONTENT_LENGTH, 0.into()), (header::DATE, date_now())];
    let frame = head::emit_response(status, &HeaderMap::from_iter(headers));
    let (on_drop, dropped) = oneshot::channel();
    let frame = Bytes::from_owner(WatchedFrame { frame, _on_drop: on_drop });

    // Many clients hide a response that ends in a reset. So a mistake that a person can make with
    // a sound client gets a whole response, and only a broken client gets the reset.
    let ends_whole = status != StatusCode::BAD_REQUEST || head::SLIPS.contains(&violation);
    let deliver = async {
        client.write_first(stream.quic(), &mut [frame]).await.ok()?;
        if ends_whole {
            stream.finish();
            return Some(());
        }
        // A reset discards whatever the client has yet to acknowledge.
        _ = dropped.await;
        Some(())
    };
    entry.is_complete = timeout(REQUEST_TIMEOUT, deliver).await == Ok(Some(()));
    if !(ends_whole && entry.is_complete) {
        stream.reset(violation.code);
    }
}

/// Tells when quinn drops it, which quinn does once the client has acknowledged it.
struct WatchedFrame {
    frame: Vec<u8>,
    _on_drop: oneshot::Sender<()>,
}

impl AsRef<[u8]> for WatchedFrame {
    fn as_ref(&self) -> &[u8] {
        &self.frame
    }
}
