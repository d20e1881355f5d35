//! Plays many HTTP/1.1 clients that each connect, fetch one small response and close.
//!
//! A client on the kernel's TCP costs as much as the server, and so cannot keep it busy from one
//! core. This one knows only enough TCP for a path without loss, and writes raw frames.

use std::{
    collections::VecDeque,
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use etherparse::{TcpHeader, TcpOptionElement, TcpSlice};
use quinn_xdp::{Interface, XdpMode};
use qxdp_umem::{Bind, Layout, Queue, Tx};
use qxdp_wire::{Datagram, Ecn, Flow, Protocol, Template};
use socket2::Socket;

use super::{
    outcome::{Outcome, Traffic},
    population::REFLECTOR_MAC,
    process::pin,
    runner::{await_start, report, report_warm},
    usage::Meter,
};
use crate::sys::{self, BATCH};

/// The clients' addresses are in this /15. Each connection of a port takes the next.
pub(crate) const CLIENTS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
pub(crate) const WARM_UP_MILLISECONDS: u64 = 700;
const ADDRESSES: u32 = 1 << 17;
const FIRST_PORT: u16 = 1024;
const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: lab\r\nConnection: close\r\n\r\n";
/// The most connections that wait for the server. The others are established, and wait for their
/// turn. Each has at most two frames on the way, so veth's ring drops none.
const WINDOW: usize = 128;
/// A connection that has waited for this long is reset, and counts as failed.
const RESPONSE_TIMEOUT: Duration = Duration::from_millis(200);

/// Open short HTTP/1.1 connections to a server in a lab, in raw frames, as fast as it answers
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long)]
    target: SocketAddr,
    /// Connections that are open at once
    #[arg(long, value_parser = value_parser!(u16).range(1..=60_000))]
    connections: u16,
    /// The bytes that each response's body must have
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(..=1000))]
    len: u16,
    #[arg(long, value_parser = value_parser!(u64).range(1..=600_000))]
    milliseconds: u64,
    #[arg(long)]
    interface: String,
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u16).range(..1024))]
    cores: Vec<u16>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    ensure!(options.target.is_ipv4(), "the clients are IPv4: give --target an IPv4 address");
    pin(&options.cores)?;
    let (queue, _socket) = Queue::open(&Bind::new(&options.interface, 0), Layout::default())?;
    let frames = sys::ipv4_frames(&options.interface).context("cannot open a packet socket")?;
    frames.set_read_timeout(Some(RESPONSE_TIMEOUT / 10))?;
    let mut clients = Clients {
        options,
        tx: queue.tx,
        connections: vec![Connection::default(); options.connections.into()],
        ready: (0..options.connections).collect(),
        sent: 0,
        fetched: 0,
        failed: 0,
    };
    // The meter needs an interface, although this role has rings of its own.
    let unattached = Interface::builder("").mode(XdpMode::Off).open()?;
    await_start();
    clients.run_for(&frames, WARM_UP_MILLISECONDS)?;
    report_warm();

    let Clients { sent, fetched, failed, .. } = clients;
    let meter = Meter::start(&unattached, &options.cores);
    clients.run_for(&frames, options.milliseconds)?;
    report(&Outcome {
        requests: clients.fetched - fetched,
        failed: clients.failed - failed,
        usage: meter.stop(),
        traffic: Some(Traffic { sent: clients.sent - sent, ..Traffic::default() }),
        ..Outcome::default()
    })
}

struct Clients<'a> {
    options: &'a Options,
    tx: Tx,
    /// Each port has one connection at a time.
    connections: Vec<Connection>,
    /// The indexes of the connections that wait for their turn, and not for the server.
    ready: VecDeque<u16>,
    sent: u64,
    fetched: u64,
    failed: u64,
}

#[derive(Clone, Default)]
struct Connection {
    /// How many connections the port has had, which is also the offset of this one's address.
    generation: u32,
    /// Our next sequence number. Every SYN has 0.
    sequence: u32,
    /// The server's next sequence number, once it has answered the SYN.
    expected: Option<u32>,
    response: Vec<u8>,
    waits_since: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Syn,
    Ack,
    Request,
    Fin,
    Reset,
}

