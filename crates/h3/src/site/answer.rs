//! Answering a request: from the cache, from the kernel's caches, or from the disk.

use std::{sync::Arc, time::Instant};

use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, header};

use super::{
    Site,
    body::Body,
    cache::{Cache, Entry, Key},
    caching,
    coding::Codings,
    conditions::has_several_ranges,
    evidence::Moment,
    file::{Representation, SMALL_FILE_BYTES},
    folder::{Found, Lookup},
    listing::{self, Listing},
    media_type,
    reach::Reach,
    response::{finish, plain, redirect, select, status_of, typed},
    root::Root,
    search::search,
    target::{self, Target},
};
use crate::budget::{Account, Charge, disk};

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
        match self.get(request, account, cache).await {
            Err(StatusCode::NOT_FOUND) if self.has_pages() => {
                Box::pin(self.respond_for_missing(request, account, cache)).await
            }
            outcome => self.complete(request, outcome.unwrap_or_else(plain)),
        }
    }

    /// The response to a request that the server turns away with `status`.
    pub(crate) fn refuse(&self, request: &Request<()>, status: StatusCode) -> Response<Body> {
        self.complete(request, plain(status))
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
            || self.cors.depends_on(request)
        {
            return None;
        }
        self.cached(self.root_for(request), request, arrival, account, cache)
    }

    /// The headers of the response to `request`, which gave `hit`.
    pub(crate) fn headers_for<A>(&self, request: &Request<()>, hit: &Hit<A>) -> HeaderMap {
        let response = self.complete(request, self.send(request, &hit.entry.file, None));
        response.into_parts().0.headers
    }

    /// Adds the headers that every response has.
    pub(super) fn complete(
        &self,
        request: &Request<()>,
        mut response: Response<Body>,
    ) -> Response<Body> {
        let status = response.status();
        let headers = response.headers_mut();
        self.cors.write(request, headers);
        // The type of a multipart body holds its boundary, so nothing may replace it.
        let is_multipart =
            status == StatusCode::PARTIAL_CONTENT && !headers.contains_key(header::CONTENT_RANGE);
        let applies = |name: &HeaderName| !(is_multipart && name == header::CONTENT_TYPE);
        for name in self.headers.keys().filter(|&name| name != header::VARY && applies(name)) {
            headers.remove(name);
        }
        for (name, value) in self.headers.iter().filter(|(name, _)| applies(name)) {
            headers.append(name, value.clone());
        }
        if !caching::may_be_kept(status) {
            caching::remove_lifetime(headers);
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
            "OPTIONS" => {
                let preflight = self.cors.preflight(request, &self.headers);
                return preflight.ok_or(StatusCode::METHOD_NOT_ALLOWED);
            }
            "POST" | "PUT" | "PATCH" | "DELETE" | "CONNECT" | "TRACE" => {
                return Err(StatusCode::METHOD_NOT_ALLOWED);
            }
            _ => return Err(StatusCode::NOT_IMPLEMENTED),
        }
        if let Some(size) = self.synthetic_size(request) {
            let len = target::parse_size(size).ok_or(StatusCode::BAD_REQUEST)?;
            let media_type = const { HeaderValue::from_static(media_type::UNKNOWN) };
            return Ok(select(request, len, None, media_type, Body::synthetic));
        }
        self.fetch(self.root_for(request), request, self.hide_dotfiles, account, cache).await
    }

    /// The response for what the request's path names beneath `root`.
    pub(super) async fn fetch<A: Default>(
        &self,
        root: &Arc<Root>,
        request: &Request<()>,
        hides_dotfiles: bool,
        account: &Arc<Account>,
        cache: &Cache<A>,
    ) -> Result<Response<Body>, StatusCode> {
        if !has_several_ranges(request.headers())
            && let Some(hit) = self.cached(root, request, Moment::now, account, cache)
        {
            return Ok(self.send(request, &hit.entry.file, Some(hit.charge)));
        }
        // Finding a file takes a large future, which a stalled response should not keep.
        Box::pin(self.find(root, request, hides_dotfiles, account, cache)).await
    }

    fn synthetic_size<'a>(&self, request: &'a Request<()>) -> Option<&'a str> {
        request.uri().path().strip_prefix("/synthetic/").filter(|_| self.synthetic)
    }

    fn codings(&self, request: &Request<()>) -> Codings {
        let headers = request.headers();
        // A client would take a coding to be that of the whole multipart body.
        if self.precompressed && !has_several_ranges(headers) {
            Codings::accepted(headers)
        } else {
            Codings::default()
        }
    }

    fn cached<A: Default>(
        &self,
        root: &Root,
        request: &Request<()>,
        arrival: impl FnOnce() -> Moment,
        account: &Arc<Account>,
        cache: &Cache<A>,
    ) -> Option<Hit<A>> {
        let now = Instant::now();
        let folder = root.folder(now, Reach::Memory).ok()?;
        let key =
            Key { folder: folder.id, codings: self.codings(request), path: request.uri().path() };
        let entry = cache.get(key, now)?;
        // The response may hold the contents for longer than the cache does, so it pays for them.
        let charge = account.take_spare(entry.file.len as usize)?;
        entry.evidence.held_after(arrival(), &folder, now).then_some(Hit { entry, charge })
    }

    async fn find<A: Default>(
        &self,
        root: &Arc<Root>,
        request: &Request<()>,
        hides_dotfiles: bool,
        account: &Arc<Account>,
        cache: &Cache<A>,
    ) -> Result<Response<Body>, StatusCode> {
        let target = Target::parse(request.uri().path()).ok_or(StatusCode::BAD_REQUEST)?;
        if hides_dotfiles && target.is_hidden() {
            return Err(StatusCode::NOT_FOUND);
        }
        let headers = request.headers();
        let revalidates = headers.contains_key(header::IF_NONE_MATCH)
            || headers.contains_key(header::IF_MODIFIED_SINCE);
        let sends_body = request.method() == Method::GET;
        // A revalidation is likely to need none of the file, and parts are read from an open one.
        let reads_ahead = sends_body && !revalidates && !has_several_ranges(headers);
        let charge = if reads_ahead { account.take_spare(SMALL_FILE_BYTES) } else { None };
        let continues_a_copy = headers.contains_key(header::RANGE)
            && [header::IF_RANGE, header::IF_MATCH, header::IF_UNMODIFIED_SINCE]
                .iter()
                .any(|name| headers.contains_key(name));
        let mut lookup = Arc::new(Lookup {
            target,
            codings: self.codings(request),
            listings: self.listings,
            sends_body,
            reads_at_once: charge.is_some(),
            continues_a_copy,
            takes_growing_log: false,
            etag: self.etag,
        });

        let started = Instant::now();
        match search(root, &mut lookup, account).await.map_err(status_of)? {
            Found::File { file, evidence } => {
                if let Some((folder, evidence)) = evidence {
                    let key = Key { folder, codings: lookup.codings, path: request.uri().path() };
                    cache.insert(key, &file, evidence, started);
                }
                Ok(self.send(request, &file, charge))
            }
            Found::Unsettled(..) | Found::UncomparedSibling => Err(StatusCode::SERVICE_UNAVAILABLE),
            Found::FolderWithoutSlash => {
                let mut location = lookup.target.folder_url();
                if let Some(query) = request.uri().query() {
                    location = format!("{location}?{query}");
                }
                redirect(StatusCode::MOVED_PERMANENTLY, location)
            }
            Found::Folder(folder) => {
                drop(charge);
                let read =
                    move |charge| Listing::read(&folder, &lookup.target, hides_dotfiles, charge);
                let listing = disk::list(account, listing::MAX_MEMORY_BYTES, read)
                    .await
                    .map_err(status_of)?;
                Ok(typed(Body::listing(listing), HeaderValue::from_static(media_type::HTML)))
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
