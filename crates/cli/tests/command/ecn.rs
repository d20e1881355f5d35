//! Both commands against ngtcp2, behind a box that drops the packets which carry an ECN mark.

use qxdp_lab::{Lab, Process, eventually};

use crate::site::Site;

const SIZE: usize = 1 << 20;

fn dropping_marks() -> Lab {
    let lab = Lab::routed();
    lab.router().run(
        "nft 'add table inet t; add chain inet t c { type filter hook forward priority 0; }; \
         add rule inet t c ip ecn != not-ect drop'",
    );
    lab
}

#[test]
#[ignore = "needs root"]
fn gtlsclient_downloads_from_us() {
    let lab = dropping_marks();
    let site = Site::new();
    let contents = site.add("file", SIZE);
    let _server = site.serve(&lab.server, "");
    // ngtcp2 marks for three probe timeouts, which the short estimate makes brief.
    let line = "gtlsclient -q --exit-on-all-streams-close --initial-rtt=30ms --download=. \
                192.0.2.1 4433 https://localhost/file";
    site.run(Some(&lab.client), line);
    assert!(site.read("file") == contents);
}

#[test]
#[ignore = "needs root"]
fn we_download_from_gtlsserver() {
    let lab = dropping_marks();
    let site = Site::new();
    let contents = site.add("file", SIZE);
    let line = "gtlsserver -q --initial-rtt=30ms -d www 192.0.2.1 4433 key.pem cert.pem";
    let _server = Process::spawn(&mut site.command(Some(&lab.server), line));
    eventually("the server listens", || !lab.server.run("ss -Huln sport = 4433").is_empty());
    let line = "qxdp get --cacert cert.pem https://192.0.2.1:4433/file -o copy";
    site.run(Some(&lab.client), line).success();
    assert!(site.read("copy") == contents);
}
