//! What processes say to each other, with one message in each packet of a Unix socket.
//!
//! Every message starts with `qxdp`, a version of two bytes and a kind of one. Numbers are
//! big-endian. Kind 0 is a refusal in every version, so that a mismatch can be explained.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use qxdp_udp::{Ecn, RecvMeta};

use crate::{
    ConnectionIds,
    keyring::succession::{Inheritance, InheritedKey},
    owner::GENERATIONS,
};

const MAGIC: [u8; 4] = *b"qxdp";
const VERSION: u16 = 1;
/// The longest datagram, and room for what is said about it.
pub(super) const MAX_MESSAGE_BYTES: usize = 65_535 + 128;

/// The messages, in the order of a handover.
pub(super) enum Message {
    /// The sender gives up, and says why.
    Refused(String),
    /// The new process begins. It attaches a pidfd, by which it may be killed if it hangs.
    Hello,
    /// The old process begins its offer.
    Keys(Keys),
    /// Carries the Unix socket that successors connect to.
    Listener,
    /// Carries a socket of the port with this index, and the address that was asked for.
    Udp { port: u16, address: SocketAddr },
    /// Carries a listener: the sender's own, and then the others of its port from the oldest on.
    Tcp(SocketAddr),
    /// Carries a link that holds an XDP hook.
    Hook,
    /// Carries the socket that takes the packets of this generation.
    Mailbox(u8),
    /// The offer is complete. It names the generation of each process.
    Offered { old: u8, new: u8 },
    /// The new process is about to bind over the port with this address, and will read it.
    Taken(SocketAddr),
    /// The new process's workers run, and have their sockets.
    Ready,
    /// Either process sends this as a heartbeat, while it releases or takes the queues.
    Working,
    /// Some of the handshakes that older processes are answering.
    Handshakes(Vec<u64>),
    /// The old process has let go of the queues, and has stopped reading.
    Released,
    /// The new process has the queues.
    Holding,
    /// The old process has retired.
    Done,
    /// To a mailbox: a datagram for a worker on the port that is bound to this address.
    Datagram { port: SocketAddr, worker: u8, meta: RecvMeta, payload: Vec<u8> },
    /// To a mailbox: the whole service is stopping.
    Stop,
}

/// The secrets that all generations share.
#[derive(Clone)]
pub(super) struct Keys {
    pub(super) reset_secret: [u8; 64],
    pub(super) handshake_key: [u8; 16],
    pub(super) ids: Inheritance,
}

impl Message {
    pub(super) fn emit(&self) -> Vec<u8> {
        let (kind, body): (u8, Vec<u8>) = match self {
            Self::Refused(reason) => (0, reason.clone().into()),
            Self::Hello => (1, vec![]),
            Self::Keys(keys) => (2, keys.emit()),
            Self::Listener => (3, vec![]),
            Self::Udp { port, address } => {
                (4, [&port.to_be_bytes()[..], &emit_address(*address)].concat())
            }
            Self::Tcp(address) => (5, emit_address(*address)),
            Self::Hook => (6, vec![]),
            Self::Mailbox(generation) => (7, vec![*generation]),
            Self::Offered { old, new } => (8, vec![*old, *new]),
            Self::Taken(address) => (9, emit_address(*address)),
            Self::Ready => (10, vec![]),
            Self::Working => (11, vec![]),
            Self::Handshakes(entries) => {
                (12, entries.iter().flat_map(|entry| entry.to_be_bytes()).collect())
            }
            Self::Released => (13, vec![]),
            Self::Holding => (14, vec![]),
            Self::Done => (15, vec![]),
            Self::Datagram { port, worker, meta, payload } => {
                let local = SocketAddr::new(meta.destination_ip, 0);
                let addresses = [*port, meta.source, local].map(emit_address).concat();
                (16, [&addresses[..], &[*worker, meta.ecn as u8], payload].concat())
            }
            Self::Stop => (17, vec![]),
        };
        [&MAGIC[..], &VERSION.to_be_bytes(), &[kind], &body].concat()
    }

