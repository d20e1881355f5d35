//! A file server's everyday work: many clients on slow paths, which acknowledge every second packet.

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use qxdp_lab::write_random_file;
use serde_json::{Value, json};

use super::{
    costs::{Cost, Costs},
    options::Options,
    rounds::in_turns,
    servers::Server,
    summary::Report,
};
use crate::{
    cost,
    counters::ModeChoice,
    role::{usage::Usage, viewers::Viewing},
    site::Site,
    sys::cpu_seconds_of_process,
    testbed::{End, Link, Role, TARGET, Testbed},
};

/// A viewer needs over two minutes for this.
const FILE_BYTES: u64 = 32 << 20;
const GTLSSERVER: &str = "gtlsserver";
/// The names and flags of the contestants that are a `server` role.
const ROLES: [(&str, &str); 3] =
    [("xdp", "--stack xdp"), ("block", "--stack xdp --spin-time 0"), ("kernel", "--stack kernel")];

#[derive(Args, Clone)]
#[command(next_help_heading = "For `viewers`")]
pub(super) struct Settings {
    /// Leave out the instruction counts, which need a guest
    #[arg(long)]
    wire_only: bool,
    /// The viewers on `wire`, in `waits` too. They share one core, which must keep up
    #[arg(long, default_value_t = 150, value_parser = value_parser!(u32).range(1..=10_000))]
    pub(super) viewers: u32,
    /// The viewers of the guest. The host must emulate it fast enough
    #[arg(long, default_value_t = cost::VIEWERS, value_parser = value_parser!(u32).range(1..=1000))]
    guest_viewers: u32,
}

pub(super) fn run(options: &Options) -> Result<Report> {
    let mut report = on_wire(options)?;
    if !options.viewers.wire_only {
        // A count varies less than a time, and takes longer.
        let viewers = options.viewers.guest_viewers;
        let counts = cost::viewers(viewers, options.rounds.div_ceil(3), options.milliseconds)?;
        report.json["guest_viewers"] = json!(viewers);
        report.lines.push(counts.table());
        for (name, ratio) in counts.ratios() {
            report.add_ratio(name.trim_start_matches("viewers/"), *ratio);
        }
        report.json["guest"] = counts.json;
    }
    Ok(report)
}

pub(super) fn site() -> Result<Site> {
    Site::new(|www| write_random_file(&www.join("file"), FILE_BYTES))
}

/// Runs the viewers on `wire` against a `server` role with these flags.
pub(super) fn measure_role(options: &Options, site: &Site, flags: &str) -> Result<Cost> {
    let testbed = options.testbed(Link::Wire)?;
    testbed.lab()?;
    let line = format!("server {flags} --folder {}", site.www().display());
    let mut server = testbed.start(End::Server, &line)?;
    let cost = measure(options, site, &testbed, server.id(), || server.go())?;
    let usage: Usage = server.read()?;
    testbed.check_paths(&usage, ModeChoice::of(flags))?;
    Ok(Cost { shares: usage.shares(), ..cost })
}

fn on_wire(options: &Options) -> Result<Report> {
    let site = site()?;
    let roles = options.contestants_or(&ROLES);
    let mut names: Vec<&str> = roles.iter().map(|&(name, _)| name).collect();
    if options.contestant.is_empty() {
        names.push(GTLSSERVER);
    }
    let runs = in_turns(options, names.len(), |index| {
        let cost = match roles.get(index) {
            Some((_, flags)) => measure_role(options, &site, flags),
            None => measure_gtlsserver(options, &site),
        };
        cost.with_context(|| format!("{} on wire", names[index]))
    })?;

    let viewers = options.viewers.viewers;
    let mut report = Report::new(options, Link::Wire);
    report.json["viewers"] = json!(viewers);
    let mut costs = Costs::new(report, "Server CPU, s a GiB", "Mbit/s");
    costs.add(&format!("{viewers} viewers on `wire`"), "wire/", &names, &runs);
    Ok(costs.finish())
}

fn measure_gtlsserver(options: &Options, site: &Site) -> Result<Cost> {
    let testbed = options.testbed(Link::Wire)?;
    let core = testbed.cores[End::Server as usize];
    let server = Server::GTLSSERVER.spawn(&testbed.lab()?.server, Some(core), site)?;
    measure(options, site, &testbed, server.id(), || Ok(()))
}

/// Calls `at_each_end` as the measurement begins, and as it ends.
fn measure(
    options: &Options,
    site: &Site,
    testbed: &Testbed<'_>,
    server_process: u32,
    mut at_each_end: impl FnMut() -> Result<()>,
) -> Result<Cost> {
    let napi = testbed.pin_interrupts()?.context("`wire` has NAPI threads")?;
    let cpu_seconds = || {
        let process = cpu_seconds_of_process(server_process).context("the server has ended")?;
        anyhow::Ok(process + napi.cpu_seconds()[End::Server as usize])
    };
    let line = format!(
        "viewers --target {TARGET} --file www/file --viewers {} --milliseconds {} --cores {}",
        options.viewers.viewers,
        options.milliseconds,
        testbed.cores[End::Client as usize]
    );
    let mut command = testbed.lab()?.client.command(std::env::current_exe()?);
    let mut viewers = Role::start(command.args(line.split(' ')).current_dir(site.folder()))?;

    viewers.go()?;
    viewers.read::<Value>()?;
    at_each_end()?;
    let before = cpu_seconds()?;
    let viewing: Viewing = viewers.read()?;
    let seconds = cpu_seconds()? - before;
    at_each_end()?;

    viewing.check_paths_were_full()?;
    let bytes = viewing.total_bytes() as f64;
    Ok(Cost {
        cpu: seconds * f64::from(1 << 30) / bytes,
        core_share: seconds / viewing.seconds,
        rate: 8.0 * bytes / 1e6 / viewing.seconds,
        shares: None,
    })
}
