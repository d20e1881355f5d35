//! A TCP port on a shard. To the engine, its segments are the payloads of datagrams.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpListener},
    sync::{
        Arc, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Waker},
};

use qxdp_device::SocketOptions;
use qxdp_engine::{
    Addressee, Claim, Counters, Envelope, Followup, KernelSend, Kick, Member, Nanos, Origin,
    Sender, SocketId, Verdict,
};
use qxdp_wire::{Datagram, Ecn, Flow, Protocol, Template};
use socket2::SockRef;
use tokio::runtime::Handle;

use super::{
    kernel_path, shards::Shards, socket::Readers, state::InterfaceState, task::TaskHandle,
};
use crate::{error::Error, segment::Segment, tap::Direction};

/// Where a TCP header has its checksum.
const CHECKSUM: std::ops::Range<usize> = 16..18;

pub(crate) struct SegmentState {
    id: SocketId,
    home: usize,
    claim: Claim,
    options: SocketOptions,
    warned_of_ipsec: AtomicBool,
    readers: Arc<Readers>,
    task: Arc<TaskHandle>,
    shards: Arc<Shards>,
    // Declared last, so that our hold on the rings has ended when the interface closes.
    interface: Arc<InterfaceState>,
}

impl SegmentState {
    pub(crate) fn is_possible(interface: &InterfaceState) -> bool {
        interface.attached().is_some()
    }

    pub(crate) fn objection(
        interface: &InterfaceState,
        holder: &TcpListener,
    ) -> Result<Option<&'static str>, Error> {
        let (claim, _) = describe(holder, None, None).map_err(failed)?;
        Ok(interface.attached().and_then(|attached| attached.objection_to_tcp(claim)))
    }

    pub(crate) fn admits(interface: &InterfaceState, source: IpAddr) -> bool {
        interface.admits_now(source)
    }

    pub(crate) fn new(
        interface: Arc<InterfaceState>,
        holder: &TcpListener,
        peer: Option<SocketAddr>,
        worker: Option<usize>,
        runtime: &Handle,
    ) -> Result<Self, Error> {
        let Some(attached) = interface.attached() else {
            return Err(Error::Invalid(
                "this interface has no AF_XDP: use the kernel's TCP".into(),
            ));
        };
        Error::check_namespace(interface.is_in_another_namespace(holder))?;
        let (claim, options) = describe(holder, peer, worker).map_err(failed)?;

        let (id, home, readers) =
            (Shards::new_socket_id(), worker.unwrap_or(0), Arc::<Readers>::default());
        let (parts, waker) = (interface.parts(), Waker::from(readers.clone()));
        let orphan = waker.clone();
        let task = parts.roster.enrol(id, worker, runtime, Box::new(move || orphan.wake()));
        let (task, shards) = (task.map_err(failed)?, parts.shards.clone());
        shards.join(
            &Member { addressee: Addressee { socket: id, home }, claim, steer: None },
            &waker,
        );
        attached.claim(id, claim, None);
        let warned_of_ipsec = AtomicBool::new(false);
        Ok(Self { id, home, claim, options, warned_of_ipsec, readers, task, shards, interface })
    }

    #[inline]
    pub(crate) fn receive(
        &self,
        cx: &mut Context<'_>,
        max: usize,
        mut each: impl FnMut(&Datagram<'_>),
    ) -> io::Result<()> {
        self.readers.set_poller(cx.waker());
        let drained = self
            .shards
            .with_receiver(self.home, |receiver| receiver.receive(self.id, max, &mut each));
        if drained.delivered > 0 {
            self.task.note_traffic();
        }
        if drained.more {
            cx.waker().wake_by_ref();
        }
        self.task.check()
    }

    #[inline]
    pub(crate) fn send<'a>(
        &self,
        cx: &mut Context<'_>,
        segments: impl Iterator<Item = Segment<'a>>,
        mut kernel: impl FnMut(&Segment<'_>) -> io::Result<()>,
    ) -> usize {
        let (now, mut held, mut taken) = (self.shards.now(), None, 0);
        for segment in segments {
            let Segment { source, destination, bytes, through_kernel } = segment;
            let origin = Origin {
                socket: self.id,
                claim: &self.claim,
                released: through_kernel,
                kernel_arrival: 0,
                keeps_order: false,
            };
            let len = bytes.len();
            let envelope =
                Envelope { destination, source: Some(source), count: 1, longest: len, bytes: len };
            let (mut followup, mut outcome) = (Followup::default(), KernelSend::Unknown);
            let sender = held.get_or_insert_with(|| self.shards.sender_for(self.home));
            let verdict = sender.send(
                origin,
                &envelope,
                &mut followup,
                || self.id,
                |pool, frame, template, _| pool.build(frame, template, bytes, Ecn::NotEct),
                now,
            );
            match verdict {
                Verdict::Queued => {}
                Verdict::Kernel => {
                    // Earlier frames go first, and other sockets need not wait for the system call.
                    self.finish(held.take(), now);
                    let sent = self.send_through_kernel(segment, &mut kernel);
                    outcome = kernel_path::outcome(sent.err().as_ref());
                }
                Verdict::Fenced(_) | Verdict::Split => unreachable!("TCP does not ask for order"),
                Verdict::Blocked(demand) => {
                    match sender.poll_ready(demand, cx.waker(), self.task.id, now) {
                        (true, _) => cx.waker().wake_by_ref(),
                        (false, true) => self.task.start_sending(),
                        (false, false) => {}
                    }
                }
            }
            if !followup.is_empty() {
                kernel_path::follow_up(&self.interface, self.home, self.options, followup, outcome);
            }
            if matches!(verdict, Verdict::Blocked(_)) {
                break;
            }
            taken += 1;
        }
        self.finish(held, now);
        taken
    }

    pub(crate) fn screen<'a>(
        &self,
        source: IpAddr,
        destination: IpAddr,
        device: u32,
        segment: &'a [u8],
    ) -> Option<Datagram<'a>> {
        let counters = self.counters();
        if !self.interface.admits(source, counters, self.shards.now()) {
            return None;
        }
        let count = |error| counters.count_unreadable(error);
        let datagram = Datagram::from_tcp(source, destination, segment).map_err(count).ok()?;
        if let Some(attached) = self.interface.attached() {
            attached.leases.grant(Protocol::Tcp, datagram.destination, datagram.source, device);
        }
        counters.rx_kernel_packets.add(1);
        counters.rx_kernel_bytes.add(segment.len());
        if let Some(tap) = &self.interface.tap {
            let mut segment = segment.to_vec();
            segment[CHECKSUM].fill(0);
            if let Some(frame) = made_up_frame(source, destination, &segment) {
                (tap.observer)(Direction::Received, &frame);
            }
        }
        Some(datagram)
    }

    #[cold]
    fn send_through_kernel(
        &self,
        segment: Segment<'_>,
        kernel: &mut impl FnMut(&Segment<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (counters, len) = (self.counters(), segment.bytes.len());
        let frame = made_up_frame(segment.source, segment.destination.ip(), segment.bytes);
        let sent = frame.ok_or(io::ErrorKind::InvalidInput.into()).and_then(|frame| {
            self.refuse_plaintext(&segment)?;
            kernel(&Segment { bytes: &frame[frame.len() - len..], ..segment }).map(|()| frame)
        });
        let frame = sent.inspect_err(|error| kernel_path::count_failure(counters, error, 1))?;
        counters.tx_kernel_packets.add(1);
        counters.tx_kernel_bytes.add(len);
        if let Some(tap) = &self.interface.tap {
            (tap.observer)(Direction::Sent, &frame);
        }
        Ok(())
    }

    /// The kernel looks up a raw socket's IPsec policy without its ports, and would miss this one.
    fn refuse_plaintext(&self, segment: &Segment<'_>) -> io::Result<()> {
        let local = SocketAddr::new(segment.source, self.claim.port());
        let peer = segment.destination;
        if !self.interface.attached().is_some_and(|own| own.hides_ports_from_ipsec(local, peer)) {
            return Ok(());
        }
        if !self.warned_of_ipsec.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "a new IPsec policy names a port of the flow from {local} to {peer}, so its segments \
                 are dropped: bind the port again, and the kernel's TCP will serve it"
            );
        }
        Err(io::ErrorKind::PermissionDenied.into())
    }

    #[inline]
    fn finish(&self, sender: Option<MutexGuard<'_, Sender>>, now: Nanos) {
        match sender.map(|mut sender| sender.finish(self.task.id, Kick::Now, now)) {
            Some(true) => self.task.start_sending(),
            Some(false) => self.task.note_traffic(),
            None => {}
        }
    }

    fn counters(&self) -> &Counters {
        &self.shards.all[self.home].counters
    }
}

