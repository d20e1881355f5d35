//! `cargo xtask`: sets up, tests and measures the workspace. It builds with nothing but Rust.

mod consumer;
mod cost;
mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod harness;
mod platforms;
mod shell;
mod system;
mod test;
mod vm;

use std::process::ExitCode;

use anyhow::{Result, bail};

use shell::{Run, as_root};

const USAGE: &str = "\
usage: cargo xtask COMMAND

  demo                   a download, requests and datagrams, on AF_XDP and on the kernel
  test                   format check, linters and tests, with a sample of those under QEMU
  test-vm [GUEST..]      all tests that need real drivers or other kernels, under QEMU
  test-dependents        build and run crates that depend on this project
  test-platforms         test without AF_XDP; check Windows, macOS and the oldest Rust
  bench NAME [--json]    one benchmark; `bench --help` lists them
  bench cost [--json]    count a server's instructions on real drivers, under QEMU
  soak [--seconds N]     transfers under churn, link flaps and loss (600 s by default)
  fuzz [SECONDS]         run each fuzz target (600 s by default)
  dist                   build a Debian package of qxdp, in target/dist
  build-ebpf [--check]   rebuild the committed XDP object, or compare it with its source

Each installs the system packages that it lacks, and uses sudo only where it must.";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> Result<()> {
    match arguments {
        ["demo"] => demo::run(),
        [demo::IN_NAMESPACES, qxdp, perf, folder] => {
            demo::in_namespaces(qxdp.as_ref(), perf.as_ref(), folder.as_ref())
        }
        ["test"] => test::run(),
        [harness::COMMAND, program, arguments @ ..] => harness::run(program, arguments),
        ["test-platforms"] => platforms::run(),
        ["dist"] => dist::run(),
        ["test-vm", guests @ ..] => vm::run(guests),
        ["test-dependents"] => consumer::run(),
        [consumer::IN_NAMESPACES, dependent, qxdp] => consumer::in_namespaces(dependent, qxdp),
        ["bench", "cost", flags @ ..] => cost::run(flags),
        ["bench", "--json", "cost", flags @ ..] => cost::run(&[&["--json"], flags].concat()),
        [cost::AS_ROOT, flags @ ..] => cost::as_root(flags),
        ["bench" | "soak", ..] => {
            system::install(&[system::BUILD, system::LAB, &[("linux-perf", "perf")]].concat())?;
            let [perf, _] = shell::build_release(["qxdp-perf", "qxdp"])?;
            if arguments.contains(&"wan") {
                system::install(system::NGTCP2)?;
            }
            if arguments.iter().any(|argument| argument.starts_with("tcp")) {
                system::install(system::WRK)?;
            }
            let mut tools = Vec::new();
            if arguments.contains(&"peers") || arguments.contains(&"files") {
                system::install(system::NGTCP2)?;
                tools.push(("QXDP_TQUIC", system::tquic()?));
            }
            if arguments.contains(&"peers") {
                tools.push(("QXDP_CADDY", system::caddy()?));
            }
            if arguments.contains(&"firewall") {
                tools.push(("QXDP_FIREWALLS", system::firewalls()?));
            }
            let variables = tools.iter().map(|(name, path)| (*name, path.as_os_str()));
            as_root(perf, variables).args(arguments).run()
        }
        ["fuzz"] => fuzz::run("600"),
        ["fuzz", seconds] => fuzz::run(seconds),
        ["build-ebpf"] => ebpf::rebuild(),
        ["build-ebpf", "--check"] => ebpf::check(),
        [] | ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => bail!("unknown command {arguments:?}\n\n{USAGE}"),
    }
}
