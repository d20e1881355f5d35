//! Running ngtcp2's example programs in a benchmark.
//!
//! gtlsclient exits with 0 whatever happens, so these checks decide whether a server did the work.

use std::{collections::HashMap, io};

/// The flags that make gtlsserver fastest over IPv4 at an MTU of 1,500. It uses GSO by default.
pub const SERVER_FLAGS: &str = "-q --max-udp-payload-size=1472 --no-pmtud";
/// The flags of a gtlsclient that prints only errors.
pub const QUIET_CLIENT_FLAGS: &str = "-q --exit-on-all-streams-close";
/// The flags of a gtlsclient whose log [`check_responses`] can read. Logging slows it tenfold.
pub const LOGGING_CLIENT_FLAGS: &str = "--no-quic-dump --no-http-dump --exit-on-all-streams-close";

/// Ethernet, IPv4 and UDP headers, the shortest QUIC header, and the authentication tag.
const LEAST_OVERHEAD_BYTES: u64 = 14 + 20 + 8 + 2 + 16;
/// `H3_NO_ERROR`, as the log gives it.
const CLEAN_END: &str = "closed with error code 256";

/// Checks that a log shows `requests` responses, each with status 200 and a body of `len` bytes.
///
/// The client ends a stream cleanly only if its body is as long as its header says.
///
/// # Errors
///
/// Fails if the number of such responses differs, which voids the run.
pub fn check_responses(log: &str, requests: u64, len: u64) -> io::Result<()> {
    let length = format!("[content-length: {len}]");
    let expected = ["[:status: 200]", &length, CLEAN_END];
    // For each stream, this records which of the expected events it has had.
    let mut streams = HashMap::<u64, [bool; 3]>::new();
    for (stream, event) in log.lines().filter_map(stream_event) {
        if let Some(index) = expected.iter().position(|wanted| *wanted == event) {
            streams.entry(stream).or_default()[index] = true;
        }
    }
    let served = streams.values().filter(|seen| **seen == [true; 3]).count() as u64;
    if served != requests {
        return Err(void(format!(
            "{served} of {requests} requests got status 200 and {len} bytes"
        )));
    }
    Ok(())
}

/// Checks a quiet client's output, and that the server sent enough to carry `body_bytes`.
///
/// # Errors
///
/// Fails if the client reported an error or the server sent too little, which voids the run.
pub fn check_quiet_run(
    output: &str,
    sent_bytes: u64,
    sent_packets: u64,
    body_bytes: u64,
) -> io::Result<()> {
    // The client prints this when a packet arrives after it has closed the connection.
    if let Some(error) = output.lines().find(|line| !line.ends_with("ERR_DRAINING")) {
        return Err(void(format!("gtlsclient said {error:?}")));
    }
    let payload = sent_bytes.saturating_sub(sent_packets * LEAST_OVERHEAD_BYTES);
    if payload < body_bytes {
        return Err(void(format!("the server sent {payload} bytes for bodies of {body_bytes}")));
    }
    Ok(())
}

/// The log gives a stream's id in hexadecimal for a header, and in decimal for its end.
fn stream_event(line: &str) -> Option<(u64, &str)> {
    let (rest, radix) = match line.strip_prefix("http: stream 0x") {
        Some(rest) => (rest, 16),
        None => (line.strip_prefix("HTTP stream ")?, 10),
    };
    let (id, event) = rest.split_once(' ')?;
    Some((u64::from_str_radix(id, radix).ok()?, event))
}

fn void(reason: String) -> io::Error {
    io::Error::other(format!("the run is void: {reason}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn response(stream: u64, status: u16, len: u64, code: u64) -> String {
        format!(
            "http: stream {stream:#x} response headers started\n\
             http: stream {stream:#x} [:status: {status}]\n\
             http: stream {stream:#x} [content-length: {len}]\n\
             Set timer=0.002308s\n\
             HTTP stream {stream} closed with error code {code}\n"
        )
    }

    #[test]
    fn one_missing_wrong_short_or_reset_response_voids_the_run() {
        let check = |last: &str| check_responses(&(response(0, 200, 1024, 256) + last), 2, 1024);
        check(&response(28, 200, 1024, 256)).unwrap();
        for last in [
            String::new(),
            response(0, 200, 1024, 256),
            response(28, 404, 1024, 256),
            response(28, 200, 1023, 256),
            response(28, 200, 1024, 268),
        ] {
            let error = check(&last).unwrap_err().to_string();
            assert!(error.contains("void: 1 of 2 requests"), "{error}");
        }
    }

    #[test]
    fn a_server_that_sends_too_little_voids_the_run() {
        check_quiet_run("ngtcp2_conn_read_pkt: ERR_DRAINING\n", 1_150_000, 800, 1_024_000).unwrap();
        assert!(check_quiet_run("", 1_000_000, 800, 1_024_000).is_err());
        // Many small packets, such as error pages, must not pass for bodies.
        assert!(check_quiet_run("", 1_150_000, 10_000, 1_024_000).is_err());
    }

    #[test]
    fn a_client_that_timed_out_voids_the_run() {
        let output = "ngtcp2_conn_handle_expiry: ERR_IDLE_CLOSE\n";
        let error = check_quiet_run(output, 1_150_000, 800, 1_024_000).unwrap_err();
        assert!(error.to_string().contains("ERR_IDLE_CLOSE"));
    }
}
