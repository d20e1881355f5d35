//! The exit codes, which scripts depend on.

use std::fs;

use qxdp_lab::Process;

use crate::{
    mock::{End, Mock, status},
    site::Site,
};

#[test]
#[ignore = "needs root"]
fn every_exit_code_keeps_its_meaning() {
    let host = qxdp_lab::Host::new().unwrap();
    let site = Site::new();
    host.enter();
    let mock = Mock::new(|request| match request.uri().path() {
        "/fine" => (status(200), b"fine".into(), End::Finish),
        "/short" => (status(200).header("content-length", 10), b"12345".into(), End::Finish),
        "/stall" => (status(200), b"12345".into(), End::Stall),
        "/loop" => (status(302).header("location", "/loop"), Vec::new(), End::Finish),
        _ => (status(404), Vec::new(), End::Finish),
    });
    let (_full, full) = site.serve_locally("--max-connections 1 --synthetic");
    let mut holder = Process::spawn(
        &mut site.command(None, &format!("qxdp get -k {full}/synthetic/1G -o held")),
    );
    qxdp_lab::eventually("the one place is taken", || {
        fs::metadata(site.path("held.qxdp-part")).is_ok_and(|file| file.len() > 0)
    });
    holder.signal("STOP");
    let origin = &mock.origin;
    for (arguments, code) in [
        (format!("get -k {origin}/fine"), 0),
        ("completions bash".into(), 0),
        ("doctor lo".into(), 1),
        ("serve missing --listen 127.0.0.1:0".into(), 1),
        ("get".into(), 2),
        (format!("get -k {origin}/fine --rx-ring 3"), 2),
        ("get https://missing.example/".into(), 6),
        (format!("get -k {full}/synthetic/1"), 7),
        (format!("get -k {origin}/short"), 18),
        (format!("get -k {origin}/missing"), 22),
        (format!("get -k {origin}/fine -o /dev/full"), 23),
        (format!("get -k {origin}/stall --max-time 0.5"), 28),
        (format!("get -k {origin}/loop"), 47),
        (format!("get --cacert cert.pem {origin}/fine"), 60),
    ] {
        let finished = site.run(Some(&host), &format!("qxdp {arguments}"));
        assert_eq!(finished.code, Some(code), "{arguments}: {finished:?}");
    }
}
