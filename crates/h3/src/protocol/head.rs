//! The heads of requests and responses, to and from `HEADERS` frames (RFC 9114, section 4).

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, Uri, Version, header,
    uri::{self, Authority, PathAndQuery, Scheme},
};

use super::{
    code::{Code, Violation},
    frames::HEADERS,
    qpack::{self, Decoder, Literals, TOO_LONG},
};

/// A `HEADERS` frame's kind, and its length in four bytes. With a length of fixed size, the fields
/// can be written straight after it.
pub(super) const FRAME_HEADER_BYTES: usize = 5;
/// The most of a refused request's method or path that is kept for the log.
const MAX_SALVAGED_BYTES: usize = 256;

const BAD_PATH: Violation = malformed("the request's path is not valid");
const HTTP_1_HEADER: Violation = malformed("a header came that only HTTP/1.1 has");
/// The violations that a person can cause with a sound client.
pub(crate) const SLIPS: [Violation; 2] = [BAD_PATH, HTTP_1_HEADER];

/// What a request's headers say about the handling of its stream.
#[derive(Clone, Copy, Default)]
pub(crate) struct Signals {
    pub(crate) declared_len: Option<u64>,
    pub(crate) has_priority: bool,
}

pub(crate) fn parse_request(
    section: &[u8],
    max_size: usize,
) -> Result<(Request<()>, Signals), Violation> {
    let mut request = Request::new(());
    let names = [":method", ":scheme", ":authority", ":path"];
    let ([method, scheme, mut authority, path], seen) =
        parse(section, max_size, names, request.headers_mut())?;
    let method = method.and_then(|method| Method::from_bytes(&method).ok());
    let method = method.ok_or(malformed("the request has no valid method"))?;
    if seen.host {
        for host in request.headers().get_all(header::HOST) {
            let host = host.as_bytes();
            if authority.get_or_insert_with(|| Bytes::copy_from_slice(host)) != host {
                return Err(malformed("the request names two hosts"));
            }
        }
    }
    let declared_len = if seen.content_length { declared_length(request.headers())? } else { None };

    *request.uri_mut() = parse_uri(&method, scheme, authority, path)?;
    *request.method_mut() = method;
    *request.version_mut() = Version::HTTP_3;
    Ok((request, Signals { declared_len, has_priority: seen.priority }))
}

/// The method and the path of a section that [`parse_request`] refused, as far as they can be read.
pub(crate) fn salvage_request(section: &[u8], max_size: usize) -> Request<()> {
    let mut request = unknown_request();
    let Ok(mut decoder) = Decoder::new(section, max_size) else {
        return request;
    };
    while let Ok(Some((name, value))) = decoder.field() {
        salvage_field(&mut request, &name, &value);
    }
    request
}

/// Like [`salvage_request`], for a request that proved malformed after its head.
pub(crate) fn abridge_request(whole: Request<()>) -> Request<()> {
    let mut request = unknown_request();
    salvage_field(&mut request, b":method", whole.method().as_str().as_bytes());
    let path = whole.uri().path_and_query().map_or("", PathAndQuery::as_str);
    salvage_field(&mut request, b":path", path.as_bytes());
    request
}

/// Stands in for a request of which nothing could be read. Its method and its host are `-`.
pub(crate) fn unknown_request() -> Request<()> {
    let request = Request::builder().method("-").uri("-").version(Version::HTTP_3).body(());
    request.expect("a dash is a valid method and a valid host")
}

pub(crate) fn parse_response(
    section: &[u8],
    max_size: usize,
) -> Result<(StatusCode, HeaderMap), Violation> {
    let mut headers = HeaderMap::new();
    let ([status], _) = parse(section, max_size, [":status"], &mut headers)?;
    match status.and_then(|status| StatusCode::from_bytes(&status).ok()) {
        None | Some(StatusCode::SWITCHING_PROTOCOLS) => {
            Err(malformed("the response has no status that HTTP/3 allows"))
        }
        Some(status) => Ok((status, headers)),
    }
}

/// The length that a message's `Content-Length` gives, if it has one.
pub(crate) fn declared_length(headers: &HeaderMap) -> Result<Option<u64>, Violation> {
    const MALFORMED: Violation =
        Code::H3_MESSAGE_ERROR.because("the Content-Length is not one number");
    let mut declared = None;
    // A list is allowed if all of its numbers are the same (RFC 9110, section 8.6).
    for value in headers.get_all(header::CONTENT_LENGTH) {
        for item in value.as_bytes().split(|&byte| byte == b',') {
            let length = parse_length(item).ok_or(MALFORMED)?;
            if declared.is_some_and(|earlier| earlier != length) {
                return Err(MALFORMED);
            }
            declared = Some(length);
        }
    }
    Ok(declared)
}