impl Clients<'_> {
    fn run_for(&mut self, frames: &Socket, milliseconds: u64) -> Result<()> {
        let mut buffers = Box::new([[0; 2048]; BATCH]);
        let mut checked_at = Instant::now();
        let end = checked_at + Duration::from_millis(milliseconds);
        while let now = Instant::now()
            && now < end
        {
            if now > checked_at + RESPONSE_TIMEOUT / 4 {
                checked_at = now;
                self.reset_late_connections(now)?;
            }
            while self.connections.len() - self.ready.len() < WINDOW
                && let Some(index) = self.ready.pop_front()
            {
                let connection = &mut self.connections[usize::from(index)];
                connection.waits_since = Some(now);
                let step = connection.expected.map_or(Step::Syn, |_| Step::Request);
                self.send(index, step)?;
            }
            self.flush()?;
            let mut outcome = Ok(());
            let each = |frame: &[u8], _| {
                if outcome.is_ok() {
                    outcome = self.read(frame, now);
                }
            };
            match sys::receive_batch(frames, &mut buffers, true, each) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                _ => outcome?,
            }
        }
        Ok(())
    }

    fn read(&mut self, frame: &[u8], now: Instant) -> Result<()> {
        let Ok(datagram) = Datagram::parse_tcp(frame, qxdp_wire::Verify::Finished) else {
            return Ok(());
        };
        let segment = TcpSlice::from_slice(datagram.payload)?;
        let index = datagram.destination.port().wrapping_sub(FIRST_PORT);
        let Some(connection) = self.connections.get_mut(usize::from(index)) else {
            return Ok(());
        };
        // A segment for an earlier connection of the port has that connection's address.
        if connection.address() != datagram.destination.ip() || connection.waits_since.is_none() {
            return Ok(());
        }
        let sequence = segment.sequence_number();
        let data = segment.payload();
        if segment.syn() && connection.expected.is_none() {
            connection.expected = Some(sequence.wrapping_add(1));
            connection.waits_since = None;
            self.ready.push_back(index);
            return self.send(index, Step::Ack);
        }
        if connection.expected != Some(sequence) {
            return Ok(());
        }
        connection.response.extend_from_slice(data);
        connection.expected =
            Some(sequence.wrapping_add(data.len() as u32 + u32::from(segment.fin())));
        if segment.fin() {
            check(&connection.response, self.options.len.into())?;
            self.fetched += 1;
            self.replace(index, Step::Fin, now)?;
        }
        Ok(())
    }

    fn reset_late_connections(&mut self, now: Instant) -> Result<()> {
        for index in 0..self.options.connections {
            let waits_since = self.connections[usize::from(index)].waits_since;
            if waits_since.is_some_and(|since| now > since + RESPONSE_TIMEOUT) {
                self.failed += 1;
                self.replace(index, Step::Reset, now)?;
            }
        }
        Ok(())
    }

    /// Ends a connection, and starts the next of its port.
    fn replace(&mut self, index: u16, last: Step, now: Instant) -> Result<()> {
        self.send(index, last)?;
        let connection = &mut self.connections[usize::from(index)];
        connection.generation = (connection.generation + 1) % ADDRESSES;
        connection.sequence = 0;
        connection.expected = None;
        connection.response.clear();
        connection.waits_since = Some(now);
        self.send(index, Step::Syn)
    }

    fn send(&mut self, index: u16, step: Step) -> Result<()> {
        let connection = &mut self.connections[usize::from(index)];
        let target = self.options.target;
        let mut header =
            TcpHeader::new(FIRST_PORT + index, target.port(), connection.sequence, u16::MAX);
        header.acknowledgment_number = connection.expected.unwrap_or(0);
        header.syn = step == Step::Syn;
        header.psh = step == Step::Request;
        header.fin = step == Step::Fin;
        header.rst = step == Step::Reset;
        header.ack = connection.expected.is_some();
        if header.syn {
            header.set_options(&[TcpOptionElement::MaximumSegmentSize(1460)])?;
        }
        let data = if step == Step::Request { REQUEST } else { &[] };
        connection.sequence += data.len() as u32 + u32::from(header.syn);

        let mut flow = Flow::new((connection.address(), 0).into(), target);
        flow.protocol = Protocol::Tcp;
        flow.source_mac = [2; 6];
        flow.destination_mac = REFLECTOR_MAC;
        let template = Template::new(&flow).context("the flow has no headers")?;
        if self.tx.unsent() >= BATCH {
            self.flush()?;
        }
        let segment = [&header.to_bytes()[..], data].concat();
        let len = template.header_len() + segment.len();
        let mut frame = self.tx.take(len).context("the link takes no frames")?;
        self.tx.pool().build(&mut frame, &template, &segment, Ecn::NotEct)?;
        self.sent += 1;
        Ok(self.tx.submit(frame)?)
    }

    fn flush(&mut self) -> Result<()> {
        if self.tx.unsent() > 0 {
            self.tx.kick()?;
        }
        self.tx.reclaim();
        Ok(())
    }
}

impl Connection {
    fn address(&self) -> IpAddr {
        Ipv4Addr::from_bits(CLIENTS.to_bits() + self.generation).into()
    }
}

fn check(response: &[u8], len: usize) -> Result<()> {
    let (head, body) = response.split_at(response.len().saturating_sub(len));
    ensure!(
        head.starts_with(b"HTTP/1.1 200")
            && head.ends_with(b"\r\n\r\n")
            && body.iter().all(|&byte| byte == b'x'),
        "the run is void: a response was {:?}",
        String::from_utf8_lossy(response)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_damaged_or_refused_response_voids_the_run() {
        check(b"HTTP/1.1 200 OK\r\n\r\nxxx", 3).unwrap();
        for response in [
            "HTTP/1.1 200 OK\r\n\r\nxx",
            "HTTP/1.1 200 OK\r\n\r\nxyx",
            "HTTP/1.1 400\r\n\r\nxxx",
            "",
        ] {
            check(response.as_bytes(), 3).unwrap_err();
        }
    }
}
