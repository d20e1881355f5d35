//! What numbered datagrams look like on the wire, as seen by a packet socket on the far side.

use std::{collections::HashMap, io::Read, net::IpAddr, time::Instant};

use qxdp_lab::Host;
use socket2::{Domain, Socket, Type};
use tokio::time::sleep;

use crate::{frames::IP, rig::QUIET};

const MAGIC: &[u8] = b"numbered";
const UDP: u8 = 17;
const IPV6_FRAGMENT: u8 = 44;

/// The fields of a datagram's first frame that routing decides.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Headers {
    pub(crate) destination_mac: String,
    pub(crate) source_mac: String,
    pub(crate) source: IpAddr,
    pub(crate) hop_limit: u8,
    pub(crate) fragmented: bool,
    pub(crate) frame_len: usize,
}

/// Sees the frames on all of a host's devices, whichever MAC address they are for.
pub(crate) struct Capture {
    socket: Socket,
    seen: HashMap<u32, Headers>,
    numbers: u32,
}

impl Capture {
    pub(crate) fn new(host: &Host) -> Self {
        let all = i32::from((libc::ETH_P_ALL as u16).to_be()).into();
        let socket = host.within(|| Socket::new(Domain::PACKET, Type::RAW, Some(all))).unwrap();
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 32 << 20).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self { socket, seen: HashMap::new(), numbers: 0 }
    }

    /// A new number, and a payload of `len` bytes that carries it.
    pub(crate) fn payload(&mut self, len: usize) -> (u32, Vec<u8>) {
        self.numbers += 1;
        let mut payload = [MAGIC, &self.numbers.to_be_bytes()].concat();
        payload.resize(len, 0);
        (self.numbers, payload)
    }

    /// `None` if the datagram has not come, even though there was time for it since `sent`.
    pub(crate) async fn headers(&mut self, number: u32, sent: Instant) -> Option<Headers> {
        let mut frame = [0; 2048];
        loop {
            let late = sent.elapsed() > 3 * QUIET;
            while let Ok(len) = self.socket.read(&mut frame) {
                if let Some((number, headers)) = parse(&frame[..len]) {
                    // On a router, the forwarded copy comes second.
                    self.seen.entry(number).or_insert(headers);
                }
            }
            if late || self.seen.contains_key(&number) {
                return self.seen.get(&number).cloned();
            }
            sleep(QUIET / 100).await;
        }
    }
}

fn parse(frame: &[u8]) -> Option<(u32, Headers)> {
    let ip = frame.get(IP..).filter(|ip| ip.len() >= 40)?;
    let (source, hop_limit, fragmented, udp) = match (&frame[12..IP], ip[6]) {
        ([0x08, 0], flags) if ip[9] == UDP => {
            (<[u8; 4]>::try_from(&ip[12..16]).ok()?.into(), ip[8], flags & 0x20 != 0, 20)
        }
        ([0x86, 0xdd], next @ (UDP | IPV6_FRAGMENT)) => {
            let source = <[u8; 16]>::try_from(&ip[8..24]).ok()?.into();
            (source, ip[7], next != UDP, if next == UDP { 40 } else { 48 })
        }
        _ => return None,
    };
    let number = ip.get(udp + 8..)?.strip_prefix(MAGIC)?.first_chunk()?;
    let mac = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>();
    let headers = Headers {
        destination_mac: mac(&frame[..6]).join(":"),
        source_mac: mac(&frame[6..12]).join(":"),
        source,
        hop_limit,
        fragmented,
        frame_len: frame.len(),
    };
    Some((u32::from_be_bytes(*number), headers))
}
