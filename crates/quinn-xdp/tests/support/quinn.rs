//! The calls in which quinn and noq differ, for quinn.

#![allow(dead_code, reason = "each test program uses a part")]

use std::{net::SocketAddr, sync::Arc};

use bytes::Bytes;
pub(crate) use quinn as quic;
use quinn::{Connection, Endpoint, PathStats, ReadError, RecvStream};
pub(crate) use quinn_xdp as xdp;

/// Another port, on another address.
pub(crate) const SECOND_MIGRATION: &str = "[::ffff:192.0.2.3]:5002";

pub(crate) async fn read_chunk(
    recv: &mut RecvStream,
    max: usize,
) -> Result<Option<Bytes>, ReadError> {
    Ok(recv.read_chunk(max, true).await?.map(|chunk| chunk.bytes))
}

pub(crate) fn rebind(endpoint: &Endpoint, socket: xdp::XdpSocket) {
    endpoint.rebind_abstract(Arc::new(socket)).unwrap();
}

pub(crate) fn path_stats(connection: &Connection) -> PathStats {
    connection.stats().path
}

/// A client always leaves its source address to the socket.
pub(crate) fn is_source_settled(_: &Connection) -> bool {
    true
}

pub(crate) fn peer(connection: &Connection) -> SocketAddr {
    connection.remote_address()
}
