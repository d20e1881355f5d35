//! One hook for several processes, each of which owns some of the queues.
//!
//! The processes meet at an abstract Unix socket that is named after the device. Whoever binds it
//! attaches the dispatcher.
//!
//! Every process holds the listening socket, the link and the map of programs, and
//! gives all three to a newcomer, so any of them can exit first.
//!
//! A newcomer sends [`VERSION`] with an XDP program that it has loaded, which proves that it could
//! attach one itself. The reply is [`VERSION`], whether the hook takes frags, and the descriptors.

use std::{
    io::{self, IoSlice, IoSliceMut},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
    thread::CapabilitySet,
};

use crate::{
    error::Error,
    host::{receive_with_descriptors, send_with_descriptors},
    nic::{program::Slots, rights},
    sys,
};

/// The version of the messages, and of the layout of the map.
const VERSION: u8 = 1;
/// The first process answers once it has attached, which may reset the link.
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);
const REQUEST_TIMEOUT: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(20);

/// What a process finds at a device's socket.
pub(super) enum Entry {
    /// Nobody shares the hook yet, and others will ask here.
    First(UnixListener),
    Joined(Share),
}

/// This process's part in a shared hook.
pub(crate) struct Share {
    hook: Arc<SharedHook>,
    /// Closing the socket ends the thread that lets others in.
    server: Option<(UnixStream, JoinHandle<()>)>,
}

/// The link closes first, so that the next process to be first finds the hook empty.
struct SharedHook {
    link: OwnedFd,
    slots: Slots,
    listener: UnixListener,
}

/// Becomes the first process on a device's hook, or joins those that are there.
pub(super) fn enter(index: u32, interface: &str) -> Result<Entry, Error> {
    let name = socket_name(index);
    let deadline = Instant::now() + JOIN_TIMEOUT;
    let proof = Slots::new(0, false).and_then(|slots| slots.load_dispatcher());
    let proof = proof.map_err(Error::system("load the XDP program"))?;
    loop {
        let bound =
            SocketAddr::from_abstract_name(&name).and_then(|at| UnixListener::bind_addr(&at));
        let error = match bound {
            Ok(listener) => return Ok(Entry::First(listener)),
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                return Err(Error::system("make a Unix socket to share the XDP hook")(error));
            }
            Err(_) => match join(index, proof.as_fd(), deadline) {
                Ok(share) => return Ok(Entry::Joined(share)),
                Err(error) => error,
            },
        };
        // The last of the others may just be leaving.
        if error.kind() == io::ErrorKind::InvalidData || Instant::now() >= deadline {
            return Err(Error::Occupied {
                name: interface.into(),
                program: format!("of a process that does not share it ({error})"),
                advice: format!("stop or continue the process that `ss -xlp src @{name}` shows"),
            });
        }
        thread::sleep(RETRY_DELAY);
    }
}

/// Whether processes share the device's hook.
pub(crate) fn is_shared(index: u32) -> bool {
    connect(index).is_ok()
}

impl Share {
    pub(super) fn start(listener: UnixListener, link: OwnedFd, slots: Slots) -> io::Result<Self> {
        // Another process may take the connection that woke this one.
        listener.set_nonblocking(true)?;
        let hook = Arc::new(SharedHook { link, slots, listener });
        let (stop, stopped) = UnixStream::pair()?;
        let served = hook.clone();
        let thread =
            rights::spawn("qxdp-share", CapabilitySet::empty(), move || served.serve(&stopped))?;
        Ok(Self { hook, server: Some((stop, thread)) })
    }

    pub(super) fn link(&self) -> BorrowedFd<'_> {
        self.hook.link.as_fd()
    }

    pub(super) fn slots(&self) -> &Slots {
        &self.hook.slots
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.server.take() {
            _ = stop.shutdown(std::net::Shutdown::Both);
            _ = thread.join();
        }
    }
}

impl SharedHook {
    fn serve(&self, stopped: &UnixStream) {
        loop {
            let mut ready =
                [PollFd::new(stopped, PollFlags::IN), PollFd::new(&self.listener, PollFlags::IN)];
            _ = poll(&mut ready, None);
            if !ready[0].revents().is_empty() {
                return;
            }
            if self.listener.accept().and_then(|(stream, _)| self.admit(&stream)).is_err() {
                thread::sleep(RETRY_DELAY);
            }
        }
    }

    fn admit(&self, newcomer: &UnixStream) -> io::Result<()> {
        let ([version], [proof, ..]) = receive(newcomer, REQUEST_TIMEOUT)?;
        // Any user can reach an abstract socket, so only the proof earns the descriptors.
        let is_admitted =
            version == VERSION && proof.is_some_and(|program| sys::is_xdp_program(program.as_fd()));
        let all = [self.listener.as_fd(), self.link.as_fd(), self.slots.as_fd()];
        let reply = [VERSION, self.slots.frags.into()];
        send_with_descriptors(
            newcomer,
            &[IoSlice::new(&reply)],
            if is_admitted { &all } else { &[] },
        )
    }
}

fn join(index: u32, proof: BorrowedFd<'_>, deadline: Instant) -> io::Result<Share> {
    let refused = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let stream = connect(index)?;
    send_with_descriptors(&stream, &[IoSlice::new(&[VERSION])], &[proof])?;
    let timeout = deadline.saturating_duration_since(Instant::now()).max(RETRY_DELAY);
    let ([version, frags], descriptors) = receive(&stream, timeout)?;
    if version != VERSION {
        return Err(refused(format!("it shares by version {version}, and we by {VERSION}")));
    }
    match descriptors {
        [Some(listener), Some(link), Some(slots)]
            if sys::describe_link(link.as_fd()).is_ok_and(|(_, device)| device == index) =>
        {
            Share::start(listener.into(), link, Slots::of(slots, frags != 0))
        }
        _ => Err(refused("it gave us no link to this device".into())),
    }
}

/// Abstract names belong to a network namespace, as indexes do.
fn socket_name(index: u32) -> String {
    format!("quinn-xdp/hook/{index}")
}

/// Unlike the standard library's, this does not wait for room in a full backlog.
fn connect(index: u32) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(
        &socket,
        &SocketAddrUnix::new_abstract_name(socket_name(index).as_bytes())?,
    )?;
    Ok(socket.into())
}

fn receive<const N: usize>(
    stream: &UnixStream,
    timeout: Duration,
) -> io::Result<([u8; N], [Option<OwnedFd>; 3])> {
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(timeout))?;
    let mut message = [0; N];
    let (_, descriptors) = receive_with_descriptors(stream, &mut [IoSliceMut::new(&mut message)])?;
    Ok((message, descriptors))
}
