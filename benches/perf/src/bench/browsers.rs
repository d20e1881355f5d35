//! A page and five large files in Chromium and in Firefox, over a slow and distant path.

mod browser;
mod page;

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use qxdp_lab::{Lab, Path, Process, Relay};
use serde_json::json;

use super::{
    options::Options,
    rounds::in_turns,
    servers::{Server, counters},
    summary::{Report, Spread},
};
use crate::{
    site::Site,
    testbed::{Link, TARGET, Unavailable},
};
use browser::{Browser, certify};
use page::{FileTimes, LARGE_FILES, Page, Visit};

const PATH: Path = Path::new(20.0, Duration::from_millis(80), Duration::from_millis(80));
const BROWSERS: [Browser; 2] = [Browser::Chromium, Browser::Firefox];
const SERVERS: [Server; 2] = [Server::Xdp, Server::Gtlsserver("-q")];
/// A visit takes about 20 s with the browser's start.
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// A name, and a time that a visit has under it.
type Figure<T> = (&'static str, fn(&T) -> f64);

/// The times that are compared between the servers. Of the large files, the slowest counts.
const COMPARED: [Figure<Visit>; 5] = [
    ("script", |visit| visit.script),
    ("late-script", |visit| visit.late_script),
    ("load", |visit| visit.load),
    ("first-byte", |visit| Spread::of(&visit.files, |file| file.first_byte).max),
    ("last-byte", |visit| Spread::of(&visit.files, |file| file.last_byte).max),
];
/// The table of `docs/performance.md`, with a column for each of those times.
const TABLE_HEADER: &str = "
| Browser | Server | Script | Late script | Page | All five have begun | All five are whole |
|---|---|---|---|---|---|---|";
const OF_EACH_FILE: [Figure<FileTimes>; 3] = [
    ("headers", |file| file.headers),
    ("first bytes", |file| file.first_byte),
    ("last bytes", |file| file.last_byte),
];

pub(super) fn run(options: &Options) -> Result<Report> {
    ensure!(!options.hosts.are_real(), Unavailable::on_real_hosts());
    let mut page = Page::default();
    let site = Site::new(|www| Page::write(www).map(|written| page = written))?;
    certify(&site)?;

    // A visit is long, and the path sets its times, so a few rounds are enough.
    let options = &Options { rounds: options.rounds.div_ceil(3), ..options.clone() };
    let mut report = Report::new(options, Link::Wire);
    report.lines.push("Times are in ms. Every byte was right, and came over HTTP/3.".into());
    let mut table = vec![TABLE_HEADER.to_string()];
    for browser in BROWSERS {
        let visits = in_turns(options, SERVERS.len(), |index| {
            let server = SERVERS[index];
            visit(browser, server, &site, &page)
                .with_context(|| format!("{} cannot visit {}", browser.name(), server.name()))
        })?;
        summarise(&mut report, browser, &visits);
        for (server, visits) in SERVERS.iter().zip(&visits) {
            let cells = COMPARED.map(|(_, time)| format!("{:.0}", Spread::of(visits, time).median));
            table.push(format!("| {browser:?} | {} | {} |", server.name(), cells.join(" | ")));
        }
    }
    report.lines.extend(table);
    Ok(report)
}

fn visit(browser: Browser, server: Server, site: &Site, page: &Page) -> Result<Visit> {
    let lab = Lab::try_pair(1)?;
    lab.send_packets_singly()?;
    let _server = server.spawn_metered(&lab.server, None, site)?;
    let relay = lab.client.within(|| Relay::over(TARGET, PATH))?;
    let profile = tempfile::tempdir()?;
    let mut command = browser.command(&lab.client, site, relay.address, profile.path())?;

    let mut process = Process::spawn(&mut command);
    let visit = await_report(&mut process, page);
    // Killing the browser would leave its children to write in the profile as that is removed.
    process.signal("TERM");
    process.finish();
    let visit = visit?;
    if let Some(mode) = server.mode() {
        counters(&lab.server)?.check(mode)?;
    }
    Ok(visit)
}

fn await_report(browser: &mut Process, page: &Page) -> Result<Visit> {
    let deadline = Instant::now() + TIME_LIMIT;
    loop {
        let log = browser.output();
        if let Some(visit) = page.visit_in(&log)? {
            return Ok(visit);
        }
        ensure!(browser.is_running() && Instant::now() < deadline, "no report came:\n{log}");
        thread::sleep(Duration::from_millis(100));
    }
}

/// `visits` has the rounds of each of the [`SERVERS`].
fn summarise(report: &mut Report, browser: Browser, visits: &[Vec<Visit>]) {
    let browser = browser.name();
    for (server, visits) in SERVERS.iter().zip(visits) {
        let script = Spread::of(visits, |visit| visit.script);
        let late = Spread::of(visits, |visit| visit.late_script);
        let load = Spread::of(visits, |visit| visit.load);
        let name = server.name();
        report.lines.push(format!(
            "{browser} from {name}: script {script:.0}, late script {late:.0}, load {load:.0}"
        ));
        for (label, time) in OF_EACH_FILE {
            let mut line = format!("  {label:<12}");
            for file in 0..LARGE_FILES {
                let median = Spread::of(visits, |visit| time(&visit.files[file])).median;
                line += &format!("{median:>7.0}");
            }
            report.lines.push(line);
        }
        report.json["results"][browser][name] =
            json!({ "script": script, "late_script": late, "load": load, "runs": visits });
    }
    for (label, time) in COMPARED {
        let ratio = Spread::of_ratios(&visits[1], &visits[0], time);
        report.lines.push(format!("{browser}, {label}: qxdp is {ratio} times as good"));
        report.add_ratio(&format!("{browser}/{label}"), ratio);
    }
}
