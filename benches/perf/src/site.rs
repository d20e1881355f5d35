//! The folder that file servers run in: a certificate, its key, and the files under `www`.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use tempfile::TempDir;

use crate::testbed::TARGET;

const AGE: Duration = Duration::from_secs(24 * 60 * 60);
/// A file's change time cannot be set, so the files get this long before a server may cache them.
const SETTLING_TIME: Duration = Duration::from_secs(3);
/// For this long after a file's change, `qxdp serve` also keeps a checksum of what it sends.
const FRESH_TIME: Duration = Duration::from_secs(120);

pub(crate) struct Site {
    folder: TempDir,
    written: Instant,
}

impl Site {
    /// `fill` writes the files. They then look like deployed ones: old, and with no dirty pages.
    pub(crate) fn new(fill: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<Self> {
        let mut site = Self { folder: tempfile::tempdir()?, written: Instant::now() };
        let made = rcgen::generate_simple_self_signed([TARGET.ip().to_string()])?;
        fs::write(site.folder().join("cert.pem"), made.cert.pem())?;
        fs::write(site.folder().join("key.pem"), made.signing_key.serialize_pem())?;
        fs::create_dir(site.www())?;
        fs::set_permissions(site.www(), fs::Permissions::from_mode(0o755))?;
        fill(&site.www())?;

        let modified = SystemTime::now() - AGE;
        for entry in fs::read_dir(site.www())? {
            File::open(entry?.path())?.set_modified(modified)?;
        }
        let www = File::open(site.www())?;
        www.set_modified(modified)?;
        rustix::fs::syncfs(&www)?;
        site.written = Instant::now();
        thread::sleep(SETTLING_TIME);
        Ok(site)
    }

    pub(crate) fn wait_until_no_longer_fresh(&self) {
        if let Some(left) = FRESH_TIME.checked_sub(self.written.elapsed()) {
            eprintln!("waiting {left:.0?} for the files to be as old as deployed ones");
            thread::sleep(left);
        }
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn www(&self) -> PathBuf {
        self.folder().join("www")
    }
}
