//! How an endpoint is made in noq, and its traits for connection IDs and reset keys.

use std::{io, sync::Arc, time::Duration};

use noq::{
    ConnectionId, ConnectionIdGenerator, Endpoint, EndpointConfig, InvalidCid, ServerConfig,
    TokioRuntime,
    crypto::{CryptoError, HmacKey},
};
use qxdp_quic::{Generator, Library, QuicSocket, ResetKey};

use crate::XdpSocket;

/// Selects noq in [`Workers`](crate::Workers) and [`Handover`](crate::Handover).
#[derive(Debug)]
pub enum Noq {}

impl Library for Noq {
    type Endpoint = Endpoint;
    type EndpointConfig = EndpointConfig;
    type ServerConfig = ServerConfig;

    fn endpoint_config(reset_key: ResetKey) -> EndpointConfig {
        EndpointConfig::new(Arc::new(Signer(reset_key)))
    }

    fn set_keys(config: &mut EndpointConfig, ids: Generator, reset_key: ResetKey) {
        config.cid_generator(Arc::new(move || Box::new(Ids(ids.clone()))));
        config.reset_key(Arc::new(Signer(reset_key)));
    }

    fn endpoint(
        socket: QuicSocket,
        config: EndpointConfig,
        server_config: Option<ServerConfig>,
    ) -> io::Result<Endpoint> {
        let socket = Box::new(XdpSocket(socket));
        Endpoint::new_with_abstract_socket(config, server_config, socket, Arc::new(TokioRuntime))
    }
}

struct Ids(Generator);

impl ConnectionIdGenerator for Ids {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&self.0.generate())
    }

    /// Keeps a packet that reached the wrong host or worker from drawing a stateless reset.
    fn validate(&self, id: ConnectionId) -> Result<(), InvalidCid> {
        if self.0.may_reset(&id) { Ok(()) } else { Err(InvalidCid) }
    }

    fn cid_len(&self) -> usize {
        self.0.id_len()
    }

    /// In noq 1.6, IDs that expire as the client migrates can end in `CONNECTION_ID_LIMIT_ERROR`.
    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

struct Signer(ResetKey);

impl HmacKey for Signer {
    fn sign(&self, data: &[u8], signature: &mut [u8]) {
        signature.copy_from_slice(&self.0.sign(data));
    }

    fn signature_len(&self) -> usize {
        ResetKey::SIGNATURE_LEN
    }

    fn verify(&self, data: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
        if self.0.verifies(data, signature) { Ok(()) } else { Err(CryptoError) }
    }
}