    /// The error is a sentence for the operator.
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let mut reader = Reader { rest: bytes };
        let (Some(MAGIC), Some(version), Some([kind])) =
            (reader.take(), reader.take(), reader.take())
        else {
            return Err(
                "a message is not of the handover protocol: give each service a path of its own"
                    .into(),
            );
        };
        let version = u16::from_be_bytes(version);
        let is_refusal = kind == 0;
        if version != VERSION && !is_refusal {
            return Err(format!(
                "version {version} of the handover protocol is unknown to a process that speaks \
                 version {VERSION}: stop the old process, and then start the new one"
            ));
        }
        match reader.message(kind) {
            Some(message) if reader.rest.is_empty() => Ok(message),
            _ => Err(format!("a handover message of kind {kind} is malformed")),
        }
    }
}

impl Keys {
    fn emit(&self) -> Vec<u8> {
        let Inheritance { entropy, unroutable, keys } = &self.ids;
        let mut bytes =
            [&self.reset_secret[..], &self.handshake_key, entropy, &unroutable.to_be_bytes()]
                .concat();
        for InheritedKey { codec, label, count } in keys {
            bytes.extend([codec.config_id, codec.nonce_len as u8, codec.host_id.len() as u8]);
            bytes.extend(&codec.host_id);
            bytes.extend(codec.key);
            bytes.extend(label.to_be_bytes());
            bytes.extend(count.to_be_bytes());
        }
        bytes
    }
}

fn emit_address(address: SocketAddr) -> Vec<u8> {
    let (family, ip, zone) = match address {
        SocketAddr::V4(address) => (4, address.ip().to_ipv6_mapped(), 0),
        SocketAddr::V6(address) => (6, *address.ip(), address.scope_id()),
    };
    [&[family][..], &ip.octets(), &address.port().to_be_bytes(), &zone.to_be_bytes()].concat()
}

