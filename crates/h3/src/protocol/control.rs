//! The unidirectional streams: our control stream, and whatever the peer opens (RFC 9114, 6.2).

use std::{
    collections::BTreeSet,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicU64, Ordering::Relaxed},
    },
};

use quinn::{Connection, ReadError, RecvStream, SendStream, WriteError};
use tokio::{sync::watch, task::coop::consume_budget};

use super::{
    code::{Code, Violation},
    fault::Fault,
    frames::{self, CANCEL_PUSH, DATA, Event, GOAWAY, HEADERS, Integer, MAX_PUSH_ID},
    frames::{PRIORITY_UPDATE, PUSH_PRIORITY_UPDATE, PUSH_PROMISE, SETTINGS, WRONG_LENGTH},
    instructions::Instructions,
    priority::Priority,
    reader::FrameReader,
};

const CONTROL_STREAM: u64 = 0x00;
const PUSH_STREAM: u64 = 0x01;
const ENCODER_STREAM: u64 = 0x02;
const DECODER_STREAM: u64 = 0x03;
const MAX_FIELD_SECTION_SIZE: u64 = 0x06;
/// The settings of HTTP/2 that HTTP/3 forbids.
const RESERVED_SETTINGS: [u64; 5] = [0x00, 0x02, 0x03, 0x04, 0x05];
const MAX_FRAME_BYTES: usize = 4 << 10;
const CLOSED: Violation =
    Code::H3_CLOSED_CRITICAL_STREAM.because("a control or QPACK stream was closed");

/// The ID in the peer's latest `GOAWAY`.
pub(crate) type GoAway = watch::Receiver<Option<u64>>;

/// Takes the stream and the priority of each `PRIORITY_UPDATE`, and says whether the client could
/// have opened that stream.
pub(crate) type Reprioritize = Box<dyn Fn(u64, Priority) -> bool + Send + Sync>;

/// Our control stream. Dropping it closes the connection, since the stream may not end first.
pub(crate) struct Control {
    connection: Connection,
    stream: SendStream,
}

impl Control {
    /// Sends our settings, and reads the peer's streams on tasks that end with the connection.
    ///
    /// Only a server has a `reprioritize`.
    pub(crate) async fn open(
        connection: &Connection,
        max_field_section_size: usize,
        reprioritize: Option<Reprioritize>,
    ) -> Result<(Self, GoAway), WriteError> {
        let stream = connection.open_uni().await?;
        let mut this = Self { connection: connection.clone(), stream };
        let mut bytes = vec![CONTROL_STREAM as u8];
        bytes.extend(frame(SETTINGS, &[MAX_FIELD_SECTION_SIZE, max_field_section_size as u64]));
        this.stream.write_all(&bytes).await?;

        let (goaway, receiver) = watch::channel(None);
        let peer = Arc::new(Peer {
            connection: connection.clone(),
            opened: 0.into(),
            max_push_id: 0.into(),
            goaway,
            reprioritize,
        });
        let stopped = this.stream.stopped();
        tokio::spawn(async move {
            tokio::select! {
                () = peer.accept_streams() => {}
                Ok(Some(_)) = stopped => peer.close(CLOSED),
            }
        });
        Ok((this, receiver))
    }

    /// Says that the request on this stream and all later ones will not be answered.
    pub(crate) async fn go_away(&mut self, first_unanswered: u64) -> Result<(), WriteError> {
        self.stream.write_all(&frame(GOAWAY, &[first_unanswered])).await
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        if self.connection.close_reason().is_none() {
            self.connection.close(Code::H3_NO_ERROR.into(), b"");
        }
    }
}

/// What the tasks that read the peer's unidirectional streams share.
struct Peer {
    connection: Connection,
    /// A bit for each type of stream of which there may be only one.
    opened: AtomicU8,
    max_push_id: AtomicU64,
    goaway: watch::Sender<Option<u64>>,
    reprioritize: Option<Reprioritize>,
}

