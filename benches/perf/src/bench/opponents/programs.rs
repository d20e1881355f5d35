//! The programs that `cargo xtask` has unpacked or built, which run on libraries of their own.

use std::{env, ffi::OsString, fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::{site::Site, testbed::TARGET};

const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

/// The words that start one of the programs, whose `path` is such as `bin/curl`.
pub(in crate::bench) fn command_words(path: &str) -> Result<Vec<OsString>> {
    let root = root()?;
    Ok(vec![
        root.join(LIBRARIES).join("ld-linux-x86-64.so.2").into(),
        "--library-path".into(),
        root.join(LIBRARIES).into(),
        root.join("usr").join(path).into(),
    ])
}

pub(super) fn versions() -> Result<String> {
    Ok(fs::read_to_string(root()?.join("versions"))?)
}

/// Writes `nginx.conf` for one process, with each setting that saves it CPU time.
pub(in crate::bench) fn configure_nginx(site: &Site) -> Result<()> {
    let folder = site.folder().display();
    let temporary = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
        .map(|kind| format!("{kind}_temp_path \"{folder}/nginx\";"))
        .join("\n");
    let configuration = format!(
        r#"daemon off;
        master_process off;
        pid "{folder}/nginx.pid";
        error_log stderr error;
        events {{
            worker_connections 10000;
        }}
        http {{
            {temporary}
            access_log off;
            server_tokens off;
            keepalive_requests 1000000000;
            open_file_cache max=20000;
            output_buffers 2 64k;
            server {{
                listen {TARGET} quic reuseport rcvbuf=8m sndbuf=8m;
                root "{folder}/www";
                quic_gso on;
                http3_stream_buffer_size 256k;
                ssl_protocols TLSv1.3;
                ssl_buffer_size 64k;
                ssl_certificate "{folder}/cert.pem";
                ssl_certificate_key "{folder}/key.pem";
            }}
        }}"#
    );
    Ok(fs::write(site.folder().join("nginx.conf"), configuration)?)
}

fn root() -> Result<PathBuf> {
    let root = env::var_os("QXDP_OPPONENTS").map(PathBuf::from);
    root.context("QXDP_OPPONENTS is not set: run this through `cargo xtask bench`")
}
