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
use serde_json::json;

use super::{Options, Report, Spread, in_turns};
use crate::{
    chart::{Chart, Shape},
    role::usage::idle_seconds,
    testbed::{Link, TARGET, Unavailable, qxdp},
};

const FILE_BYTES: u64 = 256 << 20;
const SERVERS: [&str; 3] = ["qxdp", "gtlsserver", "caddy"];
/// Both are on kernel sockets. gtlsclient shares no code with us.
const CLIENTS: [&str; 2] = ["qxdp get", "gtlsclient"];
const CADDYFILE: &str = "{\nadmin off\nauto_https off\nocsp_stapling off\nskip_install_trust\n}\n\
                         :4433 {\ntls cert.pem key.pem\nroot * www\nfile_server\n}\n";

#[derive(Serialize)]
struct Download {
    goodput_mbps: f64,
    server_core_share: f64,
}

pub(super) fn run(options: &Options) -> Result<Report> {
    // Both clients save the file, and a disk must not set the pace.
    let folder = tempfile::tempdir_in("/dev/shm")?;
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
            let share = Spread::of(runs, |run| run.server_core_share).median;
            let mut line = format!("{label:<24} {value:.0} Mbit/s with {share:.2} of a core");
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

    // gtlsclient's exit code says nothing.
    let copy = folder.join("file");
    ensure!(
        qxdp_lab::same_contents(&folder.join("www/file"), &copy).unwrap_or(false),
        "{client} did not get the file from {server}: {}",
        fetched.stderr
    );
    fs::remove_file(copy)?;
    let (received, sent) = lab.server.kernel_udp_datagrams();
    ensure!(
        server != SERVERS[0] || received + sent < FILE_BYTES / 1500 / 100,
        "the run is void: over 1% of packets went through the kernel"
    );
    Ok(Download {
        goodput_mbps: FILE_BYTES as f64 * 8.0 / 1e6 / seconds,
        server_core_share: 1.0 - idle / seconds,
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
        "qxdp get" => (qxdp()?.into(), format!("get {url} --cacert cert.pem -o file")),
        "gtlsserver" => (name.into(), format!("-q -d www {ip} {port} key.pem cert.pem")),
        "gtlsclient" => {
            (name.into(), format!("-q --exit-on-all-streams-close --download=. {ip} {port} {url}"))
        }
        _ => (std::env::var_os("QXDP_CADDY").unwrap_or(name.into()), "run".into()),
    };
    let mut command = host.pinned_command(core, program);
    command.args(arguments.split(' '));
    command.envs(["HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"].map(|name| (name, folder)));
    command.current_dir(folder);
    Ok(command)
}