pub(super) fn check_trailers(section: &[u8], max_size: usize) -> Result<(), Violation> {
    parse(section, max_size, [], &mut HeaderMap::new()).map(drop)
}

/// A `HEADERS` frame without the headers that only HTTP/1.1 has, or what is wrong with the request.
pub(crate) fn emit_request(request: &Request<()>) -> Result<Vec<u8>, &'static str> {
    let method = request.method();
    let uri = request.uri();
    let host = request.headers().get(header::HOST).map(HeaderValue::as_bytes);
    // A user's name and password must not be sent there (RFC 9114, section 4.3.1).
    let authority = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
    let authority = match (authority.map(str::as_bytes), host) {
        (Some(authority), Some(host)) if authority != host => {
            return Err("the URL and the Host header differ");
        }
        (authority, host) => authority.or(host).ok_or("the request names no host")?,
    };
    if declared_length(request.headers()).map_err(|violation| violation.reason)? > Some(0) {
        return Err("the request has a Content-Length and no body");
    }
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
    let headers = request.headers().iter();
    let headers = headers.filter(|(name, value)| !is_connection_specific(name, value));
    let frame = emit(pseudo, headers, Literals::Plain);
    if frame.len() >= 1 << 30 {
        return Err("the request's headers are too long");
    }
    Ok(frame)
}

/// A `HEADERS` frame.
pub(crate) fn emit_response(status: StatusCode, headers: &HeaderMap) -> Vec<u8> {
    emit(&[(":status", status.as_str().as_bytes())], headers, Literals::Plain)
}

/// Like [`emit_response`], but shorter and slower, for a frame that is sent many times.
pub(crate) fn compress_response(status: StatusCode, headers: &HeaderMap) -> Vec<u8> {
    emit(&[(":status", status.as_str().as_bytes())], headers, Literals::Shortest)
}

/// One field, for [`append_field`].
pub(crate) fn compress_field(name: &HeaderName, value: &HeaderValue) -> Vec<u8> {
    let mut field = Vec::new();
    qpack::emit_field(
        &mut field,
        name.as_str(),
        value.as_bytes(),
        value.is_sensitive(),
        Literals::Shortest,
    );
    field
}

/// Adds an encoded field to a frame that was emitted here.
pub(crate) fn append_field(frame: &mut Vec<u8>, field: &[u8]) {
    frame.extend_from_slice(field);
    set_length(frame);
}

/// Which of some rare headers a section has. Noting them costs less than looking each one up.
#[derive(Default)]
struct Seen {
    host: bool,
    content_length: bool,
    priority: bool,
}

/// Returns the values of the `allowed` pseudo-headers, and puts the other fields in `headers`.
fn parse<const N: usize>(
    section: &[u8],
    max_size: usize,
    allowed: [&str; N],
    headers: &mut HeaderMap,
) -> Result<([Option<Bytes>; N], Seen), Violation> {
    let mut pseudo = [const { None }; N];
    let mut seen = Seen::default();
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
                _ => problem = Some(malformed("a pseudo-header is unknown, repeated or misplaced")),
            }
            continue;
        }
        match (HeaderName::from_lowercase(&name), HeaderValue::from_maybe_shared(value)) {
            (Ok(name), Ok(value)) if is_connection_specific(&name, &value) => {
                problem = problem.or(Some(HTTP_1_HEADER));
            }
            (Ok(name), Ok(value)) => {
                match name.as_str() {
                    "host" => seen.host = true,
                    "content-length" => seen.content_length = true,
                    "priority" => seen.priority = true,
                    _ => {}
                }
                headers.try_append(name, value).map_err(|_| TOO_LONG)?;
            }
            _ => problem = Some(malformed("a header has a capital or a forbidden character")),
        }
    }
    match problem {
        Some(problem) => Err(problem),
        None => Ok((pseudo, seen)),
    }
}

fn salvage_field(request: &mut Request<()>, name: &[u8], value: &[u8]) {
    let value = &value[..value.len().min(MAX_SALVAGED_BYTES)];
    if name == b":method"
        && let Ok(method) = Method::from_bytes(value)
    {
        *request.method_mut() = method;
    } else if name == b":path"
        && let Ok(path) = PathAndQuery::try_from(value)
    {
        *request.uri_mut() = path.into();
    }
}

