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
use quinn_xdp::Interface;
use qxdp_h3::{Client, Identity, Limits, Server, Site, Trust};
use qxdp_lab::{Host, Lab};
use tokio::{task::JoinSet, time::sleep};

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
    Host::new()?;
    let (lab, progress) = (Lab::routed(), Arc::<Progress>::default());
    lab.router().try_run(
        "ip address add 192.0.2.253/24 dev to-server; \
         nft 'add table inet t; add chain inet t c { type filter hook forward priority 0; }; \
              add rule inet t c meta l4proto udp numgen random mod 100 < 1 drop'",
    )?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (outcome, disruptions) = thread::scope(|scope| {
        let disrupter = scope.spawn(|| disrupt(&lab, &progress.stop));
        let outcome = runtime.block_on(soak(&lab, Duration::from_secs(options.seconds), &progress));
        progress.stop.store(true, Relaxed);
        (outcome, disrupter.join())
    });
    println!(
        "{} link flaps, route changes and neighbour flushes",
        disruptions.ok().context("the disrupter failed")??
    );
    outcome
}

async fn soak(lab: &Lab, duration: Duration, progress: &Arc<Progress>) -> Result<()> {
    let [server_nic, client_nic] =
        [&lab.server, &lab.client].map(|host| host.within(|| Interface::open("eth0")));
    let (nics, folder) = ([server_nic?, client_nic?], tempfile::tempdir()?);
    let (server, identity) = (
        Server::new(Site::open(&folder)?.synthetic(true), Limits::default()),
        Identity::self_signed(["192.0.2.1", "2001:db8::1"])?,
    );
    let (config, address) =
        (server.quic_config(&identity, quinn_xdp::transport_preset())?, "[::]:4433".parse()?);
    let endpoint = lab.server.within(|| quinn_xdp::server(&nics[0], config, address))?;
    tokio::spawn(async move { server.serve(endpoint).await });
    let descriptors = open_descriptors()?;

    let mut clients = JoinSet::new();
    for _ in 0..CLIENTS {
        clients.spawn(churn(
            lab.client.clone(),
            nics[1].clone(),
            Trust::identity(&identity),
            progress.clone(),
        ));
    }
    let (started, mut quarters) = (Instant::now(), [(0.0, 0.0); 4]);
    while started.elapsed() < duration {
        tokio::select! {
            Some(failed) = clients.join_next() => failed??,
            () = sleep(Duration::from_millis(250)) => {}
        }
        let (sum, count) =
            &mut quarters[((4.0 * started.elapsed().div_duration_f64(duration)) as usize).min(3)];
        (*sum, *count) = (*sum + resident_mib()?, *count + 1.0);
    }
    progress.stop.store(true, Relaxed);
    clients.join_all().await.into_iter().collect::<Result<()>>()?;

    // Closed connections linger for three probe time-outs, and hold their sockets until then.
    let settled = || {
        anyhow::Ok(
            open_descriptors()? <= descriptors
                && nics.iter().all(|nic| nic.stats().frames_sending == 0),
        )
    };
    let deadline = Instant::now() + Duration::from_secs(60);
    while !settled()? && Instant::now() < deadline {
        sleep(Duration::from_millis(250)).await;
    }
    let (transfers, bytes) = (progress.transfers.load(Relaxed), progress.bytes.load(Relaxed));
    println!(
        "{transfers} connections carried {:.1} GiB in {duration:?}, with no failure and no wrong byte",
        bytes as f64 / f64::from(1 << 30)
    );
    let memory = quarters.map(|(sum, count): (f64, f64)| sum / count);
    println!("mean resident MiB in each quarter: {memory:.1?}");
    println!("descriptors: {descriptors} before and {} after", open_descriptors()?);
    for (name, stats) in ["server", "client"].into_iter().zip(nics.each_ref().map(Interface::stats))
    {
        let (share, frames, lost, sending) =
            (100.0 * stats.xdp_share(), stats.frames, stats.frames_lost, stats.frames_sending);
        println!(
            "{name}: {share:.1}% of packets on AF_XDP; {frames} frames, {lost} lost, {sending} still sending"
        );
        ensure!(lost == 0 && share > 90.0, "the {name} lost frames or left the fast path");
    }
    ensure!(settled()?, "descriptors or frames did not come back");
    ensure!(memory[3] <= memory[1] * MEMORY_SLACK, "memory grew");
    Ok(())
}

/// A new socket and a new connection for every transfer.
async fn churn(host: Host, nic: Interface, trust: Trust, progress: Arc<Progress>) -> Result<()> {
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

fn disrupt(lab: &Lab, stop: &AtomicBool) -> Result<usize> {
    // Taking a link down removes its routes and its IPv6 addresses.
    let flap = |address, gateways: [&str; 2]| {
        format!(
            "ip link set eth0 down; sleep 0.5; ip link set eth0 up; ip address add {address}/64 dev eth0 nodad; \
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
