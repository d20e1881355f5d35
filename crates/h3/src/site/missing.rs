//! The answer for a path that names no file: the fallback page, the not-found page, or a plain 404.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};

use super::{
    Site, body::Body, cache::Cache, caching, media_type, page::Page, response::plain,
    target::Target,
};
use crate::budget::Account;

impl Site {
    pub(super) fn has_pages(&self) -> bool {
        self.fallback_page.is_some() || self.not_found_page.is_some()
    }

    pub(super) async fn respond_for_missing<A: Default>(
        &self,
        request: &Request<()>,
        account: &Arc<Account>,
        cache: &Cache<A>,
    ) -> Response<Body> {
        let fetch = async |page: &Page, headers| {
            let request = page.request(request, headers);
            let mut response = self.fetch(&page.root, &request, false, account, cache).await?;
            if response.status() == StatusCode::MOVED_PERMANENTLY {
                return Err(StatusCode::NOT_FOUND);
            }
            if let Some(media_type) = response.headers_mut().get_mut(header::CONTENT_TYPE)
                && *media_type == media_type::UNKNOWN
            {
                *media_type = HeaderValue::from_static(media_type::HTML);
            }
            Ok(response)
        };

        if let Some(page) = self.fallback_page.as_ref().filter(|_| self.may_be_a_route(request)) {
            match fetch(page, request.headers().clone()).await {
                Ok(response) => {
                    let mut response = self.complete(request, response);
                    // The next deploy may put a file at this path.
                    caching::require_revalidation(response.headers_mut());
                    return response;
                }
                Err(StatusCode::NOT_FOUND) => {}
                Err(status) => return self.complete(request, plain(status)),
            }
        }

        // Ranges and conditions are about the file that was asked for, so the page gets none.
        let codings = request.headers().get_all(header::ACCEPT_ENCODING).into_iter();
        let headers: HeaderMap =
            codings.map(|value| (header::ACCEPT_ENCODING, value.clone())).collect();
        if let Some(page) = &self.not_found_page
            && let Ok(mut response) = fetch(page, headers).await
        {
            *response.status_mut() = StatusCode::NOT_FOUND;
            for name in [header::ACCEPT_RANGES, header::ETAG, header::LAST_MODIFIED] {
                response.headers_mut().remove(name);
            }
            return self.complete(request, response);
        }
        self.complete(request, plain(StatusCode::NOT_FOUND))
    }

    /// Whether a single-page app may have a view at the request's path.
    fn may_be_a_route(&self, request: &Request<()>) -> bool {
        let Some(target) = Target::parse(request.uri().path()) else {
            return false;
        };
        // Programs such as ACME clients probe there, and would take the page for an answer.
        let is_well_known = target.names.first().is_some_and(|name| name == b".well-known");
        if is_well_known || self.hide_dotfiles && target.is_hidden() {
            return false;
        }
        let media_type = media_type::of(&target.path());
        self.not_found_page.is_none()
            || media_type == media_type::UNKNOWN
            || media_type == media_type::HTML
    }
}
