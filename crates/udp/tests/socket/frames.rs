//! Hand-made frames, sent from a lab's client.

use std::net::SocketAddr;

use qxdp_lab::{Host, Lab};
use qxdp_umem::{Bind, Layout, Queue};
use qxdp_wire::{Ecn, Flow, Template, checksum};

pub(crate) const IP: usize = 14;

pub(crate) struct Injector {
    queue: Queue,
    macs: [[u8; 6]; 2],
}

impl Injector {
    pub(crate) fn new(lab: &Lab) -> Self {
        let (queue, _) =
            lab.client.within(|| Queue::open(&Bind::new("eth0", 0), Layout::default())).unwrap();
        Self { queue, macs: [&lab.client, &lab.server].map(mac) }
    }

    /// A correct frame for the server.
    pub(crate) fn frame(
        &self,
        source: SocketAddr,
        destination: SocketAddr,
        payload: &[u8],
        ecn: Ecn,
    ) -> Vec<u8> {
        let mut flow = Flow::new(source, destination);
        [flow.source_mac, flow.destination_mac] = self.macs;
        let template = Template::new(&flow).unwrap();
        let mut frame = vec![0; template.header_len() + payload.len()];
        template.emit(&mut frame, payload, ecn).unwrap();
        frame
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) {
        let tx = &mut self.queue.tx;
        let mut frame = tx.take(bytes.len()).unwrap();
        tx.pool().copy(&mut frame, bytes).unwrap();
        tx.submit(frame).unwrap();
        while tx.unsent() > 0 && tx.in_flight() > 0 {
            tx.kick().unwrap();
            tx.reclaim();
        }
    }
}

pub(crate) fn put(frame: &mut [u8], at: usize, value: u16) {
    frame[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// Makes the IPv4 header's checksum right again.
pub(crate) fn reseal(frame: &mut [u8]) {
    let end = frame.len().min(IP + 4 * usize::from(frame[IP] & 0xf).max(5));
    put(frame, IP + 10, 0);
    let sum = checksum::sum(&frame[IP..end]).finish();
    put(frame, IP + 10, sum);
}

/// Adds IPv4 options or an IPv6 extension header, either of which only pads.
pub(crate) fn extend_header(frame: &mut Vec<u8>) {
    let len = (frame.len() - IP) as u16;
    if frame[IP] >> 4 == 4 {
        frame.splice(IP + 20..IP + 20, [1; 4]);
        frame[IP] = 0x46;
        put(frame, IP + 2, len + 4);
        reseal(frame);
    } else {
        frame.splice(IP + 40..IP + 40, [17, 0, 1, 4, 0, 0, 0, 0]);
        frame[IP + 6] = 60;
        put(frame, IP + 4, len - 32);
    }
}

fn mac(host: &Host) -> [u8; 6] {
    let text = host.run("cat /sys/class/net/eth0/address");
    let bytes: Vec<u8> =
        text.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
    bytes.try_into().unwrap()
}
