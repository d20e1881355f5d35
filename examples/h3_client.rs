//! Downloads over HTTP/3 through AF_XDP: `h3_client eth0 https://192.0.2.1:4433/a cert.pem a.out`

use std::io::Write;

use qxdp_h3::{Client, Trust};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, interface, url, cert, output] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: h3_client INTERFACE URL CERT OUTPUT");
    };
    let url: http::Uri = url.parse()?;
    let nic = quinn_xdp::Interface::open(interface)?;
    let endpoint = quinn_xdp::client(&nic, "[::]:0".parse()?)?;
    let client = Client::new(endpoint, &Trust::file(cert)?, quinn_xdp::transport_preset())?;

    let mut connection =
        client.connect(url.host().unwrap_or(""), url.port_u16().unwrap_or(443)).await?;
    let mut response = connection.send(http::Request::get(url).body(())?).await?;
    anyhow::ensure!(response.status().is_success(), "HTTP {}", response.status());
    let mut file = std::io::BufWriter::new(std::fs::File::create(output)?);
    while let Some(chunk) = response.chunk().await? {
        file.write_all(&chunk)?;
    }
    file.flush()?;
    println!("{:.0}% of packets took AF_XDP", 100.0 * nic.stats().xdp_share());
    Ok(())
}
