fn main() {
    let (mut queue, _far) = qxdp_umem::Queue::pair(Default::default()).unwrap();
    let frame = queue.tx.take(8).unwrap();
    queue.tx.submit(frame).unwrap();
    queue.tx.submit(frame).unwrap();
}
