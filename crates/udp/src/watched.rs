//! What a UDP socket shares with the interface's threads, so that both follow its options.
//!
//! Nothing announces a `setsockopt`, so the options of a socket that its caller can reach are read
//! again and again. The socket reads those for sending itself, before it sends, which also works
//! where the interface has no threads. The watcher thread reads those for receiving.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize, Ordering},
};

use qxdp_engine::{MILLISECOND, Nanos};
use socket2::SockRef;
use tokio::net::UdpSocket;

use crate::{lock::lock, nic::SocketOptions, sys};

/// A socket that keeps sending reads its options this often.
const READ_PERIOD: Nanos = 500 * MILLISECOND;
/// After this many datagrams through the kernel and none through AF_XDP, it is no accident.
pub(crate) const TELLING_DATAGRAMS: usize = 32;

/// What a socket is for, as its [`SocketBuilder`](crate::SocketBuilder) has been told.
#[derive(Clone, Copy, Default)]
pub(crate) struct Role {
    pub(crate) quic: bool,
    pub(crate) worker: Option<usize>,
    pub(crate) is_shared: bool,
    /// Every worker reads a copy of the same kernel socket.
    pub(crate) is_common: bool,
    /// We made the kernel socket, and the caller's hook has set its options.
    pub(crate) has_hook: bool,
    /// The caller gave us the kernel socket, and may have kept a copy.
    pub(crate) is_adopted: bool,
    /// The caller made the kernel socket too, so we cannot know who else shares its port, or by what
    /// rule.
    pub(crate) is_foreign: bool,
    /// The receive buffer that we gave the kernel socket, if it is from one of our groups.
    pub(crate) own_buffer_bytes: Option<usize>,
    /// The caller's closure picks the member of its group.
    pub(crate) steers: bool,
}

impl Role {
    /// Whether the kernel chooses among the sockets of this one's group.
    pub(crate) fn has_kernel_group(self) -> bool {
        sys::HAS_REUSE_PORT_GROUPS && !self.is_common
    }
}

pub(crate) struct Watched {
    pub(crate) socket: Arc<UdpSocket>,
    pub(crate) role: Role,
    /// As last read. The lock is a leaf.
    pub(crate) options: Arc<Mutex<SocketOptions>>,
    revision: AtomicU16,
    next_read: AtomicU64,
    /// The caller has borrowed the descriptor.
    is_lent: AtomicBool,
    /// What the caller expects the socket to hold while it is not read.
    pub(crate) buffer_bytes: Arc<AtomicUsize>,
    pub(crate) inbound: KernelRun,
    pub(crate) outbound: KernelRun,
}

impl Watched {
    pub(crate) fn new(socket: Arc<UdpSocket>, role: Role, options: SocketOptions) -> Self {
        let watched = Self {
            socket,
            role,
            options: Arc::new(Mutex::new(options)),
            revision: AtomicU16::new(0),
            next_read: AtomicU64::new(if role.is_adopted { 0 } else { Nanos::MAX }),
            is_lent: AtomicBool::new(false),
            buffer_bytes: Arc::new(AtomicUsize::new(options.default_buffer_bytes)),
            inbound: KernelRun::default(),
            outbound: KernelRun::default(),
        };
        watched.read_buffer_size();
        watched
    }

    /// The caller is about to use the descriptor, so the next send reads the options first.
    pub(crate) fn lend(&self) {
        self.is_lent.store(true, Ordering::Relaxed);
        self.next_read.store(0, Ordering::Relaxed);
    }

    /// Whether the caller could have set an option.
    pub(crate) fn is_reachable(&self) -> bool {
        self.role.is_adopted || self.is_lent.load(Ordering::Relaxed)
    }

    /// Whether it is the caller who decides how the socket's port is shared.
    pub(crate) fn is_callers(&self) -> bool {
        // Our own groups have `SO_REUSEPORT` set, and lending one of them does not change who is in it.
        let is_in_own_group = self.role.is_adopted && !self.role.is_foreign;
        self.role.is_foreign || self.is_lent.load(Ordering::Relaxed) && !is_in_own_group
    }

    #[inline]
    pub(crate) fn is_due(&self, now: Nanos) -> bool {
        now >= self.next_read.load(Ordering::Relaxed)
    }

    /// Counts the changes to `options`, and is raised after each.
    #[inline]
    pub(crate) fn revision(&self) -> u16 {
        self.revision.load(Ordering::Acquire)
    }

    /// Reads the options for sending, and returns those before and after if they have changed.
    #[cold]
    pub(crate) fn read_options(&self, now: Nanos) -> Option<(SocketOptions, SocketOptions)> {
        self.next_read.store(now + READ_PERIOD, Ordering::Relaxed);
        let mut options = lock(&self.options);
        let before = *options;
        *options = before.read_again(&SockRef::from(&*self.socket));
        if *options == before {
            return None;
        }
        // Hearing of errors changes no packet, so the flows keep their paths and their leases.
        let mut comparable = before;
        comparable.reports_errors = options.reports_errors;
        if *options != comparable {
            self.revision.fetch_add(1, Ordering::Release);
        }
        Some((before, *options))
    }

    /// We enlarge the buffer of a socket that we make, for when whole transfers take the kernel. Its
    /// caller expects no more than the host's default of it.
    pub(crate) fn read_buffer_size(&self) -> usize {
        let Role { is_foreign, has_hook, own_buffer_bytes, .. } = self.role;
        let is_chosen = has_hook || self.is_lent.load(Ordering::Relaxed);
        if (is_chosen || is_foreign || own_buffer_bytes.is_some())
            && let Ok(bytes) = SockRef::from(&*self.socket).recv_buffer_size()
            && (is_chosen || own_buffer_bytes != Some(bytes))
        {
            self.buffer_bytes.store(bytes, Ordering::Relaxed);
        }
        self.buffer_bytes.load(Ordering::Relaxed)
    }
}

/// The datagrams in one direction that have needed the kernel since one last did not.
///
/// It is written only when its verdict could change, so steady traffic on either path only reads it.
#[derive(Default)]
pub(crate) struct KernelRun(AtomicUsize);

impl KernelRun {
    #[inline]
    pub(crate) fn extend(&self, datagrams: usize) {
        if !self.is_telling() {
            self.0.fetch_add(datagrams, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(crate) fn end(&self) {
        if self.0.load(Ordering::Relaxed) != 0 {
            self.0.store(0, Ordering::Relaxed);
        }
    }

    #[inline]
    pub(crate) fn is_telling(&self) -> bool {
        self.0.load(Ordering::Relaxed) >= TELLING_DATAGRAMS
    }
}
