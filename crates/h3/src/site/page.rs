//! A file that is sent in place of one that is missing.

use std::{io, os::unix::ffi::OsStrExt, path::Path, sync::Arc, time::Instant};

use http::{HeaderMap, Request, Uri};

use super::{reach::Reach, root::Root, target::encode};

/// A page is found in its folder as any file is, so it follows deploys and takes no memory of its
/// own.
#[derive(Clone, Debug)]
pub(super) struct Page {
    pub(super) root: Arc<Root>,
    uri: Uri,
}

impl Page {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        // No link leads out of a root, so a page that is such a link gets its target's folder.
        Self::open_in_its_folder(path).or_else(|_| Self::open_in_its_folder(&path.canonicalize()?))
    }

    /// A request for the page, with the method of `original`.
    pub(super) fn request(&self, original: &Request<()>, headers: HeaderMap) -> Request<()> {
        let mut request = Request::new(());
        *request.method_mut() = original.method().clone();
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = headers;
        request
    }

    fn open_in_its_folder(path: &Path) -> io::Result<Self> {
        let not_a_file = || io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file");
        let path = std::path::absolute(path)?;
        let (folder, name) = path.parent().zip(path.file_name()).ok_or_else(not_a_file)?;
        let root = Root::open(folder)?;
        let folder = root.folder(Instant::now(), Reach::Disk)?;
        let (_, metadata) = folder.open_entry(name.as_ref(), Reach::Disk)?;
        if !metadata.is_file() {
            return Err(not_a_file());
        }
        let uri = format!("/{}", encode(name.as_bytes())).parse().map_err(io::Error::other)?;
        Ok(Self { root: Arc::new(root), uri })
    }
}
