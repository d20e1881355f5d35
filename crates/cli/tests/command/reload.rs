//! Certificates, rules and keys that change under a running server.

use std::{fs, os::unix::net::UnixDatagram, time::Duration};

use qxdp_lab::{Host, Lab, Process, eventually, new_user};

use crate::site::{QXDP, Site, metric, stop_fast};

/// Issues version `$1` for `$2` days as certbot does: files in `archive`, and then new links.
const CERTBOT: &str = r#"
    renew() {
        mkdir -p -m 700 le/archive le/live; mkdir -p le/archive/qxdp le/live/qxdp
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days $2 -subj /CN=lab \
            -addext subjectAltName=IP:192.0.2.1 -keyout le/archive/qxdp/privkey$1.pem -out le/archive/qxdp/fullchain$1.pem
        chmod 600 le/archive/qxdp/privkey$1.pem; cp le/archive/qxdp/fullchain$1.pem trust$1.pem
        for name in privkey fullchain; do ln -sf ../../archive/qxdp/$name$1.pem le/live/qxdp/$name.pem; done
    }
"#;

const UNIT: &str = include_str!("../../../../deploy/qxdp.service");
const UPGRADABLE_UNIT: &str = include_str!("../../../../deploy/qxdp@.service");

/// Runs the unit's command as an ordinary user with the unit's capabilities.
fn start_unit(unit: &str, user: u32, site: &Site, host: &Host) -> Process {
    let unit = unit.replace("\\\n", "");
    let setting = |name: &str| {
        unit.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap()
    };
    let capabilities: String = setting("AmbientCapabilities")
        .split_whitespace()
        .map(|name| format!(",+{}", name[4..].to_lowercase()))
        .collect();
    site.shell(&format!(
        "rm -f program; cp '{QXDP}' program; chmod a+rx program; mkdir -p state/qxdp; chown {user} state/qxdp"
    ));
    let command = [
        ("/usr/local/bin/qxdp", "./program"),
        ("/srv/www", "www"),
        ("/etc/letsencrypt", "le"),
        ("%S", "state"),
    ]
    .iter()
    .fold(setting("ExecStart").to_owned(), |command, (from, to)| command.replace(from, to));
    let line = format!(
        "prlimit --memlock=8388608 setpriv --reuid {user} --regid {user} --clear-groups --inh-caps -all{capabilities} \
         --ambient-caps -all{capabilities} --pdeathsig keep {command} --metrics 127.0.0.1:9100 --synthetic --max-rate 40mbit"
    );
    let mut command = site.command(Some(host), &line);
    if unit.contains("Type=notify") {
        command.env("NOTIFY_SOCKET", site.path("notify"));
    }
    let mut server = Process::spawn(&mut command);
    server.wait_for("through AF_XDP");
    server
}

#[test]
#[ignore = "needs root"]
fn the_shipped_unit_follows_certbot_with_or_without_a_signal_and_disturbs_no_transfer() {
    let lab = Lab::pair();
    let site = Site::new();
    site.shell(&format!("{CERTBOT} renew 1 10; echo secret > www/private; chmod 600 www/private; mkdir www/.git; touch www/.git/config"));
    let mut server = start_unit(UNIT, new_user(), &site, &lab.server);
    let mut transfer =
        Process::spawn(&mut site.command(
            Some(&lab.client),
            "qxdp get --cacert trust1.pem 192.0.2.1/synthetic/40M --json",
        ));
    let trusts = |version: u32| {
        let quic = format!("qxdp get --cacert trust{version}.pem 192.0.2.1/synthetic/1");
        let tcp = format!(
            "curl --silent --noproxy * --cacert trust{version}.pem https://192.0.2.1/synthetic/1"
        );
        [quic, tcp].iter().all(|line| site.run(Some(&lab.client), line).code == Some(0))
    };
    let days_left = || {
        let expiry = metric(
            &lab.server,
            "certificate_expiry_timestamp_seconds{file=\"le/live/qxdp/fullchain.pem\"}",
        );
        (expiry + 3600 - std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()) / 86_400
    };
    assert!(trusts(1) && days_left() == 10);

    site.shell(&format!("{CERTBOT} renew 2 90"));
    server.wait_for("which has 89 days left");
    assert!(trusts(2) && !trusts(1) && days_left() == 90);

    site.shell("ln -sf ../../archive/qxdp/privkey1.pem le/live/qxdp/privkey.pem");
    server.wait_for("keeping the old certificate: \"le/live/qxdp/privkey.pem\" does not match");
    assert!(trusts(2) && metric(&lab.server, "reload_failures_total") == 1);
    site.shell(&format!("{CERTBOT} renew 3 30"));
    server.signal("HUP");
    eventually("the third is served", || trusts(3));
    assert!(transfer.is_running(), "the transfer should outlast the renewals");
    transfer.finish().success();

    // Only the thread that reads the certificates may read what its user may not.
    for (path, status) in [("private", "403"), (".git/config", "404")] {
        assert!(
            site.run(Some(&lab.client), &format!("qxdp get -k 192.0.2.1/{path}"))
                .stderr
                .contains(status)
        );
    }
    for thread in fs::read_dir(format!("/proc/{}/task", server.id())).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        let kept = if status.contains("qxdp-reload") { 4 } else { 0 };
        assert!(status.contains(&format!("CapPrm:\t{kept:016x}")), "{status}");
    }
    stop_fast(server);
}

