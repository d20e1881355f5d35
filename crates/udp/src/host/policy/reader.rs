//! Asks the kernel what only `CAP_NET_ADMIN` may ask, for a process that has dropped it.
//!
//! Nothing announces a new tcx or cgroup program or a rule of iptables-legacy, so they must be
//! looked for as long as an interface is open. A thread that kept the capability for that would
//! share its memory with the code that parses packets. So a child process keeps it, and answers a
//! few [queries](Query) that only read.

use std::{
    io::{self, IoSlice, IoSliceMut},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Mutex,
    time::Duration,
};

use rustix::{
    io::{Errno, retry_on_intr},
    net::{
        AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socketpair,
        sockopt,
    },
    thread::CapabilitySet,
};

use crate::{
    host::{receive_with_descriptors, send_with_descriptors},
    lock::lock,
    sys::{Child, Query},
};

/// A request is a serial number, three words and at most a netlink message that names a set.
const MAX_REQUEST_BYTES: usize = 1024;
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) enum Reader {
    /// The calling thread has the capability.
    Direct,
    Helper(Mutex<Helper>),
}

pub(crate) struct Helper {
    socket: OwnedFd,
    /// Tells the reply to a request from the late reply to an earlier one.
    serial: u32,
    _child: Child,
}

impl Reader {
    /// Starts the helper process, in this thread's namespaces.
    pub(crate) fn start_helper() -> io::Result<Self> {
        let (socket, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(REPLY_TIMEOUT))?;
        let child = Child::start(c"qxdp-policy", CapabilitySet::NET_ADMIN, theirs.as_fd(), serve)?;
        drop(theirs);
        let helper = Helper { socket, serial: 0, _child: child };
        // Until the child greets us, it has copies of all of our descriptors.
        helper.await_reply()?;
        Ok(Self::Helper(Mutex::new(helper)))
    }

    pub(crate) fn ask(&self, query: Query<'_>, descriptor: BorrowedFd<'_>) -> io::Result<u32> {
        match self {
            Self::Direct => query.run(descriptor),
            Self::Helper(helper) => lock(helper).ask(query, descriptor),
        }
    }

    /// Whether a hook has a BPF program. A kernel that lacks the hook has none.
    pub(super) fn finds_program(
        &self,
        query: Query<'_>,
        descriptor: BorrowedFd<'_>,
    ) -> io::Result<bool> {
        match self.ask(query, descriptor) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(false),
            count => count.map(|count| count > 0),
        }
    }
}

impl Helper {
    fn ask(&mut self, query: Query<'_>, descriptor: BorrowedFd<'_>) -> io::Result<u32> {
        self.serial = self.serial.wrapping_add(1);
        let ([kind, first, second], bytes) = query.encode();
        let words = [self.serial, kind, first, second].map(u32::to_ne_bytes);
        let request = [IoSlice::new(words.as_flattened()), IoSlice::new(bytes)];
        send_with_descriptors(&self.socket, &request, &[descriptor])?;
        self.await_reply()
    }

    fn await_reply(&self) -> io::Result<u32> {
        loop {
            let mut reply = [[0; 4]; 2];
            let receive = || recv(&self.socket, reply.as_flattened_mut(), RecvFlags::empty());
            if retry_on_intr(receive)?.0 == 0 {
                return Err(io::Error::other("the process `qxdp-policy` has ended"));
            }
            if u32::from_ne_bytes(reply[0]) == self.serial {
                let status = i32::from_ne_bytes(reply[1]);
                return status.try_into().map_err(|_| io::Error::from_raw_os_error(-status));
            }
        }
    }
}

/// The helper process. It replies with a count or a negated error number, until its parent is gone.
fn serve(socket: BorrowedFd<'_>) {
    // The first reply is the greeting, which answers the serial number 0.
    let mut reply = Some([0, 0]);
    while let Some(words) = reply {
        _ = send(socket, words.map(u32::to_ne_bytes).as_flattened(), SendFlags::NOSIGNAL);
        reply = answer_next(socket);
    }
}

fn answer_next(socket: BorrowedFd<'_>) -> Option<[u32; 2]> {
    let mut words = [[0; 4]; 4];
    let mut bytes = [0; MAX_REQUEST_BYTES];
    let mut buffers = [IoSliceMut::new(words.as_flattened_mut()), IoSliceMut::new(&mut bytes)];
    let (len, [descriptor, ..]) = receive_with_descriptors(socket, &mut buffers).ok()?;
    let len = len.checked_sub(size_of_val(&words))?;

    let [serial, kind, first, second] = words.map(u32::from_ne_bytes);
    let outcome = match (Query::decode([kind, first, second], bytes.get(..len)?), descriptor) {
        (Some(query), Some(descriptor)) => query.run(descriptor.as_fd()),
        _ => Err(Errno::BADMSG.into()),
    };
    let negated =
        |error: io::Error| error.raw_os_error().unwrap_or(libc::EIO).wrapping_neg() as u32;
    Some([serial, outcome.unwrap_or_else(negated)])
}

#[cfg(test)]
mod tests {
    use std::{fs, net::UdpSocket};

    use netlink_sys::protocols::NETLINK_NETFILTER;
    use qxdp_lab::Host;

    use super::*;
    use crate::host::netlink::Netlink;

    #[test]
    #[ignore = "needs root"]
    fn the_helper_holds_nothing_of_ours_changes_nothing_and_ends_with_its_reader() {
        let host = Host::new().unwrap();
        host.run("nft add table ip kept");
        let heap = std::hint::black_box(vec![1u8; 64 << 20]);
        let socket = host.within(|| UdpSocket::bind("127.0.0.1:9")).unwrap();
        let reader = host.within(Reader::start_helper).unwrap();
        let children = || fs::read_to_string("/proc/thread-self/children").unwrap();
        let child = format!("/proc/{}", children().trim());

        assert_eq!(fs::read_dir(format!("{child}/fd")).unwrap().count(), 1);
        let status = fs::read_to_string(format!("{child}/status")).unwrap();
        assert!(status.contains("CapPrm:\t0000000000001000"), "{status}");
        let resident = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        assert!(
            resident.trim_end_matches("kB").trim().parse::<u32>().unwrap() < 8192,
            "{resident}"
        );

        // `NFT_MSG_DELTABLE`, alone and hidden behind a request for the generation.
        let message = |kind: u16| {
            [&20u32.to_ne_bytes()[..], &kind.to_ne_bytes(), &1u16.to_ne_bytes(), &[0; 12]].concat()
        };
        let netlink = host.within(|| Netlink::open(NETLINK_NETFILTER, &[])).unwrap();
        let ask = |bytes: &[u8]| reader.ask(Query::Netlink(bytes), netlink.as_fd());
        assert!(ask(&message(0x0a10)).is_ok());
        for bytes in [message(0x0a02), [message(0x0a10), message(0x0a02)].concat()] {
            assert_eq!(ask(&bytes).unwrap_err().raw_os_error(), Some(libc::EPERM));
        }

        drop((reader, socket, heap));
        assert!(!fs::exists(child).unwrap());
    }
}
