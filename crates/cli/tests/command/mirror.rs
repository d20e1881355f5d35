//! A mirror's features, as other people's clients see them.

use std::{fs, io::Write, net::TcpStream};

use qxdp_lab::{Lab, Process, eventually};

use crate::site::{Site, assert_fails, metric, stop_fast};

const CURL: &str = "curl --silent --show-error --noproxy * --connect-to ::192.0.2.1:";

/// Has a certificate and a folder for each of `a.example` and `b.example`, the second with two
/// keys.
fn two_names() -> Site {
    let site = Site::new();
    site.shell(
        "new() { openssl req -x509 -newkey $3 -nodes -keyout $1.key -out $1.pem -subj /CN=$1 -addext subjectAltName=DNS:$2.example; }
         new a a ed25519; new b b 'ec -pkeyopt ec_paramgen_curve:P-256'; new b-rsa b rsa:2048
         mkdir b; echo A > www/index.html; echo B > b/index.html; chmod -R a+rX .",
    );
    site
}

fn serve(site: &Site, lab: &Lab, flags: &str) -> Process {
    let line = format!(
        "qxdp serve www --host b.example=b -i eth0 --xdp-mode native --cert a.pem --key a.key --cert b.pem --key b.key --cert b-rsa.pem --key b-rsa.key {flags}"
    );
    let mut server = Process::spawn(&mut site.command(Some(&lab.server), &line));
    server.wait_for("through AF_XDP");
    server
}

#[test]
#[ignore = "needs root"]
fn each_name_has_its_certificate_and_folder_over_every_protocol() {
    let lab = Lab::pair();
    let site = two_names();
    let _server = serve(&site, &lab, "--listen [::]:443 --tcp --header X-Mirror:yes");
    for (flags, name, version, body) in [
        ("--cacert a.pem --http2", "a", "HTTP/2 200", "A"),
        ("--cacert a.pem --http1.1", "A", "HTTP/1.1 200", "A"),
        ("--cacert b.pem --http2 --tls-max 1.2", "b", "HTTP/2 200", "B"),
        ("--cacert b.pem --http1.0", "b", "HTTP/1.0 200", "B"),
        (
            "--cacert b-rsa.pem --http1.1 --tls-max 1.2 --ciphers ECDHE-RSA-AES128-GCM-SHA256",
            "b",
            "HTTP/1.1 200",
            "B",
        ),
        ("--insecure", "unknown", "HTTP/2 200", "A"),
    ] {
        let page = site
            .run(Some(&lab.client), &format!("{CURL} --include {flags} https://{name}.example/"))
            .success()
            .stdout;
        assert!(
            page.starts_with(version)
                && page.contains("x-mirror: yes")
                && page.trim().ends_with(body),
            "{flags}: {page}"
        );
    }
    // ngtcp2's client names the host that it dials, so that must resolve.
    fs::write(site.path("hosts"), "192.0.2.1 a.example b.example\n").unwrap();
    for (name, body) in [("a", "A\n"), ("b", "B\n")] {
        let script = format!(
            "mount --bind hosts /etc/hosts; '{}' get --cacert {name}.pem {name}.example
             gtlsclient -q --exit-on-all-streams-close --download=. {name}.example 443 https://{name}.example/index.html; cat index.html",
            crate::site::QXDP
        );
        assert_eq!(
            Process::run(site.command(Some(&lab.client), "unshare --mount sh -ec").arg(script))
                .success()
                .stdout,
            body.repeat(2)
        );
    }
}

#[test]
#[ignore = "needs root"]
fn every_listen_address_is_served_on_af_xdp_and_over_tcp() {
    let lab = Lab::with_queues(2);
    let site = Site::new();
    let server = site.serve(
        &lab.server,
        "--listen 0.0.0.0:4433 --listen 192.0.2.1:8443 --tcp --workers 2 --synthetic",
    );
    for (address, port) in [("192.0.2.1", 4433), ("[2001:db8::1]", 4433), ("192.0.2.1", 8443)] {
        site.get(&lab.client, &format!("https://{address}:{port}/synthetic/16M"));
        let head = site
            .run(
                Some(&lab.client),
                &format!("curl -ksI --noproxy * https://{address}:{port}/synthetic/1"),
            )
            .success();
        assert!(head.stdout.contains(&format!("alt-svc: h3=\":{port}\"")), "{head:?}");
    }
    stop_fast(server);
}

#[test]
#[ignore = "needs root"]
fn plain_http_is_redirected_to_the_public_port_but_for_acme_proofs() {
    for (flags, suffix, alt_svc) in [("", ":4433", ":4433"), ("--alt-svc-port 443", "", ":443")] {
        let lab = Lab::pair();
        let site = two_names();
        site.shell("mkdir -p b/.well-known/acme-challenge; echo proof > b/.well-known/acme-challenge/token");
        let _server = serve(
            &site,
            &lab,
            &format!("--listen [::]:4433 --tcp --redirect [::]:80 --hide-dotfiles {flags}"),
        );
        let curl = |arguments: &str| {
            site.run(Some(&lab.client), &format!("{CURL} --include --insecure {arguments}"))
                .success()
                .stdout
        };
        for (arguments, status, location) in [
            ("http://b.example/a%20b?c=d", "301", format!("https://b.example{suffix}/a%20b?c=d")),
            (
                "--path-as-is http://[2001:db8::1]:80//evil.example/",
                "301",
                format!("https://[2001:db8::1]{suffix}//evil.example/"),
            ),
            ("--data x http://a.example/", "308", format!("https://a.example{suffix}/")),
            (
                "http://b.example/.well-known/acme-challenge/other",
                "301",
                format!("https://b.example{suffix}/.well-known/acme-challenge/other"),
            ),
        ] {
            let page = curl(arguments);
            assert!(
                page[9..].starts_with(status) && page.contains(&format!("location: {location}\r")),
                "{page}"
            );
        }
        assert!(curl("--header Host:a/b http://a.example/").starts_with("HTTP/1.1 400"));
        assert!(curl("http://b.example/.well-known/acme-challenge/token").ends_with("proof\n"));
        assert!(curl("https://b.example:4433/").contains(&format!("alt-svc: h3=\"{alt_svc}\"")));
    }
}

