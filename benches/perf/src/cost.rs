//! `bench cost`: counts the instructions that a guest runs for some work, to show zero-copy.
//!
//! veth has no zero-copy, and the speed of an emulated NIC means nothing. A count covers the
//! program, the kernel and a real driver, and leaves out the device, as real hardware does.

mod cases;
mod echo;
mod guest;
mod monitor;
mod options;
mod report;
mod trial;

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use qxdp_lab::{qemu::Machine, write_random_file};

use crate::{site::Site, testbed::qxdp};
use cases::name;
use guest::Guest;
pub(crate) use options::{Options, VIEWERS};
use report::Report;
use trial::{Count, FILE_MIB, SMALL_FILE_BYTES, Trial};

pub(crate) fn run(options: &Options) -> Result<()> {
    // Counting takes minutes, so each line is shown as it comes.
    let report = count(options, |lines| {
        if options.json {
            eprintln!("{lines}");
        } else {
            println!("{lines}");
        }
    })?;
    if options.json {
        println!("{}", report.json);
    } else {
        println!("{}", report.table());
    }
    Ok(())
}

/// The guest's part of `bench viewers`.
pub(crate) fn viewers(viewers: u32, rounds: u32, milliseconds: u64) -> Result<Report> {
    let line = format!(
        "cost --case viewers --viewers {viewers} --rounds {rounds} --milliseconds {milliseconds}"
    );
    count(&Options::try_parse_from(line.split(' '))?, |lines| eprintln!("{lines}"))
}

fn count(options: &Options, show: impl Fn(&str)) -> Result<Report> {
    let plan = options.plan()?;
    let machine = Machine { tools: downloaded("QXDP_QEMU")?, kernel: downloaded("QXDP_KERNEL")? };
    let site = prepare_site(options)?;
    let mut guest = Guest::boot(&machine, site.folder())?;

    let mut report = Report::new(&machine.kernel_version()?);
    for trials in plan.chunk_by(|one, next| one.0 == next.0) {
        // Some counts move with the host's speed, so the contestants of a case take turns.
        let mut counts: Vec<Vec<Count>> = trials.iter().map(|_| Vec::new()).collect();
        for round in 1..=options.rounds {
            for (&(case, contestant), counts) in trials.iter().zip(&mut counts) {
                let count =
                    Trial { guest: &mut guest, site: &site, case, contestant, options }.run();
                counts.push(
                    count.with_context(|| format!("{} in {}", name(contestant), name(case)))?,
                );
                if round == options.rounds {
                    show(&report.add(case, contestant, counts));
                }
            }
        }
    }
    Ok(report)
}

/// A folder that xtask has unpacked, and named in this variable.
fn downloaded(variable: &str) -> Result<PathBuf> {
    let folder = env::var_os(variable).map(PathBuf::from);
    folder.with_context(|| format!("{variable} is not set: run this through `cargo xtask bench`"))
}

/// The files to serve, and copies of the programs, so that a build during the run changes nothing.
fn prepare_site(options: &Options) -> Result<Site> {
    let qxdp = options.qxdp.clone().map_or_else(qxdp, Ok)?;
    let perf = options.perf.clone().unwrap_or(qxdp.with_file_name("qxdp-perf"));
    ensure!(qxdp.is_file(), "there is no program {qxdp:?}: change --qxdp");
    ensure!(perf.is_file(), "there is no program {perf:?}: name a build of qxdp-perf with --perf");

    let site = Site::new(|www| {
        write_random_file(&www.join("file"), FILE_MIB << 20)?;
        write_random_file(&www.join("small"), SMALL_FILE_BYTES)
    })?;
    fs::copy(qxdp, site.folder().join("qxdp"))?;
    fs::copy(perf, site.folder().join("qxdp-perf"))?;
    fs::create_dir(site.folder().join("tmp"))?;
    Ok(site)
}
