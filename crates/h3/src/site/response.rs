//! The status and the headers of each kind of response.

use std::io;

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, header,
    uri::Authority,
};
use rustix::io::Errno;

use super::{
    body::Body,
    conditions::{self, Selection, Validators},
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

/// Asks the client to come back in a second.
pub(crate) fn unavailable(request: &Request<()>) -> Response<Body> {
    finish(request, plain(StatusCode::SERVICE_UNAVAILABLE))
}

/// Tells a client that is over its rate to come back in a second.
pub(crate) fn too_many_requests(request: &Request<()>) -> Response<Body> {
    finish(request, plain(StatusCode::TOO_MANY_REQUESTS))
}

/// Adds the headers that follow from the status and the body, and then drops the body of a HEAD.
pub(super) fn finish(request: &Request<()>, mut response: Response<Body>) -> Response<Body> {
    let (status, len) = (response.status(), response.body().len());
    let headers = response.headers_mut();
    match status {
        StatusCode::METHOD_NOT_ALLOWED => set(headers, header::ALLOW, Some("GET, HEAD")),
        StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
            set(headers, header::RETRY_AFTER, Some("1"))
        }
        _ => {}
    }
    if status != StatusCode::NOT_MODIFIED {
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
    let with = |mut response: Response<Body>, status, range: Option<String>| {
        *response.status_mut() = status;
        set(response.headers_mut(), header::CONTENT_RANGE, range.as_deref());
        response
    };
    let mut response = match conditions::select(request, len, validators) {
        Selection::Whole => typed(body(0, len), media_type),
        Selection::Part { start, last } => {
            let range = format!("bytes {start}-{last}/{len}");
            with(
                typed(body(start, last - start + 1), media_type),
                StatusCode::PARTIAL_CONTENT,
                Some(range),
            )
        }
        Selection::NotModified => {
            with(Response::new(Body::empty()), StatusCode::NOT_MODIFIED, None)
        }
        Selection::PreconditionFailed => return plain(StatusCode::PRECONDITION_FAILED),
        Selection::Unsatisfiable => {
            let status = StatusCode::RANGE_NOT_SATISFIABLE;
            return with(plain(status), status, Some(format!("bytes */{len}")));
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
    // Room for those of a file, so that the map never grows.
    response.headers_mut().reserve(8);
    response.headers_mut().insert(header::CONTENT_TYPE, media_type);
    response
}

pub(super) fn plain(status: StatusCode) -> Response<Body> {
    let media_type = HeaderValue::from_static("text/plain; charset=utf-8");
    let mut response = typed(Body::bytes(format!("{status}\n")), media_type);
    *response.status_mut() = status;
    response
}

fn set(headers: &mut HeaderMap, name: HeaderName, value: Option<&str>) {
    if let Some(Ok(value)) = value.map(HeaderValue::from_str) {
        headers.insert(name, value);
    }
}

pub(super) fn status_of(error: io::Error) -> StatusCode {
    match (error.kind(), Errno::from_io_error(&error)) {
        (io::ErrorKind::NotFound, _)
        | (
            _,
            Some(Errno::NOTDIR | Errno::NAMETOOLONG | Errno::LOOP | Errno::NXIO | Errno::INVAL),
        ) => StatusCode::NOT_FOUND,
        (io::ErrorKind::PermissionDenied, _) => StatusCode::FORBIDDEN,
        (_, Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN)) => {
            tracing::warn!(%error, "cannot open a file: raise the limit on open files");
            StatusCode::SERVICE_UNAVAILABLE
        }
        _ => {
            tracing::warn!(%error, "cannot open a file");
            StatusCode::INTERNAL_SERVER_ERROR
        }
    }
}
