//! Answers HTTP/1.1 with hyper, on our TCP or on the kernel's.

use std::{
    convert::Infallible,
    hint::black_box,
    io,
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use clap::{Args, ValueEnum, value_parser};
use http_body_util::Full;
use hyper::{Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpSocket,
    task::JoinSet,
};

use super::{
    port::Port,
    process::{pin, raise_file_limit, runtime},
    runner::{await_runner, meter_server},
    server::http3,
    setup::Setup,
};
use crate::sys::BATCH;

/// Our limit counts closing connections too, and the kernel's only those that wait to be accepted.
const MAX_CONNECTIONS: u32 = 16_384;

static REQUESTS: AtomicU64 = AtomicU64::new(0);

/// Answer any HTTP/1.1 request. One line of input starts the measurement, the next ends it,
/// and a third ends the server
#[derive(Args)]
pub(crate) struct Options {
    #[arg(long)]
    listen: SocketAddr,
    /// Bytes in each response's body
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(..=1 << 30))]
    len: u32,
    /// Microseconds of CPU time for each request
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u64).range(..=100_000))]
    burn: u64,
    /// What has the UDP port of the same number, on the same thread
    #[arg(long, value_enum)]
    udp: Option<Udp>,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Clone, Copy, ValueEnum)]
enum Udp {
    /// A socket that discards everything
    Sink,
    /// An HTTP/3 server
    Quic,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let setup = &options.setup;
    pin(&setup.cores)?;
    raise_file_limit();
    let nic = setup.builder()?.open()?;
    let runtime = runtime()?;
    let entered = runtime.enter();
    let mut tasks = JoinSet::<io::Result<()>>::new();
    let answer = Answer {
        body: vec![b'x'; options.len as usize].into(),
        burn: Duration::from_micros(options.burn),
    };
    if setup.stack.is_ours() {
        let limits = qxdp_tcp::Options::new().max_connections(MAX_CONNECTIONS as usize);
        let listener = limits.bind(&nic, options.listen)?;
        tasks.spawn(async move {
            loop {
                answer.serve(listener.accept().await?.0);
            }
        });
    } else {
        let socket =
            if options.listen.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(options.listen)?;
        let listener = socket.listen(MAX_CONNECTIONS)?;
        tasks.spawn(async move {
            loop {
                answer.serve(listener.accept().await?.0);
            }
        });
    }
    let empty_folder = tempfile::tempdir()?;
    match options.udp {
        Some(Udp::Sink) => {
            tasks.spawn(discard(Port::bind(setup.stack, &nic, options.listen)?));
        }
        Some(Udp::Quic) => {
            let (server, config) = http3(empty_folder.path(), setup.transport())?;
            let endpoint = quinn_xdp::server(&nic, config, options.listen)?;
            tokio::spawn(async move { server.serve(endpoint).await });
        }
        None => {}
    }
    drop(entered);
    thread::spawn(move || {
        eprintln!("the server stopped: {:?}", runtime.block_on(tasks.join_next()))
    });
    meter_server(&nic, &setup.cores, "", || REQUESTS.load(Relaxed))?;
    // wrk outlasts the measurement, and would report errors if the server ended first.
    await_runner();
    Ok(())
}

#[derive(Clone)]
struct Answer {
    body: Bytes,
    burn: Duration,
}

impl Answer {
    fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let Self { body, burn } = self.clone();
        let service = service_fn(move |_| {
            if !burn.is_zero() {
                spend(burn);
            }
            REQUESTS.fetch_add(1, Relaxed);
            std::future::ready(Ok::<_, Infallible>(Response::new(Full::new(body.clone()))))
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

/// Burns CPU time. Time that another thread takes meanwhile does not count, or receiving would be
/// free.
fn spend(time: Duration) {
    const LONGEST_STEP: Duration = Duration::from_micros(1);
    let mut spent = Duration::ZERO;
    let mut last = Instant::now();
    while black_box(spent) < time {
        let now = Instant::now();
        spent += (now - last).min(LONGEST_STEP);
        last = now;
    }
}

async fn discard(port: Port) -> io::Result<()> {
    let Port::Xdp(socket) = port else {
        return Err(io::Error::other("--udp needs --stack xdp or --stack fallback"));
    };
    loop {
        socket.recv_in_place(BATCH, |_| {}).await?;
    }
}
