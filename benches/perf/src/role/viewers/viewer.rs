//! One viewer: a socket, the two directions of a path, and a connection with one request.

use std::{
    io::{self, IoSliceMut},
    net::{SocketAddr, UdpSocket},
    sync::Arc,
    time::Instant,
};

use anyhow::{Result, bail};
use quinn::udp::{self, RecvMeta, UdpSocketState};
use quinn_proto::{
    ClientConfig, Connection, ConnectionHandle, ConnectionStats, DatagramEvent, Dir, Endpoint,
    EndpointConfig, ReadError, StreamId,
};
use qxdp_lab::Bottleneck;

use super::{
    Agenda, Datagram, Event, PATH,
    response::{self, Response},
};
use crate::role::{kernel, process::wildcard_for};

pub(super) struct Viewer<'a> {
    /// This viewer's number in the agenda.
    index: usize,
    server: SocketAddr,
    socket: UdpSocket,
    socket_state: UdpSocketState,
    to_viewer: Bottleneck,
    to_server: Bottleneck,
    endpoint: Endpoint,
    handle: ConnectionHandle,
    connection: Connection,
    /// The time of the earliest timer that the agenda has for this viewer.
    timer: Option<Instant>,
    request: Vec<u8>,
    stream: Option<StreamId>,
    response: Response<'a>,
    scratch: Vec<u8>,
}

impl<'a> Viewer<'a> {
    /// The handshake begins with the first event.
    pub(super) fn new(
        index: usize,
        server: SocketAddr,
        config: ClientConfig,
        path: &str,
        contents: &'a [u8],
    ) -> Result<Self> {
        let socket = kernel::bind(wildcard_for(server))?;
        let mut endpoint = Endpoint::new(Arc::new(EndpointConfig::default()), None, false, None);
        let (handle, connection) = endpoint.connect(Instant::now(), config, server, "localhost")?;
        let [to_viewer, to_server] = PATH.directions();
        Ok(Self {
            index,
            server,
            socket_state: UdpSocketState::new((&socket).into())?,
            socket,
            to_viewer,
            to_server,
            endpoint,
            handle,
            connection,
            timer: None,
            request: response::request(path)?,
            stream: None,
            response: Response::new(contents),
            scratch: Vec::new(),
        })
    }

    pub(super) fn socket(&self) -> &UdpSocket {
        &self.socket
    }

    pub(super) fn body_bytes(&self) -> u64 {
        self.response.body_bytes()
    }

    pub(super) fn stats(&self) -> ConnectionStats {
        self.connection.stats()
    }

    /// Leaves `meta` as it is if the socket has nothing.
    pub(super) fn receive(
        &self,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> io::Result<()> {
        match self.socket_state.recv((&self.socket).into(), buffers, meta) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }

    /// Starts a datagram of the server on its way to this viewer.
    pub(super) fn enter_path(&mut self, datagram: Datagram, agenda: &mut Agenda) {
        if let Some(arrival) = self.to_viewer.carry(Instant::now(), datagram.payload.len(), false) {
            agenda.add(arrival.due, self.index, Event::Arrival(datagram));
        }
    }

    /// `now` is when the event was due, so that this thread's lateness is no part of the path.
    pub(super) fn handle(&mut self, now: Instant, event: Event, agenda: &mut Agenda) -> Result<()> {
        match event {
            Event::Departure(datagram) => return Ok(self.send(&datagram)?),
            Event::Arrival(Datagram { payload, ecn }) => {
                self.scratch.clear();
                let event =
                    self.endpoint.handle(now, self.server, None, ecn, payload, &mut self.scratch);
                if let Some(DatagramEvent::ConnectionEvent(_, event)) = event {
                    self.connection.handle_event(event);
                }
            }
            Event::Timer => {
                self.timer.take_if(|timer| *timer <= now);
                self.connection.handle_timeout(now);
            }
        }
        self.follow_events()?;
        self.read_response()?;
        self.transmit(now, agenda);
        Ok(())
    }

    fn send(&self, datagram: &Datagram) -> io::Result<()> {
        let transmit = udp::Transmit {
            destination: self.server,
            ecn: datagram.ecn.and_then(|ecn| udp::EcnCodepoint::from_bits(ecn as u8)),
            contents: &datagram.payload,
            segment_size: None,
            src_ip: None,
        };
        self.socket_state.send((&self.socket).into(), &transmit)
    }

    fn follow_events(&mut self) -> Result<()> {
        while let Some(event) = self.connection.poll_endpoint_events() {
            if let Some(answer) = self.endpoint.handle_event(self.handle, event) {
                self.connection.handle_event(answer);
            }
        }
        while let Some(event) = self.connection.poll() {
            match event {
                quinn_proto::Event::Connected => self.ask()?,
                quinn_proto::Event::ConnectionLost { reason } => {
                    bail!("a viewer's connection ended: {reason}")
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A new connection has room for both streams, and for the few bytes on each.
    fn ask(&mut self) -> Result<()> {
        let mut streams = self.connection.streams();
        let Some((control, stream)) = streams.open(Dir::Uni).zip(streams.open(Dir::Bi)) else {
            bail!("the server allows a viewer no streams");
        };
        self.connection.send_stream(control).write(&response::CONTROL_STREAM)?;
        self.connection.send_stream(stream).write(&self.request)?;
        self.connection.send_stream(stream).finish()?;
        self.stream = Some(stream);
        Ok(())
    }

    fn read_response(&mut self) -> Result<()> {
        let Some(id) = self.stream else {
            return Ok(());
        };
        let mut stream = self.connection.recv_stream(id);
        let mut chunks = stream.read(true)?;
        loop {
            match chunks.next(usize::MAX) {
                Ok(Some(chunk)) => self.response.read(&chunk.bytes)?,
                Ok(None) => bail!("the run is void: a response ended, so the file is too short"),
                Err(ReadError::Blocked) => break,
                Err(error) => bail!("the run is void: {error}"),
            }
        }
        // The caller looks for something to send in any case.
        _ = chunks.finalize();
        Ok(())
    }

    fn transmit(&mut self, now: Instant, agenda: &mut Agenda) {
        self.scratch.clear();
        while let Some(transmit) = self.connection.poll_transmit(now, 1, &mut self.scratch) {
            if let Some(arrival) = self.to_server.carry(now, transmit.size, false) {
                let payload = self.scratch[..transmit.size].into();
                let datagram = Datagram { payload, ecn: transmit.ecn };
                agenda.add(arrival.due, self.index, Event::Departure(datagram));
            }
            self.scratch.clear();
        }
        // A timer that has moved to a later time fires for nothing, and is then set again.
        if let Some(due) = self.connection.poll_timeout()
            && self.timer.is_none_or(|timer| due < timer)
        {
            self.timer = Some(due);
            agenda.add(due, self.index, Event::Timer);
        }
    }
}