impl Peer {
    async fn accept_streams(self: &Arc<Self>) {
        // QUIC's limit on streams bounds these tasks.
        while let Ok(stream) = self.connection.accept_uni().await {
            tokio::spawn(self.clone().follow(stream));
        }
    }

    /// Reads one stream, and closes the connection if the stream breaks a rule.
    async fn follow(self: Arc<Self>, stream: RecvStream) {
        match self.read(stream).await {
            Err(Fault::Violation(violation)) => self.close(violation),
            Err(Fault::Quic(ReadError::Reset(_))) => self.close(CLOSED),
            _ => {}
        }
    }

    fn close(&self, violation: Violation) {
        // A peer that closes the connection may end its streams in the same packet.
        if self.connection.close_reason().is_none() {
            tracing::debug!(peer = %self.connection.remote_address(), %violation, "a connection failed");
            self.connection.close(violation.code.into(), violation.reason.as_bytes());
        }
    }

    async fn read(&self, mut stream: RecvStream) -> Result<(), Fault> {
        let Some(kind) = read_type(&mut stream).await else {
            return Ok(());
        };
        let violation = match kind {
            PUSH_STREAM if self.is_server() => Code::H3_ID_ERROR.because("no push was allowed"),
            PUSH_STREAM => Code::H3_STREAM_CREATION_ERROR.because("a client cannot push"),
            CONTROL_STREAM | ENCODER_STREAM | DECODER_STREAM if !self.is_first_of(kind) => {
                Code::H3_STREAM_CREATION_ERROR.because("a control or QPACK stream came twice")
            }
            CONTROL_STREAM => {
                self.read_frames(FrameReader::new(stream, MAX_FRAME_BYTES)).await?;
                CLOSED
            }
            ENCODER_STREAM => {
                read_instructions(stream, Instructions::Encoder).await?;
                CLOSED
            }
            DECODER_STREAM => {
                read_instructions(stream, Instructions::DECODER).await?;
                CLOSED
            }
            // A stream of an unknown type is no error (RFC 9114, section 6.2).
            _ => {
                _ = stream.stop(Code::H3_STREAM_CREATION_ERROR.into());
                return Ok(());
            }
        };
        Err(violation.into())
    }

    /// Records that the peer has opened a stream of this type, and says whether it is the first.
    fn is_first_of(&self, kind: u64) -> bool {
        let bit = 1 << kind;
        self.opened.fetch_or(bit, Relaxed) & bit == 0
    }

    async fn read_frames(&self, mut reader: FrameReader) -> Result<(), Fault> {
        match poll_fn(|cx| reader.poll_event(cx)).await? {
            Some(Event::Begun { kind: SETTINGS }) => {}
            Some(_) => {
                return Err(Code::H3_MISSING_SETTINGS
                    .because("the settings must come first")
                    .into());
            }
            None => return Ok(()),
        }
        while let Some(event) = poll_fn(|cx| reader.poll_event(cx)).await? {
            self.handle(event)?;
            // quinn's reads do not yield, so a flood of small frames could hold up other tasks.
            consume_budget().await;
        }
        Ok(())
    }

    /// Handles an event that comes after the `SETTINGS` frame has begun.
    fn handle(&self, event: Event) -> Result<(), Violation> {
        let unexpected =
            Code::H3_FRAME_UNEXPECTED.because("the control stream cannot have that frame");
        match event {
            Event::Begun { kind: DATA | HEADERS | SETTINGS | PUSH_PROMISE } => Err(unexpected),
            Event::Begun { kind: MAX_PUSH_ID | PRIORITY_UPDATE | PUSH_PRIORITY_UPDATE }
                if self.is_server() =>
            {
                Err(unexpected)
            }
            Event::Begun { kind: CANCEL_PUSH | PUSH_PRIORITY_UPDATE } => {
                Err(Code::H3_ID_ERROR.because("a frame names a push, and there is none"))
            }
            Event::Whole { kind: SETTINGS, payload } => check_settings(&payload),
            Event::Whole { kind: PRIORITY_UPDATE, payload } => self.update_priority(&payload),
            Event::Whole { kind, payload } => {
                let mut rest = &payload[..];
                // `GOAWAY` and `MAX_PUSH_ID` each hold exactly one integer.
                let id = frames::parse_integer(&mut rest).ok_or(WRONG_LENGTH)?;
                if !rest.is_empty() {
                    return Err(WRONG_LENGTH);
                }
                if kind == GOAWAY { self.note_goaway(id) } else { self.note_max_push_id(id) }
            }
            Event::Begun { .. } | Event::Data(_) => Ok(()),
        }
    }

