//! The calls in which quinn and noq differ, for noq.

use std::net::SocketAddr;

use bytes::Bytes;
pub(crate) use noq as quic;
use noq::{Connection, Endpoint, PathId, PathStats, ReadError, RecvStream};
pub(crate) use noq_xdp as xdp;

/// Only another port. Rebound to another address in mid-download, noq 1.6 can go on sending from
/// the old one, and stall. It does so on its own socket too.
pub(crate) const SECOND_MIGRATION: &str = "[::ffff:192.0.2.2]:5002";

pub(crate) async fn read_chunk(
    recv: &mut RecvStream,
    max: usize,
) -> Result<Option<Bytes>, ReadError> {
    recv.read_chunk(max).await
}

pub(crate) fn rebind(endpoint: &Endpoint, socket: xdp::XdpSocket) {
    endpoint.rebind_abstract(Box::new(socket)).unwrap();
}

pub(crate) fn path_stats(connection: &Connection) -> PathStats {
    connection.path_stats(PathId::ZERO).unwrap()
}

/// A client leaves its source address to the socket until its handshake is confirmed, which a lost
/// packet can put off. It then names the address.
pub(crate) fn is_source_settled(connection: &Connection) -> bool {
    connection.path(PathId::ZERO).unwrap().local_ip().unwrap().is_some()
}

pub(crate) fn peer(connection: &Connection) -> SocketAddr {
    connection.path(PathId::ZERO).unwrap().remote_address().unwrap()
}
