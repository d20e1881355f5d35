//! Where the server's core spends its time while it sends a file, from `perf`.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{options::Options, summary::Report};
use crate::{
    chart::{Chart, Shape},
    testbed::{Link, Unavailable},
};

const CATEGORIES: [&str; 5] = ["packet I/O", "crypto", "QUIC", "file I/O", "other"];

/// A kernel sample is judged by its whole stack, since one copy routine serves files and packets.
const KERNEL: [(&str, &[&str]); 3] = [
    ("idle", &["default_idle", "safe_halt", "cpuidle_enter"]),
    ("file I/O", &["preadv", "pread", "openat", "statx", "fstat", "sys_close"]),
    (
        "packet I/O",
        &["sys_send", "sys_recv", "napi", "net_rx", "epoll", "xsk_", "timerfd", "do_idle"],
    ),
];
/// A user sample is judged by its function. The runtime, the allocator and copies count as QUIC.
const USER: [(&str, &[&str]); 4] = [
    ("crypto", &["aes", "gcm", "aead", "AEAD", "aws_lc", "rustls", "chacha", "sha2", "sha256"]),
    ("file I/O", &["qxdp_h3::site", "memset"]),
    (
        "packet I/O",
        &[
            "qxdp_udp",
            "qxdp_umem",
            "qxdp_wire",
            "quinn_xdp",
            "quinn_udp",
            "xsk_",
            "mio::",
            "syscall",
            "sendmsg",
            "sendto",
            "epoll",
        ],
    ),
    (
        "QUIC",
        &[
            "quinn",
            "h3",
            "http",
            "tokio",
            "bytes",
            "alloc",
            "core::",
            "std::",
            "hashbrown",
            "mi_",
            "memmove",
            "memcpy",
            "memcmp",
            "clock_gettime",
            "[vdso]",
            "rand",
        ],
    ),
];

pub(super) fn run(options: &Options) -> Result<Report> {
    let (mut report, mut bars) = (Report::new(options, Link::Wire), Vec::new());
    for stack in ["xdp", "kernel"] {
        let stacks = record(options, stack)?;
        let samples = stacks.split("\n\n").filter(|sample| !sample.trim().is_empty());
        let busy: Vec<_> = samples.map(categorise).filter(|category| *category != "idle").collect();
        ensure!(busy.len() >= 100, Unavailable("perf took too few samples".into()));
        let mut line = format!("{stack:<7}");
        for category in CATEGORIES {
            let percent = 100.0 * busy.iter().filter(|found| **found == category).count() as f64
                / busy.len() as f64;
            line += &format!(" {category} {percent:.1}%;");
            report.json["percent"][stack][category] = json!(percent);
            bars.push((format!("{stack}: {category}"), [percent; 3]));
        }
        report.lines.push(format!("{line} {} samples", busy.len()));
    }
    report
        .charts
        .push(Chart { title: "The server's busy time, %".into(), shape: Shape::Bars(bars) });
    Ok(report)
}

fn record(options: &Options, stack: &str) -> Result<String> {
    let (testbed, data) = (options.testbed(Link::Wire)?, tempfile::tempdir()?);
    testbed.lab()?;
    let perf = |line: String| {
        let mut command = Command::new("perf");
        command.args(line.split(' ')).current_dir(&data).stderr(Stdio::null());
        command
    };
    // The download outlasts the recording at both ends, so only the steady state is sampled.
    let seconds = 2.0 * options.milliseconds as f64 / 1e3;
    let client = format!(
        "client --stack {stack} --path /file --milliseconds {}",
        2 * options.milliseconds + 1500
    );
    let mut recorder = None;
    testbed.measure_with(&format!("server --stack {stack} --file-mib 64"), &client, || {
        let spawned = perf(format!(
            "record -o perf.data -q -g -F 2000 -D 500 -C {} sleep {}",
            testbed.cores[0],
            seconds + 0.5
        ))
        .spawn();
        recorder = Some(spawned.map_err(|_| Unavailable("perf is not installed".into()))?);
        Ok(())
    })?;
    ensure!(
        recorder.map(|mut perf| perf.wait()).transpose()?.is_some_and(|status| status.success()),
        Unavailable("perf cannot record here".into())
    );
    Ok(String::from_utf8_lossy(
        &perf("script -i perf.data --no-inline -F ip,sym,dso".into()).output()?.stdout,
    )
    .into())
}

/// `sample` has one frame on each line, the innermost first.
fn categorise(sample: &str) -> &'static str {
    let frames: Vec<_> = sample.lines().map(str::trim).filter(|frame| !frame.is_empty()).collect();
    let kernel: Vec<_> = frames.iter().take_while(|frame| frame.starts_with("ffff")).collect();
    // The program's own path must not be taken for a symbol.
    let named = |frame: &str, names: &[&str]| {
        names.iter().any(|name| frame.split(" (/").next().unwrap_or_default().contains(name))
    };
    let found = match kernel.is_empty() {
        true => {
            USER.iter().find(|(_, names)| frames.first().is_some_and(|frame| named(frame, names)))
        }
        false => KERNEL.iter().find(|(_, names)| kernel.iter().any(|frame| named(frame, names))),
    };
    found.map_or("other", |(category, _)| category)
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
