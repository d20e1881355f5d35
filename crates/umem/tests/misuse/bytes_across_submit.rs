fn main() {
    let (mut queue, _far) = qxdp_umem::Queue::pair(Default::default()).unwrap();
    let frame = queue.tx.take(8).unwrap();
    let bytes = queue.tx.pool().bytes(&frame).unwrap();
    queue.tx.submit(frame).unwrap();
    assert!(bytes.is_empty());
}
