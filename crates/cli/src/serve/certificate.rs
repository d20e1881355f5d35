//! The server's certificate: the one given, or one made on the spot.

use std::{
    fs::Permissions,
    io::{self, Write},
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
};

use anyhow::Result;
use qxdp_h3::Identity;
use tempfile::NamedTempFile;

use super::Options;

/// The identity, and whether it is self-made. A self-made key never leaves memory.
pub(super) fn obtain(options: &Options) -> Result<(Identity, bool)> {
    if let Some(cert) = &options.cert {
        return Ok((Identity::load(cert, options.key.as_ref().unwrap_or(cert))?, false));
    }
    let addresses = match options.listen.ip() {
        any if any.is_unspecified() => qxdp_udp::probe::addresses(),
        one => vec![one.to_canonical()],
    };
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let names = ["localhost".into(), host]
        .into_iter()
        .filter(|name: &String| name.is_ascii() && !name.is_empty());
    Ok((
        Identity::self_signed(names.chain(addresses.iter().take(64).map(ToString::to_string)))?,
        true,
    ))
}

/// Says how to trust a self-made certificate. Its file lasts as long as the result.
pub(super) fn explain(identity: &Identity, address: SocketAddr) -> Option<NamedTempFile> {
    let save = || {
        let mut file = tempfile::Builder::new().prefix("qxdp-").suffix(".pem").tempfile()?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(identity.certificate_pem().as_bytes())?;
        io::Result::Ok(file)
    };
    let file = save().ok();
    let origin = match address.ip().is_unspecified() {
        true => format!("localhost:{}", address.port()),
        false => address.to_string(),
    };
    let (path, contents) = match &file {
        Some(file) => (file.path().display().to_string(), String::new()),
        None => {
            ("cert.pem".into(), format!("Save this as cert.pem:\n{}", identity.certificate_pem()))
        }
    };
    let hash = identity.public_key_hash();
    _ = write!(
        io::stderr(),
        "No --cert was given, so this run has a certificate of its own. To trust it:\n  \
         qxdp get --cacert {path} https://{origin}/\n  \
         chromium --user-data-dir=$(mktemp -d) --origin-to-force-quic-on={origin} \
         --ignore-certificate-errors-spki-list={hash} https://{origin}/\n\
         From another host, copy that file and use an address of this one.\n{contents}"
    );
    file
}
