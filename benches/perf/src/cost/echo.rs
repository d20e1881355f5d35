//! A closed loop of 64-byte datagrams, so that a reflector spends nothing on packets that it drops.

use std::{
    net::UdpSocket,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

/// Datagrams in flight. They fit the NIC's ring and a socket's default buffer.
const WINDOW: u64 = 128;
const ECHO_TIMEOUT: Duration = Duration::from_secs(20);

/// Sends `count` datagrams on a connected socket, and fails unless each comes back once.
pub(super) fn exchange(socket: &UdpSocket, count: u64) -> Result<()> {
    socket.set_read_timeout(Some(ECHO_TIMEOUT))?;
    let mut seen = vec![false; count as usize];
    let mut sent = 0;
    let mut reply = [0; 128];
    for received in 0..count {
        while sent < count.min(received + WINDOW) {
            socket.send(payload(sent).as_flattened())?;
            sent += 1;
        }
        let len = socket
            .recv(&mut reply)
            .with_context(|| format!("the run is void: {received} of {count} echoes came"))?;
        let serial = u64::from_be_bytes(std::array::from_fn(|index| reply[index]));
        let is_whole = serial < sent && reply[..len] == *payload(serial).as_flattened();
        ensure!(
            is_whole && !seen[serial as usize],
            "the run is void: an echo was damaged or repeated"
        );
        seen[serial as usize] = true;
    }
    Ok(())
}

/// The sorted round trips of 300 datagrams, each of which follows a pause of 5 ms.
pub(super) fn lone_round_trips(socket: &UdpSocket) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    for _ in 0..300 {
        thread::sleep(Duration::from_millis(5));
        let started = Instant::now();
        exchange(socket, 1)?;
        times.push(started.elapsed());
    }
    times.sort();
    Ok(times)
}

fn payload(serial: u64) -> [[u8; 8]; 8] {
    [serial.to_be_bytes(); 8]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_or_repeated_echo_voids_the_run() {
        let answer_with = |replies: [(u64, usize); 2]| {
            let [ours, theirs] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
            ours.connect(theirs.local_addr().unwrap()).unwrap();
            for (serial, len) in replies {
                let reply = payload(serial);
                theirs.send_to(&reply.as_flattened()[..len], ours.local_addr().unwrap()).unwrap();
            }
            exchange(&ours, 2)
        };
        answer_with([(1, 64), (0, 64)]).unwrap();
        assert!(answer_with([(0, 64), (1, 63)]).is_err());
        assert!(answer_with([(0, 64), (0, 64)]).is_err());
    }
}
