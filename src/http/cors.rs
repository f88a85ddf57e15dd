//! Cross-origin requests, by the CORS protocol of the Fetch standard (§3.3).

use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, ORIGIN, VARY,
};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method};

use super::{fields, stored};

/// Whether a browser is asking for leave to send a request.
pub fn is_preflight(request: &Parts) -> bool {
    request.method == Method::OPTIONS
        && request.headers.contains_key(ORIGIN)
        && request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

/// A response's CORS headers.
pub fn headers(response: &HeaderMap) -> HeaderMap {
    let own = response.iter().filter(|(name, _)| name.as_str().starts_with("access-control-"));
    own.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// Who may read a response.
#[derive(Clone, Debug, PartialEq)]
pub struct Permission {
    /// A page's origin, or `*`.
    pub origin: HeaderValue,
    credentials: bool,
}

impl Permission {
    pub fn of(response: &HeaderMap) -> Option<Self> {
        let origin = fields::single(response, &ACCESS_CONTROL_ALLOW_ORIGIN)?.clone();
        let credentials = response.get(ACCESS_CONTROL_ALLOW_CREDENTIALS).is_some_and(|value| value == "true");
        Some(Self { origin, credentials })
    }

    /// A copy to keep, which does not keep a connection's buffer with it.
    pub fn detached(&self) -> Self {
        Self { origin: stored::detached_value(&self.origin), ..*self }
    }

    pub fn covers(&self, page: &HeaderValue) -> bool {
        self.origin == "*" || self.origin == page
    }

    /// Lets the same pages read one of seawall's own errors, with its `Retry-After`.
    pub fn grant(self, error: &mut HeaderMap) {
        error.insert(ACCESS_CONTROL_ALLOW_ORIGIN, self.origin);
        if self.credentials {
            error.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        }
        error.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("Retry-After"));
        error.append(VARY, HeaderValue::from_static("Origin"));
    }
}
