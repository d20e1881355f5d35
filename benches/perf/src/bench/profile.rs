//! Where the server's core spends its time while it sends a file, from `perf`.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{
    chart::Chart,
    options::Options,
    summary::{Report, Spread},
};
use crate::testbed::{End, Link, Unavailable};

const CATEGORIES: [&str; 5] = ["packet I/O", "crypto", "QUIC", "file I/O", "other"];
const LEAST_SAMPLES: usize = 100;

/// A category, and the parts of symbols that belong to it. The first rule that matches decides.
type Rule = (&'static str, &'static str);

/// A kernel sample is judged by its whole stack, since one copy routine serves files and packets.
const KERNEL_RULES: [Rule; 3] = [
    ("idle", "default_idle safe_halt cpuidle_enter"),
    ("file I/O", "preadv pread openat statx fstat sys_close"),
    ("packet I/O", "sys_send sys_recv napi net_rx epoll xsk_ timerfd do_idle"),
];
/// A user sample is judged by its function. The runtime, the allocator and copies count as QUIC.
const USER_RULES: [Rule; 4] = [
    ("crypto", "aes gcm aead AEAD aws_lc rustls chacha sha2 sha256"),
    ("file I/O", "qxdp_h3::site memset"),
    (
        "packet I/O",
        "qxdp_udp qxdp_engine qxdp_umem qxdp_wire quinn_xdp quinn_udp xsk_ mio:: \
         syscall sendmsg sendto epoll",
    ),
    (
        "QUIC",
        "quinn h3 http tokio bytes alloc core:: std:: hashbrown mi_ rand \
         memmove memcpy memcmp clock_gettime [vdso]",
    ),
];

pub(super) fn run(options: &Options) -> Result<Report> {
    let mut report = Report::new(options, Link::Wire);
    let mut bars = Vec::new();
    for stack in ["xdp", "kernel"] {
        let script = record(options, stack)?;
        let samples = script.split("\n\n").filter(|sample| !sample.trim().is_empty());
        let busy: Vec<_> = samples.map(categorise).filter(|category| *category != "idle").collect();
        ensure!(busy.len() >= LEAST_SAMPLES, Unavailable("perf took too few samples".into()));

        let mut line = format!("{stack:<7}");
        for category in CATEGORIES {
            let count = busy.iter().filter(|found| **found == category).count();
            let percent = 100.0 * count as f64 / busy.len() as f64;
            line += &format!(" {category} {percent:.1}%;");
            report.json["percent"][stack][category] = json!(percent);
            let bar = Spread { median: percent, min: percent, max: percent };
            bars.push((format!("{stack}: {category}"), bar));
        }
        report.lines.push(format!("{line} {} samples", busy.len()));
    }
    report.charts.push(Chart::bars("The server's busy time, %", bars));
    Ok(report)
}

/// Samples the server's core during a download, and returns the output of `perf script`.
fn record(options: &Options, stack: &str) -> Result<String> {
    let testbed = options.testbed(Link::Wire)?;
    // perf samples this machine, so it would see nothing of a real host.
    testbed.lab()?;
    let folder = tempfile::tempdir()?;
    let perf = |line: &str| {
        let mut command = Command::new("perf");
        command.args(line.split(' ')).current_dir(&folder).stderr(Stdio::null());
        command
    };

    // perf skips its first 500 ms and the download outlasts it, so it sees only the steady state.
    let milliseconds = 2 * options.milliseconds;
    let mut record = perf(&format!(
        "record -o perf.data -q -g -F 2000 -D 500 -C {} sleep {}",
        testbed.cores[End::Server as usize],
        (milliseconds + 500) as f64 / 1e3
    ));
    let server = format!("server --stack {stack} --file-mib 64");
    let client =
        format!("client --stack {stack} --path /file --milliseconds {}", milliseconds + 1500);
    let mut recorder = None;
    testbed.measure_with(&server, &client, || {
        recorder = Some(record.spawn().map_err(|_| Unavailable("perf is not installed".into()))?);
        Ok(())
    })?;
    let status = recorder.expect("a measurement has started it").wait()?;
    ensure!(status.success(), Unavailable("perf cannot record here".into()));

    let script = perf("script -i perf.data --no-inline -F ip,sym,dso").output()?;
    Ok(String::from_utf8_lossy(&script.stdout).into())
}

/// `sample` has one frame on each line, the innermost first.
fn categorise(sample: &str) -> &'static str {
    let lines = sample.lines().map(str::trim).filter(|line| !line.is_empty());
    // The program's own path is cut off, so that it is not taken for a symbol.
    let frames: Vec<_> = lines.filter_map(|line| line.split(" (/").next()).collect();
    let kernel_frames = frames.iter().take_while(|frame| frame.starts_with("ffff")).count();
    let rules = if kernel_frames > 0 { &KERNEL_RULES[..] } else { &USER_RULES };
    for (category, parts) in rules {
        let mut judged = frames.iter().take(kernel_frames.max(1));
        if judged.any(|frame| parts.split(' ').any(|part| frame.contains(part))) {
            return category;
        }
    }
    "other"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_routine_is_told_apart_by_its_callers() {
        let copy = "\tffffffff81 rep_movs ([kernel.kallsyms])\n\tffffffff82";
        assert_eq!(
            categorise(&format!("{copy} __x64_sys_preadv2 ([kernel.kallsyms])")),
            "file I/O"
        );
        assert_eq!(
            categorise(&format!("{copy} __x64_sys_sendmsg ([kernel.kallsyms])")),
            "packet I/O"
        );
        assert_eq!(categorise("\t55aa _aesni_ctr32_ghash_6x (/opt/quinn/qxdp-perf)"), "crypto");
        assert_eq!(categorise("\t55aa [unknown] (/opt/quinn/qxdp-perf)"), "other");
    }
}