    fn note_goaway(&self, id: u64) -> Result<(), Violation> {
        // The ID may only fall, and a server's must be that of a request (RFC 9114, section 5.2).
        let grew = self.goaway.borrow().is_some_and(|earlier| id > earlier);
        if grew || self.is_server() && !id.is_multiple_of(4) {
            return Err(Code::H3_ID_ERROR.because("GOAWAY names a stream that it cannot"));
        }
        self.goaway.send_replace(Some(id));
        Ok(())
    }

    fn note_max_push_id(&self, id: u64) -> Result<(), Violation> {
        if id < self.max_push_id.swap(id, Relaxed) {
            return Err(Code::H3_ID_ERROR.because("MAX_PUSH_ID has fallen"));
        }
        Ok(())
    }

    fn update_priority(&self, mut payload: &[u8]) -> Result<(), Violation> {
        let stream = frames::parse_integer(&mut payload).ok_or(WRONG_LENGTH)?;
        let priority = Priority::parse(payload)
            .ok_or(Code::H3_GENERAL_PROTOCOL_ERROR.because("a priority cannot be parsed"))?;
        let apply = |reprioritize: &Reprioritize| reprioritize(stream, priority);
        if !stream.is_multiple_of(4) || !self.reprioritize.as_ref().is_some_and(apply) {
            return Err(Code::H3_ID_ERROR.because("PRIORITY_UPDATE names a stream that it cannot"));
        }
        Ok(())
    }

    /// Whether the peer is the server.
    fn is_server(&self) -> bool {
        self.connection.side().is_client()
    }
}

/// `None` if the stream ends first, which is allowed.
async fn read_type(stream: &mut RecvStream) -> Option<u64> {
    let mut integer = Integer::default();
    loop {
        let chunk = stream.read_chunk(1, true).await.ok()??;
        if let Some(kind) = integer.push(*chunk.bytes.first()?) {
            return Some(kind);
        }
    }
}

/// Reads a QPACK stream to its end.
async fn read_instructions(
    mut stream: RecvStream,
    mut instructions: Instructions,
) -> Result<(), Fault> {
    while let Some(chunk) = stream.read_chunk(usize::MAX, true).await? {
        for &byte in &chunk.bytes {
            instructions.check(byte)?;
        }
    }
    Ok(())
}

/// No setting changes what we send. A peer that finds our headers too long says so itself.
fn check_settings(mut payload: &[u8]) -> Result<(), Violation> {
    let mut seen = BTreeSet::new();
    while !payload.is_empty() {
        let id = frames::parse_integer(&mut payload).ok_or(WRONG_LENGTH)?;
        frames::parse_integer(&mut payload).ok_or(WRONG_LENGTH)?;
        if RESERVED_SETTINGS.contains(&id) {
            return Err(Code::H3_SETTINGS_ERROR.because("a setting came that only HTTP/2 has"));
        }
        if !seen.insert(id) {
            return Err(Code::H3_SETTINGS_ERROR.because("a setting came twice"));
        }
    }
    Ok(())
}

fn frame(kind: u64, integers: &[u64]) -> Vec<u8> {
    let mut payload = Vec::new();
    for &integer in integers {
        frames::emit_integer(&mut payload, integer);
    }
    let mut frame = Vec::new();
    frames::emit_header(&mut frame, kind, payload.len() as u64);
    frame.extend(payload);
    frame
}
