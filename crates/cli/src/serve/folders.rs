//! The flags that say what is served.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use qxdp_h3::Site;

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
    /// Add this to every response, such as 'Cache-Control: max-age=60'. Repeatable
    #[arg(long, value_name = "'K: V'", value_parser = units::header)]
    header: Vec<(http::HeaderName, String)>,
    /// List folders that have no index.html
    #[arg(long)]
    listings: bool,
    /// Send FILE.br, FILE.zst or FILE.gz for FILE, to clients that accept it
    #[arg(long)]
    precompressed: bool,
    /// Neither serve nor list names that start with a dot, but for /.well-known
    #[arg(long)]
    hide_dotfiles: bool,
    /// Serve /synthetic/SIZE (such as 64, 1K or 2G) from memory
    #[arg(long)]
    synthetic: bool,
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
        Ok(site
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
}

fn host(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, folder) = text
        .split_once('=')
        .filter(|(_, folder)| !folder.is_empty())
        .ok_or("write it like www.example.com=/srv/www")?;
    Ok((name.into(), folder.into()))
}
