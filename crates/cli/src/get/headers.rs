//! The headers of a request: ours, and those of `-H`.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri, header, uri::Authority};
use url::Url;

use crate::{failure::BadFlags, units};

const AGENT: &str = concat!("qxdp/", env!("CARGO_PKG_VERSION"));
const MAX_FILE_BYTES: u64 = 64 << 10;
/// The headers that HTTP/3 forbids, and the one that promises a body.
const FORBIDDEN: [&str; 6] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

/// The value of one `-H`.
#[derive(Clone)]
pub(super) enum HeaderFlag {
    Field(HeaderName, String),
    /// This is read only once `--max-time` runs, since it may be a pipe that never opens.
    File(PathBuf),
}

impl HeaderFlag {
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        match text.strip_prefix('@') {
            Some(path) => Ok(Self::File(path.into())),
            None => units::header(text).map(|(name, value)| Self::Field(name, value)),
        }
    }
}

pub(super) struct Headers {
    fields: HeaderMap,
    /// The value of a `Host` header, which HTTP/3 sends as the URL's authority.
    authority: Option<Authority>,
}

impl Default for Headers {
    fn default() -> Self {
        Self {
            fields: HeaderMap::from_iter([(header::USER_AGENT, HeaderValue::from_static(AGENT))]),
            authority: None,
        }
    }
}

impl Headers {
    pub(super) fn new(flags: &[HeaderFlag]) -> Result<Self> {
        let mut chosen = Vec::new();
        for flag in flags {
            match flag {
                HeaderFlag::Field(name, value) => chosen.push((name.clone(), value.clone())),
                HeaderFlag::File(path) => chosen
                    .extend(read_file(path).context(BadFlags("cannot use the file of -H".into()))?),
            }
        }
        let mut this = Self::default();
        // A header of the user's takes the place of ours, and an empty one only removes ours.
        for (name, _) in &chosen {
            this.fields.remove(name);
        }
        for (name, value) in chosen.iter().filter(|(_, value)| !value.is_empty()) {
            if FORBIDDEN.contains(&name.as_str()) || name == header::TE && value != "trailers" {
                bail!(BadFlags(format!(
                    "an HTTP/3 download cannot have the header {name}: leave it out"
                )));
            } else if name == header::HOST {
                let authority = value.parse().map_err(|_| {
                    BadFlags(format!("{value:?} is not a host: write it like example.com:8443"))
                })?;
                this.authority = Some(authority);
            } else {
                this.fields.try_append(name, HeaderValue::from_bytes(value.as_bytes())?)?;
            }
        }
        Ok(this)
    }

    pub(super) fn has_range(&self) -> bool {
        self.fields.contains_key(header::RANGE)
    }

    /// As in curl, credentials and the host go only to the origin that the user named.
    pub(super) fn request(&self, url: &Url, is_first_origin: bool) -> Result<Request<()>> {
        let uri = Uri::try_from(url.as_str())
            .context("the URL cannot be sent: percent-encode its special characters")?;
        let mut uri = uri.into_parts();
        let mut request = Request::new(());
        *request.headers_mut() = self.fields.clone();
        if is_first_origin {
            uri.authority = self.authority.clone().or(uri.authority);
        } else {
            for name in [header::AUTHORIZATION, header::PROXY_AUTHORIZATION, header::COOKIE] {
                request.headers_mut().remove(name);
            }
        }
        *request.uri_mut() = Uri::from_parts(uri)?;
        Ok(request)
    }
}

/// Reads a header from each line that is not blank or a comment.
fn read_file(path: &Path) -> Result<Vec<(HeaderName, String)>> {
    let mut bytes = Vec::new();
    let mut read = |file: &mut dyn Read| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes);
    let len = if path == Path::new("-") {
        read(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| read(&mut file))
    };
    let len = len.with_context(|| format!("cannot read {path:?}"))?;
    ensure!(len as u64 <= MAX_FILE_BYTES, "{path:?} is over 64 KiB: remove some headers");

    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.replace("\r\n", "\n");
    let mut fields = Vec::new();
    for (line, number) in text.split(['\n', '\r']).zip(1..) {
        // Joining two files leaves the second one's byte order mark at the start of a line.
        let line = line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        // The line may hold a token, so an error does not show it.
        let refusal = |advice| anyhow!("line {number} of {path:?} is no header: {advice}");
        if is_malformed && line.contains(char::REPLACEMENT_CHARACTER) {
            return Err(refusal("save the file as UTF-8"));
        }
        fields.push(units::header(line).map_err(refusal)?);
    }
    Ok(fields)
}
