//! Cache keys, and the matching edits to a fill's request.
//!
//! A key and its fill must agree: whatever the key leaves out is either harmless or kept from the origin.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::SystemTime;

use bytes::Buf;
use http::header::{COOKIE, HOST};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Uri};
use smallvec::SmallVec;

use super::headers::{Role, baggage_context, forwarded_site};
use super::{Match, Router, Rules, jwt};
use crate::config::Credentials;
use crate::http::encoding::Accepted;

/// How a request's credentials stand on its route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It has none, or the route is `public` and they are dropped.
    Anonymous,
    /// It must skip the cache and the guard.
    Bypass,
    /// The key holds their hash. `expires` is the earliest `exp` of any JWT among them.
    PerUser { expires: Option<SystemTime> },
}

type Field<'a> = (&'a str, &'a [u8]);

/// The headers that tell a request from others, sorted by name. Lines of one name keep their order.
#[derive(Default)]
pub(super) struct Distinct<'a> {
    pub host: &'a [u8],
    pub keyed: SmallVec<Field<'a>, 8>,
    /// Each cookie is a field of its own, since HTTP/2 may send it on a line of its own.
    pub credentials: SmallVec<Field<'a>, 4>,
}

impl<'a> Distinct<'a> {
    #[inline]
    pub fn of(rules: &'a Rules, request: &'a Parts) -> Self {
        let mut distinct = Self::default();
        let mut host = request.uri.authority().map(|authority| authority.as_str().as_bytes());
        for (name, value) in &request.headers {
            let (name, value) = (name.as_str(), value.as_bytes());
            match rules.headers.role(name) {
                Role::Harmless => {}
                Role::Host if *host.get_or_insert(value) == value => {}
                Role::Keyed | Role::Host => distinct.keyed.push((name, value)),
                Role::Forwarded => distinct.keyed.extend(forwarded_site(value).map(|pair| (name, pair))),
                Role::Baggage => distinct.keyed.extend(baggage_context(value).map(|member| (name, member))),
                Role::Credential => distinct.credentials.push((name, value)),
                Role::Cookie => {
                    distinct.credentials.extend(rules.cookies.significant(value).map(|pair| (name, pair)))
                }
            }
        }
        distinct.host = host.unwrap_or_default();
        distinct.keyed.sort_by_key(|(name, _)| (name.len(), *name));
        distinct.credentials.sort_by_key(|(name, _)| *name);
        distinct
    }
}

#[inline]
fn target<'a>(rules: &Rules, uri: &'a Uri) -> Cow<'a, str> {
    rules.query.strip(uri.path_and_query().map_or("/", |target| target.as_str()))
}

#[inline]
fn push_field(key: &mut Vec<u8>, field: &[u8]) {
    match u8::try_from(field.len()) {
        Ok(length) if length < u8::MAX => key.push(length),
        _ => {
            key.push(u8::MAX);
            key.extend_from_slice(&(field.len() as u64).to_le_bytes());
        }
    }
    key.extend_from_slice(field);
}

/// Writes all of a key but its last field, which is for credentials.
#[inline]
fn push_request(key: &mut Vec<u8>, rules: &Rules, request: &Parts, tls: bool, distinct: &Distinct) {
    key.extend_from_slice(&rules.namespace.to_le_bytes());
    key.push(Accepted::of(&request.headers).id() << 1 | u8::from(tls));
    push_field(key, distinct.host);
    push_field(key, target(rules, &request.uri).as_bytes());
    for (name, value) in &distinct.keyed {
        push_field(key, name.as_bytes());
        push_field(key, value);
    }
    // No header's name is empty, so this ends the list.
    push_field(key, b"");
}

