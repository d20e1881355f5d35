//! Letting pages of other origins read the files, by the CORS protocol of the Fetch standard.

use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::{
        ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
        ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
        ACCESS_CONTROL_REQUEST_METHOD, ORIGIN, VARY,
    },
};

use super::{body::Body, response::empty};

const ANY: &str = "*";
/// The headers that ranges need are named, since `*` does not hold for a request with credentials.
const EXPOSED: &str = "accept-ranges, content-encoding, content-range, etag, *";
/// How long a browser may keep the answer to a preflight. Chromium keeps none for longer.
const MAX_AGE_SECONDS: u32 = 7200;

/// The origins that are allowed.
#[derive(Clone, Debug, Default)]
pub(super) enum Cors {
    #[default]
    Off,
    Listed(Vec<HeaderValue>),
    Any,
}

impl Cors {
    /// `None` if `origin` is neither `*` nor an origin.
    pub(super) fn with(self, origin: &str) -> Option<Self> {
        if origin == ANY {
            return Some(Self::Any);
        }
        let origin = serialize(origin)?;
        Some(match self {
            Self::Off => Self::Listed(vec![origin]),
            Self::Listed(mut origins) => {
                origins.push(origin);
                Self::Listed(origins)
            }
            Self::Any => Self::Any,
        })
    }

    /// Whether `request` may get other headers than one without an `Origin` would.
    pub(super) fn depends_on(&self, request: &Request<()>) -> bool {
        matches!(self, Self::Listed(_)) && request.headers().contains_key(ORIGIN)
    }

    pub(super) fn write(&self, request: &Request<()>, headers: &mut HeaderMap) {
        // A cache must not answer one origin with what another got, or with what no origin got.
        if let Self::Listed(_) = self {
            headers.append(VARY, HeaderValue::from_static("origin"));
        }
        if let Some(allowed) = self.allowed(request) {
            headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, allowed);
            headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(EXPOSED));
        }
    }

    /// The answer, if `request` is a preflight from an origin that this allows, or that one of the
    /// site's `extra` headers does.
    pub(super) fn preflight(
        &self,
        request: &Request<()>,
        extra: &HeaderMap,
    ) -> Option<Response<Body>> {
        let asked = request.headers();
        if request.method() != Method::OPTIONS || !asked.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
        {
            return None;
        }
        let origin = asked.get(ORIGIN)?;
        let allowed = extra.get(ACCESS_CONTROL_ALLOW_ORIGIN).cloned().or(self.allowed(request))?;
        if allowed != ANY && allowed != origin {
            return None;
        }

        let mut response = empty(StatusCode::NO_CONTENT);
        let headers = response.headers_mut();
        headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, HEAD"));
        headers.insert(ACCESS_CONTROL_MAX_AGE, MAX_AGE_SECONDS.into());
        // No header can do harm here. They are named one by one, since `*` leaves `Authorization` out.
        for names in asked.get_all(ACCESS_CONTROL_REQUEST_HEADERS) {
            headers.append(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
        }
        Some(response)
    }

    /// The value of `Access-Control-Allow-Origin`.
    fn allowed(&self, request: &Request<()>) -> Option<HeaderValue> {
        match self {
            Self::Off => None,
            Self::Listed(origins) => {
                let origin = request.headers().get(ORIGIN)?;
                origins.iter().find(|listed| *listed == origin).cloned()
            }
            Self::Any => Some(HeaderValue::from_static(ANY)),
        }
    }
}

/// An origin as a browser writes it: in lower case, with no slash and no default port.
fn serialize(origin: &str) -> Option<HeaderValue> {
    let uri: Uri = origin.to_ascii_lowercase().parse().ok()?;
    let scheme = uri.scheme_str()?;
    let authority = uri.authority()?.as_str();
    let has_more = uri.path_and_query().is_some_and(|path| path != "/") || origin.contains('#');
    let has_bad_port = uri.port().is_none() && Some(authority) != uri.host();
    if has_more || has_bad_port || authority.contains(['*', '@', ',']) {
        return None;
    }
    let authority = match (scheme, uri.port_u16()) {
        ("http", Some(80)) | ("https", Some(443)) => uri.host()?,
        _ => authority,
    };
    format!("{scheme}://{authority}").try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_written_as_a_browser_would_or_refused() {
        for (given, expected) in [
            ("HTTPS://App.Example:443/", "https://app.example"),
            ("http://localhost:5173", "http://localhost:5173"),
            ("http://[::1]:80", "http://[::1]"),
            ("capacitor://localhost", "capacitor://localhost"),
        ] {
            assert_eq!(serialize(given).unwrap(), expected);
        }
        for given in
            ["", "null", "a.example", "https://*.a", "https://a/b", "https://u@a", "https://a:b"]
        {
            assert_eq!(serialize(given), None, "{given}");
        }
    }
}
