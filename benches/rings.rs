//! Pool operations, and the safe rings beside raw xsk-rs descriptors.

#![allow(unsafe_code, reason = "the raw descriptors are what is being compared")]

use std::{hint::black_box, io::Write};

use criterion::{Criterion, Throughput};
use qxdp_lab::{Host, Lab};
use qxdp_umem::{Bind, Layout, Queue, Tx};
use xsk_rs::{
    Socket, Umem,
    config::{BindFlags, LibxdpFlags, SocketConfig, UmemConfig},
};

const BATCH: usize = 32;
/// Addressed to no host, so the peer's kernel drops it at once.
const FRAME: [u8; 64] = [2; 64];

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    in_memory(&mut criterion);
    match Lab::try_pair(1) {
        Ok(lab) => on_veth(&mut criterion, &lab.server, &lab.client),
        Err(error) => eprintln!("skipped rings/veth/safe and rings/veth/raw: {error}"),
    }
    criterion.final_summary();
}

fn in_memory(criterion: &mut Criterion) {
    let (mut near, mut far) = Queue::pair(Layout::default()).unwrap();
    criterion.bench_function("pool/take-and-put", |b| {
        b.iter(|| {
            let frame = black_box(near.tx.take(FRAME.len())).unwrap();
            near.tx.put(frame).unwrap();
        })
    });
    let mut group = criterion.benchmark_group("rings/memory");
    group.throughput(Throughput::Elements(BATCH as u64)).bench_function("safe", |b| {
        b.iter(|| {
            send_batch(&mut near.tx);
            assert_eq!(far.rx.receive(BATCH).len(), BATCH);
        })
    });
}

fn on_veth(criterion: &mut Criterion, first: &Host, second: &Host) {
    let mut group = criterion.benchmark_group("rings/veth");
    group.throughput(Throughput::Elements(BATCH as u64));
    let (mut queue, _socket) =
        first.within(|| Queue::open(&Bind::new("eth0", 0), Layout::default())).unwrap();
    group.bench_function("safe", |b| b.iter(|| send_batch(&mut queue.tx)));

    let (umem, mut descs) = second
        .within(|| Umem::new(UmemConfig::default(), (BATCH as u32).try_into().unwrap(), false))
        .unwrap();
    let config = SocketConfig::builder()
        .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
        .bind_flags(BindFlags::XDP_COPY | BindFlags::XDP_USE_NEED_WAKEUP)
        .build();
    // SAFETY: no other socket shares this memory.
    let opened =
        second.within(|| unsafe { Socket::new(config, &umem, &"eth0".parse().unwrap(), 0) });
    let (mut tx, _rx, umem_rings) = opened.unwrap();
    let (_fill, mut completion) = umem_rings.unwrap();
    group.bench_function("raw", |b| {
        // SAFETY: the descriptors are this memory's, and all complete before they are used again.
        b.iter(|| unsafe {
            for desc in &mut descs {
                umem.data_mut(desc).cursor().write_all(&FRAME).unwrap();
            }
            assert_eq!(tx.produce(&descs), BATCH);
            let mut completed = 0;
            while completed < BATCH {
                tx.wakeup().unwrap();
                completed += completion.consume(&mut descs[completed..]);
            }
        })
    });
}

fn send_batch(tx: &mut Tx) {
    for _ in 0..BATCH {
        let mut frame = tx.take(FRAME.len()).unwrap();
        tx.pool().copy(&mut frame, &FRAME).unwrap();
        tx.submit(frame).unwrap();
    }
    while tx.in_flight() > 0 {
        tx.kick().unwrap();
        tx.reclaim();
    }
}
