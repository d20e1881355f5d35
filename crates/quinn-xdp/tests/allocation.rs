//! The packet path allocates nothing once it is warm.

#![allow(unsafe_code, reason = "a global allocator cannot be written without it")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    future::poll_fn,
    io::IoSliceMut,
    sync::Arc,
};

use quinn::{
    AsyncUdpSocket,
    udp::{RecvMeta, Transmit},
};
use quinn_xdp::{Interface, XdpSocket};
use qxdp_lab::Lab;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the ones needed.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// All tasks run on this thread, the shards' among them.
async fn assert_steady(nics: &[Interface; 2], mut round: impl AsyncFnMut()) {
    let sent = || nics[0].stats().tx_xdp_packets;
    let before = sent();
    while sent() < before + 5000 {
        round().await;
    }
    let before = sent();
    let allocations = ALLOCATIONS.get();
    for _ in 0..5000 {
        round().await;
    }
    assert_eq!(ALLOCATIONS.get() - allocations, 0);
    assert!(sent() - before >= 4990, "the rounds did not take AF_XDP");
}

#[tokio::test]
#[ignore = "needs root"]
async fn steady_sending_and_receiving_allocate_nothing() {
    let lab = Lab::pair();
    let hosts = [&lab.client, &lab.server];
    let nics = hosts.map(|host| {
        host.within(|| Interface::builder("eth0").mode(quinn_xdp::XdpMode::Native).open()).unwrap()
    });

    let [near, far] = [0, 1].map(|end| {
        Arc::new(
            hosts[end].within(|| XdpSocket::bind(&nics[end], "[::]:1".parse().unwrap())).unwrap(),
        )
    });
    let mut poller = near.clone().create_io_poller();
    let (mut memory, mut meta) = (vec![0; 16_000], [RecvMeta::default()]);
    let destination = "[2001:db8::1]:1".parse().unwrap();
    let transmit = Transmit {
        destination,
        ecn: None,
        contents: &[1; 12_000],
        segment_size: Some(1200),
        src_ip: None,
    };
    assert_steady(&nics, async || {
        poll_fn(|cx| poller.as_mut().poll_writable(cx)).await.unwrap();
        near.try_send(&transmit).unwrap();
        for _ in 0..10 {
            poll_fn(|cx| far.poll_recv(cx, &mut [IoSliceMut::new(&mut memory)], &mut meta))
                .await
                .unwrap();
        }
    })
    .await;

    // With a second socket on each interface, the inboxes are in use too.
    let [near, far] = [0, 1]
        .map(|end| hosts[end].within(|| nics[end].bind("0.0.0.0:2".parse().unwrap())).unwrap());
    let destination = "192.0.2.1:2".parse().unwrap();
    assert_steady(&nics, async || {
        near.send_to(&[1; 1200], destination).await.unwrap();
        near.send_in_place(destination, 1, 1200, |_, payload| payload[0] = 1).await.unwrap();
        tokio::task::yield_now().await;
        tokio::task::yield_now().await;
        far.recv_from(&mut memory).await.unwrap();
        far.recv_in_place(1, |_| {}).await.unwrap();
    })
    .await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn chains_of_frames_allocate_nothing() {
    let lab = Lab::pair();
    let hosts = [&lab.client, &lab.server];
    for host in hosts {
        host.run("ip link set eth0 mtu 9000");
    }
    let nics = hosts.map(|host| {
        host.within(|| Interface::builder("eth0").mode(quinn_xdp::XdpMode::Native).open()).unwrap()
    });
    let [near, far] = [0, 1]
        .map(|end| hosts[end].within(|| nics[end].bind("0.0.0.0:2".parse().unwrap())).unwrap());
    let (destination, mut memory) = ("192.0.2.1:2".parse().unwrap(), [0; 8972]);
    assert_steady(&nics, async || {
        near.send_to(&[1; 8972], destination).await.unwrap();
        near.send_in_place(destination, 1, 8972, |_, payload| payload[0] = 1).await.unwrap();
        far.recv_from(&mut memory).await.unwrap();
        far.recv_in_place(1, |_| {}).await.unwrap();
    })
    .await;
}
