//! `bench cost`: counts the instructions that a guest runs for some work, to show zero-copy.
//!
//! veth has no zero-copy, and the speed of an emulated NIC means nothing. A count covers the
//! program, the kernel and a real driver, and leaves out the device, as real hardware does.

mod cases;
mod disk;
mod echo;
mod guest;
mod monitor;
mod options;
mod report;
mod work;

use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::{
    shell::{self, build_release, cache},
    system::{self, Package},
    vm::{
        debian::{self, Kernel},
        machine,
    },
};
use cases::name;
use disk::Disk;
use guest::Guest;
use options::Options;
use report::Report;
use work::Trial;

/// The part of the benchmark that runs as root, to make a namespace with taps.
pub(crate) const AS_ROOT: &str = "cost-as-root";
const PACKAGES: &[Package] = &[("e2fsprogs", "mke2fs"), ("openssl", "openssl")];

pub(crate) fn run(flags: &[&str]) -> Result<()> {
    let options = Options::parse_from(flags);
    options.plan()?;
    let [qxdp, perf] = programs(&options)?;
    system::install(&[system::LAB, system::NGTCP2, machine::PACKAGES, PACKAGES].concat())?;
    // Downloads go to the user's cache, and root only reads them.
    downloads()?;
    let cache = cache()?;
    let variable = cache.parent().map(|base| ("XDG_CACHE_HOME", base.as_os_str()));
    let mut command = shell::as_root(std::env::current_exe()?, variable);
    command.arg(AS_ROOT).args(flags).arg("--qxdp").arg(qxdp).arg("--perf").arg(perf);
    let status = command.status().context("making a namespace with taps needs root")?;
    ensure!(status.success(), "the count failed, for the reason above");
    Ok(())
}

pub(crate) fn as_root(flags: &[&str]) -> Result<()> {
    let options = Options::parse_from(flags);
    let ([qxdp, perf], (tools, kernel)) = (programs(&options)?, downloads()?);
    let scratch = tempfile::tempdir()?;
    let disk = Disk::new(scratch.path(), &qxdp, &perf)?;
    let mut guest = Guest::boot(scratch.path(), &tools, &kernel, &disk.image)?;

    let mut report = Report::new(&kernel.version);
    for (case, contestant) in options.plan()? {
        let round = |_| Trial { guest: &mut guest, disk: &disk, case, contestant }.run();
        let counts: Result<Vec<_>> = (0..options.rounds).map(round).collect();
        let counts = counts.with_context(|| format!("{} in {}", name(contestant), name(case)))?;
        let runs: Vec<_> =
            counts.iter().map(|it| it.instructions as f64 / it.work as f64).collect();
        let figures: Vec<_> = counts.iter().map(|count| &count.figures[..]).collect();
        let line =
            report.add(case, contestant, &runs) + &report.add_figures(case, contestant, &figures);
        match options.json {
            true => eprintln!("{line}"),
            false => println!("{line}"),
        }
    }
    if options.json {
        println!("{}", report.json);
    }
    Ok(())
}

/// `qxdp` and `qxdp-perf`, which are built unless the flags name them.
fn programs(options: &Options) -> Result<[PathBuf; 2]> {
    let Some(qxdp) = &options.qxdp else {
        system::install(system::BUILD)?;
        let [perf, qxdp] = build_release(["qxdp-perf", "qxdp"])?;
        return Ok([qxdp, perf]);
    };
    let perf = options.perf.clone().unwrap_or(qxdp.with_file_name("qxdp-perf"));
    ensure!(qxdp.is_file(), "there is no program {qxdp:?}: change --qxdp");
    ensure!(perf.is_file(), "there is no program {perf:?}: name a build of qxdp-perf with --perf");
    Ok([path::absolute(qxdp)?, path::absolute(perf)?])
}

/// The folder with QEMU, and the guest's kernel.
fn downloads() -> Result<(PathBuf, Kernel)> {
    Ok((debian::tools()?, debian::kernel(debian::NEWEST, "")?))
}
