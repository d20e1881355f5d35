//! The media type of a file, by its extension.

use std::{ffi::OsStr, path::Path};

use http::HeaderValue;

pub(super) const UNKNOWN: &str = "application/octet-stream";

pub(super) fn of(path: &Path) -> HeaderValue {
    let extension =
        path.extension().and_then(OsStr::to_str).unwrap_or_default().to_ascii_lowercase();
    // mime_guess lacks these files of a mirror, or takes them for formats that are long gone.
    let known = match extension.as_str() {
        "rpm" | "drpm" => Some("application/x-rpm"),
        "deb" | "udeb" | "ddeb" => Some("application/vnd.debian.binary-package"),
        "iso" => Some("application/x-iso9660-image"),
        "zst" => Some("application/zstd"),
        "tgz" | "crate" => Some("application/gzip"),
        "whl" => Some("application/zip"),
        "ts" => Some("video/mp2t"),
        "m3u8" => Some("application/vnd.apple.mpegurl"),
        "pem" => Some("application/x-pem-file"),
        "pub" | "dsc" | "changes" | "repo" | "md5" | "sha1" | "sha256" | "sha512" => {
            Some("text/plain")
        }
        "key" | "pkg" | "box" | "img" | "raw" | "db" | "mod" | "src" => Some(UNKNOWN),
        _ => mime_guess::from_ext(&extension).first_raw(),
    };
    match known {
        Some(text) if text.starts_with("text/") => {
            format!("{text}; charset=utf-8").try_into().unwrap_or(HeaderValue::from_static(text))
        }
        other => HeaderValue::from_static(other.unwrap_or(UNKNOWN)),
    }
}
