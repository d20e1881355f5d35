//! Turns requests into responses, for any version of HTTP.

mod body;
mod conditions;
mod listing;
mod target;

use std::{
    ffi::OsStr,
    fs::{File, Metadata},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use rustix::{fs::OFlags, io::Errno};

pub(crate) use body::Body;
use conditions::{Selection, Validators};
use target::Target;

const INDEX: &str = "index.html";

/// The files under one folder.
///
/// No request reaches outside it, by `..` or by a symbolic link. Only regular files are served.
#[derive(Clone, Debug)]
#[must_use]
pub struct Site {
    root: Arc<Dir>,
    path: Arc<Path>,
    listings: bool,
    synthetic: bool,
}

impl Site {
    /// Opens the folder to serve.
    pub fn open(folder: impl AsRef<Path>) -> io::Result<Self> {
        let path = folder.as_ref().canonicalize()?;
        let root = Dir::open_ambient_dir(&path, cap_std::ambient_authority())?;
        // Opening a folder as a path succeeds even if it may not be entered.
        root.metadata(".")?;
        Ok(Self { root: Arc::new(root), path: path.into(), listings: false, synthetic: false })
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

    pub(crate) async fn respond(&self, request: &Request<()>) -> Response<Body> {
        let mut response = self.get(request).await.unwrap_or_else(plain);
        let (status, len) = (response.status(), response.body().len());
        let headers = response.headers_mut();
        if status == StatusCode::METHOD_NOT_ALLOWED {
            headers.insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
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

    async fn get(&self, request: &Request<()>) -> Result<Response<Body>, StatusCode> {
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return Err(StatusCode::METHOD_NOT_ALLOWED);
        }
        if let Some(size) =
            request.uri().path().strip_prefix("/synthetic/").filter(|_| self.synthetic)
        {
            let len = target::parse_size(size).ok_or(StatusCode::BAD_REQUEST)?;
            return select(request, len, None, "application/octet-stream", Body::synthetic);
        }
        let target = Target::parse(request.uri().path()).ok_or(StatusCode::BAD_REQUEST)?;
        let site = self.clone();
        // A slow disk must hold up only this request.
        let found = tokio::task::spawn_blocking(move || site.find(&target)).await;
        match found.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?.map_err(status_of)? {
            Found::File(file, metadata, content_type) => {
                let validators = Validators::of(&metadata);
                let body = |start, len| Body::file(file, &metadata, start, len);
                select(request, metadata.len(), Some(&validators), &content_type, body)
            }
            Found::Folder(mut location) => {
                location.extend(request.uri().query().map(|query| format!("?{query}")));
                let mut response = plain(StatusCode::MOVED_PERMANENTLY);
                let location = location.try_into().map_err(|_| StatusCode::BAD_REQUEST)?;
                response.headers_mut().insert(header::LOCATION, location);
                Ok(response)
            }
            Found::Listing(page) => Ok(typed(Body::bytes(page), "text/html; charset=utf-8")),
        }
    }

    fn find(&self, target: &Target) -> io::Result<Found> {
        let mut path = target.path();
        let (mut file, mut metadata) = self.open_entry(&path)?;
        if metadata.is_dir() && !target.ends_with_slash {
            return Ok(Found::Folder(target.folder_url()));
        }
        if metadata.is_dir() {
            match self.open_entry(&path.join(INDEX)) {
                Ok(index) if index.1.is_file() => (file, metadata) = index,
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ if self.listings => {
                    return listing::page(&Dir::from_std_file(file), target).map(Found::Listing);
                }
                _ => return Err(io::ErrorKind::NotFound.into()),
            }
            path.push(INDEX);
        } else if target.ends_with_slash || !metadata.is_file() {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Found::File(file, metadata, content_type(&path)))
    }

    fn open_entry(&self, path: &Path) -> io::Result<(File, Metadata)> {
        // Without these flags, opening a pipe would wait for a writer.
        let mut options = OpenOptions::new();
        options.read(true).custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32);
        let file = match self.root.open_with(path, &options) {
            // cap-std refuses every absolute link, even one that stays inside. The second open is
            // confined too, so a link that changes in between still cannot lead out.
            Err(error)
                if error.kind() == io::ErrorKind::PermissionDenied
                    && error.raw_os_error().is_none() =>
            {
                self.root.open_with(self.resolve(path).ok_or(io::ErrorKind::NotFound)?, &options)
            }
            file => file,
        }?
        .into_std();
        let metadata = file.metadata()?;
        Ok((file, metadata))
    }

    fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let resolved = self.path.join(path).canonicalize().ok()?;
        Some(Path::new(".").join(resolved.strip_prefix(&self.path).ok()?))
    }
}

enum Found {
    File(File, Metadata, String),
    /// A folder that was asked for without its slash, and its proper URL.
    Folder(String),
    Listing(String),
}

/// Applies a request's conditions and range to `len` bytes, of which `body` makes any part.
fn select(
    request: &Request<()>,
    len: u64,
    validators: Option<&Validators>,
    content_type: &str,
    body: impl FnOnce(u64, u64) -> Body,
) -> Result<Response<Body>, StatusCode> {
    let with = |mut response: Response<Body>, status, range: Option<String>| {
        *response.status_mut() = status;
        set(response.headers_mut(), header::CONTENT_RANGE, range.as_deref());
        response
    };
    let mut response = match conditions::select(request, len, validators) {
        Selection::Whole => typed(body(0, len), content_type),
        Selection::Part { start, last } => {
            let range = format!("bytes {start}-{last}/{len}");
            with(
                typed(body(start, last - start + 1), content_type),
                StatusCode::PARTIAL_CONTENT,
                Some(range),
            )
        }
        Selection::NotModified => {
            with(Response::new(Body::empty()), StatusCode::NOT_MODIFIED, None)
        }
        Selection::PreconditionFailed => return Err(StatusCode::PRECONDITION_FAILED),
        Selection::Unsatisfiable => {
            let status = StatusCode::RANGE_NOT_SATISFIABLE;
            return Ok(with(plain(status), status, Some(format!("bytes */{len}"))));
        }
    };
    if let Some(validators) = validators {
        validators.write(response.headers_mut());
        response.headers_mut().insert(header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    }
    Ok(response)
}

fn typed(body: Body, content_type: &str) -> Response<Body> {
    let mut response = Response::new(body);
    set(response.headers_mut(), header::CONTENT_TYPE, Some(content_type));
    response
}

fn plain(status: StatusCode) -> Response<Body> {
    let mut response = typed(Body::bytes(format!("{status}\n")), "text/plain; charset=utf-8");
    *response.status_mut() = status;
    response
}

fn set(headers: &mut HeaderMap, name: header::HeaderName, value: Option<&str>) {
    if let Some(Ok(value)) = value.map(HeaderValue::from_str) {
        headers.insert(name, value);
    }
}

fn content_type(path: &Path) -> String {
    let extension = path.extension().and_then(OsStr::to_str).unwrap_or_default();
    match mime_guess::from_ext(extension).first_raw() {
        Some(text) if text.starts_with("text/") => format!("{text}; charset=utf-8"),
        other => other.unwrap_or("application/octet-stream").into(),
    }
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
