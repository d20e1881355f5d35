//! Who may take over, with what, and where.

use std::{fs, os::unix::fs::PermissionsExt};

use qxdp_lab::{Host, Process, new_user};
use rustix::net::{SendFlags, send};

use super::relay;
use crate::site::{Site, as_user, assert_fails};

const SERVE: &str = "serve www --listen 127.0.0.1:0 --tcp --cert cert.pem --key key.pem";

#[test]
fn an_unknown_version_is_refused_by_either_side_and_the_server_goes_on() {
    let site = Site::new();
    let flags = "--synthetic --handover socket";
    let (old, origin) = site.serve_locally(flags);
    for (message, text) in [
        (&b"qxdp\0\x02\x01"[..], "version 2 of the handover protocol is unknown"),
        (b"GET / HTTP/1.1\r\n", "not of the handover protocol"),
        (b"qxdp\0\x01\x0e", "out of turn"),
        (b"qxdp\0\x01\x08\xff", "malformed"),
    ] {
        let socket = relay::connect(&site.path("socket"));
        send(&socket, message, SendFlags::empty()).unwrap();
        let (answer, descriptor) = relay::receive(&socket);
        let reason = String::from_utf8_lossy(answer.strip_prefix(b"qxdp\0\x01\0").unwrap());
        assert!(reason.contains(text) && descriptor.is_none(), "{reason}");
    }
    let (_new, same_origin) = site.serve_locally(flags);
    assert_eq!(origin, same_origin);
    old.finish().success();
    site.run(None, &format!("qxdp get -k {origin}/synthetic/1")).success();

    for (answer, text) in [
        (&b"qxdp\0\x09\x02"[..], "version 9 of the handover protocol is unknown"),
        (b"qxdp\0\x09\0you are too old", "it says that you are too old"),
    ] {
        let listener = relay::listen(&site.path("future"));
        let new =
            Process::spawn(&mut site.command(None, &format!("qxdp {SERVE} --handover future")));
        let socket = relay::accept(&listener);
        send(&socket, answer, SendFlags::empty()).unwrap();
        assert_fails(&new.finish(), 1, text);
    }
}

#[test]
fn a_path_that_cannot_be_used_is_explained_and_left_alone() {
    let site = Site::new();
    let _other = std::os::unix::net::UnixListener::bind(site.path("other")).unwrap();
    for (path, text) in [
        ("cert.pem", "it is not a socket"),
        ("www", "it is not a socket"),
        ("other", "another kind of program listens there"),
        ("missing/socket", "choose a folder that exists"),
        (&"long".repeat(40), "up to 107 bytes"),
    ] {
        assert_fails(&site.run(None, &format!("qxdp {SERVE} --handover {path}")), 1, text);
    }
    assert!(site.path("other").exists() && !site.read("cert.pem").is_empty());
}

#[test]
#[ignore = "needs root"]
fn only_the_same_user_or_root_takes_over() {
    let host = Host::new().unwrap();
    let site = Site::new();
    site.shell("mkdir -m 777 run");
    let serve = |uid| {
        Process::spawn(&mut as_user(
            &site,
            &host,
            uid,
            &[],
            0,
            &format!("{SERVE} --handover run/socket"),
        ))
    };
    let owner = new_user();
    let stranger = new_user();
    let mut first = serve(owner);
    first.wait_for("listening on");
    let socket = site.path("run/socket");
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_fails(&serve(stranger).finish(), 1, "it belongs to another user");

    let mut second = serve(owner);
    second.wait_for("listening on");
    let mut root = Process::spawn(
        &mut site.command(Some(&host), &format!("qxdp {SERVE} --handover run/socket")),
    );
    root.wait_for("listening on");
    second.wait_for("a new process has taken over");
    // The process that listens checks for itself, whatever the file's mode.
    fs::set_permissions(socket, fs::Permissions::from_mode(0o666)).unwrap();
    assert_fails(
        &serve(stranger).finish(),
        1,
        &format!("user {stranger} may not take over from user 0"),
    );
    root.wait_for("this one serves on");
}
