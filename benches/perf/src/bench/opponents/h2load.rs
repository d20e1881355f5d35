//! What h2load is asked to do, and whether it got it all.

use anyhow::{Result, ensure};

/// Every server gets the same key exchange, cipher, packet size and windows.
const FLAGS: &str = "--alpn-list=h3 --groups=X25519 --tls13-ciphers=TLS_AES_128_GCM_SHA256 \
    --max-udp-payload-size=1472 --window-bits=22 --connection-inactivity-timeout=10 --sni=localhost";

#[derive(Clone, Copy)]
pub(super) struct Load {
    /// The requests go through this many files in turn.
    pub(super) files: u64,
    pub(super) file_bytes: u64,
    /// How often h2load is run. The fields below are for one such wave.
    pub(super) waves: u64,
    pub(super) connections: u64,
    pub(super) requests: u64,
    /// The requests under way on a connection.
    pub(super) streams: u64,
}

impl Load {
    /// The flags of one wave, which still needs its URLs.
    pub(super) fn flags(&self) -> String {
        format!("{FLAGS} -c {} -n {} -m {}", self.connections, self.requests, self.streams)
    }

    /// Fails unless every request of a wave had a status of 2xx, a clean end and all its bytes.
    ///
    /// h2load exits with 0 whatever happens, so only its summary can tell.
    pub(super) fn check(&self, summary: &str) -> Result<()> {
        let succeeded = number_before(summary, "requests:", "succeeded,");
        let good_statuses = number_before(summary, "status codes:", "2xx,");
        let body_bytes = number_before(summary, "traffic:", "data");
        ensure!(
            [succeeded, good_statuses] == [Some(self.requests); 2]
                && body_bytes == Some(self.requests * self.file_bytes),
            "the run is void: h2load did not get {} whole responses:\n{summary}",
            self.requests
        );
        Ok(())
    }
}

/// The number before `word`, on the line that begins with `start`.
fn number_before(summary: &str, start: &str, word: &str) -> Option<u64> {
    let words: Vec<&str> =
        summary.lines().find(|line| line.starts_with(start))?.split(' ').collect();
    let pair = words.windows(2).find(|pair| pair[1] == word)?;
    pair[0].trim_matches(['(', ')']).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_request_an_error_page_or_a_short_body_voids_the_run() {
        let load =
            Load { files: 1, file_bytes: 1024, waves: 1, connections: 1, requests: 2, streams: 1 };
        let check = |succeeded: u64, good: u64, bytes: u64| {
            load.check(&format!(
                "requests: 2 total, 2 started, 2 done, {succeeded} succeeded, 0 failed, 0 errored\n\
                 status codes: {good} 2xx, 0 3xx, 0 4xx, 0 5xx\n\
                 traffic: 3KB (3072) total, 1KB (1024) headers (space savings 1%), \
                 2KB ({bytes}) data\n"
            ))
        };
        check(2, 2, 2048).unwrap();
        for failed in [check(1, 2, 2048), check(2, 1, 2048), check(2, 2, 2047), load.check("")] {
            assert!(failed.unwrap_err().to_string().contains("void"));
        }
    }
}
