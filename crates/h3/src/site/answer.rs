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
    file::{Representation, SMALL_FILE},
    folder::{Found, Lookup},
    listing::{self, Listing},
    media_type,
    reach::Reach,
    response::{finish, plain, redirect, select, status_of, typed},
    target::{self, Target},
};
use crate::budget::{Account, Charge};

/// How long a request waits for a file that is being written.
const WRITER_PATIENCE: Duration = Duration::from_secs(1);

impl Site {
    pub(crate) async fn respond(
        &self,
        request: &Request<()>,
        account: &Arc<Account>,
        cache: &Cache,
    ) -> Response<Body> {
        self.complete(request, self.get(request, account, cache).await.unwrap_or_else(plain))
    }

    /// Answers a plain `GET` for a cached file, without making its headers again.
    ///
    /// Returns the status 200's headers as `encode` made them for an earlier request, but for the
    /// date, and the body.
    pub(crate) fn respond_again(
        &self,
        request: &Request<()>,
        account: &Arc<Account>,
        cache: &Cache,
        encode: fn(StatusCode, &HeaderMap) -> Vec<u8>,
    ) -> Option<(Vec<u8>, Body)> {
        let is_special =
            |name: &HeaderName| name == header::RANGE || name.as_str().starts_with("if-");
        if request.method() != Method::GET
            || request.headers().keys().any(is_special)
            || self.synthetic_size(request).is_some()
        {
            return None;
        }
        let (entry, room) = self.cached(request, self.codings(request), account, cache)?;
        let head = entry.head.get_or_init(|| {
            let mut response = self.complete(request, self.send(request, &entry.file, None));
            response.headers_mut().remove(header::DATE);
            encode(response.status(), response.headers()).into()
        });
        // With room for the date and the start of the body.
        let mut copy = Vec::with_capacity(head.len() + 48);
        copy.extend_from_slice(head);
        Some((copy, Body::file(&entry.file.contents, 0, entry.file.len, Some(room))))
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
        if let Some(size) = self.synthetic_size(request) {
            let len = target::parse_size(size).ok_or(StatusCode::BAD_REQUEST)?;
            let media_type = const { HeaderValue::from_static(media_type::UNKNOWN) };
            return Ok(select(request, len, None, media_type, Body::synthetic));
        }
        let codings = self.codings(request);
        match self.cached(request, codings, account, cache) {
            Some((entry, room)) => Ok(self.send(request, &entry.file, Some(room))),
            // Finding a file takes a large future, which a response that is stalled need not keep.
            None => Box::pin(self.find(request, codings, account, cache)).await,
        }
    }

    fn synthetic_size<'a>(&self, request: &'a Request<()>) -> Option<&'a str> {
        request.uri().path().strip_prefix("/synthetic/").filter(|_| self.synthetic)
    }

    fn codings(&self, request: &Request<()>) -> Codings {
        match self.precompressed {
            true => Codings::accepted(request.headers()),
            false => Codings::default(),
        }
    }

    /// An entry that is still true, and the charge for its contents.
    fn cached(
        &self,
        request: &Request<()>,
        codings: Codings,
        account: &Arc<Account>,
        cache: &Cache,
    ) -> Option<(Arc<Entry>, Charge)> {
        let now = Instant::now();
        let folder = self.root_for(request).folder(now, Reach::Memory).ok()?;
        let entry =
            cache.get(Key { folder: folder.id, codings, path: request.uri().path() }, now)?;
        // The response may hold the contents for longer than the cache does.
        let room = account.try_buffer(entry.file.len as usize)?;
        entry.evidence.holds(&folder.dir).then_some((entry, room))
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
}
