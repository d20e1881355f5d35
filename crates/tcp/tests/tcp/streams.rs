//! What a connection does.

use std::{io::ErrorKind, time::Duration};

use qxdp_lab::{Lab, random_bytes};
use qxdp_tcp::TcpStream;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::{MIB, Rig, V4, V6, assert_fast_since, exchange, open, patiently, until, warm_up};

#[tokio::test]
#[ignore = "needs root"]
async fn both_families_move_files_both_ways_through_af_xdp() {
    let rig = Rig::new(Lab::pair());
    let warm = rig.warm_up(&[V4, V6]).await;
    for address in [V4, V6] {
        let (ours, theirs) = rig.connect(address).await;
        let canonical = |end: std::net::SocketAddr| (end.ip().to_canonical(), end.port());
        assert_eq!(canonical(ours.local_addr().unwrap()), canonical(address));
        assert_eq!(canonical(ours.peer_addr().unwrap()), canonical(theirs.local_addr().unwrap()));
        exchange(ours, theirs, 16 * MIB).await;
    }
    rig.assert_fast_since(&warm);
    until(|| rig.listener.stats().unwrap().connections == 0).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn loss_and_reordering_damage_nothing() {
    let (lab, cable) = Lab::faulty(0.02, 0.05);
    let rig = Rig::new(lab);
    let warm = rig.warm_up(&[V4, V6]).await;
    let v4 = rig.connect(V4).await;
    let v6 = rig.connect(V6).await;
    tokio::join!(exchange(v4.0, v4.1, MIB), exchange(v6.0, v6.1, MIB));
    assert!(cable.lost() > 20 && cable.reordered() > 20, "{cable:?}");
    rig.assert_fast_since(&warm);
}

#[tokio::test]
#[ignore = "needs root"]
async fn either_end_goes_on_sending_once_the_other_has_closed_its_half() {
    let rig = Rig::new(Lab::pair());
    let contents = random_bytes(4 * MIB, 1);
    let warm = rig.warm_up(&[V4]).await;
    for we_close in [true, false] {
        let (ours, theirs) = rig.connect(V4).await;
        let mut ends: [Box<dyn Stream>; 2] = [Box::new(ours), Box::new(theirs)];
        ends.rotate_left(we_close.into());
        let [mut sender, mut closer] = ends;
        let mut read = Vec::new();
        closer.shutdown().await.unwrap();
        assert_eq!(closer.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(patiently(sender.read(&mut [0])).await.unwrap(), 0);
        // Dropping the sender must still send what has been written.
        let send = async { { sender }.write_all(&contents).await };
        patiently(async { tokio::try_join!(send, closer.read_to_end(&mut read)) }).await.unwrap();
        assert!(read == contents);
    }
    rig.assert_fast_since(&warm);
}

trait Stream: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin {}
impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin> Stream for T {}

#[tokio::test]
#[ignore = "needs root"]
async fn a_reset_is_an_error_at_the_other_end_and_never_a_short_file() {
    let rig = Rig::new(Lab::pair());
    let contents = vec![0; 64 * MIB];
    let warm = rig.warm_up(&[V4, V6]).await;
    let (ours, theirs) = rig.connect(V4).await;
    let (mut reader, mut writer) = tokio::io::split(ours);
    let reset = async {
        let mut theirs = theirs;
        theirs.read_exact(&mut vec![0; 4 * MIB]).await.unwrap();
        SockRef::from(&theirs).set_linger(Some(Duration::ZERO)).unwrap();
    };
    let (read, written, ()) =
        patiently(async { tokio::join!(reader.read_u8(), writer.write_all(&contents), reset) })
            .await;
    assert_eq!(
        [read.unwrap_err().kind(), written.unwrap_err().kind()],
        [ErrorKind::ConnectionReset; 2]
    );

    let (mut ours, mut theirs) = rig.connect(V6).await;
    ours.write_all(b"the start").await.unwrap();
    patiently(ours.drained()).await.unwrap();
    ours.abort();
    let error = patiently(theirs.read_to_end(&mut Vec::new())).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    rig.assert_fast_since(&warm);
}

#[tokio::test]
#[ignore = "needs root"]
async fn an_echo_goes_on_though_both_ends_fill_their_buffers() {
    let rig = Rig::new(Lab::pair());
    let contents = random_bytes(16 * MIB, 1);
    let warm = rig.warm_up(&[V4]).await;
    let (ours, mut theirs) = rig.connect(V4).await;
    let echo = async {
        let (mut reader, mut writer) = tokio::io::split(ours);
        tokio::io::copy(&mut reader, &mut writer).await?;
        writer.shutdown().await?;
        reader.unsplit(writer).drained().await
    };
    theirs.set_nodelay(true).unwrap();
    let (mut reader, mut writer) = theirs.split();
    let mut read = Vec::new();
    let write = async {
        for odd_chunk in contents.chunks(7001) {
            writer.write_all(odd_chunk).await?;
        }
        writer.shutdown().await
    };
    let read_late = async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        reader.read_to_end(&mut read).await
    };
    patiently(async { tokio::try_join!(echo, write, read_late) }).await.unwrap();
    assert!(read == contents);
    rig.assert_fast_since(&warm);
}

#[tokio::test]
#[ignore = "needs root"]
async fn we_reach_a_kernel_listener_or_hear_that_there_is_none() {
    let lab = Lab::pair();
    let nic = open(&lab.client);
    let listener = lab.server.within(|| std::net::TcpListener::bind("[::]:8080")).unwrap();
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    lab.client.enter();
    for mut address in [V4, V6] {
        let mut ours = patiently(TcpStream::connect(&nic, address)).await.unwrap();
        let (mut theirs, _) = listener.accept().await.unwrap();
        let warm = warm_up(&nic, &mut ours, &mut theirs).await;
        exchange(ours, theirs, 8 * MIB).await;
        assert_fast_since(&nic, &warm);
        address.set_port(1);
        let error = patiently(TcpStream::connect(&nic, address)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    }
    assert_eq!(lab.client.kernel_counter("TcpOutSegs"), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs root"]
async fn hundreds_of_connections_run_at_once_on_several_threads() {
    let rig = Rig::new(Lab::with_queues(2));
    let warm = rig.warm_up(&[V4]).await;
    until(|| rig.listener.stats().unwrap().connections == 0).await;
    let mut exchanges = tokio::task::JoinSet::new();
    let mut pairs = Vec::new();
    for _ in 0..300 {
        pairs.push(rig.connect(V4).await);
    }
    assert_eq!(rig.listener.stats().unwrap().connections, 300);
    for (ours, theirs) in pairs {
        exchanges.spawn(exchange(ours, theirs, 100_000));
    }
    exchanges.join_all().await;
    rig.assert_fast_since(&warm);
}
