//! Answering a request: from the cache, from the kernel's caches, or from the disk.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, header};

use super::{
    Site,
    body::Body,
    cache::{Cache, Entry, Key},
    coding::Codings,
    evidence::Moment,
    file::{Representation, SMALL_FILE_BYTES},
    folder::{Found, Lookup},
    listing::{self, Listing},
    media_type,
    reach::Reach,
    response::{finish, plain, redirect, select, status_of, typed},
    root::Root,
    target::{self, Target},
};
use crate::budget::{Account, Charge, disk};

/// How long a request waits for a file that is being written.
const WRITER_TIMEOUT: Duration = Duration::from_secs(1);

/// A cached file that is still what its path leads to, with the charge for sending it.
pub(crate) struct Hit<A> {
    entry: Arc<Entry<A>>,
    charge: Charge,
}

impl<A> Hit<A> {
    /// What the cache's owner keeps beside this file.
    pub(crate) fn attachment(&self) -> &A {
        &self.entry.attachment
    }

    /// The whole file.
    pub(crate) fn into_body(self) -> Body {
        let file = &self.entry.file;
        Body::file(&file.contents, 0, file.len, Some(self.charge))
    }
}

impl Site {
    pub(crate) async fn respond<A: Default>(
        &self,
        request: &Request<()>,
        account: &Arc<Account>,
        cache: &Cache<A>,
    ) -> Response<Body> {
        let response = self.get(request, account, cache).await.unwrap_or_else(plain);
        self.complete(request, response)
    }

    /// The cached file for a `GET` that has no range and no condition.
    ///
    /// Every such request for one entry gets the status 200, and but for the date the same headers.
    /// So a caller may keep what it makes of [`headers_for`](Self::headers_for) in the attachment.
    ///
    /// `arrival` gives a moment by which the request had arrived.
    pub(crate) fn plain_hit<A: Default>(
        &self,
        request: &Request<()>,
        arrival: impl FnOnce() -> Moment,
        account: &Arc<Account>,
        cache: &Cache<A>,
    ) -> Option<Hit<A>> {
        let is_special =
            |name: &HeaderName| name == header::RANGE || name.as_str().starts_with("if-");
        if request.method() != Method::GET
            || request.headers().keys().any(is_special)
            || self.synthetic_size(request).is_some()
        {
            return None;
        }
        self.cached(request, self.codings(request), arrival, account, cache)
    }

    /// The headers of the response to `request`, which gave `hit`.
    pub(crate) fn headers_for<A>(&self, request: &Request<()>, hit: &Hit<A>) -> HeaderMap {
        let response = self.complete(request, self.send(request, &hit.entry.file, None));
        response.into_parts().0.headers
    }

    /// Adds the headers that every response has.
    fn complete(&self, request: &Request<()>, mut response: Response<Body>) -> Response<Body> {
        let headers = response.headers_mut();
        for name in self.headers.keys().filter(|&name| name != header::VARY) {
            headers.remove(name);
        }
        for (name, value) in &self.headers {
            headers.append(name, value.clone());
        }
        finish(request, response)
    }

    async fn get<A: Default>(
        &self,
        request: &Request<()>,
        account: &Arc<Account>,
        cache: &Cache<A>,
    ) -> Result<Response<Body>, StatusCode> {
        match request.method().as_str() {
            "GET" | "HEAD" => {}
            "POST" | "PUT" | "PATCH" | "DELETE" | "CONNECT" | "OPTIONS" | "TRACE" => {
                return Err(StatusCode::METHOD_NOT_ALLOWED);
            }
            _ => return Err(StatusCode::NOT_IMPLEMENTED),
        }
        if let Some(size) = self.synthetic_size(request) {
            let len = target::parse_size(size).ok_or(StatusCode::BAD_REQUEST)?;
            let media_type = const { HeaderValue::from_static(media_type::UNKNOWN) };
            return Ok(select(request, len, None, media_type, Body::synthetic));
        }
        let codings = self.codings(request);
        match self.cached(request, codings, Moment::now, account, cache) {
            Some(hit) => Ok(self.send(request, &hit.entry.file, Some(hit.charge))),
            // Finding a file takes a large future, which a stalled response should not keep.
            None => Box::pin(self.find(request, codings, account, cache)).await,
        }
    }

