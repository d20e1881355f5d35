//! Other people's HTTP/3, against ours on AF_XDP. Their exit codes mean little, so bytes decide.

use std::fs;

use qxdp_lab::{Host, Lab, Process, eventually};

use crate::site::{Site, provided, stop_fast};

const SIZE: usize = 24 << 20;

fn wait_for_port(host: &Host) {
    eventually("the server listens", || !host.run("ss -Huln sport = 4433").is_empty());
}

#[test]
#[ignore = "needs root"]
fn gtlsclient_downloads_from_us() {
    let lab = Lab::pair();
    let site = Site::new();
    let contents = site.add("file", SIZE);
    let server = site.serve(&lab.server, "");
    for host in ["192.0.2.1", "2001:db8::1"] {
        site.run(Some(&lab.client), &format!("gtlsclient -q --exit-on-all-streams-close --download=. {host} 4433 https://localhost/file"));
        assert!(site.read("file") == contents);
        fs::remove_file(site.path("file")).unwrap();
    }
    stop_fast(server);
}

#[test]
#[ignore = "needs root"]
fn aioquic_downloads_from_us_and_is_refused_politely() {
    let lab = Lab::pair();
    let site = Site::new();
    let contents = site.add("file", 8 << 20);
    let server = site.serve(&lab.server, "");
    let mut command = lab.client.command(provided("QXDP_PYTHON"));
    command
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/command/aioquic_client.py"))
        .current_dir(site.path(""));
    let statuses = Process::run(command.args([
        "/file",
        "/a b",
        "no-slash",
        "/%zz",
        "/../key.pem",
        "/missing",
    ]))
    .success()
    .stdout;
    assert_eq!(statuses, "200\n400\n400\n400\n400\n404\n");
    assert!(site.read("body-0") == contents);
    stop_fast(server);
}

#[test]
#[ignore = "needs root"]
fn chromium_downloads_from_us_with_the_flags_that_we_print() {
    let lab = Lab::pair();
    let site = Site::new();
    let text: String =
        qxdp_lab::random_bytes(2 << 20, 1).iter().map(|byte| format!("{byte:02x}")).collect();
    fs::write(
        site.path("www/index.html"),
        format!("<!doctype html><script type=text/plain>{text}</script>"),
    )
    .unwrap();
    let mut server = Process::spawn(&mut site.command(
        Some(&lab.server),
        "qxdp serve www --listen 192.0.2.1:4433 -i eth0 --xdp-mode native --access-log - --drain-timeout 1",
    ));
    server.wait_for("through AF_XDP");
    let advice = server.wait_for("chromium --").replace("$(mktemp -d)", "profile");
    let line =
        format!("{advice} --headless --no-sandbox --disable-gpu --no-proxy-server --dump-dom");
    let page = Process::run(site.command(Some(&lab.client), &line).env("HOME", site.path("")));
    assert!(page.stdout.contains(&text), "{}", page.stderr);
    assert!(stop_fast(server).stdout.contains("\"GET / HTTP/3.0\" 200"));
}

#[test]
#[ignore = "needs root"]
fn the_tcp_listener_serves_the_same_files_and_points_to_http_3() {
    let lab = Lab::pair();
    let site = Site::new();
    let contents = site.add("file", 1 << 20);
    let _server = site.serve(&lab.server, "--tcp");
    let curl = "curl --silent --noproxy * --cacert cert.pem --dump-header - --output copy https://192.0.2.1:4433/file";
    let headers = site.run(Some(&lab.client), curl).success().stdout;
    assert!(
        headers.contains("alt-svc: h3=\":4433\"") && site.read("copy") == contents,
        "{headers}"
    );
    site.run(Some(&lab.client), &format!("{curl} --range 10-19")).success();
    assert_eq!(site.read("copy"), contents[10..20]);
}

#[test]
#[ignore = "needs root"]
fn we_download_from_gtlsserver() {
    let lab = Lab::pair();
    let site = Site::new();
    let contents = site.add("file", SIZE);
    let _server = Process::spawn(
        &mut site
            .command(Some(&lab.server), "gtlsserver -q -d www 192.0.2.1 4433 key.pem cert.pem"),
    );
    wait_for_port(&lab.server);
    site.get(&lab.client, "https://192.0.2.1:4433/file -o copy --continue");
    assert!(site.read("copy") == contents);
}

#[test]
#[ignore = "needs root"]
fn we_download_from_caddy() {
    let lab = Lab::pair();
    let site = Site::new();
    let contents = site.add("file", SIZE);
    let config = "{\nadmin off\nauto_https off\nocsp_stapling off\nskip_install_trust\n}\n\
                  :4433 {\ntls cert.pem key.pem\nredir /moved /file\nroot * www\nfile_server\n}\n";
    fs::write(site.path("Caddyfile"), config).unwrap();
    let mut command = site.command(Some(&lab.server), &format!("{} run", provided("QXDP_CADDY")));
    let _server = Process::spawn(
        command
            .envs(["HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"].map(|name| (name, site.path("")))),
    );
    wait_for_port(&lab.server);
    site.get(&lab.client, "https://[2001:db8::1]:4433/moved -o copy");
    assert!(site.read("copy") == contents);
}
