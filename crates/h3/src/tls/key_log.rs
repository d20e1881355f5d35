//! Writes TLS secrets to `SSLKEYLOGFILE`. rustls's own writer would wait for a pipe's reader.

use std::{env, fs::File, io::Write, os::unix::fs::OpenOptionsExt};

use data_encoding::HEXLOWER;
use rustix::fs::OFlags;

#[derive(Debug)]
pub(super) struct KeyLog(Option<File>);

impl KeyLog {
    pub(super) fn open() -> Self {
        let Some(path) = env::var_os("SSLKEYLOGFILE").filter(|path| !path.is_empty()) else {
            return Self(None);
        };
        let opened = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(OFlags::NONBLOCK.bits() as i32)
            .open(&path);
        if let Err(error) = &opened {
            tracing::warn!("cannot open SSLKEYLOGFILE, {path:?}: {error}");
        }
        Self(opened.ok())
    }
}

impl rustls::KeyLog for KeyLog {
    fn log(&self, label: &str, client_random: &[u8], secret: &[u8]) {
        if let Some(mut file) = self.0.as_ref() {
            let client_random = HEXLOWER.encode(client_random);
            let secret = HEXLOWER.encode(secret);
            // One write for the whole line keeps the lines of several workers apart.
            _ = file.write(format!("{label} {client_random} {secret}\n").as_bytes());
        }
    }

    fn will_log(&self, _: &str) -> bool {
        self.0.is_some()
    }
}
