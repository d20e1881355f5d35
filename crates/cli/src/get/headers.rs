//! The headers of a request: ours, and those of `-H`.

use anyhow::{Context, Result, bail};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri, header, uri::Authority};
use url::Url;

use crate::failure::BadFlags;

const AGENT: &str = concat!("qxdp/", env!("CARGO_PKG_VERSION"));
/// The headers that HTTP/3 forbids, and the one that promises a body.
const FORBIDDEN: [&str; 6] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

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
    pub(super) fn new(chosen: &[(HeaderName, String)]) -> Result<Self> {
        let mut this = Self::default();
        // A header of the user's takes the place of ours, and an empty one only removes ours.
        for (name, _) in chosen {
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
