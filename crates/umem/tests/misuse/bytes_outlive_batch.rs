fn main() {
    let (mut queue, _far) = qxdp_umem::Queue::pair(Default::default()).unwrap();
    let batch = queue.rx.receive(1);
    let bytes = batch.iter().next();
    drop(batch);
    assert!(bytes.is_none());
}
