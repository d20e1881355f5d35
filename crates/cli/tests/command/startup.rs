//! What is refused before the XDP program is attached, which may reset the link.

use std::net::{TcpListener, UdpSocket};

use qxdp_lab::Lab;

use crate::site::{Site, assert_fails};

#[test]
#[ignore = "needs root"]
fn whatever_can_be_refused_is_refused_before_attaching() {
    let lab = Lab::pair();
    let site = Site::new();
    site.shell("mkdir -m 700 private; chown 12345 private");
    let _tcp = lab.server.within(|| TcpListener::bind("0.0.0.0:5000")).unwrap();
    let _udp = lab.server.within(|| UdpSocket::bind("0.0.0.0:5001")).unwrap();
    for (arguments, text) in [
        ("www --listen [::]:5000 --tcp", "give --tcp another address"),
        ("www --listen [::]:0 --tcp=[::]:5000", "give --tcp another address"),
        ("www --listen [::]:4433 --tcp --redirect [::]:5000", "give --redirect another address"),
        ("www --listen [::]:4433 --metrics [::]:5000", "give --metrics another address"),
        ("www --listen [::]:4433 --tcp --redirect [::]:4433", "give --redirect another address"),
        ("www --listen [::]:5001", "cannot bind"),
        ("www --listen 192.0.2.9:4433", "cannot bind"),
        ("www --listen 0.0.0.0:4433 --listen 192.0.2.1:4433", "cannot bind"),
        ("www --listen [::]:4433 --cores 1000", "may not run on core 1000"),
        ("www --listen [::]:4433 --cores 1000-1001,2000", "may not run on core 1000"),
        ("private --listen [::]:4433", "even root needs permission"),
    ] {
        // veth has no zero-copy, so a server that got as far as attaching would say that instead.
        let line = format!(
            "qxdp serve {arguments} --cert cert.pem --key key.pem -i eth0 --xdp-mode zero-copy"
        );
        for handover in ["", "--handover socket"] {
            assert_fails(&site.run(Some(&lab.server), &format!("{line} {handover}")), 1, text);
        }
    }
}
