//! Turns requests into responses, for any version of HTTP.
//!
//! `answer` leads a request through the other modules. It looks in the `cache` first, and otherwise
//! parses the path into a `target`, which the host's `root` finds in its current `folder`. `search`
//! tries that on the worker's thread with the `reach` of the kernel's caches, and then on a disk
//! thread. `conditions` chooses what to send of the `file`, `response` makes the headers, and `body`
//! gets the chunks from a `reader`. A path that names no file goes to `missing`.

mod answer;
mod body;
mod buffer;
mod cache;
mod caching;
mod coding;
mod conditions;
mod cors;
mod evidence;
mod file;
mod folder;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod growth;
mod listing;
mod media_type;
mod missing;
mod multipart;
mod page;
mod reach;
mod reader;
mod response;
mod root;
mod search;
mod sibling;
mod target;
mod version;
mod watch;

use std::{collections::HashMap, io, path::Path, sync::Arc};

use http::{HeaderMap, HeaderName, HeaderValue, Request, uri::Authority};

pub(crate) use body::Body;
pub(crate) use cache::Cache;
pub use conditions::Etag;
pub(crate) use conditions::{date_now, has_several_ranges};
use cors::Cors;
pub(crate) use evidence::Moment;
pub(crate) use multipart::MAX_MEMORY_BYTES as MAX_MULTIPART_MEMORY_BYTES;
use page::Page;
use response::authority;
pub(crate) use response::redirect_to_https;
use root::Root;

/// The most that a site's extra headers may take, as HTTP/3 counts a field section. Many clients
/// refuse a response with more than twice this.
const MAX_EXTRA_HEADER_BYTES: usize = 32 << 10;
/// What each field adds to that count (RFC 9114, section 4.2.2).
const FIELD_OVERHEAD_BYTES: usize = 32;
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
///     .cors("https://app.example.com")?
///     .etag(qxdp_h3::Etag::Date)
///     .fallback_page("/srv/www/index.html")?
///     .not_found_page("/srv/www/404.html")?
///     .hide_dotfiles(true);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Site {
    root: Arc<Root>,
    hosts: HashMap<String, Arc<Root>>,
    headers: HeaderMap,
    cors: Cors,
    etag: Etag,
    fallback_page: Option<Page>,
    not_found_page: Option<Page>,
    listings: bool,
    synthetic: bool,
    precompressed: bool,
    hide_dotfiles: bool,
}

