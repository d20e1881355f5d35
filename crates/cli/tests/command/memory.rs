//! The server keeps to its cgroup's limit, and gives memory back.

use qxdp_h3::{Client, Trust};
use qxdp_lab::{Process, eventually};
use tokio::task::JoinSet;

use crate::site::{QXDP, Site, origin_of};

const MIB: u64 = 1 << 20;

/// The server sees the files of a cgroup with this limit. Nothing enforces it, so the test can
/// measure how far the server goes.
fn serve_within(site: &Site, limit: u64, flags: &str) -> (Process, String) {
    let script = format!(
        "mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory
         echo {limit} > /sys/fs/cgroup/memory.max
         echo {limit} > /sys/fs/cgroup/memory/memory.limit_in_bytes
         exec '{QXDP}' serve www --listen 127.0.0.1:0 {flags}"
    );
    let mut server = Process::spawn(site.command(None, "unshare --mount sh -ec").arg(script));
    let origin = origin_of(&mut server);
    (server, origin)
}

/// Has each connection ask for `url` that many times at once, and read every response.
#[tokio::main(flavor = "current_thread")]
async fn crowd(url: &str, connections: usize, requests: usize) {
    let url: http::Uri = url.parse().unwrap();
    let endpoint = quinn::Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
    // A small window leaves the data waiting in the server, as a slow link would.
    let mut transport = quinn::TransportConfig::default();
    transport.stream_receive_window(20_000_u32.into());
    let client = Client::new(endpoint.clone(), &Trust::insecure(), transport).unwrap();
    let mut open = Vec::new();
    for _ in 0..connections {
        open.push(client.connect("127.0.0.1", url.port_u16().unwrap()).await.unwrap());
    }
    let mut downloads = JoinSet::new();
    for mut connection in open.iter().cloned().cycle().take(connections * requests) {
        let request = http::Request::get(&url).body(()).unwrap();
        downloads.spawn(async move {
            // A reader that stalls along with this machine may be cut off, which is no failure.
            let mut response = connection.send(request).await.ok()?;
            while response.chunk().await.ok()?.is_some() {}
            Some(())
        });
    }
    assert!(downloads.join_all().await.contains(&Some(())));
    drop(open);
    endpoint.wait_idle().await;
}

#[test]
#[ignore = "needs root"]
fn the_defaults_fit_a_small_container() {
    let site = Site::new();
    site.add("file", 100_000);
    let (mut server, origin) = serve_within(&site, 80 * MIB, "");
    crowd(&format!("{origin}/file"), 100, 15);
    let peak = server.peak_resident();
    assert!(peak < 80 * MIB, "{} MiB", peak / MIB);
    server.wait_for("memory is limited to 80 MiB, so the limits are --response-memory");

    let (mut server, _) = serve_within(&site, 80 * MIB, "--response-memory 100");
    assert!(server.wait_for("100 MiB for responses do not fit").contains("WARN"));
}

/// Only a fast crowd and a release build fill the heap that far, so this checks the guide's sum.
#[test]
#[ignore = "needs root"]
fn the_defaults_leave_room_for_the_gaps_in_a_busy_heap() {
    let site = Site::new();
    for limit in [128 * MIB, 256 * MIB, 1024 * MIB] {
        let (mut server, _) = serve_within(&site, limit, "");
        let line = server.wait_for("so the limits are");
        let value_of = |flag| -> u64 {
            let mut words = line.split_whitespace().skip_while(|word| *word != flag);
            words.nth(1).unwrap().parse().unwrap()
        };
        let responses = value_of("--response-memory") * MIB;
        let connections = value_of("--max-connections") * (100 << 10);
        let gaps = 25 * MIB + responses / 4;
        let sum = server.resident() + responses + connections + gaps;
        assert!(sum <= limit, "{} MiB: {line}", sum / MIB);
    }
}

#[test]
fn most_of_a_crowds_memory_returns_after_it_has_left() {
    let site = Site::new();
    site.add("file", 100_000);
    let (mut server, origin) = site.serve_locally("");
    let before = server.resident();
    crowd(&format!("{origin}/file"), 100, 15);
    let taken = server.peak_resident() - before;
    assert!(taken > 20 * MIB, "the crowd took only {} MiB", taken / MIB);
    eventually("the memory has returned", || server.resident() < before + taken / 4);
}
