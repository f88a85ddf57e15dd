//! One request on its way through the proxy.

use http::Method;
use http::header::{IF_MODIFIED_SINCE, IF_NONE_MATCH, RANGE};
use http::request::Parts;

use crate::clock::Moment;
use crate::http::directives::RequestDirectives;
use crate::http::range;
use crate::route::{Match, Standing};
use crate::server::Client;

#[derive(Clone)]
pub struct Visit {
    pub request: Parts,
    pub client: Client,
    pub began: Moment,
    pub route: Option<Match>,
    /// Set with the key. Off a route, `Bypass` means that it shares only what the origin marks as shareable.
    pub standing: Standing,
}

impl Visit {
    pub fn target(&self) -> &str {
        self.request.uri.path_and_query().map_or("/", |target| target.as_str())
    }

    /// Whether it asks for headers only, or for a range of bytes.
    pub fn wants_a_part(&self) -> bool {
        let headers = &self.request.headers;
        self.request.method == Method::HEAD || (headers.contains_key(RANGE) && !range::is_for_origin(headers))
    }

    /// Whether it asks for a part, or only if something has changed.
    pub fn wants_less_than_all(&self) -> bool {
        self.wants_a_part()
            || [IF_NONE_MATCH, IF_MODIFIED_SINCE].iter().any(|name| self.request.headers.contains_key(name))
    }

    /// What the client asks of caches. On a route it has no say: its `no-cache` cannot force a trip to the origin.
    pub fn directives(&self) -> Option<RequestDirectives> {
        self.route.is_none().then(|| RequestDirectives::of(&self.request.headers))
    }
}
