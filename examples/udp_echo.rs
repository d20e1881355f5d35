//! Echoes UDP datagrams through AF_XDP: `udp_echo eth0 '[::]:7000'`

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, interface, address] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: udp_echo INTERFACE ADDR:PORT");
    };
    let nic = qxdp_udp::Interface::open(interface)?;
    let socket = nic.bind(address.parse()?)?;
    println!("listening on {} in {} mode", socket.local_addr()?, nic.datapath());

    let mut buffer = vec![0; 65_536];
    loop {
        let (len, peer) = socket.recv_from(&mut buffer).await?;
        if let Err(error) = socket.send_to(&buffer[..len], peer).await {
            eprintln!("cannot answer {peer}: {error}");
        }
    }
}
