//! Checksums beside etherparse's, and building and parsing frames.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use etherparse::{PacketBuilder, SlicedPacket, checksum::Sum16BitWords};
use qxdp_lab::random_bytes;
use qxdp_wire::{Datagram, Ecn, Flow, Template, Verify, checksum};

/// A buffer that is aligned as frames are, so that its address does not vary the results.
#[repr(align(4096))]
struct Page([u8; 4096]);

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    checksums(&mut criterion);
    frames(&mut criterion);
    criterion.final_summary();
}

fn checksums(criterion: &mut Criterion) {
    let mut page = Page([0; 4096]);
    let (source, target) = page.0.split_at_mut(2048);
    source.copy_from_slice(&random_bytes(2048, 1));
    let mut group = criterion.benchmark_group("checksum");
    for len in [64, 1452] {
        let source = &source[..len];
        let target = &mut target[..len];
        let id = |name| BenchmarkId::new(name, len);
        group.throughput(Throughput::Bytes(len as u64));
        group.bench_function(id("ours"), |b| b.iter(|| checksum::sum(black_box(source)).finish()));
        group.bench_function(id("etherparse"), |b| {
            b.iter(|| Sum16BitWords::new().add_slice(black_box(source)).ones_complement())
        });
        group.bench_function(id("fused-copy"), |b| {
            b.iter(|| checksum::copy_and_sum(black_box(&mut *target), black_box(source)).finish())
        });
        group.bench_function(id("plain-copy"), |b| {
            b.iter(|| black_box(&mut *target).copy_from_slice(black_box(source)))
        });
    }
}

fn frames(criterion: &mut Criterion) {
    let flow = Flow::new(([192, 0, 2, 1], 1).into(), ([192, 0, 2, 2], 2).into());
    let template = Template::new(&flow).unwrap();
    let payload = random_bytes(1452, 2);
    let mut frame = vec![0; template.header_len() + payload.len()];
    let mut group = criterion.benchmark_group("frame");
    group.bench_function("build/etherparse", |b| {
        b.iter(|| {
            let builder = PacketBuilder::ethernet2([0; 6], [0; 6])
                .ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64)
                .udp(1, 2);
            builder.write(&mut &mut frame[..], black_box(&payload)).unwrap();
        })
    });
    for (name, template) in [("ours", template), ("offloaded", template.offloaded())] {
        group.bench_function(format!("build/{name}"), |b| {
            b.iter(|| template.emit(black_box(&mut frame), black_box(&payload), Ecn::Ect0))
        });
        group.bench_function(format!("build-in-place/{name}"), |b| {
            let fill = |body: &mut [u8]| _ = black_box(body);
            b.iter(|| template.emit_with(black_box(&mut frame), payload.len(), Ecn::Ect0, fill))
        });
    }
    template.emit(&mut frame, &payload, Ecn::Ect0);
    group.bench_function("parse/etherparse", |b| {
        b.iter(|| SlicedPacket::from_ethernet(black_box(&frame)))
    });
    for (name, verify) in [("parse/ours", Verify::Headers), ("parse-and-verify/ours", Verify::All)]
    {
        group.bench_function(name, |b| b.iter(|| Datagram::parse(black_box(&frame), verify)));
    }
}
