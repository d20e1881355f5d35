//! A folder with a certificate, and the commands that serve and fetch it.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, process::Command};

use qxdp_lab::{Finished, Host, Process, random_bytes};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const QXDP: &str = env!("CARGO_BIN_EXE_qxdp");

/// Holds `www/`, `cert.pem` and `key.pem`. Commands run in it.
pub(crate) struct Site(TempDir);

impl Site {
    pub(crate) fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        site.shell(
            "mkdir www; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
             -subj /CN=lab -addext subjectAltName=DNS:localhost,DNS:files.example,IP:127.0.0.1,IP:192.0.2.1,IP:2001:db8::1; \
             chmod -R a+rX .",
        );
        site
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Puts a file of random bytes in `www`, and returns them.
    pub(crate) fn add(&self, name: &str, len: usize) -> Vec<u8> {
        let contents = random_bytes(len, len as u64);
        let path = self.path("www").join(name);
        fs::write(&path, &contents).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
        contents
    }

    /// The names in the folder that start with `prefix`.
    pub(crate) fn names(&self, prefix: &str) -> Vec<String> {
        let names = fs::read_dir(&self.0)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.filter(|name| name.starts_with(prefix)).collect();
        names.sort();
        names
    }

    pub(crate) fn shell(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(&self.0).env("no_proxy", "*");
        Process::run(&mut shell).success().stdout
    }

    /// The hash by which Chromium can be told to trust `key.pem`.
    pub(crate) fn key_hash(&self) -> String {
        self.shell(
            "openssl pkey -in key.pem -pubout -outform DER | openssl sha256 -binary | base64",
        )
        .trim()
        .into()
    }

    /// `line` is split at spaces. Without a host, the command may use only loopback.
    pub(crate) fn command(&self, host: Option<&Host>, line: &str) -> Command {
        let mut words =
            line.split_whitespace().map(|word| if word == "qxdp" { QXDP } else { word });
        let program = words.next().unwrap();
        let mut command = host.map_or_else(|| Command::new(program), |host| host.command(program));
        command
            .args(words)
            .current_dir(&self.0)
            .env_remove("RUST_LOG")
            .env("no_proxy", "*")
            .env("TMPDIR", self.0.path());
        command
    }

    pub(crate) fn run(&self, host: Option<&Host>, line: &str) -> Finished {
        Process::run(&mut self.command(host, line))
    }

    /// Serves `www` on port 4433 through AF_XDP.
    pub(crate) fn serve(&self, host: &Host, flags: &str) -> Process {
        let flags = with_named_mode(flags);
        let line = format!(
            "qxdp serve www --listen [::]:4433 --interface eth0 --cert cert.pem --key key.pem {flags}"
        );
        let mut server = Process::spawn(&mut self.command(Some(host), &line));
        server.wait_for("through AF_XDP on eth0");
        server
    }

    /// Serves `www` on loopback, and returns the server with its origin.
    pub(crate) fn serve_locally(&self, flags: &str) -> (Process, String) {
        let mut server = Process::spawn(
            &mut self.command(None, &format!("qxdp serve www --listen 127.0.0.1:0 {flags}")),
        );
        let origin = origin_of(&mut server);
        (server, origin)
    }

    /// Fetches through AF_XDP, checks that it did, and returns the report.
    pub(crate) fn get(&self, host: &Host, arguments: &str) -> (Value, Finished) {
        let finished = self
            .run(
                Some(host),
                &format!("qxdp get --interface eth0 --cacert cert.pem --json {arguments}"),
            )
            .success();
        let report: Value = serde_json::from_str(&finished.stdout).unwrap();
        assert_eq!(report["datapath"], "native");
        let count = |name: String| report["counters"][name].as_f64().unwrap();
        let [received, sent] = ["rx", "tx"].map(|direction| {
            let xdp = count(format!("{direction}_xdp_packets"));
            100.0 * xdp / (xdp + count(format!("{direction}_kernel_packets")))
        });
        let all = 100.0 * report["xdp_share"].as_f64().unwrap();
        assert!(took_af_xdp([all, received, sent]), "{report}");
        (report, finished)
    }
}

