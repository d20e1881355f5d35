//! The server's certificates: those given, which are followed as they are renewed, or one made
//! on the spot.

use std::{
    fs::Permissions,
    io::{self, Write},
    net::SocketAddr,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Result, ensure};
use qxdp_h3::{Identities, Identity};
use tempfile::NamedTempFile;

use super::{Options, input_file::can_be_read_again};
use crate::{failure::BadFlags, log};

pub(super) struct Certificates {
    identities: Identities,
    /// Empty if the certificate is self-signed.
    pairs: Vec<Pair>,
}

struct Pair {
    /// The files of the chain and of the key.
    files: [PathBuf; 2],
    /// The files as they were when they were last read, whether or not that succeeded.
    read: Version,
    /// The files as they were at the latest look.
    seen: Version,
}

/// For each file that a pair's links lead to: its inode, size and change time.
type Version = [Option<(u64, u64, i64, i64)>; 2];

impl Certificates {
    pub(super) fn obtain(options: &Options) -> Result<Self> {
        ensure!(
            options.key.is_empty() || options.key.len() == options.cert.len(),
            BadFlags("give each --cert its --key, in the same order, or put every key in its --cert file".into())
        );
        let keys = if options.key.is_empty() { &options.cert } else { &options.key };
        let pair = |(cert, key): (&PathBuf, &PathBuf)| {
            let files = [cert.clone(), key.clone()];
            Pair { read: version(&files), seen: version(&files), files }
        };
        let pairs: Vec<_> = options.cert.iter().zip(keys).map(pair).collect();
        let identities = Identities::new(match pairs.first() {
            Some(first) => first.load()?,
            None => make_self_signed(&options.listen)?,
        });
        for (index, pair) in pairs.iter().enumerate().skip(1) {
            identities.set(index, pair.load()?);
        }
        Ok(Self { identities, pairs })
    }

    pub(super) fn identities(&self) -> &Identities {
        &self.identities
    }

    /// The identity, if it is self-signed. Its key never leaves memory.
    pub(super) fn self_signed(&self) -> Option<Identity> {
        self.identities.all().pop().filter(|_| self.pairs.is_empty())
    }

    /// A name for each identity.
    pub(super) fn labels(&self) -> Vec<String> {
        if self.pairs.is_empty() {
            return vec!["self-signed".into()];
        }
        self.pairs.iter().map(|pair| pair.files[0].to_string_lossy().into()).collect()
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &Path> {
        self.pairs.iter().flat_map(|pair| &pair.files).map(PathBuf::as_path)
    }

    /// Loads each pair that has changed, or with `force` every pair, and returns the failures.
    pub(super) fn refresh(&mut self, force: bool) -> Vec<anyhow::Error> {
        let mut failures = Vec::new();
        for (index, pair) in self.pairs.iter_mut().enumerate() {
            let current = version(&pair.files);
            // A renewal replaces two files, so wait until neither has changed for a whole period.
            let settled = std::mem::replace(&mut pair.seen, current) == current;
            let changed = current != pair.read;
            let is_due = force || (changed && settled);
            if !is_due || !pair.files.iter().all(|file| can_be_read_again(file)) {
                continue;
            }
            pair.read = current;
            match pair.load() {
                Ok(identity) => {
                    let left = identity
                        .expiry()
                        .and_then(|expiry| expiry.duration_since(SystemTime::now()).ok());
                    self.identities.set(index, identity);
                    if changed {
                        let days = left.unwrap_or_default().as_secs() / 86_400;
                        tracing::info!(
                            "loaded the certificate in {:?}, which has {days} days left",
                            pair.files[0]
                        );
                    }
                }
                Err(error) => failures.push(error.context("keeping the old certificate")),
            }
        }
        failures
    }
}

impl Pair {
    fn load(&self) -> Result<Identity> {
        Ok(Identity::load(&self.files[0], &self.files[1])?)
    }
}

fn version(files: &[PathBuf; 2]) -> Version {
    files.each_ref().map(|file| {
        file.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    })
}

fn make_self_signed(listen: &[SocketAddr]) -> Result<Identity> {
    let addresses = listen.iter().flat_map(|address| match address.ip() {
        any if any.is_unspecified() => qxdp_udp::internal::probe::addresses(),
        one => vec![one.to_canonical()],
    });
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let names = ["localhost".into(), host]
        .into_iter()
        .filter(|name: &String| name.is_ascii() && !name.is_empty());
    Ok(Identity::self_signed(names.chain(addresses.take(64).map(|ip| ip.to_string())))?)
}

/// Says how to trust a self-signed certificate. Its file lasts as long as the result.
pub(super) fn explain(identity: &Identity, address: SocketAddr) -> Option<NamedTempFile> {
    let save = || {
        let mut file = tempfile::Builder::new().prefix("qxdp-").suffix(".pem").tempfile()?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(identity.certificate_pem().as_bytes())?;
        io::Result::Ok(file)
    };
    let file = save().ok();
    let origin = if address.ip().is_unspecified() {
        format!("localhost:{}", address.port())
    } else {
        address.to_string()
    };
    let (path, contents) = match &file {
        Some(file) => (file.path().display().to_string(), String::new()),
        None => {
            ("cert.pem".into(), format!("Save this as cert.pem:\n{}", identity.certificate_pem()))
        }
    };
    let hash = identity.public_key_hash();
    log::print(&format!(
        "No --cert was given, so this run has a certificate of its own. To trust it:\n  \
         qxdp get --cacert {path} https://{origin}/\n  \
         chromium --user-data-dir=$(mktemp -d) --origin-to-force-quic-on={origin} \
         --ignore-certificate-errors-spki-list={hash} https://{origin}/\n\
         From another host, copy that file and use an address of this one.\n{contents}"
    ));
    file
}