/// Reads a key back into its fields, by the names that a person knows them by.
pub fn key_fields(key: &[u8]) -> BTreeMap<String, Vec<u8>> {
    let (Some(&flags), Some(mut rest)) = (key.get(8), key.get(9..)) else { return BTreeMap::new() };
    let mut field = || {
        let length = match rest.try_get_u8().ok()? {
            u8::MAX => rest.try_get_u64_le().ok()? as usize,
            short => short.into(),
        };
        rest.split_off(..length).map(<[u8]>::to_vec)
    };
    let mut fields = BTreeMap::from([
        ("scheme".into(), vec![flags & 1]),
        ("header accept-encoding".into(), vec![flags >> 1]),
    ]);
    fields.extend([
        ("host".into(), field().unwrap_or_default()),
        ("query".into(), field().unwrap_or_default()),
    ]);
    while let Some(name) = field().filter(|name| !name.is_empty()) {
        let values = fields.entry(format!("header {}", String::from_utf8_lossy(&name))).or_default();
        values.extend(field().into_iter().flatten());
    }
    fields.insert("credentials".into(), field().unwrap_or_default());
    fields
}

/// The key of the same request from a client that takes gzip, unless it is one.
pub fn key_for_gzip(key: &[u8]) -> Option<Vec<u8>> {
    let (namespace, [class, rest @ ..]) = key.split_at_checked(size_of::<u64>())? else { return None };
    let gzip = Accepted::Gzip.id() << 1 | class & 1;
    (*class != gzip).then(|| [namespace, &[gzip], rest].concat())
}

pub(super) fn digest(credentials: &[Field]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    for (name, value) in credentials {
        hasher.update(name.as_bytes()).update(b":").update(value).update(b"\n");
    }
    hasher.finalize()
}

impl Router {
    /// Appends the key of a GET or HEAD on a route. No key is the beginning of another, so more may follow it.
    #[inline]
    pub fn key(&self, found: Match, request: &Parts, tls: bool, key: &mut Vec<u8>) -> Standing {
        let route = &self.routes[found.index];
        let distinct = Distinct::of(&route.rules, request);
        push_request(key, &route.rules, request, tls, &distinct);
        let policy = route.definition.policy.credentials;
        if distinct.credentials.is_empty() || policy == Credentials::Public {
            push_field(key, b"");
            return Standing::Anonymous;
        }
        // A bypassing request gets its own key too, so that no use of it can reach a shared entry.
        push_field(key, digest(&distinct.credentials).as_bytes());
        if policy == Credentials::Bypass {
            return Standing::Bypass;
        }
        Standing::PerUser {
            expires: distinct.credentials.iter().filter_map(|(_, value)| jwt::expiry(value)).min(),
        }
    }

    /// Appends the key of a request that is on no route, and says whether it has credentials.
    pub fn key_off_route(&self, request: &Parts, tls: bool, key: &mut Vec<u8>) -> bool {
        let distinct = Distinct::of(&self.off_route, request);
        push_request(key, &self.off_route, request, tls, &distinct);
        push_field(key, b"");
        !distinct.credentials.is_empty()
    }

    /// The path and query as the key has them.
    pub fn keyed_target<'a>(&self, found: Option<Match>, uri: &'a Uri) -> Cow<'a, str> {
        target(self.rules(found), uri)
    }

    /// Removes what the key left out and the origin must therefore not see: harmless cookies, ignored query
    /// parameters and, on a `public` route, credentials. The request's key stays the same.
    pub fn prepare_fill(&self, found: Match, request: &mut Parts) {
        let route = &self.routes[found.index];
        if let Cow::Owned(target) = target(&route.rules, &request.uri) {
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

    /// Whether fills with one key always have the same value of this header, so that `Vary` need not compare it.
    ///
    /// Were it compared, `Vary: Cookie` would bring back the cookies that were removed, and entries would hold
    /// credentials in the clear.
    pub fn settles(&self, found: Match, name: &HeaderName) -> bool {
        !matches!(
            self.routes[found.index].rules.headers.role(name.as_str()),
            Role::Harmless | Role::Forwarded | Role::Baggage
        )
    }
}

/// The host that a request names, if it names only one.
pub(super) fn host(request: &Parts) -> Option<&str> {
    let lines = request.headers.get_all(HOST).into_iter().map(|line| line.to_str().ok());
    let mut hosts =
        request.uri.authority().map(|authority| Some(authority.as_str())).into_iter().chain(lines);
    let first = hosts.next()?;
    first.filter(|_| hosts.all(|other| other == first))
}
