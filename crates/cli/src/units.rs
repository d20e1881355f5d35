//! The values of flags.

use std::{net::SocketAddr, os::unix::net::UnixDatagram, time::Duration};

use data_encoding::HEXLOWER_PERMISSIVE;
use http::{HeaderName, HeaderValue};

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    match text.trim_end_matches('s').parse::<f64>() {
        Ok(seconds) if (0.001..=1e7).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("write seconds from 0.001 to 10000000, such as 30 or 0.5".into()),
    }
}

/// Reads an address and a port. An IPv6 address may have a zone, by name or by number.
pub(crate) fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let advice =
        "write an address and a port, such as 192.0.2.1:443, [::]:443 or [fe80::1%eth0]:443";
    if let Ok(address) = text.parse() {
        return Ok(address);
    }
    let (address, rest) = text.split_once('%').ok_or(advice)?;
    let (zone, port) = rest.split_once(']').ok_or(advice)?;
    let socket = UnixDatagram::unbound().map_err(|error| error.to_string())?;
    let index_of = |name| rustix::net::netdevice::name_to_index(&socket, name).ok();
    // An address that was copied from a URL has its percent sign written as %25.
    let Some(index) = index_of(zone).or_else(|| index_of(zone.strip_prefix("25")?)) else {
        return Err(format!("there is no interface named {zone:?}: see `ip -brief link`"));
    };
    Ok(format!("{address}%{index}]{port}").parse().map_err(|_| advice)?)
}

/// Reads `Name: value`.
pub(crate) fn header(text: &str) -> Result<(HeaderName, String), &'static str> {
    let advice = "write a name, a colon and a value on one line, such as 'Cache-Control: no-cache'";
    let (name, value) = text.split_once(':').ok_or(advice)?;
    let name = HeaderName::try_from(name).map_err(|_| advice)?;
    HeaderValue::from_bytes(value.as_bytes()).map_err(|_| advice)?;
    Ok((name, value.trim_ascii().into()))
}

/// Reads bytes in hex, in either case.
pub(crate) fn hex(text: &str) -> Option<Vec<u8>> {
    HEXLOWER_PERMISSIVE.decode(text.as_bytes()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_or_refused() {
        assert_eq!(seconds("0.5s"), Ok(Duration::from_millis(500)));
        assert!(["0", "-1", "inf", "NaN", "1e30", "1ms"].iter().all(|text| seconds(text).is_err()));
        assert_eq!(socket_address("[fe80::1%lo]:9"), Ok("[fe80::1%1]:9".parse().unwrap()));
        assert!(
            ["[fe80::1%no such]:9", "[::1]", "192.0.2.1%lo]:9", "%]"]
                .iter()
                .all(|text| socket_address(text).is_err())
        );
        assert_eq!(header("X-A:  b: c "), Ok((HeaderName::from_static("x-a"), "b: c".into())));
        assert!(["X", ": b", "X A: b", "X: a\r\nY: b"].iter().all(|text| header(text).is_err()));
        assert_eq!(["00fF", "f", "+1", "é1"].map(hex), [Some(vec![0, 255]), None, None, None]);
    }
}
