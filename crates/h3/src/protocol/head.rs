//! The heads of requests and responses, to and from `HEADERS` frames (RFC 9114, section 4).

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, Uri, Version, header,
    uri::{self, Authority, PathAndQuery, Scheme},
};

use super::{
    code::{Code, Violation},
    frames::HEADERS,
    qpack::{self, Decoder, TOO_LONG},
};

/// A `HEADERS` frame's kind, and its length in four bytes. With a length of fixed size, the fields
/// can be written straight after it.
pub(super) const FRAME_HEADER_BYTES: usize = 5;

pub(crate) fn parse_request(section: &[u8], max_size: usize) -> Result<Request<()>, Violation> {
    let ([method, scheme, authority, path], headers) =
        parse(section, max_size, [":method", ":scheme", ":authority", ":path"])?;
    let method = method.and_then(|method| Method::from_bytes(&method).ok());
    let method = method.ok_or(malformed("the request has no valid method"))?;
    let host = headers.get(header::HOST).map(HeaderValue::as_bytes);
    if host.zip(authority.as_ref()).is_some_and(|(host, authority)| host != authority) {
        return Err(malformed("the request names two hosts"));
    }
    let authority = authority.or_else(|| host.map(Bytes::copy_from_slice));
    let uri = parse_uri(&method, scheme, authority, path);

    let mut request = Request::new(());
    *request.uri_mut() = uri.ok_or(malformed("the request has no valid scheme, host or path"))?;
    *request.method_mut() = method;
    *request.version_mut() = Version::HTTP_3;
    *request.headers_mut() = headers;
    Ok(request)
}

pub(crate) fn parse_response(
    section: &[u8],
    max_size: usize,
) -> Result<(StatusCode, HeaderMap), Violation> {
    let ([status], headers) = parse(section, max_size, [":status"])?;
    match status.and_then(|status| StatusCode::from_bytes(&status).ok()) {
        None | Some(StatusCode::SWITCHING_PROTOCOLS) => {
            Err(malformed("the response has no status that HTTP/3 allows"))
        }
        Some(status) => Ok((status, headers)),
    }
}

pub(super) fn check_trailers(section: &[u8], max_size: usize) -> Result<(), Violation> {
    parse(section, max_size, []).map(drop)
}

/// A `HEADERS` frame, or what is wrong with the request.
pub(crate) fn emit_request(request: &Request<()>) -> Result<Vec<u8>, &'static str> {
    let method = request.method();
    let uri = request.uri();
    let host = request.headers().get(header::HOST).map(HeaderValue::as_bytes);
    let authority = match (uri.authority().map(|authority| authority.as_str().as_bytes()), host) {
        (Some(authority), Some(host)) if authority != host => {
            return Err("the URL and the Host header differ");
        }
        (authority, host) => authority.or(host).ok_or("the request names no host")?,
    };
    // With no path before its query, a URL still needs a slash there.
    let path = match uri.path_and_query().map_or("", PathAndQuery::as_str) {
        path if path.starts_with(['/', '*']) => path,
        query => &format!("/{query}"),
    };
    let pseudo = [
        (":method", method.as_str().as_bytes()),
        (":authority", authority),
        (":scheme", uri.scheme_str().unwrap_or("https").as_bytes()),
        (":path", path.as_bytes()),
    ];
    // `CONNECT` has neither a scheme nor a path (RFC 9114, section 4.4).
    let pseudo = if method == Method::CONNECT { &pseudo[..2] } else { &pseudo };
    let frame = emit(pseudo, request.headers());
    if frame.len() >= 1 << 30 {
        return Err("the request's headers are too long");
    }
    Ok(frame)
}

/// A `HEADERS` frame.
pub(crate) fn emit_response(status: StatusCode, headers: &HeaderMap) -> Vec<u8> {
    emit(&[(":status", status.as_str().as_bytes())], headers)
}

/// Adds a field to a frame that was emitted here.
pub(crate) fn append_field(frame: &mut Vec<u8>, name: &HeaderName, value: &HeaderValue) {
    qpack::emit_field(frame, name.as_str(), value.as_bytes(), value.is_sensitive());
    set_length(frame);
}

