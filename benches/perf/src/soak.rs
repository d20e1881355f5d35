//! Transfers under connection churn, link flaps, route changes and loss, with every byte checked.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use quinn_xdp::{Interface, XdpMode};
use qxdp_h3::{Client, Identity, Limits, Server, Site, Trust};
use qxdp_lab::{Host, Lab};
use tokio::{task::JoinSet, time::sleep};

use crate::role::process::runtime;

const CLIENTS: usize = 16;
/// How far the last quarter's mean memory may exceed the second's, since the load is random.
const MEMORY_SLACK: f64 = 1.1;

/// Run transfers under churn, and check bytes, frames, memory and descriptors
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(10..=604_800))]
    seconds: u64,
}

#[derive(Default)]
struct Progress {
    stop: AtomicBool,
    transfers: AtomicU64,
    bytes: AtomicU64,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    // Without root, this fails with a message where `Lab::routed` would panic.
    Host::new()?;
    let lab = Lab::routed();
    let progress = Arc::<Progress>::default();
    // The router gets a second address for the route changes, and loses 1% of the packets.
    lab.router().try_run(
        "ip address add 192.0.2.253/24 dev to-server; \
         nft 'add table inet t; add chain inet t c { type filter hook forward priority 0; }; \
              add rule inet t c meta l4proto udp numgen random mod 100 < 1 drop'",
    )?;
    let runtime = runtime()?;
    let (outcome, disruptions) = thread::scope(|scope| {
        let disrupter = scope.spawn(|| disrupt(&lab, &progress.stop));
        let outcome = runtime.block_on(soak(&lab, Duration::from_secs(options.seconds), &progress));
        progress.stop.store(true, Relaxed);
        (outcome, disrupter.join())
    });
    let disruptions = disruptions.ok().context("the disrupter failed")??;
    println!("{disruptions} link flaps, route changes and neighbour flushes");
    outcome
}

async fn soak(lab: &Lab, duration: Duration, progress: &Arc<Progress>) -> Result<()> {
    // The server may send trains, and the client keeps to its rings.
    let server_nic = lab.server.within(|| Interface::open("eth0"))?;
    let client_nic =
        lab.client.within(|| Interface::builder("eth0").mode(XdpMode::Native).open())?;
    let folder = tempfile::tempdir()?;
    let server = Server::new(Site::open(&folder)?.synthetic(true), Limits::default());
    let identity = Identity::self_signed(["192.0.2.1", "2001:db8::1"])?;
    let config = server.quic_config(&identity, quinn_xdp::transport_preset())?;
    let address = "[::]:4433".parse()?;
    let endpoint = lab.server.within(|| quinn_xdp::server(&server_nic, config, address))?;
    tokio::spawn(async move { server.serve(endpoint).await });
    let descriptors = open_descriptors()?;

    let mut clients = JoinSet::new();
    for _ in 0..CLIENTS {
        let trust = Trust::identity(&identity);
        clients.spawn(churn(lab.client.clone(), client_nic.clone(), trust, progress.clone()));
    }
    let mut samples_mib = Vec::new();
    let started = Instant::now();
    while started.elapsed() < duration {
        tokio::select! {
            Some(failed) = clients.join_next() => failed??,
            () = sleep(Duration::from_millis(250)) => {}
        }
        samples_mib.push(resident_mib()?);
    }
    progress.stop.store(true, Relaxed);
    clients.join_all().await.into_iter().collect::<Result<()>>()?;

    // Closed connections linger for three probe time-outs, and hold their sockets until then.
    let nics = [("server", server_nic), ("client", client_nic)];
    let is_settled = || {
        let is_sending = nics.iter().any(|(_, nic)| nic.stats().frames_sending > 0);
        anyhow::Ok(open_descriptors()? <= descriptors && !is_sending)
    };
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_settled()? && Instant::now() < deadline {
        sleep(Duration::from_millis(250)).await;
    }

    let transfers = progress.transfers.load(Relaxed);
    let gib = progress.bytes.load(Relaxed) as f64 / f64::from(1 << 30);
    println!(
        "{transfers} connections carried {gib:.1} GiB in {duration:?}, with no failure and no \
         wrong byte"
    );
    let memory = [0, 1, 2, 3].map(|quarter| {
        let count = samples_mib.len();
        let samples = &samples_mib[quarter * count / 4..(quarter + 1) * count / 4];
        samples.iter().sum::<f64>() / samples.len() as f64
    });
    println!("mean resident MiB in each quarter: {memory:.1?}");
    println!("descriptors: {descriptors} before and {} after", open_descriptors()?);
    for (name, nic) in &nics {
        let stats = nic.stats();
        let percent = 100.0 * stats.xdp_share();
        println!(
            "{name}: {percent:.1}% of packets on AF_XDP and {:.1}% in trains; {} frames, {} lost, \
             {} still sending",
            100.0 * stats.train_share(),
            stats.frames,
            stats.frames_lost,
            stats.frames_sending
        );
        ensure!(stats.frames_lost == 0, "the {name} lost frames");
        ensure!(stats.fallback_share() < 0.1, "the {name} left the fast path");
    }
    ensure!(is_settled()?, "descriptors or frames did not come back");
    ensure!(memory[3] <= memory[1] * MEMORY_SLACK, "memory grew");
    Ok(())
}

