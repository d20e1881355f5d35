//! The sending side of a request's stream, which a connection follows until it is acknowledged.

use std::sync::Mutex;

use quinn::SendStream;

use crate::{lock, protocol::Code};

/// Streams that have been ended or reset. Closing the connection would discard what they still hold.
#[derive(Default)]
pub(super) struct Ended(Mutex<Streams>);

#[derive(Default)]
struct Streams {
    list: Vec<SendStream>,
    /// How many were left when the acknowledged ones were last taken out.
    kept: usize,
}

impl Ended {
    pub(super) fn are_acknowledged(&self) -> bool {
        let streams = &mut lock(&self.0);
        streams.prune();
        streams.list.is_empty()
    }

    /// Gives up what the client has yet to acknowledge.
    pub(super) fn reset(&self, code: Code) {
        lock(&self.0).list.iter_mut().for_each(|stream| _ = stream.reset(code.into()));
    }

    fn push(&self, stream: SendStream) {
        let streams = &mut lock(&self.0);
        if streams.list.len() >= 2 * streams.kept + 8 {
            streams.prune();
        }
        streams.list.push(stream);
    }
}

impl Streams {
    fn prune(&mut self) {
        // quinn forgets a stream once its end or its reset is acknowledged.
        self.list.retain(|stream| stream.priority().is_ok());
        self.kept = self.list.len();
    }
}

/// Resets its stream unless that is ended, since quinn would make a cut response look whole.
pub(super) struct Outgoing<'a> {
    /// `None` only while it is dropped.
    stream: Option<SendStream>,
    is_ended: bool,
    ended: &'a Ended,
}

impl<'a> Outgoing<'a> {
    pub(super) fn new(stream: SendStream, ended: &'a Ended) -> Self {
        Self { stream: Some(stream), is_ended: false, ended }
    }

    pub(super) fn stream(&mut self) -> &mut SendStream {
        self.stream.as_mut().expect("it is taken only when dropped")
    }

    pub(super) fn finish(&mut self) {
        // For a stream that the client has stopped, quinn does nothing and reports success. Only
        // a stream that was really ended refuses a second time, and any other must be reset.
        self.is_ended = self.stream().finish().is_ok() && self.stream().finish().is_err();
    }

    pub(super) fn reset(&mut self, code: Code) {
        _ = self.stream().reset(code.into());
        self.is_ended = true;
    }
}

impl Drop for Outgoing<'_> {
    fn drop(&mut self) {
        if !self.is_ended {
            self.reset(Code::H3_INTERNAL_ERROR);
        }
        self.stream.take().into_iter().for_each(|stream| self.ended.push(stream));
    }
}
