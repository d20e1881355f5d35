//! Lists of addresses that are empty, wrong or huge.

use std::fs;

use crate::site::{Site, assert_fails};

#[test]
fn an_empty_list_draws_a_warning_at_the_start_and_a_feeds_error_is_refused() {
    let site = Site::new();
    site.shell(r#"echo '# none' > empty; echo '{"error":"no key"}' > reply"#);
    let (mut server, _) = site.serve_locally("--deny-file empty");
    assert!(server.wait_for("\"empty\" has no entries").contains(" WARN "));
    let refused = site.run(None, "qxdp serve www --listen 127.0.0.1:0 --deny-file reply");
    assert_fails(&refused, 1, "line 1: \"error: no key\" is a message");
}

#[test]
fn a_bad_list_leaves_the_old_one_in_force_and_is_never_held_whole() {
    const HUGE_BYTES: usize = 30 << 20;
    let site = Site::new();
    site.shell(r"printf 'ip;note\n127.0.0.1;a friend\n' > allow");
    let (mut server, origin) = site.serve_locally("--synthetic --allow-file allow");
    let get = || site.run(None, &format!("qxdp get -k {origin}/synthetic/1")).success();
    get();
    let resident_before = server.peak_resident();

    let record = r#"{"cidr":"192.0.2.0/24","comment":"a scanner"},"#;
    for (list, cause) in [
        ("192.0.2.0;24".to_owned(), "line 1: \"192.0.2.0;24\""),
        ("Too Many Requests".to_owned(), "line 1: \"Too Many"),
        (format!("[{}]", record.repeat(HUGE_BYTES / record.len())), "line 1 is too long"),
        (format!("\n{}", "x".repeat(HUGE_BYTES)), "line 2 is too long"),
    ] {
        fs::write(site.path("allow"), list).unwrap();
        server.signal("HUP");
        server.wait_for(&format!("keeping the old rules: cannot use \"allow\": {cause}"));
        // Any other allow list would shut this client out.
        get();
    }
    site.shell("truncate --size 65M allow");
    server.signal("HUP");
    server.wait_for("it is over 64 MiB");
    let growth = server.peak_resident() - resident_before;
    assert!(growth < HUGE_BYTES as u64 / 2, "{growth}");
}