impl Drop for SegmentState {
    fn drop(&mut self) {
        if let Some(attached) = self.interface.attached() {
            attached.release(self.id);
        }
        for shard in 0..self.shards.all.len() {
            self.shards.with_receiver(shard, |receiver| receiver.leave(self.id));
        }
        self.interface.parts().roster.leave(self.id);
    }
}

fn describe(
    holder: &TcpListener,
    peer: Option<SocketAddr>,
    worker: Option<usize>,
) -> io::Result<(Claim, SocketOptions)> {
    let local = holder.local_addr()?;
    let holder = SockRef::from(holder);
    let options = SocketOptions::read(&holder, local)?;
    let claim = Claim {
        protocol: Protocol::Tcp,
        peer,
        dual_stack: local.is_ipv6() && !holder.only_v6()?,
        reuse_port: worker.is_some(),
        device: options.device,
        ..Claim::new(local)
    };
    Ok((claim, options))
}

fn failed(error: io::Error) -> Error {
    Error::System { action: "set up a TCP port", error }
}

/// A frame with zero MAC addresses, around a segment whose checksum it fills in.
fn made_up_frame(source: IpAddr, destination: IpAddr, segment: &[u8]) -> Option<Vec<u8>> {
    let [source, destination] = [source, destination].map(|ip| (ip.to_canonical(), 0).into());
    let mut flow = Flow::new(source, destination);
    flow.protocol = Protocol::Tcp;
    let template = Template::new(&flow)?;
    let mut frame = vec![0; template.header_len() + segment.len()];
    template.emit(&mut frame, segment, Ecn::NotEct).map(|_| frame)
}
