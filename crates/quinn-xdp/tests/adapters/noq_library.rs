use std::{io, sync::Arc, time::Duration};

use noq::crypto::{CryptoError, HmacKey};
use noq::{ConnectionId, Endpoint, EndpointConfig, InvalidCid, ServerConfig, TokioRuntime};
use qxdp_quic::{Generator, Library, QuicSocket, ResetKey};

use super::socket::Socket;

pub enum Fork {}

impl Library for Fork {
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
        let socket = Box::new(Socket(socket));
        Endpoint::new_with_abstract_socket(config, server_config, socket, Arc::new(TokioRuntime))
    }
}

struct Ids(Generator);

impl noq::ConnectionIdGenerator for Ids {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&self.0.generate())
    }

    fn validate(&self, id: ConnectionId) -> Result<(), InvalidCid> {
        self.0.may_reset(&id).then_some(()).ok_or(InvalidCid)
    }

    fn cid_len(&self) -> usize {
        self.0.id_len()
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        self.0.lifetime()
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
        self.0.verifies(data, signature).then_some(()).ok_or(CryptoError)
    }
}
