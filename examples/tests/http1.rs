//! Runs the hyper example against other people's clients.

use std::{
    fs,
    io::{Read, Write},
    net::{Shutdown, TcpStream},
};

use qxdp_lab::{Lab, Process, random_bytes};
use tempfile::TempDir;

struct Served {
    server: Process,
    contents: Vec<u8>,
    folder: TempDir,
    lab: Lab,
}

impl Served {
    fn new(lab: Lab, len: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let contents = random_bytes(len, 1);
        fs::write(folder.path().join("file"), &contents).unwrap();
        let mut command = lab.server.command(env!("CARGO_BIN_EXE_hyper_http1"));
        let mut server =
            Process::spawn(command.current_dir(&folder).args(["eth0", "[::]:8080", "file"]));
        server.wait_for("native mode");
        Self { server, contents, folder, lab }
    }

    fn client(&self, program: &str, line: &str) -> String {
        let mut command = self.lab.client.command(program);
        Process::run(command.current_dir(&self.folder).args(line.split(' '))).success().stdout
    }

    /// A download, and an upload that comes back, for each family.
    fn curl_moves_the_file(&self) {
        for url in ["http://192.0.2.1:8080", "http://[2001:db8::1]:8080"] {
            for upload in ["", "--data-binary @file "] {
                self.client("curl", &format!("--noproxy * -fsS -m 50 -o copy {upload}{url}"));
                assert!(fs::read(self.folder.path().join("copy")).unwrap() == self.contents);
            }
        }
    }

    fn assert_fast(mut self) {
        let received = |host: &qxdp_lab::Host| host.kernel_counter("TcpInSegs");
        assert!(received(&self.lab.client) > 100 && received(&self.lab.server) == 0);
        assert!(self.server.is_running(), "{}", self.server.output());
    }
}

#[test]
#[ignore = "needs root"]
fn curl_moves_a_large_file_both_ways() {
    let served = Served::new(Lab::pair(), 32 << 20);
    served.curl_moves_the_file();
    served.assert_fast();
}

#[test]
#[ignore = "needs root"]
fn curl_and_wrk_get_whole_files_despite_loss_and_reordering() {
    let (lab, cable) = Lab::faulty(0.01, 0.03);
    let served = Served::new(lab, 500_000);
    served.curl_moves_the_file();

    let script = r#"
        local contents = io.open("file", "rb"):read("*a")
        local posts = false
        request = function()
            posts = not posts
            return posts and wrk.format("POST", "/", nil, contents:sub(1, 50000)) or wrk.format("GET")
        end
        response = function(status, _, body)
            local is_whole = status == 200 and (body == contents or body == contents:sub(1, 50000))
            print(is_whole and "whole " .. #body or "damaged")
        end"#;
    fs::write(served.folder.path().join("check.lua"), script).unwrap();
    let output =
        served.client("wrk", "-t1 -c20 -d5s --timeout 30s -s check.lua http://192.0.2.1:8080");
    assert!(output.contains("whole 500000\n") && output.contains("whole 50000\n"), "{output}");
    assert!(!output.contains("damaged") && !output.contains("Socket errors"), "{output}");
    assert!(cable.lost() > 20 && cable.reordered() > 20, "{cable:?}");
    served.assert_fast();
}

#[test]
#[ignore = "needs root"]
fn wrk_opens_a_connection_for_each_request() {
    let served = Served::new(Lab::pair(), 64);
    let mut wrk = served.lab.client.command("wrk");
    wrk.args("-t1 -c400 -d2s --timeout 30s http://192.0.2.1:8080 -H".split(' '));
    let output = Process::run(wrk.arg("Connection: close")).success().stdout;
    assert!(!output.contains("Non-2xx") && !output.contains("Socket errors"), "{output}");
    assert!(served.lab.client.kernel_counter("TcpActiveOpens") > 800, "{output}");
    served.assert_fast();
}

#[test]
#[ignore = "needs root"]
fn a_client_may_close_its_half_or_reset_in_mid_file() {
    let served = Served::new(Lab::pair(), 8 << 20);
    let ask = || {
        let mut stream = served.lab.client.within(|| TcpStream::connect("192.0.2.1:8080")).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nHost: lab\r\n\r\n").unwrap();
        stream
    };
    // Closing with unread data sends a reset.
    ask().read_exact(&mut [0; 1000]).unwrap();
    let mut stream = ask();
    let mut response = Vec::new();
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_end(&mut response).unwrap();
    assert!(response.starts_with(b"HTTP/1.1 200") && response.ends_with(&served.contents));
    assert!(served.lab.client.kernel_counter("TcpOutRsts") > 0);
    served.assert_fast();
}
