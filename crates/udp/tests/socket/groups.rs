//! Ports that the caller's sockets share, where the kernel picks the socket for each flow.

use std::{net, time::Duration};

use qxdp_lab::{Lab, steer_by_byte};
use qxdp_udp::{Datapath, Interface, UdpSocket};
use tokio::time::sleep;

use crate::rig::{V4, V6, catch_up, large_socket, open, patiently, shared_socket, until};

fn member(lab: &Lab) -> net::UdpSocket {
    let socket = shared_socket(&lab.server, "[::]:7000", |socket| socket.set_reuse_port(true));
    socket.set_nonblocking(true).unwrap();
    socket
}

/// The index of the member that gets the next datagram.
async fn receiver(members: &[UdpSocket]) -> usize {
    let mut found = None;
    let has_datagram = |member: &UdpSocket| member.try_recv_from(&mut [0; 64]).is_ok();
    patiently(async {
        while found.is_none() {
            tokio::task::yield_now().await;
            found = members.iter().position(has_datagram);
        }
    })
    .await;
    found.unwrap()
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_steering_program_picks_the_socket_of_each_flow_and_of_each_quic_connection() {
    for (is_quic, flows, workers) in [(false, 16, 1), (true, 1, 1), (true, 16, 4)] {
        let lab = Lab::with_queues(2);
        let nic = lab.server.within(|| Interface::builder("eth0").workers(workers).open()).unwrap();
        let group = [(); 4].map(|()| member(&lab));
        // This is the last byte of a connection ID of eight.
        steer_by_byte(&group[0], 8, 4).unwrap();
        let adopt = |(index, socket)| {
            let options = nic.socket().quic(is_quic).worker(index % workers);
            lab.server.within(|| options.adopt(socket)).unwrap()
        };
        let members: Vec<_> = group.into_iter().enumerate().map(adopt).collect();
        let peers: Vec<_> = (0..flows).map(|_| large_socket(&lab.client, "[::]:0")).collect();
        for address in [V4, V6] {
            patiently(async {
                loop {
                    let before = nic.stats().rx_xdp_packets;
                    for id in 0..16 {
                        let mut packet = [0x40; 30];
                        packet[8] = id as u8;
                        peers[id % flows].send_to(&packet, address).unwrap();
                        assert_eq!(receiver(&members).await, id % 4);
                    }
                    if nic.stats().rx_xdp_packets == before + 16 {
                        break;
                    }
                }
            })
            .await;
        }
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_later_socket_with_the_same_address_takes_the_flows_as_it_does_from_a_kernel_socket() {
    let lab = Lab::pair();
    let nic = open(&lab.server);
    let reuse = || shared_socket(&lab.server, "[::]:7000", |socket| socket.set_reuse_address(true));
    let ours = [lab.server.within(|| nic.adopt(reuse())).unwrap()];
    let peer = large_socket(&lab.client, "[::]:0");
    while nic.stats().rx_xdp_packets == 0 {
        peer.send_to(b"x", V4).unwrap();
        receiver(&ours).await;
    }
    let later = reuse();
    later.set_nonblocking(true).unwrap();
    until(|| peer.send_to(b"x", V4).is_ok() && later.recv(&mut [0]).is_ok()).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn in_a_rolling_restart_the_new_process_serves_at_once_and_then_takes_the_rings() {
    let lab = Lab::pair();
    let start = || {
        let nic = lab.server.within(|| Interface::builder("eth0").fallback(true).open()).unwrap();
        let socket = member(&lab);
        let socket = lab.server.within(|| nic.adopt(socket)).unwrap();
        (nic, socket)
    };
    let (mut old_nic, old) = start();
    let mut members = vec![old];
    for _ in 0..2 {
        let refusal = lab.server.within(|| Interface::open("eth0")).unwrap_err().to_string();
        assert!(refusal.contains("rolling restart"), "{refusal}");
        let (new_nic, new) = start();
        members.push(new);
        assert_eq!(new_nic.datapath(), Datapath::Kernel);
        assert!(members[1].kernel_reason().unwrap().contains("once it has gone"));

        let peers: Vec<_> = (0..40).map(|_| large_socket(&lab.client, "[::]:0")).collect();
        let before = old_nic.stats().rx_xdp_packets;
        let mut shares = [0; 2];
        for peer in &peers {
            peer.send_to(b"x", V4).unwrap();
            let first = receiver(&members).await;
            shares[first] += 1;
            peer.send_to(b"x", V4).unwrap();
            assert_eq!(receiver(&members).await, first);
        }
        assert!(shares[0] > 0 && shares[1] > 0, "{shares:?}");
        assert!(old_nic.stats().rx_xdp_packets > before);

        members.remove(0);
        old_nic = new_nic;
        until(|| old_nic.datapath() == Datapath::Native).await;
        catch_up(&old_nic);
        let peer = crate::rig::kernel_socket(&lab.client, "[::]:0");
        while old_nic.stats().rx_xdp_packets == 0 || old_nic.stats().tx_xdp_packets == 0 {
            crate::rig::echo(&members[0], &peer, V4, b"x").await;
            sleep(Duration::from_millis(1)).await;
        }
        until(|| !binder_has_capabilities()).await;
    }
}

fn binder_has_capabilities() -> bool {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let mut statuses =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("status")).ok());
    statuses.any(|status| {
        status.contains("qxdp-binder") && !status.contains("CapPrm:\t0000000000000000")
    })
}
