//! Runs tests inside QEMU, for real drivers and other kernels. It needs neither KVM nor root.
//!
//! `plan` says which tests each guest runs, and `guest` boots one and judges its console.

pub(crate) mod debian;
mod guest;
mod plan;
mod slow_wire;

use std::{
    collections::HashSet,
    env,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    cargo::{Executables, cargo},
    harness, own_rings, system,
};
pub(crate) use plan::SOCKET_TESTS;
use plan::{GUESTS, Guest, Rings, Scope};

/// The name of the test programs that run only in a guest.
pub(crate) const GUEST_TARGET: &str = "guest";
/// The name of the modules, in other test programs, that run only in a guest.
pub(crate) const GUEST_MODULE: &str = "in_a_guest";
/// The variable that replaces the guests' filters. It may also hold `--skip WORD`.
const FILTER_VARIABLE: &str = "QXDP_VM_FILTER";
/// The variables that reach the tests in a guest.
const PASSED_ON: [&str; 2] = ["QXDP_UPGRADES", harness::LIMIT_VARIABLE];

/// A test program, and the full names of the tests to run from it.
struct Job {
    program: PathBuf,
    rings: Rings,
    tests: Vec<String>,
}

/// Runs all tests of the named guests, or of every guest.
pub(crate) fn run(names: &[&str]) -> Result<()> {
    for name in names {
        if !GUESTS.iter().any(|guest| guest.name == *name) {
            bail!("there is no guest {name:?}: use newest, 6.12 or 6.1");
        }
    }
    let is_chosen = |guest: &&Guest| names.is_empty() || names.contains(&guest.name);
    run_guests(&GUESTS.iter().filter(is_chosen).collect::<Vec<_>>(), Scope::All)
}

/// Runs every guest, with the tests that take about half of the time.
pub(crate) fn run_sample() -> Result<()> {
    run_guests(&GUESTS.each_ref(), Scope::Sample)
}

fn run_guests(guests: &[&Guest], scope: Scope) -> Result<()> {
    system::install(&[system::BUILD, system::LAB, system::GUEST, system::QEMU])?;
    let harness = harness::program()?;
    let mut builds = Builds::new()?;

    // Every name is checked before anything is downloaded or booted.
    let jobs = match env::var(FILTER_VARIABLE) {
        Ok(filter) => builds.jobs_by_filter(guests, &filter).context(FILTER_VARIABLE)?,
        Err(_) => {
            builds.ensure_no_test_is_forgotten()?;
            guests.iter().map(|guest| builds.jobs_by_plan(guest, scope)).collect::<Result<_>>()?
        }
    };
    let mut prepared = Vec::new();
    for (guest, jobs) in guests.iter().zip(&jobs) {
        if !jobs.is_empty() {
            let machine = debian::machine(guest.suite, guest.series)?;
            prepared.push((guest, machine, script(&harness, jobs)));
        }
    }

    // Guests mostly wait on emulated timers, so they run side by side.
    let mut failures = Vec::new();
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (guest, machine, script) in &prepared {
            threads.push((guest.name, scope.spawn(|| guest::run(guest, machine, script))));
        }
        for (name, thread) in threads {
            match thread.join() {
                Ok(Ok(())) => {}
                Ok(Err(error)) => failures.push(format!("{name}: {error:#}")),
                Err(_) => failures.push(format!("{name}: xtask panicked")),
            }
        }
    });
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// The test programs, for each kind of rings.
struct Builds {
    xsk_rs: Executables,
    /// These are built on first use, since only the newest guest needs them.
    own: Option<Executables>,
}

impl Builds {
    fn new() -> Result<Self> {
        let mut build = cargo();
        build.args(["test", "--workspace", "--no-run", "--lib"]);
        build.args(["--test", GUEST_TARGET, "--test", "socket"]);
        Ok(Self { xsk_rs: Executables::build(&mut build)?, own: None })
    }

    /// A job with every test of a program.
    fn whole_job(&mut self, source: &str, rings: Rings) -> Result<Job> {
        let built = match (rings, &mut self.own) {
            (Rings::XskRs, _) => &self.xsk_rs,
            (Rings::Own, Some(own)) => own,
            (Rings::Own, own) => own.insert(own_rings::build_tests()?),
        };
        let program = built.test(source)?.to_owned();
        Ok(Job { tests: harness::list(&program, &[])?, program, rings })
    }

