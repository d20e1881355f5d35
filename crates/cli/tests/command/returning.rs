//! Somebody else's client, returning in 0-RTT.

use qxdp_lab::{Lab, ngtcp2};

use crate::site::Site;

#[test]
#[ignore = "needs root"]
fn gtlsclient_is_answered_in_0_rtt_at_each_address_and_once_for_each_ticket() {
    let lab = Lab::with_queues(2);
    let site = Site::new();
    site.add("file", 1000);
    let _server = site.serve(&lab.server, "--workers 2 --listen [::]:4434");
    let is_answered_early = |server: &str, flags: &str| {
        let line = format!(
            "gtlsclient --no-quic-dump --no-http-dump --exit-on-all-streams-close --session-file=session \
             --tp-file=parameters {flags} {server} https://localhost/file"
        );
        let log = site.run(Some(&lab.client), &line).stderr;
        ngtcp2::check_responses(&log, 1, 1000).expect(&log);
        log.contains("0RTT STREAM") && !log.contains("Early data was rejected")
    };
    assert!(!is_answered_early("192.0.2.1 4433", ""));
    assert!(is_answered_early("2001:db8::1 4434", ""));
    site.shell("cp session spent");
    assert!(is_answered_early("192.0.2.1 4433", "--http-method=HEAD"));
    site.shell("cp spent session");
    assert!(!is_answered_early("192.0.2.1 4433", ""));
}