/// Returns the values of the `allowed` pseudo-headers, and the other fields.
fn parse<const N: usize>(
    section: &[u8],
    max_size: usize,
    allowed: [&str; N],
) -> Result<([Option<Bytes>; N], HeaderMap), Violation> {
    let mut pseudo = [const { None }; N];
    let mut headers = HeaderMap::new();
    let mut decoder = Decoder::new(section, max_size)?;
    // Decoding goes on after a problem, so that a section which is also too long gets a 431.
    let mut problem = None;
    while let Some((name, value)) = decoder.field()? {
        if name.starts_with(b":") {
            let slot = allowed.iter().position(|allowed| allowed.as_bytes() == name);
            match slot {
                Some(slot) if headers.is_empty() && pseudo[slot].is_none() => {
                    pseudo[slot] = Some(value);
                }
                _ => problem = Some("a pseudo-header is unknown, repeated or misplaced"),
            }
            continue;
        }
        match (HeaderName::from_lowercase(&name), HeaderValue::from_maybe_shared(value)) {
            (Ok(name), Ok(value)) if is_connection_specific(&name, &value) => {
                problem = Some("a header came that only HTTP/1.1 has");
            }
            (Ok(name), Ok(value)) => {
                headers.try_append(name, value).map_err(|_| TOO_LONG)?;
            }
            _ => problem = Some("a header has a capital in its name, or a forbidden character"),
        }
    }
    match problem {
        Some(problem) => Err(malformed(problem)),
        None => Ok((pseudo, headers)),
    }
}

fn parse_uri(
    method: &Method,
    scheme: Option<Bytes>,
    authority: Option<Bytes>,
    path: Option<Bytes>,
) -> Option<Uri> {
    let mut parts = uri::Parts::default();
    parts.authority = Some(Authority::from_maybe_shared(authority?).ok()?);
    if method != Method::CONNECT || scheme.is_some() || path.is_some() {
        parts.scheme = Some(Scheme::try_from(&scheme?[..]).ok()?);
        let path = path.filter(|path| !path.is_empty())?;
        parts.path_and_query = Some(PathAndQuery::from_maybe_shared(path).ok()?);
    }
    Uri::from_parts(parts).ok()
}

/// Whether HTTP/3 forbids this header (RFC 9114, section 4.2).
fn is_connection_specific(name: &HeaderName, value: &HeaderValue) -> bool {
    match name.as_str() {
        "connection" | "keep-alive" | "proxy-connection" | "transfer-encoding" | "upgrade" => true,
        "te" => !value.as_bytes().eq_ignore_ascii_case(b"trailers"),
        _ => false,
    }
}

fn emit(pseudo: &[(&str, &[u8])], headers: &HeaderMap) -> Vec<u8> {
    let mut frame = Vec::with_capacity(256);
    frame.resize(FRAME_HEADER_BYTES, HEADERS as u8);
    qpack::emit_prefix(&mut frame);
    for (name, value) in pseudo {
        qpack::emit_field(&mut frame, name, value, false);
    }
    for (name, value) in headers {
        qpack::emit_field(&mut frame, name.as_str(), value.as_bytes(), value.is_sensitive());
    }
    set_length(&mut frame);
    frame
}

fn set_length(frame: &mut [u8]) {
    // The high bits 0b10 mark an integer of four bytes.
    let len = (frame.len() - FRAME_HEADER_BYTES) as u32 | 2 << 30;
    frame[1..FRAME_HEADER_BYTES].copy_from_slice(&len.to_be_bytes());
}

fn malformed(reason: &'static str) -> Violation {
    Code::H3_MESSAGE_ERROR.because(reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_sent_as_its_url_says() {
        for (method, url, host, expected) in [
            ("GET", "https://a.test:8/b?c", None, Ok("https://a.test:8/b?c")),
            ("GET", "https://a.test", None, Ok("https://a.test/")),
            ("GET", "https://a.test?c", Some("a.test"), Ok("https://a.test/?c")),
            ("HEAD", "/b", Some("a.test"), Ok("https://a.test/b")),
            ("CONNECT", "a.test:8", None, Ok("a.test:8")),
            ("GET", "/b", None, Err("the request names no host")),
            ("GET", "https://a.test/", Some("b.test"), Err("the URL and the Host header differ")),
        ] {
            let mut request = Request::builder().method(method).uri(url);
            if let Some(host) = host {
                request = request.header("host", host);
            }
            let received = emit_request(&request.body(()).unwrap()).map(|frame| {
                let request = parse_request(&frame[FRAME_HEADER_BYTES..], 1000).unwrap();
                assert_eq!(
                    (request.method().as_str(), request.version()),
                    (method, Version::HTTP_3)
                );
                request.uri().to_string()
            });
            assert_eq!(received, expected.map(String::from));
        }
    }
}
