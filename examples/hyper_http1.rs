//! Serves a file over HTTP/1.1 on TCP in user space, and sends back whatever is posted:
//! `hyper_http1 eth0 '[::]:8080' FILE`

use std::convert::Infallible;

use http_body_util::{Either, Full};
use hyper::{
    Method, Request, Response,
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let [_, interface, address, file] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: hyper_http1 INTERFACE ADDR:PORT FILE");
    };
    let contents = Bytes::from(std::fs::read(file)?);
    let nic = qxdp_tcp::Interface::open(interface)?;
    let listener = qxdp_tcp::TcpListener::bind(&nic, address.parse()?)?;
    println!("listening on {} in {} mode", listener.local_addr()?, nic.datapath());

    loop {
        let (stream, _peer) = listener.accept().await?;
        let contents = contents.clone();
        stream.set_nodelay(true)?;
        let answer = service_fn(move |request: Request<Incoming>| {
            let body = match *request.method() {
                Method::POST => Either::Left(request.into_body()),
                _ => Either::Right(Full::new(contents.clone())),
            };
            async { Ok::<_, Infallible>(Response::new(body)) }
        });
        // With a timer, a client that sends no request loses its connection after 30 s.
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).half_close(true);
        tokio::spawn(http.serve_connection(TokioIo::new(stream), answer));
    }
}
