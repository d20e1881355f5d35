//! The flags that say what is served.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use qxdp_h3::{Etag, Site};

use crate::{failure::BadFlags, units};

/// Names whose contents are seldom meant to be public.
const SECRETS: [&str; 2] = [".git", ".env"];

#[derive(Args)]
#[command(next_help_heading = "Files")]
pub(super) struct SiteFlags {
    /// The folder to serve. If it is a link, a new target is served within a second
    #[arg(value_name = "DIR", help_heading = None)]
    folder: PathBuf,
    /// Serve another folder for this host name, such as www.example.com=/srv/www. Repeatable
    #[arg(long, value_name = "NAME=DIR", value_parser = host)]
    host: Vec<(String, PathBuf)>,
    /// Add this to every response, such as 'Cache-Control: max-age=60'. Errors get no lifetime.
    /// Repeatable
    #[arg(long, value_name = "'K: V'", value_parser = units::header)]
    header: Vec<(http::HeaderName, String)>,
    /// Let pages from this origin, such as https://example.com or '*', read the files. Repeatable
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    cors: Vec<String>,
    /// What each ETag is made of
    #[arg(long, value_enum, value_name = "SOURCE", default_value = "inode")]
    etag: EtagSource,
    /// Send this with a 200 for a path that names no file, as a single-page app needs
    #[arg(long, value_name = "FILE")]
    fallback_page: Option<PathBuf>,
    /// Send this as the body of each 404
    #[arg(long, value_name = "FILE")]
    not_found_page: Option<PathBuf>,
    /// List folders that have no index.html
    #[arg(long)]
    listings: bool,
    /// Send FILE.br, FILE.zst or FILE.gz for FILE, if it holds the same and the client accepts it
    #[arg(long)]
    pub(super) precompressed: bool,
    /// Neither serve nor list names that start with a dot, but for /.well-known
    #[arg(long)]
    hide_dotfiles: bool,
    /// Serve /synthetic/SIZE (such as 64, 1K or 2G) from memory
    #[arg(long)]
    synthetic: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum EtagSource {
    /// The inode, the size and the change time, which no tool can put back
    Inode,
    /// The size and the date, which are the same on replicas that were copied with their dates
    Date,
}

impl SiteFlags {
    pub(super) fn open(&self) -> Result<Site> {
        let unreadable = |folder: &Path| {
            format!("cannot serve {folder:?}: name a folder that this user may read")
        };
        let mut site = Site::open(&self.folder).with_context(|| unreadable(&self.folder))?;
        for (name, folder) in &self.host {
            site = site.host(name, folder).map_err(|error| match error.raw_os_error() {
                Some(_) => anyhow::Error::new(error).context(unreadable(folder)),
                None => BadFlags(format!("--host: {error}")).into(),
            })?;
        }
        for (name, value) in &self.header {
            site = site
                .header(name.as_str(), value)
                .map_err(|error| BadFlags(format!("--header: {error}")))?;
        }
        for origin in &self.cors {
            site =
                site.cors(origin.trim()).map_err(|error| BadFlags(format!("--cors: {error}")))?;
        }
        let unusable = |page: &Path, flag| format!("cannot use {page:?} for {flag}");
        if let Some(page) = &self.fallback_page {
            site = site
                .fallback_page(self.locate(page))
                .with_context(|| unusable(page, "--fallback-page"))?;
        }
        if let Some(page) = &self.not_found_page {
            site = site
                .not_found_page(self.locate(page))
                .with_context(|| unusable(page, "--not-found-page"))?;
        }
        let etag = match self.etag {
            EtagSource::Inode => Etag::Inode,
            EtagSource::Date => Etag::Date,
        };
        Ok(site
            .etag(etag)
            .listings(self.listings)
            .precompressed(self.precompressed)
            .hide_dotfiles(self.hide_dotfiles)
            .synthetic(self.synthetic))
    }

    pub(super) fn warn_of_secrets(&self) {
        if self.hide_dotfiles {
            return;
        }
        let folders = [&self.folder].into_iter().chain(self.host.iter().map(|(_, folder)| folder));
        let paths = folders.flat_map(|folder| SECRETS.map(|name| folder.join(name)));
        for path in paths.filter(|path| path.exists()) {
            tracing::warn!("anyone can download {path:?}: add --hide-dotfiles, or move it");
        }
    }

    /// A page's path as it was given, or else in the folder, as other servers' flags take it.
    fn locate(&self, page: &Path) -> PathBuf {
        let inside = self.folder.join(page.strip_prefix("/").unwrap_or(page));
        if !page.exists() && inside.exists() { inside } else { page.into() }
    }
}

fn host(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, folder) = text
        .split_once('=')
        .filter(|(_, folder)| !folder.is_empty())
        .ok_or("write it like www.example.com=/srv/www")?;
    Ok((name.into(), folder.into()))
}
