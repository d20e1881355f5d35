//! Runs the HTTP/3 and WebTransport examples against other people's clients.

use std::{fs, path::Path, process::Command};

use qxdp_lab::{Lab, Process, random_bytes};
use tempfile::TempDir;

#[test]
#[ignore = "needs root"]
fn axum_answers_gtlsclient_through_af_xdp() {
    let (lab, folder, _server) = start(env!("CARGO_BIN_EXE_axum_h3"));
    let body = random_bytes(1 << 20, 1);
    fs::write(folder.path().join("body"), &body).unwrap();
    let fetch = |flags: &[&str], path: &str| {
        let mut client = lab.client.command("gtlsclient");
        client.current_dir(&folder).args(["-q", "--exit-on-all-streams-close", "--download=."]);
        let url = format!("https://localhost/{path}");
        Process::run(client.args(flags).args(["192.0.2.1", "4433", &url])).success();
        fs::read(folder.path().join(Path::new(path).file_name().unwrap())).unwrap()
    };
    assert_eq!(fetch(&[], "hello/world"), b"Hello, world!\n");
    assert!(fetch(&["--http-method=POST", "--data=body"], "echo") == body);
    let share: f64 = String::from_utf8(fetch(&[], "fallback")).unwrap().parse().unwrap();
    assert!(share < 0.5 && lab.server.kernel_udp_datagrams().0 == 0, "{share}");
}

#[test]
#[ignore = "needs root"]
fn chromium_gets_its_datagrams_and_its_stream_back_through_af_xdp() {
    let (lab, folder, mut server) = start(env!("CARGO_BIN_EXE_webtransport_echo"));
    let fingerprint = shell(&folder, "openssl x509 -in cert.pem -noout -fingerprint -sha256");
    let page = format!(
        "file://{}/webtransport_echo.html?url=https://192.0.2.1:4433/&hash={}",
        env!("CARGO_MANIFEST_DIR"),
        fingerprint.trim().split_once('=').unwrap().1
    );
    let flags = "--headless --no-sandbox --disable-gpu --no-proxy-server --enable-logging=stderr \
                 --remote-debugging-port=0 --user-data-dir=profile";
    let mut command = lab.client.command("chromium");
    command.current_dir(&folder).env("HOME", folder.path()).args(flags.split(' ')).arg(page);
    let mut browser = Process::spawn(&mut command);
    browser.wait_for("the echo is over");
    let log = browser.output();
    assert!(
        log.contains("200 datagrams came back")
            && log.contains("a stream of 1000000 bytes came back"),
        "{log}"
    );
    let share: u32 =
        server.wait_for("a session has ended").split('%').next().unwrap().parse().unwrap();
    assert!(share <= 50 && lab.server.kernel_udp_datagrams().0 == 0, "{share}%");
    browser.signal("TERM");
    browser.finish();
}

/// The certificate is made as `webtransport_echo.rs` tells its reader to.
fn start(example: &str) -> (Lab, TempDir, Process) {
    let lab = Lab::pair();
    let folder = tempfile::tempdir().unwrap();
    let advice =
        include_str!("../webtransport_echo.rs").lines().find(|line| line.contains("openssl req"));
    shell(&folder, advice.unwrap().trim_start_matches("//!"));
    let mut command = lab.server.command(example);
    let mut server = Process::spawn(command.current_dir(&folder).args([
        "eth0",
        "[::]:4433",
        "cert.pem",
        "key.pem",
    ]));
    server.wait_for("native mode");
    (lab, folder, server)
}

fn shell(folder: &TempDir, line: &str) -> String {
    Process::run(Command::new("sh").current_dir(folder).args(["-c", line])).success().stdout
}
