//! Writes TLS secrets to `SSLKEYLOGFILE`. rustls's own writer would wait for a pipe's reader.

use std::{env, fs::File, io::Write, os::unix::fs::OpenOptionsExt};

use rustix::fs::OFlags;

#[derive(Debug)]
pub(super) struct KeyLog(Option<File>);

impl KeyLog {
    pub(super) fn open() -> Self {
        Self(env::var_os("SSLKEYLOGFILE").filter(|path| !path.is_empty()).and_then(|path| {
            let mut options = File::options();
            options.append(true).create(true).mode(0o600);
            let file = options.custom_flags(OFlags::NONBLOCK.bits() as i32).open(&path);
            file.inspect_err(|error| tracing::warn!("cannot open SSLKEYLOGFILE, {path:?}: {error}"))
                .ok()
        }))
    }
}

impl rustls::KeyLog for KeyLog {
    fn log(&self, label: &str, client_random: &[u8], secret: &[u8]) {
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        if let Some(mut file) = self.0.as_ref() {
            _ = file.write(format!("{label} {} {}\n", hex(client_random), hex(secret)).as_bytes());
        }
    }

    fn will_log(&self, _: &str) -> bool {
        self.0.is_some()
    }
}
