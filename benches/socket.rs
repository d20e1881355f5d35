//! Socket throughput: batches from one socket to another, both on this thread.

use criterion::{BenchmarkId, Criterion, Throughput};
use qxdp_lab::Lab;
use qxdp_udp::{Interface, Transmit, UdpSocket, Wait, XdpMode};
use tokio::runtime::Runtime;

const BATCH: usize = 32;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let _entered = runtime.enter();
    let bind = |mode, address: &str| {
        let nic = Interface::builder("eth0").mode(mode).wait(Wait::Block).open().unwrap();
        nic.bind(address.parse().unwrap()).unwrap()
    };

    let sockets = [bind(XdpMode::Off, "127.0.0.1:0"), bind(XdpMode::Off, "127.0.0.1:0")];
    measure(&mut criterion, &runtime, "loopback-companion", &sockets);
    for (name, mode) in [("veth-companion", XdpMode::Off), ("veth-xdp", XdpMode::Native)] {
        match Lab::try_pair(1) {
            Ok(lab) => {
                let sockets = [
                    lab.client.within(|| bind(mode, "192.0.2.2:0")),
                    lab.server.within(|| bind(mode, "192.0.2.1:0")),
                ];
                measure(&mut criterion, &runtime, name, &sockets);
            }
            Err(error) => eprintln!("skipped socket/{name}: {error}"),
        }
    }
    criterion.final_summary();
}

fn measure(
    criterion: &mut Criterion,
    runtime: &Runtime,
    name: &str,
    [sender, receiver]: &[UdpSocket; 2],
) {
    let mut group = criterion.benchmark_group("socket");
    group.throughput(Throughput::Elements(BATCH as u64));
    for len in [64, 1400] {
        let payload = vec![0; len];
        let batch = [Transmit::new(receiver.local_addr().unwrap(), &payload); BATCH];
        let exchange = async || {
            let mut pending = sender.send_batch(&batch).await.unwrap();
            while pending > 0 {
                pending -= receiver.recv_in_place(BATCH, |_| {}).await.unwrap();
            }
        };
        group.bench_function(BenchmarkId::new(name, len), |b| {
            b.iter(|| runtime.block_on(exchange()))
        });
    }
}
