//! Turns requests into responses, for any version of HTTP.

mod body;
mod coding;
mod conditions;
mod file;
mod listing;
mod media_type;
mod root;
mod target;
mod watch;

use std::{
    collections::HashMap,
    io,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, header,
    uri::Authority,
};
use rustix::io::Errno;

use crate::budget::Account;
pub(crate) use body::Body;
use coding::Codings;
use conditions::{Selection, Validators};
use file::SMALL_FILE;
use listing::Listing;
use root::{Found, Lookup, Root};
use target::Target;

/// How long a request waits for a file that is being written.
const WRITER_PATIENCE: Duration = Duration::from_secs(1);
/// Headers that say how a response is framed, or which bytes it holds.
const OWN_HEADERS: [&str; 14] = [
    "accept-ranges",
    "connection",
    "content-encoding",
    "content-length",
    "content-range",
    "date",
    "etag",
    "keep-alive",
    "last-modified",
    "location",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// The files under one folder, and under others for particular host names.
///
/// No request reaches outside its folder, by `..` or by a symbolic link. Only regular files are
/// served. If a folder's path comes to lead elsewhere, as when a deploy turns a link, the new
/// folder is served within a second.
///
/// ```no_run
/// # fn run() -> std::io::Result<()> {
/// let site = qxdp_h3::Site::open("/srv/www")?
///     .host("mirror.example.com", "/srv/mirror")?
///     .header("cache-control", "max-age=60")?
///     .hide_dotfiles(true);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Site {
    root: Arc<Root>,
    hosts: HashMap<String, Arc<Root>>,
    headers: HeaderMap,
    listings: bool,
    synthetic: bool,
    precompressed: bool,
    hide_dotfiles: bool,
}

impl Site {
    /// Opens the folder to serve.
    pub fn open(folder: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self {
            root: Arc::new(Root::open(folder.as_ref())?),
            hosts: HashMap::new(),
            headers: HeaderMap::new(),
            listings: false,
            synthetic: false,
            precompressed: false,
            hide_dotfiles: false,
        })
    }

    /// Serves another folder to requests for `name`, in any case and on any port.
    ///
    /// `*.example.com` stands for any one label in that place.
    pub fn host(mut self, name: &str, folder: impl AsRef<Path>) -> io::Result<Self> {
        let plain = name.strip_prefix("*.").unwrap_or(name);
        if !plain.parse::<Authority>().is_ok_and(|authority| authority.host() == plain)
            || plain.contains('*')
        {
            return Err(invalid(format!(
                "{name:?} is not a host name: write it without a scheme or a port, and in its xn-- form if it is not ASCII"
            )));
        }
        let root = Arc::new(Root::open(folder.as_ref())?);
        match self.hosts.insert(canonical_host(name), root) {
            Some(_) => Err(invalid(format!("{name:?} has two folders: remove one"))),
            None => Ok(self),
        }
    }

    /// Adds a header to every response, in place of any of ours but `Vary`.
    ///
    /// Headers that describe a response's framing or identity, such as `ETag`, are refused.
    pub fn header(mut self, name: &str, value: &str) -> io::Result<Self> {
        let parsed =
            HeaderName::try_from(name).ok().zip(HeaderValue::from_bytes(value.as_bytes()).ok());
        let (name, value) = parsed.ok_or_else(|| {
            invalid(format!(
                "{name:?}: {value:?} is not a header: write it like `Cache-Control: max-age=60`"
            ))
        })?;
        if OWN_HEADERS.contains(&name.as_str()) {
            return Err(invalid(format!("the server sets or forbids {name} itself: leave it out")));
        }
        self.headers.try_append(name, value).map_err(io::Error::other)?;
        Ok(self)
    }

    /// Lists folders that have no `index.html`. Off by default.
    pub fn listings(mut self, listings: bool) -> Self {
        self.listings = listings;
        self
    }

    /// Serves `/synthetic/SIZE` from memory, for sizes such as `64`, `1K` and `2G`. Off by default.
    pub fn synthetic(mut self, synthetic: bool) -> Self {
        self.synthetic = synthetic;
        self
    }

    /// Sends `FILE.br`, `FILE.zst` or `FILE.gz` for `FILE`, to a client that accepts that coding.
    ///
    /// A sibling that is older than its file is ignored. Off by default.
    pub fn precompressed(mut self, precompressed: bool) -> Self {
        self.precompressed = precompressed;
        self
    }

    /// Neither serves nor lists names that start with a dot, but for `/.well-known`. Off by default.
    pub fn hide_dotfiles(mut self, hide: bool) -> Self {
        self.hide_dotfiles = hide;
        self
    }

    pub(crate) fn extra_headers(&self) -> &HeaderMap {
        &self.headers
    }

    pub(crate) async fn respond(
        &self,
        request: &Request<()>,
        account: &Arc<Account>,
    ) -> Response<Body> {
        let mut response = self.get(request, account).await.unwrap_or_else(plain);
        let headers = response.headers_mut();
        for name in self.headers.keys().filter(|&name| name != header::VARY) {
            headers.remove(name);
        }
        for (name, value) in &self.headers {
            headers.append(name, value.clone());
        }
        finish(request, response)
    }

    async fn get(
        &self,
        request: &Request<()>,
        account: &Arc<Account>,
    ) -> Result<Response<Body>, StatusCode> {
        match request.method().as_str() {
            "GET" | "HEAD" => {}
            "POST" | "PUT" | "PATCH" | "DELETE" | "CONNECT" | "OPTIONS" | "TRACE" => {
                return Err(StatusCode::METHOD_NOT_ALLOWED);
            }
            _ => return Err(StatusCode::NOT_IMPLEMENTED),
        }
        if let Some(size) =
            request.uri().path().strip_prefix("/synthetic/").filter(|_| self.synthetic)
        {
            let len = target::parse_size(size).ok_or(StatusCode::BAD_REQUEST)?;
            return Ok(select(request, len, None, media_type::UNKNOWN, Body::synthetic));
        }
        let target = Target::parse(request.uri().path()).ok_or(StatusCode::BAD_REQUEST)?;
        if self.hide_dotfiles && target.is_hidden() {
            return Err(StatusCode::NOT_FOUND);
        }
        let codings = if self.precompressed {
            Codings::accepted(request.headers())
        } else {
            Codings::default()
        };
        let revalidates = [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE]
            .iter()
            .any(|name| request.headers().contains_key(name));
        let sends_body = request.method() == Method::GET;
        // A revalidation is likely to need none of the file.
        let room = (sends_body && !revalidates).then(|| account.try_buffer(SMALL_FILE)).flatten();
        let lookup = Arc::new(Lookup {
            target,
            codings,
            listings: self.listings,
            sends_body,
            reads_at_once: room.is_some(),
        });

        let deadline = Instant::now() + WRITER_PATIENCE;
        loop {
            let (root, shared) = (self.root_for(request).clone(), lookup.clone());
            match account.on_disk(move || root.find(&shared)).await.map_err(status_of)? {
                Found::File { file, media_type, coding, served_since } => {
                    // One date can stand for a file and for each of its siblings.
                    let validators =
                        Validators::new(file.metadata(), served_since, coding, codings.is_empty());
                    let len = file.metadata().len();
                    let mut response =
                        select(request, len, Some(&validators), &media_type, |start, len| {
                            Body::file(file, start, len, room)
                        });
                    if response.status().is_success() {
                        set(response.headers_mut(), header::CONTENT_ENCODING, coding);
                    }
                    set(
                        response.headers_mut(),
                        header::VARY,
                        self.precompressed.then_some("accept-encoding"),
                    );
                    return Ok(response);
                }
                Found::Unsettled(pause) if Instant::now() < deadline => {
                    tokio::time::sleep(pause).await
                }
                Found::Unsettled(_) => return Err(StatusCode::SERVICE_UNAVAILABLE),
                Found::FolderWithoutSlash => {
                    let mut location = lookup.target.folder_url();
                    location.extend(request.uri().query().map(|query| format!("?{query}")));
                    return redirect(StatusCode::MOVED_PERMANENTLY, location);
                }
                Found::Folder(folder) => {
                    let hide_dotfiles = self.hide_dotfiles;
                    let read =
                        move |charge| Listing::read(&folder, &lookup.target, hide_dotfiles, charge);
                    let listing =
                        account.list(listing::MAX_MEMORY, read).await.map_err(status_of)?;
                    return Ok(typed(Body::listing(listing), "text/html; charset=utf-8"));
                }
            }
        }
    }

    fn root_for(&self, request: &Request<()>) -> &Arc<Root> {
        let named = || {
            let host = canonical_host(authority(request)?.host());
            self.hosts
                .get(&host)
                .or_else(|| self.hosts.get(&format!("*.{}", host.split_once('.')?.1)))
        };
        if self.hosts.is_empty() { &self.root } else { named().unwrap_or(&self.root) }
    }
}