#[test]
#[ignore = "needs root"]
fn curl_and_chromium_decode_a_sibling_and_chromium_follows_the_redirect_to_http_2() {
    let lab = Lab::pair();
    let site = Site::new();
    site.shell("echo '<p>from the sibling' > www/index.html; gzip --keep www/index.html");
    let mut server =
        site.serve(&lab.server, "--tcp --redirect [::]:80 --precompressed --access-log -");
    let curl = |flags: String| {
        site.run(Some(&lab.client), &format!("{CURL} --insecure {flags} https://192.0.2.1:4433/"))
            .success()
            .stdout
    };
    let page = "<p>from the sibling\n";
    let coding = "--write-out %header{content-encoding}";
    assert_eq!(curl(coding.into()), page);
    eventually("curl decodes the sibling", || {
        curl(format!("--compressed {coding}")) == format!("{page}gzip")
    });

    let hash = site.key_hash();
    for (flags, logged) in [
        ("--disable-quic http://192.0.2.1/?tcp", "GET /?tcp HTTP/2.0\" 200"),
        (
            "--origin-to-force-quic-on=192.0.2.1:4433 https://192.0.2.1:4433/?quic",
            "GET /?quic HTTP/3.0\" 200",
        ),
    ] {
        let line = format!(
            "chromium --user-data-dir=profile --headless --no-sandbox --disable-gpu --no-proxy-server --dump-dom \
             --ignore-certificate-errors-spki-list={hash} {flags}"
        );
        let page = Process::run(site.command(Some(&lab.client), &line).env("HOME", site.path("")));
        assert!(page.stdout.contains("<p>from the sibling"), "{page:?}");
        server.wait_for(&format!("{logged} {} ", site.read("www/index.html.gz").len()));
    }
}

#[test]
#[ignore = "needs root"]
fn stalled_tcp_clients_give_up_their_descriptors_to_others() {
    let lab = Lab::pair();
    let site = Site::new();
    site.add("file", 32 << 20);
    site.shell("mkdir -p www/.well-known/acme-challenge; ln www/file www/.well-known/acme-challenge/big; mkfifo unread");
    let line = "prlimit --nofile=256:256 qxdp serve www --listen [::]:4433 --tcp --redirect [::]:80 --metrics 127.0.0.1:9100 --drain-timeout 0.1";
    let mut server = Process::spawn(&mut site.command(Some(&lab.server), line));
    server.wait_for("listening on");

    // One HTTP/2 connection with 100 downloads that end in a full pipe, and 150 over HTTP/1.1.
    let script = "exec 3<> unread; exec curl -ks --noproxy '*' --parallel --parallel-max 100 'https://192.0.2.1:4433/file?[1-100]' > unread";
    let _greedy = Process::spawn(site.command(Some(&lab.client), "sh -ec").arg(script));
    let stall = |index| {
        let mut stream = lab.client.within(|| TcpStream::connect("192.0.2.1:80")).unwrap();
        let request: &[u8] = if index % 3 == 0 {
            b"GET /"
        } else {
            b"GET /.well-known/acme-challenge/big HTTP/1.1\r\nHost: a\r\n\r\n"
        };
        stream.write_all(request).unwrap();
        stream
    };
    let _stalled: Vec<_> = (0..150).map(stall).collect();
    eventually("some are evicted", || metric(&lab.server, "connections_evicted_total") > 0);
    for client in ["qxdp get -k", "curl -ksf --noproxy *"] {
        site.run(
            Some(&lab.client),
            &format!("{client} https://192.0.2.1:4433/file -o copy --max-time 20"),
        )
        .success();
        assert!(site.read("copy") == site.read("www/file"));
    }
    assert!(metric(&lab.server, "descriptors") <= metric(&lab.server, "descriptor_limit"));
    assert!(!server.output().contains("cannot open"), "{}", server.output());
}

#[test]
fn secrets_are_warned_of_and_bad_flags_are_explained() {
    let site = Site::new();
    site.shell("mkdir b www/.git; touch b/.env");
    let (exposed, _) = site.serve_locally("--host b.example=b");
    for path in ["www/.git", "b/.env"] {
        assert!(
            exposed
                .output()
                .contains(&format!("WARN anyone can download \"{path}\": add --hide-dotfiles"))
        );
    }
    assert!(!site.serve_locally("--host b.example=b --hide-dotfiles").0.output().contains("WARN"));

    for (flags, code, text) in [
        ("--host b.example:443=b", 2, "without a scheme or a port"),
        ("--host b.example=b --host B.example=www", 2, "has two folders"),
        ("--host b.example=missing", 1, "cannot serve \"missing\""),
        ("--header ETag:x", 2, "sets or forbids etag itself"),
        ("--cert cert.pem --cert cert.pem --key key.pem", 2, "give each --cert its --key"),
        ("--state-dir cert.pem", 1, "give --state-dir a folder"),
    ] {
        assert_fails(
            &site.run(None, &format!("qxdp serve www --listen 127.0.0.1:0 {flags}")),
            code,
            text,
        );
    }
}
