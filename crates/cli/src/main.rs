//! `qxdp`: an HTTP/3 file server and client on AF_XDP, and a check of the host.
//!
//! This crate owns flags, files, signals and exit codes. The work is in `quinn-xdp` and `qxdp-h3`.

mod background;
mod capture;
mod datapath;
mod doctor;
mod failure;
mod get;
mod log;
mod privileges;
mod serve;
mod units;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};

use failure::BadFlags;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// An HTTP/3 file server and client on AF_XDP.
///
/// Results go to standard output, and logs to standard error. RUST_LOG=debug logs more, and
/// SSLKEYLOGFILE names a file for TLS secrets.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Serve(Box<serve::Options>),
    Get(Box<get::Options>),
    Doctor(doctor::Options),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  qxdp completions bash > /etc/bash_completion.d/qxdp")]
    Completions {
        shell: clap_complete::Shell,
    },
    /// Write the man pages to a folder
    #[command(after_help = "Example:\n  qxdp man-pages /usr/local/share/man/man1")]
    ManPages {
        folder: PathBuf,
    },
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if let Err(error) = log::start() {
        _ = writeln!(io::stderr(), "qxdp: cannot start the log: {error}");
        return ExitCode::FAILURE;
    }
    let outcome = match arguments.command {
        Command::Serve(options) => serve::run(*options),
        Command::Get(options) => get::run(*options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "qxdp", &mut script);
            io::stdout().write_all(&script).map_err(Into::into)
        }
        Command::ManPages { folder } => clap_mangen::generate_to(Arguments::command(), &folder)
            .with_context(|| format!("cannot write to {folder:?}: name a folder that exists")),
    };
    let code = match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::print(&format!("qxdp: {}\n", failure::describe(&error)));
            exit_code(&error).into()
        }
    };
    log::flush();
    code
}

fn exit_code(error: &anyhow::Error) -> u8 {
    // The library checks some values, such as the sizes of rings. They count as bad flags too.
    let is_out_of_range = matches!(error.downcast_ref(), Some(quinn_xdp::Error::Invalid { .. }));
    if is_out_of_range || error.is::<BadFlags>() { 2 } else { get::exit_code(error) }
}
