//! `qxdp serve` beside other HTTP/3 servers: one file, one core each, and the same clients.

use std::{
    ffi::OsString,
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use qxdp_lab::{Host, Lab, Process};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    options::Options,
    rounds::in_turns,
    summary::{Report, Spread},
};
use crate::{
    chart::{Chart, Shape},
    role::usage::idle_seconds,
    testbed::{Link, TARGET, Unavailable, qxdp},
};

const FILE_BYTES: u64 = 256 << 20;
const SERVERS: [&str; 3] = ["qxdp", "gtlsserver", "caddy"];
/// `qxdp get` on AF_XDP and on a kernel socket, and a client that shares no code with us.
const CLIENTS: [&str; 3] = ["xdp", "kernel", "gtlsclient"];
const CADDYFILE: &str = "{\nadmin off\nauto_https off\nocsp_stapling off\nskip_install_trust\n}\n\
                         :4433 {\ntls cert.pem key.pem\nroot * www\nfile_server\n}\n";

#[derive(Serialize)]
struct Download {
    goodput_mbps: f64,
    server_cpu_seconds_per_gib: f64,
}

pub(super) fn run(options: &Options) -> Result<Report> {
    let folder = tempfile::tempdir()?;
    prepare(folder.path())?;
    let runs = in_turns(options, CLIENTS.len() * SERVERS.len(), |index| {
        let (client, server) = (CLIENTS[index / SERVERS.len()], SERVERS[index % SERVERS.len()]);
        download(options, folder.path(), server, client)
    })?;

    let (mut report, mut bars) = (Report::new(options, Link::Wire), Vec::new());
    let goodput = |run: &Download| run.goodput_mbps;
    for (client, by_server) in CLIENTS.iter().zip(runs.chunks(SERVERS.len())) {
        for (server, runs) in SERVERS.iter().zip(by_server) {
            let (label, value) = (format!("{server} to {client}"), Spread::of(runs, goodput));
            let cost = Spread::of(runs, |run| run.server_cpu_seconds_per_gib).median;
            let mut line = format!("{label:<24} {value:.0} Mbit/s at {cost:.2} CPU s/GiB");
            if *server != SERVERS[0] {
                let ratio = Spread::of_ratios(&by_server[0], runs, goodput);
                line += &format!("; qxdp is {ratio} times as good");
                report.add_ratio(&label, ratio);
            }
            report.lines.push(line);
            report.json["results"][&label] = json!({ "value": value, "runs": runs });
            bars.push(value.bar(&label));
        }
    }
    report
        .charts
        .push(Chart { title: "A file's goodput, Mbit/s".into(), shape: Shape::Bars(bars) });
    Ok(report)
}

fn prepare(folder: &Path) -> Result<()> {
    let made = rcgen::generate_simple_self_signed([TARGET.ip().to_string()])?;
    fs::write(folder.join("cert.pem"), made.cert.pem())?;
    fs::write(folder.join("key.pem"), made.signing_key.serialize_pem())?;
    fs::write(folder.join("Caddyfile"), CADDYFILE)?;
    fs::create_dir(folder.join("www"))?;
    fs::set_permissions(folder.join("www"), fs::Permissions::from_mode(0o755))?;
    Ok(qxdp_lab::write_random_file(&folder.join("www/file"), FILE_BYTES)?)
}

fn download(options: &Options, folder: &Path, server: &str, client: &str) -> Result<Download> {
    let testbed = options.testbed(Link::Wire)?;
    let (lab, [server_core, client_core]) = (testbed.lab()?, testbed.cores);
    let mut serving = Process::spawn(&mut pinned(&lab.server, server_core, folder, server)?);
    let deadline = Instant::now() + Duration::from_secs(10);
    while !is_listening(lab, server, &serving)? {
        let starting = serving.is_running() && Instant::now() < deadline;
        ensure!(starting, Unavailable(format!("{server} did not start: {}", serving.output())));
        thread::sleep(Duration::from_millis(10));
    }
    testbed.pin_interrupts()?;

    let (mut fetch, core) = (pinned(&lab.client, client_core, folder, client)?, server_core as u16);
    let (idle, started) = (idle_seconds(&[core]), Instant::now());
    let fetched = Process::run(&mut fetch);
    let (seconds, idle) = (started.elapsed().as_secs_f64(), idle_seconds(&[core]) - idle);

    // The clients discard the body, or saving it would set the pace. gtlsclient's exit code says
    // nothing, so count what the server sent too, of which headers are over 4%.
    let sent = lab.server.try_run("cat /sys/class/net/eth0/statistics/tx_bytes")?;
    ensure!(
        fetched.code == Some(0) && sent.trim().parse::<u64>()? > FILE_BYTES / 100 * 104,
        "the {client} client did not get the file from {server}: {}",
        fetched.stderr
    );
    let report: Value = serde_json::from_str(&fetched.stdout).unwrap_or_default();
    let (received, sent) = lab.server.kernel_udp_datagrams();
    ensure!(
        (server != "qxdp" || received + sent < FILE_BYTES / 1500 / 100)
            && (client != "xdp" || report["xdp_share"].as_f64() >= Some(0.99)),
        "the run is void: over 1% of packets went through the kernel"
    );
    // Attaching takes time that is not the server's, so `qxdp get` times itself.
    let transfer = report["seconds"].as_f64().unwrap_or(seconds);
    Ok(Download {
        goodput_mbps: FILE_BYTES as f64 * 8.0 / 1e6 / transfer,
        server_cpu_seconds_per_gib: (seconds - idle) * f64::from(1 << 30) / FILE_BYTES as f64,
    })
}

/// Our port is bound before AF_XDP is ready, so `qxdp` must say so itself.
fn is_listening(lab: &Lab, server: &str, process: &Process) -> Result<bool> {
    Ok(match server {
        "qxdp" => process.output().contains("through AF_XDP"),
        _ => !lab.server.try_run("ss -Huln sport = 4433")?.is_empty(),
    })
}

fn pinned(host: &Host, core: usize, folder: &Path, name: &str) -> Result<Command> {
    let (ip, port, url) = (TARGET.ip(), TARGET.port(), format!("https://{TARGET}/file"));
    let (program, arguments): (OsString, _) = match name {
        "qxdp" => (
            qxdp()?.into(),
            format!("serve www --listen {TARGET} --interface eth0 --cert cert.pem --key key.pem"),
        ),
        "xdp" => (qxdp()?.into(), format!("get {url} --cacert cert.pem --json -i eth0")),
        "kernel" => (qxdp()?.into(), format!("get {url} --cacert cert.pem --json")),
        "gtlsserver" => (name.into(), format!("-q -d www {ip} {port} key.pem cert.pem")),
        "gtlsclient" => (name.into(), format!("-q --exit-on-all-streams-close {ip} {port} {url}")),
        _ => (std::env::var_os("QXDP_CADDY").unwrap_or(name.into()), "run".into()),
    };
    let mut command = host.pinned_command(core, program);
    command.args(arguments.split(' '));
    command.envs(["HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"].map(|name| (name, folder)));
    command.current_dir(folder);
    Ok(command)
}