#[test]
#[ignore = "needs root"]
fn the_shipped_template_upgrades_as_an_ordinary_user_and_tells_systemd() {
    let lab = Lab::pair();
    let site = Site::new();
    let systemd = UnixDatagram::bind(site.path("notify")).unwrap();
    systemd.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    site.shell(&format!("{CERTBOT} renew 1 10; chmod a+w notify"));
    let user = new_user();
    let start = || {
        let server = start_unit(UPGRADABLE_UNIT, user, &site, &lab.server);
        let mut message = [0; 64];
        let len = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..len], b"READY=1");
        server
    };
    let get = |size: &str| {
        site.command(
            Some(&lab.client),
            &format!("qxdp get -k 192.0.2.1/synthetic/{size} -o {size}"),
        )
    };
    let old = start();
    let transfer = Process::spawn(&mut get("8M"));
    eventually("the download runs", || {
        site.path("8M.qxdp-part").metadata().is_ok_and(|part| part.len() > 0)
    });
    let new = start();
    Process::run(&mut get("4M")).success();
    transfer.finish().success();
    old.finish().success();
    for thread in fs::read_dir(format!("/proc/{}/task", new.id())).unwrap() {
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
        let may_keep = status.contains("qxdp-reload") || status.contains("qxdp-binder");
        assert!(may_keep || status.contains("CapPrm:\t0000000000000000"), "{status}");
    }
    stop_fast(new);
}

#[test]
fn a_reload_is_quiet_and_warns_only_of_a_list_that_is_empty() {
    let site = Site::new();
    let (mut plain, origin) = site.serve_locally("--synthetic --cert cert.pem --key key.pem");
    let before = plain.output();
    plain.signal("HUP");
    std::thread::sleep(Duration::from_millis(300));
    site.run(None, &format!("qxdp get -k {origin}/synthetic/1")).success();
    assert_eq!(plain.output(), before);

    site.shell("echo '{\"cidr\":\"127.0.0.0/8\"}' > one; printf '192.0.2.2\t9\n' > two; echo 192.0.2.0-192.0.2.1 > friends");
    let (mut server, origin) =
        site.serve_locally("--synthetic --deny-file one --deny-file two --allow-file friends");
    let code = |patience| {
        site.run(None, &format!("qxdp get -k {origin}/synthetic/1 --connect-timeout {patience}"))
            .code
    };
    assert_eq!(code(0.3), Some(28));
    site.shell("echo 127.0.0.1 >> friends; : > two");
    server.signal("HUP");
    assert!(server.wait_for("\"two\" has no entries").contains(" WARN "));
    assert_eq!(code(30.0), Some(0));
    site.shell("rm two; mkfifo two");
    server.signal("HUP");
    server.wait_for("keeping the old rules: cannot use \"two\": it is no longer a regular file");
}

#[test]
#[ignore = "needs root"]
fn tcp_is_served_while_a_long_list_loads() {
    let lab = Lab::pair();
    let site = Site::new();
    site.shell("touch deny");
    let mut server = site.serve(&lab.server, "--tcp --deny-file deny --synthetic");
    let many: String = (0..250_000)
        .map(|n| format!("2001:db8:{:x}:{:x}::/64\n", 16 + (n >> 16), n & 0xffff))
        .collect();
    fs::write(site.path("deny"), many).unwrap();
    let before =
        "test -n \"$(curl --silent --insecure --noproxy '*' https://192.0.2.1:4433/synthetic/9)\"";
    server.signal("HUP");
    lab.client.run(before);
    assert!(!server.output().contains("loaded"), "the request waited for the list");
    server.wait_for("loaded 250000 prefixes");
}

#[test]
#[ignore = "needs root"]
fn a_new_balancer_key_is_taken_and_connections_under_the_old_one_go_on() {
    let lab = Lab::pair();
    let site = Site::new();
    site.shell("openssl rand -hex 16 > lb.key");
    let flags = "--synthetic --workers 2 --max-rate 40mbit --lb-host-id 002a --lb-key-file lb.key --capture seen.pcap";
    let mut server = site.serve(&lab.server, flags);
    let get = |size: &str| {
        site.command(
            Some(&lab.client),
            &format!("qxdp get -k 192.0.2.1:4433/synthetic/{size} -o copy-{size}"),
        )
    };
    let transfer = Process::spawn(&mut get("16M"));
    eventually("the download runs", || {
        site.path("copy-16M.qxdp-part").metadata().is_ok_and(|part| part.len() > 0)
    });

    site.shell("echo nonsense > lb.key");
    server.signal("HUP");
    server.wait_for("keeping the old key: \"lb.key\" must hold 32 hex digits");
    site.shell("echo 1:$(openssl rand -hex 16) > lb.key");
    server.signal("HUP");
    server.wait_for("loaded a new key");
    Process::run(&mut get("1M")).success();
    transfer.finish().success();
    stop_fast(server);
    // The first three bits of an ID are its configuration's.
    let ids = site.shell("tshark -r seen.pcap -Y 'ip.src == 192.0.2.1 && quic.scid' -T fields -e quic.scid | cut -c 1-2 | uniq");
    assert_eq!(ids, "08\n28\n");
}

#[test]
fn a_new_balancer_key_under_the_same_configuration_id_draws_a_warning() {
    let site = Site::new();
    site.shell("echo 6:$(openssl rand -hex 16) > lb.key");
    let (mut server, origin) =
        site.serve_locally("--synthetic --lb-host-id 002a --lb-key-file lb.key --lb-id-lifetime 1");
    for (config_id, text) in
        [(7, "keeping the old key: a QUIC-LB configuration ID must be 0 to 6"), (6, "such as `0:`")]
    {
        site.shell(&format!("echo {config_id}:$(openssl rand -hex 16) > lb.key"));
        server.signal("HUP");
        server.wait_for(text);
    }
    server.wait_for("loaded a new key");
    site.run(None, &format!("qxdp get -k {origin}/synthetic/1")).success();
}
