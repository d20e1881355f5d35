//! Resuming a download whose URL has another query, as when its signature has been renewed.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use qxdp_lab::random_bytes;
use serde_json::json;

use crate::{
    mock::{End, Mock, status},
    site::Site,
};

const FILE_BYTES: usize = 300_000;
const OVERLAP_BYTES: usize = 64 << 10;

#[test]
fn a_part_is_kept_if_all_but_the_query_agrees() {
    // Every URL has the same tag and length, so only the bytes tell these two files apart.
    let file = |query: &str| random_bytes(FILE_BYTES, query.contains("other").into());
    let starts = Arc::new(Mutex::new(Vec::new()));
    let seen = starts.clone();
    let mock = Mock::new(move |request| {
        let query = request.uri().query().unwrap_or_default();
        let range = request.headers().get("range").map(|range| range.to_str().unwrap());
        let start = range.map_or(0, |range| range[6..range.len() - 1].parse().unwrap());
        seen.lock().unwrap().push(start);
        let head = match range {
            _ if query == "expired" => return (status(403), Vec::new(), End::Finish),
            Some(_) => status(206)
                .header("content-range", format!("bytes {start}-{}/{FILE_BYTES}", FILE_BYTES - 1)),
            None => status(200),
        };
        let head = head.header("etag", "\"1\"").header("content-length", FILE_BYTES - start);
        let end = if query == "cut" { start + 10 } else { FILE_BYTES };
        (head, file(query)[start..end].into(), End::Finish)
    });

    let site = Site::new();
    let overlap = 200_000 - OVERLAP_BYTES;
    for (held, path, code, expected_starts) in [
        (200_000, "/a?old", 0, &[200_000][..]),
        (200_000, "/a?new", 0, &[overlap]),
        (200_000, "/a", 0, &[overlap]),
        (1000, "/a?new", 0, &[0]),
        (FILE_BYTES, "/a?new", 0, &[FILE_BYTES - 1 - OVERLAP_BYTES]),
        (200_000, "/a?other", 0, &[overlap, 0]),
        (200_000, "/b?old", 0, &[0]),
        (200_000, "/a?expired", 22, &[overlap]),
        (200_000, "/a?cut", 18, &[overlap]),
    ] {
        let part = &file("old")[..held];
        let url = format!("{}/a?old", mock.origin);
        let record = json!({"version": 1, "url": url, "validator": "\"1\"", "length": FILE_BYTES});
        fs::write(site.path("copy.qxdp-part"), part).unwrap();
        fs::write(site.path("copy.qxdp-resume"), record.to_string()).unwrap();

        let finished = site.run(None, &format!("qxdp get -k -c -o copy {}{path}", mock.origin));
        assert_eq!(finished.code, Some(code), "{path}: {finished:?}");
        assert_eq!(std::mem::take(&mut *starts.lock().unwrap()), expected_starts, "{path}");
        if code == 0 {
            assert!(site.read("copy") == file(path), "{path}");
        } else {
            assert!(site.read("copy.qxdp-part") == part, "{path}");
        }
    }
}