/// A program that `cargo xtask test` unpacks into its cache.
pub(crate) fn provided(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| {
        panic!("set {variable} to the program's path, or run `cargo xtask test`")
    })
}

/// The start of a command line for a curl that has HTTP/3, and runs on libraries of its own.
pub(crate) fn curl_with_http_3() -> String {
    let root = provided("QXDP_CURL_ROOT");
    let libraries = format!("{root}/usr/lib/x86_64-linux-gnu");
    format!(
        "{libraries}/ld-linux-x86-64.so.2 --library-path {libraries} {root}/usr/bin/curl \
         --silent --show-error --insecure --noproxy *"
    )
}

/// Waits for a server on loopback to start.
pub(crate) fn origin_of(server: &mut Process) -> String {
    let line = server.wait_for("through a kernel socket");
    let address = line.split(' ').find(|word| word.starts_with("127.0.0.1:")).unwrap();
    format!("https://{address}")
}

/// Adds a mode to flags that have none, since only a named mode keeps bulk on its rings.
pub(crate) fn with_named_mode(flags: &str) -> String {
    if flags.contains("--xdp-mode") { flags.into() } else { format!("--xdp-mode native {flags}") }
}

/// Judges a whole run of the command by its percentages on AF_XDP: of all packets, of those
/// received and of those sent.
///
/// A command cannot be warmed up, so each flow sends through the kernel until it has its route.
/// Each direction is judged apart, since the acknowledgements of a download are too few to show in
/// the total.
fn took_af_xdp([all, received, sent]: [f64; 3]) -> bool {
    all >= 90.0 && received >= 90.0 && sent >= 50.0
}

/// Stops a server, and checks that its packets took AF_XDP, but for each flow's first.
pub(crate) fn stop_fast(mut server: Process) -> Finished {
    server.signal("TERM");
    let finished = server.finish().success();
    let (_, summary) = finished.stderr.rsplit_once("stopped; ").expect("nothing took AF_XDP");
    let mut percentages =
        summary.split_whitespace().filter_map(|word| word.strip_suffix('%')?.parse().ok());
    let shares = std::array::from_fn(|_| percentages.next().unwrap());
    assert!(took_af_xdp(shares), "{}", finished.stderr);
    finished
}

/// Checks for one message that holds `text`.
#[track_caller]
pub(crate) fn assert_fails(finished: &Finished, code: i32, text: &str) {
    let messages: Vec<_> =
        finished.stderr.lines().filter(|line| !line.contains(" INFO ")).collect();
    assert!(
        finished.code == Some(code) && matches!(messages[..], [message] if message.contains(text)),
        "{finished:?}"
    );
}

pub(crate) const CAPABILITIES: [&str; 3] = ["net_raw", "net_admin", "bpf"];

/// A copy of `qxdp`, run by an ordinary user with these capabilities and this much locked memory.
pub(crate) fn as_user(
    site: &Site,
    host: &Host,
    uid: u32,
    capabilities: &[&str],
    memlock: usize,
    arguments: &str,
) -> Command {
    if !site.path("program").exists() {
        site.shell(&format!("cp '{QXDP}' program; chmod a+rx program"));
    }
    let set: String = capabilities.iter().map(|name| format!(",+{name}")).collect();
    let user = format!(
        "--reuid {uid} --regid {uid} --clear-groups --inh-caps -all{set} --ambient-caps -all{set} --pdeathsig keep"
    );
    site.command(
        Some(host),
        &format!("prlimit --memlock={memlock} setpriv {user} ./program {arguments}"),
    )
}

pub(crate) fn metric(host: &Host, name: &str) -> u64 {
    let page = host.run("curl --silent --fail --noproxy '*' http://127.0.0.1:9100/metrics");
    page.lines()
        .find_map(|line| line.strip_prefix(&format!("qxdp_{name} "))?.parse().ok())
        .unwrap_or_else(|| panic!("no {name} in {page}"))
}
