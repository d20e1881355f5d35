//! Turns requests into responses, for any version of HTTP.

mod body;
mod buffer;
mod cache;
mod coding;
mod conditions;
mod evidence;
mod file;
mod folder;
mod listing;
mod media_type;
mod reach;
mod response;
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

use crate::budget::{Account, Charge};
pub(crate) use body::Body;
pub(crate) use cache::Cache;
use cache::Key;
use coding::Codings;
use file::{Representation, SMALL_FILE};
use folder::{Found, Lookup};
use listing::Listing;
use reach::Reach;
use response::{authority, finish, plain, redirect, select, status_of, typed};
pub(crate) use response::{redirect_to_https, unavailable};
use root::Root;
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
        cache: &Cache,
    ) -> Response<Body> {
        let mut response = self.get(request, account, cache).await.unwrap_or_else(plain);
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
        cache: &Cache,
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
            let media_type = const { HeaderValue::from_static(media_type::UNKNOWN) };
            return Ok(select(request, len, None, media_type, Body::synthetic));
        }
        let codings = match self.precompressed {
            true => Codings::accepted(request.headers()),
            false => Codings::default(),
        };
        match self.get_cached(request, codings, account, cache) {
            Some(response) => Ok(response),
            // Finding a file takes a large future, which a response that is stalled need not keep.
            None => Box::pin(self.find(request, codings, account, cache)).await,
        }
    }

    fn get_cached(
        &self,
        request: &Request<()>,
        codings: Codings,
        account: &Arc<Account>,
        cache: &Cache,
    ) -> Option<Response<Body>> {
        let now = Instant::now();
        let folder = self.root_for(request).folder(now, Reach::Memory).ok()?;
        let entry =
            cache.get(Key { folder: folder.id, codings, path: request.uri().path() }, now)?;
        // The response may hold the contents for longer than the cache does.
        let room = account.try_buffer(entry.file.len as usize)?;
        entry.evidence.holds(&folder.dir).then(|| self.send(request, &entry.file, Some(room)))
    }

    async fn find(
        &self,
        request: &Request<()>,
        codings: Codings,
        account: &Arc<Account>,
        cache: &Cache,
    ) -> Result<Response<Body>, StatusCode> {
        let target = Target::parse(request.uri().path()).ok_or(StatusCode::BAD_REQUEST)?;
        if self.hide_dotfiles && target.is_hidden() {
            return Err(StatusCode::NOT_FOUND);
        }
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

        let (root, started) = (self.root_for(request), Instant::now());
        loop {
            let found = match root.find(&lookup, Reach::Memory) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let (root, lookup) = (root.clone(), lookup.clone());
                    account.on_disk(move || root.find(&lookup, Reach::Disk)).await
                }
                found => found,
            };
            match found.map_err(status_of)? {
                Found::File { file, evidence } => {
                    if let Some((folder, evidence)) = evidence {
                        let key = Key { folder, codings, path: request.uri().path() };
                        cache.insert(key, &file, evidence, started);
                    }
                    return Ok(self.send(request, &file, room));
                }
                Found::Unsettled(pause) if started.elapsed() < WRITER_PATIENCE => {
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
                    let media_type = HeaderValue::from_static("text/html; charset=utf-8");
                    return Ok(typed(Body::listing(listing), media_type));
                }
            }
        }
    }

    /// `room` is the charge for the contents of a file that was read at once.
    fn send(
        &self,
        request: &Request<()>,
        file: &Representation,
        room: Option<Charge>,
    ) -> Response<Body> {
        let body = |start, len| Body::file(&file.contents, start, len, room);
        let mut response =
            select(request, file.len, Some(&file.validators), file.media_type.clone(), body);
        if let Some(coding) = file.coding.filter(|_| response.status().is_success()) {
            response
                .headers_mut()
                .insert(header::CONTENT_ENCODING, HeaderValue::from_static(coding));
        }
        if self.precompressed {
            response
                .headers_mut()
                .insert(header::VARY, HeaderValue::from_static("accept-encoding"));
        }
        response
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

fn canonical_host(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem)
}
