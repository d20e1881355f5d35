//! Endpoints with `JumboPreset`.

use std::sync::Arc;

use quinn::Connection;
use quinn_xdp::{Builder, JumboPreset};
use qxdp_lab::Host;

use crate::support::{End, client_config, exchange, open, patiently, serve, server_config};

impl End {
    /// An endpoint on port 4433 with the preset for its link, which both serves and connects.
    pub(crate) fn jumbo(host: &Host, builder: Builder) -> Self {
        let nic = open(host, builder);
        let end = host.within(|| {
            let mut server = server_config();
            let mut client = client_config();
            let preset = JumboPreset::of(&nic);
            server.transport_config(Arc::new(preset.transport()));
            client.transport_config(Arc::new(preset.transport()));
            let mut endpoint = preset.server(&nic, server, "[::]:4433".parse().unwrap()).unwrap();
            endpoint.set_default_client_config(client);
            Self { endpoint, nic }
        });
        tokio::spawn(serve(end.endpoint.clone()));
        end
    }
}

/// Uses a connection until its packets may have `size` bytes.
pub(crate) async fn grow_to(connection: &Connection, size: u16) {
    patiently(async {
        while connection.stats().path.current_mtu < size {
            exchange(connection, 1).await;
        }
    })
    .await;
}