fn parse_uri(
    method: &Method,
    scheme: Option<Bytes>,
    authority: Option<Bytes>,
    path: Option<Bytes>,
) -> Result<Uri, Violation> {
    const BAD_TARGET: Violation = malformed("the request has no valid scheme, host or path");
    // The sign would end a user's name, which is forbidden (RFC 9114, section 4.3.1).
    let authority = authority.filter(|authority| !authority.contains(&b'@')).ok_or(BAD_TARGET)?;
    let mut parts = uri::Parts::default();
    parts.authority = Some(Authority::from_maybe_shared(authority).map_err(|_| BAD_TARGET)?);
    match (method == Method::CONNECT, scheme, path) {
        (true, None, None) => {}
        (false, Some(scheme), Some(path)) if !path.is_empty() => {
            parts.scheme = Some(Scheme::try_from(&scheme[..]).map_err(|_| BAD_TARGET)?);
            parts.path_and_query = Some(parse_path(method, path).ok_or(BAD_PATH)?);
        }
        _ => return Err(BAD_TARGET),
    }
    Uri::from_parts(parts).map_err(|_| BAD_TARGET)
}

fn parse_path(method: &Method, path: Bytes) -> Option<PathAndQuery> {
    if !(path.starts_with(b"/") || path == "*" && method == Method::OPTIONS) {
        return None;
    }
    let len = path.len();
    // The parser drops a fragment, which a request may not have.
    PathAndQuery::from_maybe_shared(path).ok().filter(|parsed| parsed.as_str().len() == len)
}

fn parse_length(item: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(item.trim_ascii()).ok()?;
    // Rust's parser allows a sign, and HTTP does not.
    if digits.starts_with('+') { None } else { digits.parse().ok() }
}

/// Whether HTTP/3 forbids this header (RFC 9114, section 4.2).
fn is_connection_specific(name: &HeaderName, value: &HeaderValue) -> bool {
    match name.as_str() {
        "connection" | "keep-alive" | "proxy-connection" | "transfer-encoding" | "upgrade" => true,
        "te" => !value.as_bytes().eq_ignore_ascii_case(b"trailers"),
        _ => false,
    }
}

fn emit<'a>(
    pseudo: &[(&str, &[u8])],
    headers: impl IntoIterator<Item = (&'a HeaderName, &'a HeaderValue)>,
    literals: Literals,
) -> Vec<u8> {
    let mut frame = Vec::with_capacity(256);
    frame.resize(FRAME_HEADER_BYTES, HEADERS as u8);
    qpack::emit_prefix(&mut frame);
    for (name, value) in pseudo {
        qpack::emit_field(&mut frame, name, value, false, literals);
    }
    for (name, value) in headers {
        qpack::emit_field(
            &mut frame,
            name.as_str(),
            value.as_bytes(),
            value.is_sensitive(),
            literals,
        );
    }
    set_length(&mut frame);
    frame
}

fn set_length(frame: &mut [u8]) {
    // The high bits 0b10 mark an integer of four bytes.
    let len = (frame.len() - FRAME_HEADER_BYTES) as u32 | 2 << 30;
    frame[1..FRAME_HEADER_BYTES].copy_from_slice(&len.to_be_bytes());
}

const fn malformed(reason: &'static str) -> Violation {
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
            ("GET", "https://user:secret@a.test/", None, Ok("https://a.test/")),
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
                let (request, _) = parse_request(&frame[FRAME_HEADER_BYTES..], 1000).unwrap();
                assert_eq!(
                    (request.method().as_str(), request.version()),
                    (method, Version::HTTP_3)
                );
                request.uri().to_string()
            });
            assert_eq!(received, expected.map(String::from));
        }
    }

    #[test]
    fn a_request_is_never_sent_malformed() {
        let emit = |name, value| {
            emit_request(&Request::get("https://a.test/").header(name, value).body(()).unwrap())
        };
        let frame = emit("connection", "close").unwrap();
        assert!(parse_request(&frame[FRAME_HEADER_BYTES..], 1000).unwrap().0.headers().is_empty());
        assert!(emit("content-length", "0").is_ok());
        assert_eq!(
            emit("content-length", "1"),
            Err("the request has a Content-Length and no body")
        );
    }
}