/// The host and port that a request is for.
pub(crate) fn authority(request: &Request<()>) -> Option<Authority> {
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

/// Adds the headers that follow from the status and the body, and then drops the body of a HEAD.
fn finish(request: &Request<()>, mut response: Response<Body>) -> Response<Body> {
    let (status, len) = (response.status(), response.body().len());
    let headers = response.headers_mut();
    match status {
        StatusCode::METHOD_NOT_ALLOWED => set(headers, header::ALLOW, Some("GET, HEAD")),
        StatusCode::SERVICE_UNAVAILABLE => set(headers, header::RETRY_AFTER, Some("1")),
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
fn select(
    request: &Request<()>,
    len: u64,
    validators: Option<&Validators>,
    media_type: &str,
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

fn redirect(status: StatusCode, location: String) -> Result<Response<Body>, StatusCode> {
    let mut response = plain(status);
    let location = location.try_into().map_err(|_| StatusCode::BAD_REQUEST)?;
    response.headers_mut().insert(header::LOCATION, location);
    Ok(response)
}

fn typed(body: Body, media_type: &str) -> Response<Body> {
    let mut response = Response::new(body);
    set(response.headers_mut(), header::CONTENT_TYPE, Some(media_type));
    response
}

fn plain(status: StatusCode) -> Response<Body> {
    let mut response = typed(Body::bytes(format!("{status}\n")), "text/plain; charset=utf-8");
    *response.status_mut() = status;
    response
}

fn set(headers: &mut HeaderMap, name: HeaderName, value: Option<&str>) {
    if let Some(Ok(value)) = value.map(HeaderValue::from_str) {
        headers.insert(name, value);
    }
}

fn canonical_host(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem)
}

fn status_of(error: io::Error) -> StatusCode {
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