    fn synthetic_size<'a>(&self, request: &'a Request<()>) -> Option<&'a str> {
        request.uri().path().strip_prefix("/synthetic/").filter(|_| self.synthetic)
    }

    fn codings(&self, request: &Request<()>) -> Codings {
        if self.precompressed { Codings::accepted(request.headers()) } else { Codings::default() }
    }

    fn cached<A: Default>(
        &self,
        request: &Request<()>,
        codings: Codings,
        arrival: impl FnOnce() -> Moment,
        account: &Arc<Account>,
        cache: &Cache<A>,
    ) -> Option<Hit<A>> {
        let now = Instant::now();
        let folder = self.root_for(request).folder(now, Reach::Memory).ok()?;
        let key = Key { folder: folder.id, codings, path: request.uri().path() };
        let entry = cache.get(key, now)?;
        // The response may hold the contents for longer than the cache does, so it pays for them.
        let charge = account.take_spare(entry.file.len as usize)?;
        entry.evidence.held_after(arrival(), &folder.dir).then_some(Hit { entry, charge })
    }

    async fn find<A: Default>(
        &self,
        request: &Request<()>,
        codings: Codings,
        account: &Arc<Account>,
        cache: &Cache<A>,
    ) -> Result<Response<Body>, StatusCode> {
        let target = Target::parse(request.uri().path()).ok_or(StatusCode::BAD_REQUEST)?;
        if self.hide_dotfiles && target.is_hidden() {
            return Err(StatusCode::NOT_FOUND);
        }
        let headers = request.headers();
        let revalidates = headers.contains_key(header::IF_NONE_MATCH)
            || headers.contains_key(header::IF_MODIFIED_SINCE);
        let sends_body = request.method() == Method::GET;
        // A revalidation is likely to need none of the file, so its file is not read ahead.
        let charge =
            if sends_body && !revalidates { account.take_spare(SMALL_FILE_BYTES) } else { None };
        let lookup = Arc::new(Lookup {
            target,
            codings,
            listings: self.listings,
            sends_body,
            reads_at_once: charge.is_some(),
        });

        let root = self.root_for(request);
        let started = Instant::now();
        loop {
            match look_up(root, &lookup, account).await.map_err(status_of)? {
                Found::File { file, evidence } => {
                    if let Some((folder, evidence)) = evidence {
                        let key = Key { folder, codings, path: request.uri().path() };
                        cache.insert(key, &file, evidence, started);
                    }
                    return Ok(self.send(request, &file, charge));
                }
                Found::Unsettled(pause) if started.elapsed() < WRITER_TIMEOUT => {
                    tokio::time::sleep(pause).await;
                }
                Found::Unsettled(_) => return Err(StatusCode::SERVICE_UNAVAILABLE),
                Found::FolderWithoutSlash => {
                    let mut location = lookup.target.folder_url();
                    if let Some(query) = request.uri().query() {
                        location = format!("{location}?{query}");
                    }
                    return redirect(StatusCode::MOVED_PERMANENTLY, location);
                }
                Found::Folder(folder) => {
                    let hide_dotfiles = self.hide_dotfiles;
                    let read =
                        move |charge| Listing::read(&folder, &lookup.target, hide_dotfiles, charge);
                    let listing = disk::list(account, listing::MAX_MEMORY_BYTES, read)
                        .await
                        .map_err(status_of)?;
                    let media_type = HeaderValue::from_static("text/html; charset=utf-8");
                    return Ok(typed(Body::listing(listing), media_type));
                }
            }
        }
    }

    /// The response for `file`. `charge` is for the contents of a file that was read at once.
    fn send(
        &self,
        request: &Request<()>,
        file: &Representation,
        charge: Option<Charge>,
    ) -> Response<Body> {
        let body = |start, len| Body::file(&file.contents, start, len, charge);
        let mut response =
            select(request, file.len, Some(&file.validators), file.media_type.clone(), body);
        let is_success = response.status().is_success();
        let headers = response.headers_mut();
        if is_success && let Some(coding) = file.coding {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(coding));
        }
        if self.precompressed {
            headers.insert(header::VARY, HeaderValue::from_static("accept-encoding"));
        }
        response
    }
}

/// Looks on this thread if the kernel has everything cached, and otherwise on a disk thread.
async fn look_up(root: &Arc<Root>, lookup: &Arc<Lookup>, account: &Account) -> io::Result<Found> {
    match root.find(lookup, Reach::Memory) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            let root = root.clone();
            let lookup = lookup.clone();
            disk::run(account, move || root.find(&lookup, Reach::Disk)).await
        }
        found => found,
    }
}
