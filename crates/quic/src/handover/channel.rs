//! The connection between an old process and a new one. Every wait on it has a time limit.

use std::{
    fmt,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg, sockopt,
    },
};

use super::message::{MAX_MESSAGE_BYTES, Message};

/// How long the other process may be silent when it owes an answer.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a busy process says that it is still working.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A process that sends more heartbeats in a row counts as silent.
const MAX_HEARTBEATS: usize = 600;
/// The most messages in a list, such as that of the sockets.
pub(super) const MAX_LIST_MESSAGES: usize = 1 << 14;

pub(super) struct Channel {
    socket: OwnedFd,
    /// An eventfd that ends every wait.
    closing: Option<Arc<OwnedFd>>,
}

/// Why a handover did not go on.
pub(super) enum Fault {
    /// The other process closed the connection without a word, so it has ended.
    Gone,
    /// The other process owes an answer, and its time is up.
    Silent,
    /// The other process gave up, for this reason.
    Refused(String),
    /// This process gives up.
    Failed(io::Error),
    /// This process is ending.
    Closing,
}

impl Channel {
    pub(super) fn new(socket: OwnedFd, closing: Option<Arc<OwnedFd>>) -> io::Result<Self> {
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(ANSWER_TIMEOUT))?;
        Ok(Self { socket, closing })
    }

    pub(super) fn send(&self, message: &Message) -> Result<(), Fault> {
        self.send_with(message, &[])
    }

    /// Sends a message together with a copy of `descriptor`.
    pub(super) fn pass(&self, message: &Message, descriptor: impl AsFd) -> Result<(), Fault> {
        self.send_with(message, &[descriptor.as_fd()])
    }

    /// The next message, with its descriptor if it has one.
    pub(super) fn receive(&self, timeout: Duration) -> Result<(Message, Option<OwnedFd>), Fault> {
        for _ in 0..MAX_HEARTBEATS {
            self.wait(timeout)?;
            match self.read()? {
                Some((Message::Refused(reason), _)) => return Err(Fault::Refused(reason)),
                Some((Message::Working, _)) | None => {}
                Some(received) => return Ok(received),
            }
        }
        Err(Fault::Silent)
    }

    /// Runs `work`, and keeps the other process waiting for it.
    pub(super) fn while_working<T>(&self, work: impl FnOnce() -> T) -> T {
        let (working, ended) = mpsc::channel::<()>();
        let send_heartbeats = move || {
            while ended.recv_timeout(HEARTBEAT_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                _ = self.send(&Message::Working);
            }
        };
        thread::scope(|scope| {
            // If the thread cannot be started, the handover fails only if the work is slow.
            let builder = thread::Builder::new().name("qxdp-heartbeat".into());
            _ = builder.spawn_scoped(scope, send_heartbeats);
            // Dropping the sender ends the heartbeats, even if `work` panics.
            let _working = working;
            work()
        })
    }

    /// Tells the other process that this one lives on, and will not go further.
    pub(super) fn refuse(&self, fault: &Fault) {
        let reason = match fault {
            Fault::Silent => "no answer came in time".into(),
            Fault::Failed(error) => error.to_string(),
            Fault::Gone | Fault::Refused(_) | Fault::Closing => return,
        };
        // A full buffer must not lose this, or our silence would be taken for our death.
        _ = sockopt::set_socket_send_buffer_size(&self.socket, 1 << 22);
        _ = self.send(&Message::Refused(reason));
    }

    fn send_with(&self, message: &Message, descriptors: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let bytes = message.emit();
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        loop {
            match sendmsg(&self.socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)
            {
                // The next receive tells whether the other process has refused or died.
                Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => return Ok(()),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Err(Fault::Silent),
                Err(error) => return Err(io::Error::from(error).into()),
            }
        }
    }

    /// Waits until the socket is readable.
    fn wait(&self, timeout: Duration) -> Result<(), Fault> {
        let deadline = Instant::now() + timeout;
        let mut watched = vec![PollFd::new(&self.socket, PollFlags::IN)];
        watched.extend(self.closing.iter().map(|closing| PollFd::new(closing, PollFlags::IN)));
        loop {
            let left = deadline.saturating_duration_since(Instant::now()).try_into().ok();
            match poll(&mut watched, left.as_ref()) {
                Ok(0) => return Err(Fault::Silent),
                Ok(_) if watched[1..].iter().any(|closing| !closing.revents().is_empty()) => {
                    return Err(Fault::Closing);
                }
                Ok(_) => return Ok(()),
                Err(Errno::INTR) => {}
                Err(error) => return Err(io::Error::from(error).into()),
            }
        }
    }

    /// Returns `None` if the read should be tried again.
    fn read(&self) -> Result<Option<(Message, Option<OwnedFd>)>, Fault> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut bytes = vec![0; MAX_MESSAGE_BYTES];
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let received =
            match recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
                Ok(received) if received.bytes == 0 => return Err(Fault::Gone),
                Ok(received) => received,
                // A reset is reported ahead of the messages that were sent before it.
                Err(Errno::CONNRESET | Errno::INTR | Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(io::Error::from(error).into()),
            };
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        let message = Message::parse(&bytes[..received.bytes.min(MAX_MESSAGE_BYTES)])
            .map_err(Fault::because)?;
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Fault::because("a socket could not be received: raise RLIMIT_NOFILE"));
        }
        Ok(Some((message, descriptor)))
    }
}

impl Fault {
    pub(super) fn because(reason: impl Into<String>) -> Self {
        Self::Failed(io::Error::other(reason.into()))
    }

    pub(super) fn unexpected() -> Self {
        Self::because("a handover message came out of turn, or there were too many")
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

/// Completes a sentence whose subject is the other process.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gone => f.write_str("it has ended"),
            Self::Silent => f.write_str("it does not answer: see whether it is stopped or hangs"),
            Self::Refused(reason) => write!(f, "it says that {reason}"),
            Self::Failed(error) => error.fmt(f),
            Self::Closing => f.write_str("this process is ending"),
        }
    }
}
