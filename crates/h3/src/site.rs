//! Turns requests into responses, for any version of HTTP.

mod answer;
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

use std::{collections::HashMap, io, path::Path, sync::Arc};

use http::{HeaderMap, HeaderName, HeaderValue, Request, uri::Authority};

pub(crate) use body::Body;
pub(crate) use cache::Cache;
pub(crate) use conditions::date_now;
use response::authority;
pub(crate) use response::{redirect_to_https, too_many_requests, unavailable};
use root::Root;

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
