fn main() {
    let (mut queue, _far) = qxdp_umem::Queue::pair(Default::default()).unwrap();
    let frame = queue.tx.take(8).unwrap();
    let _second = frame.clone();
}
