//! Serves a folder over HTTP/3 through AF_XDP: `h3_server eth0 '[::]:4433' www cert.pem key.pem`

use qxdp_h3::{Identity, Limits, Server, Site};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, interface, address, folder, cert, key] = &std::env::args().collect::<Vec<_>>()[..]
    else {
        anyhow::bail!("usage: h3_server INTERFACE ADDR:PORT FOLDER CERT KEY");
    };
    let server = Server::new(Site::open(folder)?, Limits::default());
    let config = server.quic_config(&Identity::load(cert, key)?, quinn_xdp::transport_preset())?;

    let nic = quinn_xdp::Interface::open(interface)?;
    let endpoint = quinn_xdp::server(&nic, config, address.parse()?)?;
    println!("listening on {} in {} mode", endpoint.local_addr()?, nic.datapath());
    server.serve(endpoint).await;
    Ok(())
}
