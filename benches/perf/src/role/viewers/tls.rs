//! The settings of a client that acknowledges every second packet, as browsers do.
//!
//! quinn always offers the extension with which a server asks for fewer acknowledgements, and has no
//! setting against it. So its transport parameter is removed on the way to TLS.

use std::sync::Arc;

use anyhow::Result;
use quinn_proto::{
    ClientConfig, ConnectError, Side, TransportConfig, VarInt,
    coding::Codec,
    crypto::{self, Session, rustls::QuicClientConfig},
    transport_parameters::TransportParameters,
};

use crate::role::insecure;

/// The ID of the transport parameter `min_ack_delay`, in the draft that quinn follows.
const MIN_ACK_DELAY: u64 = 0xff04_de1b;
const STREAM_WINDOW_BYTES: u32 = 6 << 20;

pub(super) fn client_config() -> Result<ClientConfig> {
    let tls = WithoutAckFrequency(Arc::new(insecure::client_config(&[b"h3"])?));
    let mut transport = TransportConfig::default();
    transport.stream_receive_window(STREAM_WINDOW_BYTES.into());
    let mut config = ClientConfig::new(Arc::new(tls));
    config.transport_config(Arc::new(transport));
    Ok(config)
}

struct WithoutAckFrequency(Arc<QuicClientConfig>);

impl crypto::ClientConfig for WithoutAckFrequency {
    fn start_session(
        self: Arc<Self>,
        version: u32,
        server_name: &str,
        parameters: &TransportParameters,
    ) -> Result<Box<dyn Session>, ConnectError> {
        let parameters =
            without_min_ack_delay(parameters).expect("quinn reads what it has written");
        self.0.clone().start_session(version, server_name, &parameters)
    }
}

fn without_min_ack_delay(parameters: &TransportParameters) -> Result<TransportParameters> {
    let mut encoded = Vec::new();
    parameters.write(&mut encoded);
    let mut kept = Vec::new();
    let mut rest = &encoded[..];
    while !rest.is_empty() {
        let id = VarInt::decode(&mut rest)?;
        let len = VarInt::decode(&mut rest)?;
        let (value, next) = rest.split_at(len.into_inner() as usize);
        if id.into_inner() != MIN_ACK_DELAY {
            id.encode(&mut kept);
            len.encode(&mut kept);
            kept.extend(value);
        }
        rest = next;
    }
    Ok(TransportParameters::read(Side::Server, &mut &kept[..])?)
}