struct Reader<'a> {
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    fn message(&mut self, kind: u8) -> Option<Message> {
        Some(match kind {
            0 => {
                // The text goes to a log, so it is cut short and loses its control characters.
                let text = String::from_utf8_lossy(std::mem::take(&mut self.rest));
                Message::Refused(text.chars().filter(|c| !c.is_control()).take(1000).collect())
            }
            1 => Message::Hello,
            2 => Message::Keys(self.keys()?),
            3 => Message::Listener,
            4 => Message::Udp { port: u16::from_be_bytes(self.take()?), address: self.address()? },
            5 | 18 => Message::Tcp(self.address()?),
            6 => Message::Hook,
            7 => Message::Mailbox(self.generation()?),
            8 => Message::Offered { old: self.generation()?, new: self.generation()? },
            9 => Message::Taken(self.address()?),
            10 => Message::Ready,
            11 => Message::Working,
            12 => Message::Handshakes(std::iter::from_fn(|| self.number()).collect()),
            13 => Message::Released,
            14 => Message::Holding,
            15 => Message::Done,
            16 => self.datagram()?,
            17 => Message::Stop,
            _ => return None,
        })
    }

    fn datagram(&mut self) -> Option<Message> {
        let port = self.address()?;
        let mut meta = RecvMeta::default();
        meta.source = self.address()?;
        meta.destination_ip = self.address()?.ip();
        let [worker, ecn] = self.take()?;
        meta.ecn = Ecn::from_bits(ecn);
        let payload = std::mem::take(&mut self.rest).to_vec();
        Some(Message::Datagram { port, worker, meta, payload })
    }

    fn keys(&mut self) -> Option<Keys> {
        let reset_secret = self.take()?;
        let handshake_key = self.take()?;
        let mut ids =
            Inheritance { entropy: self.take()?, unroutable: self.number()?, keys: vec![] };
        while let Some([config_id, nonce_len, host_len]) = self.take() {
            let host_id: &'a [u8] = self.rest.split_off(..usize::from(host_len))?;
            let codec = ConnectionIds::new(host_id, self.take()?).ok()?;
            let codec = codec.nonce_len(nonce_len.into()).ok()?.config_id(config_id).ok()?;
            ids.keys.push(InheritedKey { codec, label: self.number()?, count: self.number()? });
        }
        (!ids.keys.is_empty()).then_some(Keys { reset_secret, handshake_key, ids })
    }

    fn address(&mut self) -> Option<SocketAddr> {
        let [family] = self.take()?;
        let ip = Ipv6Addr::from(self.take::<16>()?);
        let port = u16::from_be_bytes(self.take()?);
        let zone = u32::from_be_bytes(self.take()?);
        match family {
            4 => Some(SocketAddr::new(IpAddr::V4(ip.to_ipv4_mapped()?), port)),
            6 => Some(SocketAddrV6::new(ip, port, 0, zone).into()),
            _ => None,
        }
    }

    fn generation(&mut self) -> Option<u8> {
        self.take().map(u8::from_be_bytes).filter(|&number| usize::from(number) < GENERATIONS)
    }

    fn number(&mut self) -> Option<u64> {
        self.take().map(u64::from_be_bytes)
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (first, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(*first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> Vec<Vec<u8>> {
        let [v4, v6, mapped] = ["192.0.2.1:443", "[fe80::1%7]:4433", "[::ffff:192.0.2.2]:9"]
            .map(|text| text.parse::<SocketAddr>().unwrap());
        let codec = ConnectionIds::new(&[1, 2, 3], [4; 16])
            .unwrap()
            .config_id(5)
            .unwrap()
            .nonce_len(9)
            .unwrap();
        let ids = Inheritance {
            entropy: [6; 32],
            unroutable: 7,
            keys: vec![InheritedKey { codec, label: 8, count: 9 }; 2],
        };
        let mut meta = RecvMeta::default();
        meta.source = mapped;
        meta.destination_ip = v4.ip();
        meta.ecn = Ecn::Ce;
        let messages = [
            Message::Refused("no".into()),
            Message::Keys(Keys { reset_secret: [1; 64], handshake_key: [2; 16], ids }),
            Message::Udp { port: 300, address: v6 },
            Message::Tcp(v4),
            Message::Tcp(v6),
            Message::Offered { old: 127, new: 0 },
            Message::Handshakes(vec![1, u64::MAX]),
            Message::Datagram { port: v6, worker: 3, meta, payload: vec![1, 2, 3] },
        ];
        messages.iter().map(Message::emit).collect()
    }

    #[test]
    fn messages_survive_the_trip_and_damaged_ones_cause_no_panic() {
        for bytes in samples() {
            assert_eq!(Message::parse(&bytes).unwrap().emit(), bytes);
            for at in 0..bytes.len() {
                _ = Message::parse(&bytes[..at]);
                let mut damaged = bytes.clone();
                for value in [0, 1, 17, 128, 255] {
                    damaged[at] = value;
                    _ = Message::parse(&damaged);
                }
            }
        }
    }

    #[test]
    fn keys_and_datagrams_have_the_bytes_of_version_1() {
        let samples = samples();
        let [unroutable, label, count] = [7u64, 8, 9].map(u64::to_be_bytes);
        let key = [&[5, 9, 3, 1, 2, 3][..], &[4; 16], &label, &count].concat();
        let keys = [&b"qxdp\0\x01\x02"[..], &[1; 64], &[2; 16], &[6; 32], &unroutable, &key, &key];
        assert_eq!(samples[1], keys.concat());

        let datagram = [
            &b"qxdp\0\x01\x10"[..],
            b"\x06\xfe\x80\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x11\x51\0\0\0\x07",
            b"\x06\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x02\0\x09\0\0\0\0",
            b"\x04\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01\0\0\0\0\0\0",
            b"\x03\x03\x01\x02\x03",
        ];
        assert_eq!(samples[7], datagram.concat());
    }

    #[test]
    fn only_a_refusal_is_read_in_an_unknown_version() {
        assert_eq!(Message::Hello.emit(), b"qxdp\0\x01\x01");
        let error = Message::parse(b"qxdp\0\x02\x01").err().unwrap();
        assert!(error.starts_with("version 2 of the handover protocol is unknown"), "{error}");
        assert!(
            matches!(Message::parse(b"qxdp\0\x02\0why\n"), Ok(Message::Refused(why)) if why == "why")
        );
    }
}