impl Site {
    /// Opens the folder to serve.
    ///
    /// # Errors
    ///
    /// Fails if the folder does not exist, or may not be entered.
    pub fn open(folder: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self {
            root: Arc::new(Root::open(folder.as_ref())?),
            hosts: HashMap::new(),
            headers: HeaderMap::new(),
            cors: Cors::default(),
            etag: Etag::default(),
            fallback_page: None,
            not_found_page: None,
            listings: false,
            synthetic: false,
            precompressed: false,
            hide_dotfiles: false,
        })
    }

    /// Serves another folder to requests for `name`, in any case and on any port.
    ///
    /// `*.example.com` stands for any one label in that place.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` if `name` is not a host name or has a folder already, and
    /// otherwise as [`open`](Self::open) does.
    pub fn host(mut self, name: &str, folder: impl AsRef<Path>) -> io::Result<Self> {
        let plain = name.strip_prefix("*.").unwrap_or(name);
        let is_host = plain.parse::<Authority>().is_ok_and(|authority| authority.host() == plain);
        if !is_host || plain.contains('*') {
            return Err(invalid(format!(
                "{name:?} is not a host name: write it without a scheme or a port, and in its xn-- form if it is not ASCII"
            )));
        }
        let root = Arc::new(Root::open(folder.as_ref())?);
        if self.hosts.insert(canonical_host(name), root).is_some() {
            return Err(invalid(format!("{name:?} has two folders: remove one")));
        }
        Ok(self)
    }

    /// Adds a header to every response, in place of any of ours but `Vary`.
    ///
    /// A lifetime, such as `Cache-Control: max-age=60` or `Expires`, goes only on a 200, a 206 or a
    /// 304. `Access-Control-Allow-Origin` also has the preflights of its origin answered.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` if the header is malformed, or describes a response's framing or
    /// identity, as `ETag` does. Also fails once the headers take more than 32 KiB.
    pub fn header(mut self, name: &str, value: &str) -> io::Result<Self> {
        let (Ok(name), Ok(value)) =
            (HeaderName::try_from(name), HeaderValue::from_bytes(value.as_bytes()))
        else {
            return Err(invalid(format!(
                "{name:?}: {value:?} is not a header: write it like `Cache-Control: max-age=60`"
            )));
        };
        if OWN_HEADERS.contains(&name.as_str()) {
            return Err(invalid(format!("the server sets or forbids {name} itself: leave it out")));
        }
        let fields = self.headers.iter().chain([(&name, &value)]);
        let sizes = fields.map(|(name, value)| name.as_str().len() + value.len());
        if sizes.map(|size| size + FIELD_OVERHEAD_BYTES).sum::<usize>() > MAX_EXTRA_HEADER_BYTES {
            return Err(invalid(format!("with {name}, the headers are over 32 KiB: shorten them")));
        }
        self.headers.append(name, value);
        Ok(self)
    }

    /// Lets pages from `origin` read the files, and answers their preflights. `*` stands for any
    /// origin. Each call adds one.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` unless `origin` is `*`, or a scheme and a host with or without a
    /// port.
    pub fn cors(mut self, origin: &str) -> io::Result<Self> {
        let not_an_origin = || {
            invalid(format!(
                "{origin:?} is not an origin: write `*`, or a scheme and a host such as https://app.example.com"
            ))
        };
        self.cors = self.cors.with(origin).ok_or_else(not_an_origin)?;
        Ok(self)
    }

    /// Chooses what each `ETag` is made of. [`Etag::Inode`] by default.
    pub fn etag(mut self, etag: Etag) -> Self {
        self.etag = etag;
        self
    }

    /// Sends `file` with a 200 for a path that names no file, as a single-page app needs.
    ///
    /// Paths in `/.well-known` and hidden ones still get a 404. With a
    /// [`not_found_page`](Self::not_found_page), so do those that are named like a script, an image
    /// or any other known type but HTML. The page serves every host, and may change as any file may.
    ///
    /// # Errors
    ///
    /// Fails if `file` is not a regular file that may be read.
    pub fn fallback_page(mut self, file: impl AsRef<Path>) -> io::Result<Self> {
        self.fallback_page = Some(Page::open(file.as_ref())?);
        Ok(self)
    }

    /// Sends `file` as the body of each 404. The page serves every host, and may change as any file
    /// may.
    ///
    /// # Errors
    ///
    /// Fails if `file` is not a regular file that may be read.
    pub fn not_found_page(mut self, file: impl AsRef<Path>) -> io::Result<Self> {
        self.not_found_page = Some(Page::open(file.as_ref())?);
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
    /// A sibling is sent only if it decompresses to its file, which is checked once for each version
    /// of the two. Off by default.
    pub fn precompressed(mut self, precompressed: bool) -> Self {
        self.precompressed = precompressed;
        self
    }

    /// Neither serves nor lists names that start with a dot, but for `/.well-known`. Off by
    /// default.
    pub fn hide_dotfiles(mut self, hide: bool) -> Self {
        self.hide_dotfiles = hide;
        self
    }

    pub(crate) fn extra_headers(&self) -> &HeaderMap {
        &self.headers
    }

    fn root_for(&self, request: &Request<()>) -> &Arc<Root> {
        self.named_root(request).unwrap_or(&self.root)
    }

    fn named_root(&self, request: &Request<()>) -> Option<&Arc<Root>> {
        // Most sites have one folder, and their requests need not parse and copy the host.
        if self.hosts.is_empty() {
            return None;
        }
        let host = canonical_host(authority(request)?.host());
        if let Some(root) = self.hosts.get(&host) {
            return Some(root);
        }
        let (_, parent) = host.split_once('.')?;
        self.hosts.get(&format!("*.{parent}"))
    }
}

fn canonical_host(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem)
}
