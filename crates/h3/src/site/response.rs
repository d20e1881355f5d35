//! The status and the headers of each kind of response.

use std::io;

use headers::{ContentRange, HeaderMapExt};
use http::{HeaderValue, Method, Request, Response, StatusCode, header, uri::Authority};
use rustix::io::Errno;

use super::{
    body::Body,
    conditions::{self, Selection, Validators},
    multipart::Multipart,
};

/// The host and port that a request is for.
pub(super) fn authority(request: &Request<()>) -> Option<Authority> {
    let from_header = || Authority::try_from(request.headers().get(header::HOST)?.as_bytes()).ok();
    request.uri().authority().cloned().or_else(from_header)
}

/// Sends a request to the same host and path over HTTPS.
pub(crate) fn redirect_to_https(request: &Request<()>, port: u16) -> Response<Body> {
    let to_https = || {
        let authority = authority(request).ok_or(StatusCode::BAD_REQUEST)?;
        let port = if port == 443 { String::new() } else { format!(":{port}") };
        let target = request.uri().path_and_query().map(|target| target.as_str());
        let target = target.filter(|target| target.starts_with('/')).unwrap_or("/");
        let status = match *request.method() {
            Method::GET | Method::HEAD => StatusCode::MOVED_PERMANENTLY,
            _ => StatusCode::PERMANENT_REDIRECT,
        };
        redirect(status, format!("https://{}{port}{target}", authority.host()))
    };
    finish(request, to_https().unwrap_or_else(plain))
}

/// Adds the headers that follow from the status and the body, and then drops the body of a HEAD.
pub(super) fn finish(request: &Request<()>, mut response: Response<Body>) -> Response<Body> {
    let status = response.status();
    let len = response.body().len();
    let headers = response.headers_mut();
    match status {
        StatusCode::METHOD_NOT_ALLOWED => {
            headers.insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        }
        StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        _ => {}
    }
    if status != StatusCode::NOT_MODIFIED && status != StatusCode::NO_CONTENT {
        headers.insert(header::CONTENT_LENGTH, len.into());
    }
    headers.insert(header::DATE, conditions::date_now());
    if request.method() == Method::HEAD {
        *response.body_mut() = Body::empty();
    }
    response
}

/// Applies a request's conditions and range to `len` bytes, of which `body` makes any part.
pub(super) fn select(
    request: &Request<()>,
    len: u64,
    validators: Option<&Validators>,
    media_type: HeaderValue,
    body: impl FnOnce(u64, u64) -> Body,
) -> Response<Body> {
    let mut response = match conditions::select(request, len, validators) {
        Selection::Whole => typed(body(0, len), media_type),
        Selection::Parts(ranges) => {
            let mut response = if let [range] = &ranges[..] {
                let mut response = typed(body(range.start, range.end - range.start), media_type);
                let range = ContentRange::bytes(range.clone(), len);
                response.headers_mut().typed_insert(range.expect("the range is not empty"));
                response
            } else {
                let parts = Multipart::new(ranges, len, media_type);
                let media_type = parts.media_type();
                typed(body(0, parts.content_len()).into_parts(parts), media_type)
            };
            *response.status_mut() = StatusCode::PARTIAL_CONTENT;
            response
        }
        Selection::NotModified => empty(StatusCode::NOT_MODIFIED),
        Selection::PreconditionFailed => return plain(StatusCode::PRECONDITION_FAILED),
        Selection::Unsatisfiable => {
            let mut response = plain(StatusCode::RANGE_NOT_SATISFIABLE);
            response.headers_mut().typed_insert(ContentRange::unsatisfied_bytes(len));
            return response;
        }
    };
    if let Some(validators) = validators {
        validators.write(response.headers_mut());
        response.headers_mut().insert(header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    }
    response
}

pub(super) fn redirect(status: StatusCode, location: String) -> Result<Response<Body>, StatusCode> {
    let mut response = plain(status);
    let location = location.try_into().map_err(|_| StatusCode::BAD_REQUEST)?;
    response.headers_mut().insert(header::LOCATION, location);
    Ok(response)
}

pub(super) fn typed(body: Body, media_type: HeaderValue) -> Response<Body> {
    let mut response = Response::new(body);
    // This is enough for all of a file's headers, so the map never has to grow.
    response.headers_mut().reserve(8);
    response.headers_mut().insert(header::CONTENT_TYPE, media_type);
    response
}

pub(super) fn empty(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(Body::empty());
    *response.status_mut() = status;
    response
}

/// A response whose body is its status, as text.
pub(super) fn plain(status: StatusCode) -> Response<Body> {
    let media_type = HeaderValue::from_static("text/plain; charset=utf-8");
    let mut response = typed(Body::bytes(format!("{status}\n")), media_type);
    *response.status_mut() = status;
    response
}

/// The status for a failure to find or open a file.
pub(super) fn status_of(error: io::Error) -> StatusCode {
    match error.kind() {
        io::ErrorKind::NotFound => return StatusCode::NOT_FOUND,
        io::ErrorKind::PermissionDenied => return StatusCode::FORBIDDEN,
        _ => {}
    }
    match Errno::from_io_error(&error) {
        // The path cannot name a regular file.
        Some(Errno::NOTDIR | Errno::NAMETOOLONG | Errno::LOOP | Errno::NXIO | Errno::INVAL) => {
            StatusCode::NOT_FOUND
        }
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN) => {
            tracing::warn!(%error, "cannot open a file: raise the limit on open files");
            StatusCode::SERVICE_UNAVAILABLE
        }
        _ => {
            tracing::warn!(%error, "cannot open a file");
            StatusCode::INTERNAL_SERVER_ERROR
        }
    }
}
