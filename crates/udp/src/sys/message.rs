//! Datagrams with control messages, on a kernel socket.

use std::{
    ffi::c_int,
    io::{self, IoSlice},
    mem,
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
};

use socket2::{MsgHdr, SockAddr, Socket};

use super::check;

const HEADER: usize = size_of::<libc::cmsghdr>();
const WORD: usize = size_of::<usize>();

/// Room for packet info, a traffic class and a drop count, and for options that a caller set.
#[repr(align(8))]
struct Control([u8; 256]);

pub(crate) struct Received {
    pub(crate) len: usize,
    pub(crate) source: SocketAddr,
    pub(crate) destination: Option<IpAddr>,
    pub(crate) traffic_class: u8,
    /// The socket's running count of drops, once there are any.
    pub(crate) drops: Option<u32>,
}

pub(crate) fn send(
    socket: &Socket,
    payload: &[u8],
    destination: SocketAddr,
    source: Option<IpAddr>,
    traffic_class: u8,
) -> io::Result<()> {
    let mut control = Control([0; 256]);
    let mut used = 0;
    let mut push = |level: c_int, kind: c_int, parts: &[&[u8]]| {
        let len = HEADER + parts.iter().map(|part| part.len()).sum::<usize>();
        let header: [&[u8]; 3] = [&len.to_ne_bytes(), &level.to_ne_bytes(), &kind.to_ne_bytes()];
        for part in header.iter().chain(parts) {
            control.0[used..][..part.len()].copy_from_slice(part);
            used += part.len();
        }
        used = used.next_multiple_of(WORD);
    };
    let class = c_int::from(traffic_class).to_ne_bytes();
    match destination.ip().to_canonical() {
        IpAddr::V4(_) => push(libc::IPPROTO_IP, libc::IP_TOS, &[&class]),
        IpAddr::V6(_) => push(libc::IPPROTO_IPV6, libc::IPV6_TCLASS, &[&class]),
    }
    match source.map(|source| source.to_canonical()) {
        Some(IpAddr::V4(ip)) => {
            push(libc::IPPROTO_IP, libc::IP_PKTINFO, &[&[0; 4], &ip.octets(), &[0; 4]])
        }
        Some(IpAddr::V6(ip)) => {
            push(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, &[&ip.octets(), &[0; 4]])
        }
        None => {}
    }
    let (address, buffers) = (SockAddr::from(destination), [IoSlice::new(payload)]);
    let message = MsgHdr::new().with_addr(&address).with_buffers(&buffers);
    socket.sendmsg(&message.with_control(&control.0[..used]), libc::MSG_DONTWAIT).map(drop)
}

pub(crate) fn receive(socket: &Socket, buffer: &mut [u8]) -> io::Result<Received> {
    let mut control = Control([0; 256]);
    let mut vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: a zeroed `msghdr` is valid. Each pointer in it is valid for the length beside it
    // during the call, and the kernel sets the address and its length, as `try_init` requires.
    let ((len, control_len), source) = unsafe {
        SockAddr::try_init(|address, address_len| {
            let mut message: libc::msghdr = mem::zeroed();
            (message.msg_name, message.msg_namelen) = (address.cast(), *address_len);
            (message.msg_iov, message.msg_iovlen) = (&raw mut vector, 1);
            message.msg_control = control.0.as_mut_ptr().cast();
            message.msg_controllen = control.0.len() as _;
            let len = check(libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_DONTWAIT))?;
            *address_len = message.msg_namelen;
            Ok((len, message.msg_controllen as _))
        })?
    };
    let mut received = Received {
        len,
        source: source.as_socket().ok_or(io::ErrorKind::WouldBlock)?,
        destination: None,
        traffic_class: 0,
        drops: None,
    };
    let mut rest = control.0.split_at(control_len).0;
    while let Some(next) = read_control(rest, &mut received) {
        rest = next;
    }
    Ok(received)
}

/// Reads one control message, and returns the rest.
fn read_control<'a>(bytes: &'a [u8], received: &mut Received) -> Option<&'a [u8]> {
    let int = |bytes: &[u8], at| Some(c_int::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let len = usize::from_ne_bytes(*bytes.first_chunk()?);
    let data = bytes.get(HEADER..len)?;
    match (int(bytes, WORD)?, int(bytes, WORD + 4)?) {
        (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
            received.destination = Some((*data.last_chunk::<4>()?).into());
        }
        (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
            received.destination = Some((*data.first_chunk::<16>()?).into());
        }
        (libc::IPPROTO_IP, libc::IP_TOS) => received.traffic_class = *data.first()?,
        (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => received.traffic_class = int(data, 0)? as u8,
        (libc::SOL_SOCKET, libc::SO_RXQ_OVFL) => received.drops = Some(int(data, 0)? as u32),
        _ => {}
    }
    bytes.get(len.next_multiple_of(WORD)..)
}
