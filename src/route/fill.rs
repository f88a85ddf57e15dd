//! The request that fills a key. It is the first client's, less all that the key leaves out and that could matter.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use http::header::{COOKIE, FORWARDED, USER_AGENT};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};

use super::headers::{Role, forwarded_pairs};
use super::key::target;
use super::{Match, Router};
use crate::config::Credentials;
use crate::http::forward::X_FORWARDED_FOR;
use crate::http::stored;

/// Stands for the client's address in a shared fill. It is a retired relay address (RFC 7526), so it is nobody's, and
/// unlike the ranges for documentation no library takes it for private.
const PLACEHOLDER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 88, 99, 1));
const OWN_USER_AGENT: HeaderValue = HeaderValue::from_static(concat!("seawall/", env!("CARGO_PKG_VERSION")));

impl Router {
    /// Removes what the key left out and the origin must therefore not see: harmless cookies, ignored query
    /// parameters and, on a `public` route, credentials. The request's key stays the same.
    pub fn prepare_fill(&self, found: Match, request: &mut Parts) {
        let route = &self.routes[found.index];
        if let Cow::Owned(target) = route.rules.query.for_fill(target(&request.uri)) {
            let mut uri = request.uri.clone().into_parts();
            uri.path_and_query = target.parse().ok();
            // Leaving whole parameters out of a valid URI cannot make it invalid.
            if let Ok(uri) = Uri::from_parts(uri) {
                request.uri = uri;
            }
        }
        let headers = &mut request.headers;
        if route.definition.policy.credentials == Credentials::Public {
            let is_private =
                |name: &str| matches!(route.rules.headers.role(name), Role::Credential | Role::Cookie);
            for name in headers.keys().filter(|name| is_private(name.as_str())).cloned().collect::<Vec<_>>() {
                headers.remove(name);
            }
        } else if headers.contains_key(COOKIE) {
            let lines = headers.get_all(COOKIE).into_iter();
            let kept: Vec<_> =
                lines.flat_map(|line| route.rules.cookies.significant(line.as_bytes())).collect();
            match HeaderValue::from_bytes(&kept.join(b"; ".as_slice())) {
                Ok(line) if !line.is_empty() => headers.insert(COOKIE, line),
                _ => headers.remove(COOKIE),
            };
        }
    }

    /// Makes a fill nobody's in particular, but for the headers in `shown`. Returns the address to give as its peer's.
    pub fn anonymize(
        &self,
        found: Match,
        headers: &mut HeaderMap,
        peer: Option<IpAddr>,
        shown: &[HeaderName],
    ) -> Option<IpAddr> {
        let rules = &self.routes[found.index].rules.headers;
        let role =
            |name: &HeaderName| if shown.contains(name) { Role::Keyed } else { rules.role(name.as_str()) };
        let mut removed = vec![];
        for (name, value) in headers.iter_mut() {
            match role(name) {
                Role::Client => removed.push(name.clone()),
                Role::Address => *value = placeholders(value),
                // `ignore_headers` may name a header for addresses that seawall does not know.
                Role::Harmless if is_address(value) => *value = placeholders(value),
                Role::Forwarded | Role::Harmless if name == FORWARDED => {
                    *value = forwarded_placeholders(value)
                }
                _ => {}
            }
        }
        for name in removed {
            headers.remove(name);
        }
        if role(&USER_AGENT) == Role::Client {
            headers.insert(USER_AGENT, OWN_USER_AGENT);
        }
        // Where the list of addresses is keyed, the peer is the proxy that made it.
        let is_keyed = role(&X_FORWARDED_FOR) == Role::Keyed && headers.contains_key(&X_FORWARDED_FOR);
        if is_keyed || shown.contains(&X_FORWARDED_FOR) { peer } else { peer.map(|_| PLACEHOLDER) }
    }

    /// Whether [`Router::anonymize`] keeps this header from the origin.
    pub fn hides(&self, found: Match, name: &HeaderName) -> bool {
        let role = self.routes[found.index].rules.headers.role(name.as_str());
        matches!(role, Role::Client | Role::Address | Role::Forwarded)
    }

    /// Whether a header hands out a session or token, so that no other client may be sent it.
    pub fn is_token(&self, found: Option<Match>, name: &HeaderName, value: &HeaderValue) -> bool {
        // Cookies have a rule of their own. Nearly every response has the others, and they need no closer look.
        let is_common = matches!(
            name.as_str(),
            "set-cookie"
                | "date"
                | "server"
                | "content-type"
                | "content-length"
                | "cache-control"
                | "etag"
                | "vary"
        );
        !is_common
            && self.rules(found).query.credentials.in_response(name.as_str(), value.as_bytes())
            && !stored::is_per_exchange(name)
    }
}

fn is_address(value: &HeaderValue) -> bool {
    let first = value.to_str().ok().and_then(|list| list.split(',').next()).unwrap_or_default();
    first.parse::<IpAddr>().is_ok() || first.parse::<SocketAddr>().is_ok()
}

/// One for each address in a list. An origin that counts proxies from the right would take a shorter list for a request
/// from seawall's own address, which it may trust.
fn placeholders(list: &HeaderValue) -> HeaderValue {
    let placeholder = |address: &str| match address.trim().parse::<SocketAddr>() {
        Ok(_) => SocketAddr::new(PLACEHOLDER, 49152).to_string(),
        Err(_) => PLACEHOLDER.to_string(),
    };
    let list: Vec<_> = String::from_utf8_lossy(list.as_bytes()).split(',').map(placeholder).collect();
    HeaderValue::try_from(list.join(", ")).expect("addresses are valid in a header")
}

fn forwarded_placeholders(line: &HeaderValue) -> HeaderValue {
    let mut replaced = vec![];
    for (pair, is_address) in forwarded_pairs(line.as_bytes()) {
        if is_address {
            replaced.extend(pair.iter().take_while(|&&byte| byte != b'='));
            replaced.extend(format!("={PLACEHOLDER}").bytes());
            replaced.extend(pair.last().filter(|last| matches!(last, b';' | b',')));
        } else {
            replaced.extend(pair);
        }
    }
    HeaderValue::from_bytes(&replaced).expect("parts of a valid value, and addresses")
}
