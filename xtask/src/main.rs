//! `cargo xtask`: sets up, tests and measures the workspace.
//!
//! Every command waits for this program to compile, so it has few dependencies and needs nothing
//! but Rust. It installs packages, builds and starts other programs. The measuring itself is in
//! `qxdp-perf`, and namespaces and guests come from `qxdp-lab`.

mod apt;
mod cargo;
mod dependents;
mod dist;
mod ebpf;
mod fuzz;
mod harness;
mod measure;
mod opponents;
mod own_rings;
mod platforms;
mod shell;
mod system;
mod test;
mod versions;
mod vm;

use std::process::ExitCode;

use anyhow::{Result, bail};

const USAGE: &str = "\
usage: cargo xtask COMMAND

  demo                   a download, requests and datagrams, on the kernel and on this stack
  test                   format check, linters and tests, with a sample of those under QEMU
  test-vm [GUEST..]      all tests that need real drivers or other kernels, under QEMU
  test-vm --sample       those of them that `test` runs
  test-own-rings         the socket tests without the feature xsk-rs
  test-dependents        build and run crates that depend on this project
  test-platforms         test without AF_XDP; check musl, Windows, macOS and the oldest Rust
  test-versions          check the lowest versions of dependencies, tokio's LTS and libbpf-rs
  bench NAME [--json]    one benchmark; `bench --help` lists them
  bench cost [--json]    count a server's instructions on real drivers, under QEMU
  soak [--seconds N]     transfers under churn, link flaps and loss (600 s by default)
  fuzz [SECONDS]         run each fuzz target (600 s by default)
  dist                   build a Debian package of qxdp, in target/dist
  build-ebpf [--check]   rebuild the committed XDP object, or compare it with its source

Each installs the system packages that it lacks, and uses sudo only where it must.";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match run(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> Result<()> {
    match arguments {
        ["demo"] => measure::demo(),
        ["test"] => test::run(),
        ["test-vm", "--sample"] => vm::run_sample(),
        ["test-vm", guests @ ..] => vm::run(guests),
        ["test-own-rings"] => own_rings::test_sockets(),
        ["test-dependents"] => dependents::run(),
        ["test-platforms"] => platforms::run(),
        ["test-versions"] => versions::run(),
        ["bench", "cost", flags @ ..] => measure::cost(flags),
        ["bench", "--json", "cost", flags @ ..] => measure::cost(&[&["--json"], flags].concat()),
        ["bench" | "soak", ..] => measure::bench(arguments),
        ["fuzz"] => fuzz::run("600"),
        ["fuzz", seconds] => fuzz::run(seconds),
        ["dist"] => dist::run(),
        ["build-ebpf"] => ebpf::rebuild(),
        ["build-ebpf", "--check"] => ebpf::check(),
        [] | ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        // Only xtask itself starts these two.
        [harness::COMMAND, program, arguments @ ..] => harness::run(program, arguments),
        [dependents::IN_NAMESPACES, dependent, qxdp] => dependents::in_namespaces(dependent, qxdp),
        _ => bail!("unknown command {arguments:?}\n\n{USAGE}"),
    }
}