/// A new socket and a new connection for every transfer.
async fn churn(host: Host, nic: Interface, trust: Trust, progress: Arc<Progress>) -> Result<()> {
    // A synthetic body counts from 0 to 250, again and again.
    let pattern: Vec<u8> = (0..1 << 17).map(|n| (n % 251) as u8).collect();
    while !progress.stop.load(Relaxed) {
        let any = "[::]:0".parse()?;
        let client = Client::new(
            host.within(|| quinn_xdp::client(&nic, any))?,
            &trust,
            quinn_xdp::transport_preset(),
        )?;
        let server = if fastrand::bool() { "192.0.2.1" } else { "2001:db8::1" };
        let mut connection =
            client.connect_timeout(Duration::from_secs(60)).connect(server, 4433).await?;
        // Short and long bodies are about equally common.
        let len = fastrand::usize(..1 << fastrand::u32(4..24));
        let mut response = connection
            .send(http::Request::get(format!("https://localhost/synthetic/{len}")).body(())?)
            .await?;
        let mut position = 0;
        while let Some(chunk) = response.chunk().await? {
            ensure!(pattern[position % 251..].starts_with(&chunk), "a wrong byte near {position}");
            position += chunk.len();
        }
        ensure!(position == len, "{position} bytes came of {len}");
        progress.transfers.fetch_add(1, Relaxed);
        progress.bytes.fetch_add(len as u64, Relaxed);
    }
    Ok(())
}

/// Makes a disruption every three seconds until `stop` is set, and returns how many it made.
fn disrupt(lab: &Lab, stop: &AtomicBool) -> Result<usize> {
    // Taking a link down removes its routes and its IPv6 addresses.
    let flap = |address, gateways: [&str; 2]| {
        format!(
            "ip link set eth0 down; sleep 0.5; ip link set eth0 up
             ip address add {address}/64 dev eth0 nodad
             ip route replace default via {}; ip route replace default via {}",
            gateways[0], gateways[1]
        )
    };
    let steps = [
        (&lab.server, "ip route replace default via 192.0.2.253".into()),
        (&lab.server, flap("2001:db8::1", ["192.0.2.254", "2001:db8::fe"])),
        (&lab.server, "ip neighbour flush all".into()),
        (&lab.client, flap("2001:db8:1::2", ["198.51.100.254", "2001:db8:1::fe"])),
        (&lab.client, "ip neighbour flush all".into()),
    ];
    for (count, (host, script)) in steps.iter().cycle().enumerate() {
        thread::sleep(Duration::from_secs(3));
        if stop.load(Relaxed) {
            return Ok(count);
        }
        host.try_run(script)?;
    }
    Ok(0)
}

fn open_descriptors() -> Result<usize> {
    Ok(fs::read_dir("/proc/self/fd")?.count())
}

fn resident_mib() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| {
        line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse::<f64>().ok()
    });
    Ok(kib.context("no VmRSS")? / 1024.0)
}
