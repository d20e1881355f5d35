//! A download, small requests and small datagrams, on the kernel, under `auto`, and on AF_XDP alone.

use std::{env, fs, net::UdpSocket, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use quinn_xdp::Interface;
use qxdp_lab::{Lab, same_contents, write_random_file};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    counters::Shares,
    role::outcome::Outcome,
    testbed::{Hosts, Link, Role, Run, Testbed, XDP_ONLY},
    work::{self, Work},
};

const FILE_MIB: u64 = 512;
const RUN_MILLISECONDS: u64 = 1000;
/// The flags of each column.
const STACKS: [&str; 3] = ["--stack kernel", "--stack xdp", XDP_ONLY];
const DOWNLOAD_SERVER: &str = "server --folder .";
const DOWNLOAD_CLIENT: &str = "client --path /file --once --output copy --milliseconds 600000";
/// The rows that follow the download.
const ROWS: [(&str, Work); 2] =
    [("1 KiB requests a second", work::REQUESTS), ("64-byte datagrams a second", work::DATAGRAMS)];

pub(crate) fn run() -> Result<()> {
    let download = Download::prepare()?;
    // Only this probe leads to the fallback, so the fallback cannot hide a failed download.
    if let Err(error) = try_attaching() {
        eprintln!("AF_XDP cannot be had here ({error:#}), so the transfer runs over loopback");
        let mbps = download.over_loopback()?;
        println!("kernel, over loopback: {mbps:.0} Mbit/s; all {FILE_MIB} MiB match");
        return Ok(());
    }

    let kernel = download.over_wire(STACKS[0])?;
    let auto = download.over_wire(STACKS[1])?;
    let xdp_only = download.over_wire(STACKS[2])?;
    println!("{:<28}{:>10}{:>18}{:>18}", "", "kernel", "auto", "AF_XDP alone");
    print_row("A download, Mbit/s", [&kernel, &auto, &xdp_only].map(Run::goodput_mbps));
    for (title, work) in ROWS {
        match rates(&work) {
            Ok(rates) => print_row(title, rates),
            Err(error) => println!("{title:<28}not measured: {error:#}"),
        }
    }
    let [by_xdp, by_trains] = Shares::cells(auto.server.shares());
    let percent = 100.0 * xdp_only.server.xdp_share.min(xdp_only.client.usage.xdp_share);
    println!(
        "\nIn each download all {FILE_MIB} MiB match. In the last, {percent:.1}% of packets took \
         AF_XDP.\n\
         Under `auto`, the default, {by_xdp} of the server's packets took AF_XDP, and {by_trains} \
         left in long\n\
         trains through the kernel, which it chooses where they cost less.\n\
         One run each, with a core for each end. All columns come from one quick build, which is\n\
         optimised less than a release. `cargo xtask bench report` measures properly."
    );
    Ok(())
}

fn try_attaching() -> Result<()> {
    let lab = Lab::try_pair(1)?;
    lab.send_packets_singly()?;
    lab.server.within(|| Interface::open("eth0"))?;
    Ok(())
}

fn print_row(title: &str, [kernel, auto, xdp_only]: [f64; 3]) {
    let cell = |rate: f64| format!("{rate:>11.0}{:>6.2}x", rate / kernel);
    println!("{title:<28}{kernel:>10.0}{}{}", cell(auto), cell(xdp_only));
}

/// The figures of one run on each of the [`STACKS`].
fn rates(work: &Work) -> Result<[f64; 3]> {
    let hosts = Hosts::default();
    let rate = |flags| {
        let run = work.run(&Testbed::new(&hosts, work.link, 1)?, flags, RUN_MILLISECONDS)?;
        anyhow::Ok((work.value)(&run))
    };
    Ok([rate(STACKS[0])?, rate(STACKS[1])?, rate(STACKS[2])?])
}

/// A file to serve, in a folder that also takes its copy.
struct Download {
    folder: TempDir,
}

impl Download {
    fn prepare() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        // The roles inherit this folder, so their flags need no path that could hold a space.
        env::set_current_dir(&folder)?;
        write_random_file(Path::new("file"), FILE_MIB << 20)?;
        Ok(Self { folder })
    }

    fn over_wire(&self, flags: &str) -> Result<Run> {
        // On a machine with one core, both ends share it.
        let cores = qxdp_lab::cores()?;
        let hosts = Hosts::on_cores(cores[0], cores[cores.len() - 1]);
        let testbed = Testbed::new(&hosts, Link::Wire, 1)?;
        let server = format!("{DOWNLOAD_SERVER} {flags}");
        let run = testbed.measure(&server, &format!("{DOWNLOAD_CLIENT} {flags}"))?;
        self.check_copy()?;
        Ok(run)
    }

    /// Needs no privilege, and returns the goodput in Mbit/s.
    fn over_loopback(&self) -> Result<f64> {
        let address = UdpSocket::bind("127.0.0.1:0")?.local_addr()?;
        let start = |line: &str, address_flag: &str| {
            let mut command = Command::new(env::current_exe()?);
            command.args(line.split(' ')).arg("--stack=kernel");
            Role::start(command.arg(format!("{address_flag}={address}")))
        };
        let _server = start(DOWNLOAD_SERVER, "--listen")?;
        let mut client = start(DOWNLOAD_CLIENT, "--target")?;
        client.go()?;
        client.read::<Value>()?;
        let outcome: Outcome = client.read()?;
        self.check_copy()?;
        Ok(outcome.goodput_mbps())
    }

    /// Compares the copy with the file, and removes it.
    fn check_copy(&self) -> Result<()> {
        let copy = self.folder.path().join("copy");
        let is_whole = same_contents(&self.folder.path().join("file"), &copy)?;
        ensure!(is_whole, "the download differs from the file");
        fs::remove_file(copy).context("cannot remove the copy")
    }
}
