//! `--congestion`.

use std::time::Duration;

use qxdp_lab::{Path, Relay};

use crate::site::Site;

#[test]
fn only_cubic_fills_a_long_buffer_until_it_overflows() {
    let site = Site::new();
    let contents = site.add("file", 3 << 20);
    for (flags, overflows) in
        [("", false), ("--congestion bbr", false), ("--congestion cubic", true)]
    {
        let (_server, origin) = site.serve_locally(flags);
        let path = Path::new(16.0, Duration::from_millis(20), Duration::from_millis(500));
        let relay = Relay::over(origin["https://".len()..].parse().unwrap(), path).unwrap();
        site.run(None, &format!("qxdp get -k {}/file -o copy", relay.address)).success();
        assert!(site.read("copy") == contents);
        let counts = relay.to_client();
        assert_eq!(counts.queue_drops > 0, overflows, "{flags}: {counts:?}");
    }
}
