//! seawall as an HTTP proxy and cache, with no database.

mod caching;
mod collapsing;
mod cors;
mod forwarding;
mod limits;
mod streaming;
mod transports;
mod validators;
mod wire;

use crate::harness::{Origin, Seawall, merge, respond};

/// `/route/{id}` is on a route that only time expires. Everything else is on none.
const ROUTE: &str = "[[route]]\npath = '/route/{id}'\ndepends_on = []";

pub async fn proxy_to(origin_url: &str, config: &str) -> Seawall {
    Seawall::start(&merge(&format!("origin.url = '{origin_url}'\n{ROUTE}"), config)).await
}

/// An origin that answers everything with `0123456789` and these headers, and a seawall in front.
async fn answering(headers: &'static [(&str, &str)], config: &str) -> (Seawall, Origin) {
    let origin = Origin::start(move |_| async move { respond(200, headers, "0123456789") }).await;
    (proxy_to(&origin.url(), config).await, origin)
}