    fn jobs_by_plan(&mut self, guest: &Guest, scope: Scope) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for selection in guest.selections {
            let mut job = self.whole_job(selection.source, selection.rings)?;
            job.tests = selection.apply(job.tests, scope).with_context(|| {
                format!("xtask/src/vm/plan.rs, guest {}, {}", guest.name, selection.source)
            })?;
            jobs.push(job);
        }
        Ok(jobs)
    }

    /// Applies one filter to all of the guests' programs. Each word must match in at least one.
    fn jobs_by_filter(&mut self, guests: &[&Guest], filter: &str) -> Result<Vec<Vec<Job>>> {
        let mut only = Vec::new();
        let mut skip = Vec::new();
        let mut words = filter.split_whitespace();
        while let Some(word) = words.next() {
            if word == "--skip" {
                skip.push(words.next().context("--skip needs a word after it")?);
            } else {
                only.push(word);
            }
        }

        let mut all = Vec::new();
        for selection in guests.iter().flat_map(|guest| guest.selections) {
            all.extend(self.whole_job(selection.source, Rings::XskRs)?.tests);
        }
        let chosen = plan::filter(all, &only, &skip)?;

        let mut jobs_by_guest = Vec::new();
        for guest in guests {
            let mut jobs = Vec::new();
            for selection in guest.selections {
                let mut job = self.whole_job(selection.source, Rings::XskRs)?;
                if selection.rings == Rings::Own {
                    // The filter only narrows the tests on our own rings, which take time to build.
                    job.tests = selection.apply(job.tests, Scope::All)?;
                }
                job.tests.retain(|test| chosen.contains(test));
                if !job.tests.is_empty() {
                    let whole = self.whole_job(selection.source, selection.rings)?;
                    jobs.push(Job { tests: job.tests, ..whole });
                }
            }
            jobs_by_guest.push(jobs);
        }
        Ok(jobs_by_guest)
    }

    /// The host never runs a test that is meant for a guest, so some guest must.
    fn ensure_no_test_is_forgotten(&mut self) -> Result<()> {
        let mut planned = HashSet::new();
        let selections = GUESTS.iter().flat_map(|guest| guest.selections);
        for selection in selections.filter(|selection| selection.rings == Rings::XskRs) {
            let job = self.whole_job(selection.source, selection.rings)?;
            let tests = selection.apply(job.tests, Scope::All);
            for test in
                tests.with_context(|| format!("xtask/src/vm/plan.rs, {}", selection.source))?
            {
                planned.insert((job.program.clone(), test));
            }
        }
        for built in self.xsk_rs.0.iter().filter(|built| built.is_test) {
            let is_guest_target = built.source.ends_with(format!("{GUEST_TARGET}/main.rs"));
            let filter: &[&str] = if is_guest_target { &[] } else { &[GUEST_MODULE] };
            for test in harness::list(&built.path, filter)? {
                ensure!(
                    planned.contains(&(built.path.clone(), test.clone())),
                    "no guest runs {test} of {:?}: add it to xtask/src/vm/plan.rs",
                    built.source
                );
            }
        }
        Ok(())
    }
}

/// The shell script for a guest. `run` is a function of the guest's init script.
fn script(harness: &Path, jobs: &[Job]) -> String {
    let mut script = String::new();
    for name in PASSED_ON {
        if let Ok(value) = env::var(name) {
            script += &format!("export {name}={}\n", quote(&value));
        }
    }
    let harness = quote(&harness.to_string_lossy());
    let command = harness::COMMAND;
    // Tests that were picked by hand show what they print.
    let flags = if env::var(FILTER_VARIABLE).is_ok() { "--exact --show-output" } else { "--exact" };
    for job in jobs {
        if job.rings == Rings::Own {
            script += "echo 'on our own rings:'\n";
        }
        let program = quote(&job.program.to_string_lossy());
        let tests = job.tests.join(" ");
        script += &format!("run {harness} {command} {program} {flags} {tests}\n");
    }
    script
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
