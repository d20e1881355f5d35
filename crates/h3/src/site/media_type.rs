//! The media type of a file, by its extension.

use std::{ffi::OsStr, path::Path};

use http::HeaderValue;

pub(super) const UNKNOWN: &str = "application/octet-stream";
pub(super) const HTML: &str = "text/html; charset=utf-8";

pub(super) fn of(path: &Path) -> HeaderValue {
    let extension =
        path.extension().and_then(OsStr::to_str).unwrap_or_default().to_ascii_lowercase();
    // mime_guess lacks these files of mirrors, streams and web apps, or takes them for formats that
    // are long gone.
    let known = match extension.as_str() {
        "rpm" | "drpm" => Some("application/x-rpm"),
        "deb" | "udeb" | "ddeb" => Some("application/vnd.debian.binary-package"),
        "iso" => Some("application/x-iso9660-image"),
        "zst" => Some("application/zstd"),
        "tgz" | "crate" => Some("application/gzip"),
        "whl" => Some("application/zip"),
        "ts" => Some("video/mp2t"),
        "m3u8" => Some("application/vnd.apple.mpegurl"),
        "m4s" => Some("video/iso.segment"),
        "cmfv" | "m4v" | "ismv" => Some("video/mp4"),
        "cmfa" | "m4a" | "m4b" | "isma" => Some("audio/mp4"),
        "cmft" | "cmfm" => Some("application/mp4"),
        "m2ts" | "mts" => Some("video/mp2t"),
        "mjs" | "cjs" => Some("text/javascript"),
        "map" => Some("application/json"),
        "jsonl" | "ndjson" => Some("application/jsonl"),
        "yaml" | "yml" => Some("application/yaml"),
        "toml" => Some("application/toml"),
        "woff" => Some("font/woff"),
        "otf" => Some("font/otf"),
        "zsync" => Some("application/x-zsync"),
        "lz4" => Some("application/x-lz4"),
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
