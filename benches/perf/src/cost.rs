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
use qxdp_lab::{qemu::Machine, write_random_file};

use crate::{site::Site, testbed::qxdp};
use cases::name;
use guest::Guest;
pub(crate) use options::Options;
use report::Report;
use trial::{FILE_MIB, SMALL_FILE_BYTES, Trial};

pub(crate) fn run(options: &Options) -> Result<()> {
    let plan = options.plan()?;
    let machine = Machine { tools: downloaded("QXDP_QEMU")?, kernel: downloaded("QXDP_KERNEL")? };
    let site = prepare_site(options)?;
    let mut guest = Guest::boot(&machine, site.folder())?;

    let mut report = Report::new(&machine.kernel_version()?);
    for (case, contestant) in plan {
        let mut counts = Vec::new();
        for _ in 0..options.rounds {
            let count = Trial { guest: &mut guest, site: &site, case, contestant }.run();
            counts.push(count.with_context(|| format!("{} in {}", name(contestant), name(case)))?);
        }
        // Counting takes minutes, so each line is shown as it comes.
        let lines = report.add(case, contestant, &counts);
        if options.json {
            eprintln!("{lines}");
        } else {
            println!("{lines}");
        }
    }
    if options.json {
        println!("{}", report.json);
    }
    Ok(())
}

/// A folder that xtask has unpacked, and named in this variable.
fn downloaded(variable: &str) -> Result<PathBuf> {
    let folder = env::var_os(variable).map(PathBuf::from);
    folder.with_context(|| format!("{variable} is not set: run `cargo xtask bench cost`"))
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
