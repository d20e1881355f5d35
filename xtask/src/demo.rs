//! A download, small requests and small datagrams, each over AF_XDP and then over the kernel.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use qxdp_lab::{Lab, Process, same_contents, write_random_file};
use serde_json::Value;

use crate::{
    shell::{Run, as_root, build_release, has_program, is_root},
    system,
};

/// The part of the demo that runs as root.
pub(crate) const IN_NAMESPACES: &str = "demo-in-namespaces";
const SIZE: u64 = 512 << 20;
/// Left in the folder when bytes differ, which falling back must not hide.
const DAMAGED: &str = "damaged";
/// The benchmarks that follow the download, and what each row is called.
const BENCHMARKS: [(&str, &str); 2] =
    [("requests", "1 KiB requests a second"), ("udp", "64-byte datagrams a second")];

pub(crate) fn run() -> Result<()> {
    system::install(system::BUILD)?;
    let [perf, qxdp] = build_release(["qxdp-perf", "qxdp"])?;
    let folder = tempfile::tempdir()?;
    // The server drops its capabilities, after which even root needs permission.
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755))?;
    write_random_file(&folder.path().join("file"), SIZE)?;
    fs::set_permissions(folder.path().join("file"), fs::Permissions::from_mode(0o644))?;

    let attempt = || {
        ensure!(
            is_root() || has_program("sudo"),
            "making namespaces needs root, and there is no sudo"
        );
        system::install(system::LAB)?;
        let mut command = as_root(std::env::current_exe()?, []);
        let status = command.arg(IN_NAMESPACES).args([&qxdp, &perf]).arg(folder.path()).status()?;
        ensure!(status.success(), "see the message above");
        Ok(())
    };
    let Err(error) = attempt() else {
        return Ok(());
    };
    ensure!(!folder.path().join(DAMAGED).exists(), "the file did not arrive whole");
    eprintln!("AF_XDP cannot be had here ({error:#}), so the transfer runs over loopback");
    let Download { mbps, .. } =
        download([Command::new(&qxdp), Command::new(&qxdp)], &[], "127.0.0.1:0", folder.path())?;
    println!("kernel, over loopback: {mbps:.0} Mbit/s; all {} MiB match", SIZE >> 20);
    Ok(())
}

pub(crate) fn in_namespaces(qxdp: &Path, perf: &Path, folder: &Path) -> Result<()> {
    let cores = qxdp_lab::cores()?;
    let on_wire = |flags: &[&str]| {
        let lab = Lab::try_pair(1)?;
        lab.send_packets_singly()?;
        let ends = [(&lab.server, cores[0]), (&lab.client, cores[cores.len() - 1])];
        for (host, core) in ends {
            host.pin_napi("eth0", core)?;
        }
        let commands = ends.map(|(host, core)| host.pinned_command(core, qxdp));
        download(commands, flags, "192.0.2.1:4433", folder)
    };
    let (ours, kernel) = (on_wire(&["--interface", "eth0"])?, on_wire(&[])?);
    println!("{:<28}{:>10}{:>10}{:>10}", "", "AF_XDP", "kernel", "speed-up");
    println!("{}", row("A download, Mbit/s", [ours.mbps, kernel.mbps]));
    for (name, title) in BENCHMARKS {
        // AF_XDP has worked by now, so a failure here is no reason to fall back to loopback.
        match benchmark(perf, name) {
            Ok(rates) => println!("{}", row(title, rates)),
            Err(error) => println!("{title:<28}not measured: {error:#}"),
        }
    }
    println!(
        "\nIn each download all {} MiB match, and in the first {:.1}% of packets took AF_XDP.",
        SIZE >> 20,
        100.0 * ours.xdp_share
    );
    println!(
        "One run each, with a core for each end. `cargo xtask bench report` measures properly."
    );
    Ok(())
}

fn row(title: &str, [ours, kernel]: [f64; 2]) -> String {
    format!("{title:<28}{ours:>10.0}{kernel:>10.0}{:>9.2}x", ours / kernel)
}

/// Runs one round of a benchmark, and returns the rates of AF_XDP and of the kernel.
fn benchmark(perf: &Path, name: &str) -> Result<[f64; 2]> {
    let report = Command::new(perf).args(["bench", name, "--json", "--rounds", "1"]).read()?;
    let report: Value = serde_json::from_str(&report)?;
    if let Some(reason) = report["unavailable"].as_str() {
        bail!("{reason}");
    }
    let rate = |contestant: &str| {
        report["results"][contestant]["value"]["median"].as_f64().context("the report lacks a rate")
    };
    Ok([rate("xdp")?, rate("kernel")?])
}

struct Download {
    mbps: f64,
    xdp_share: f64,
}

/// Serves `folder/file`, downloads it, and compares the bytes.
fn download(
    [mut server, mut client]: [Command; 2],
    flags: &[&str],
    listen: &str,
    folder: &Path,
) -> Result<Download> {
    let mut server =
        Process::spawn(server.arg("serve").arg(folder).args(["--listen", listen]).args(flags));
    while !server.output().contains("listening on") {
        ensure!(server.is_running(), "{}", server.finish().stderr.trim());
        std::thread::sleep(Duration::from_millis(10));
    }
    let advice = server.wait_for("qxdp get --cacert");
    let [_, _, _, certificate, origin] = advice.split_whitespace().collect::<Vec<_>>()[..] else {
        bail!("cannot read the server's advice: {advice}");
    };
    let downloads = tempfile::tempdir()?;
    let copy = downloads.path().join("copy");
    client
        .args(["get", &format!("{origin}file"), "--json", "--cacert", certificate, "-o"])
        .arg(&copy)
        .args(flags);
    let report = client.read();
    server.signal("TERM");
    server.finish();

    if report.is_err() || !same_contents(&folder.join("file"), &copy)? {
        fs::write(folder.join(DAMAGED), "")?;
        bail!("the download failed, or differs from the file");
    }
    let report: Value = serde_json::from_str(&report?)?;
    let number = |name| report[name].as_f64().context("the client's report lacks a field");
    Ok(Download { mbps: number("goodput_mbps")?, xdp_share: number("xdp_share")? })
}
