//! Cache keys.
//!
//! A key and its fill must agree: whatever the key leaves out is either harmless or kept from the origin, by `fill`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::SystemTime;

use bytes::Buf;
use http::header::HOST;
use http::request::Parts;
use http::{HeaderName, Uri};
use smallvec::SmallVec;

use super::headers::{Role, baggage_context, forwarded_site};
use super::{Match, Router, Rules, jwt};
use crate::config::Credentials;
use crate::http::encoding::Accepted;
use crate::http::range;

/// Stands for a header's name where a credential is a query parameter.
pub(super) const QUERY: &str = "?";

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

/// What tells a request from others. Headers are sorted by name, and lines of one name keep their order.
#[derive(Default)]
pub(super) struct Distinct<'a> {
    pub host: &'a [u8],
    /// The path and query, without credentials.
    pub target: Cow<'a, str>,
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
                Role::Harmless | Role::Client | Role::Address => {}
                Role::Range if !range::is_for_origin(&request.headers) => {}
                Role::Host if *host.get_or_insert(value) == value => {}
                Role::Keyed | Role::Unknown | Role::Range | Role::Host => distinct.keyed.push((name, value)),
                Role::Forwarded => distinct.keyed.extend(forwarded_site(value).map(|pair| (name, pair))),
                Role::Baggage => distinct.keyed.extend(baggage_context(value).map(|member| (name, member))),
                Role::Credential => distinct.credentials.push((name, value)),
                Role::Cookie => {
                    distinct.credentials.extend(rules.cookies.significant(value).map(|pair| (name, pair)))
                }
            }
        }
        distinct.host = host.unwrap_or_default();
        distinct.target = rules
            .query
            .for_key(target(&request.uri), |pair| distinct.credentials.push((QUERY, pair.as_bytes())));
        distinct.keyed.sort_by_key(|(name, _)| (name.len(), *name));
        distinct.credentials.sort_by_key(|(name, _)| *name);
        distinct
    }
}

#[inline]
pub(super) fn target(uri: &Uri) -> &str {
    uri.path_and_query().map_or("/", |target| target.as_str())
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
    push_field(key, distinct.target.as_bytes());
    for (name, value) in &distinct.keyed {
        push_field(key, name.as_bytes());
        push_field(key, value);
    }
    // No header's name is empty, so this ends the list.
    push_field(key, b"");
}

/// A key, read back.
#[derive(Default, Hash)]
pub struct KeyFields<'a> {
    /// Stands for the route's definition, the scheme and the class of `Accept-Encoding`.
    pub start: &'a [u8],
    pub host: &'a [u8],
    pub target: &'a [u8],
    pub headers: SmallVec<(&'a [u8], &'a [u8]), 8>,
    /// Their hash.
    pub credentials: &'a [u8],
}

impl<'a> KeyFields<'a> {
    pub fn of(key: &'a [u8]) -> Self {
        let Some((start, mut rest)) = key.split_at_checked(size_of::<u64>() + 1) else {
            return Self::default();
        };
        let mut field = || {
            let length = match rest.try_get_u8().ok()? {
                u8::MAX => rest.try_get_u64_le().ok()? as usize,
                short => short.into(),
            };
            rest.split_off(..length)
        };
        let (host, target) = (field().unwrap_or_default(), field().unwrap_or_default());
        let headers =
            std::iter::from_fn(|| Some((field().filter(|name| !name.is_empty())?, field()?))).collect();
        Self { start, host, target, headers, credentials: field().unwrap_or_default() }
    }

    /// By the names that a person knows them by.
    pub fn named(&self) -> BTreeMap<String, Vec<u8>> {
        let Some(flags) = self.start.last() else { return BTreeMap::new() };
        let mut fields = BTreeMap::from([
            ("scheme".into(), vec![flags & 1]),
            ("header accept-encoding".into(), vec![flags >> 1]),
            ("host".into(), self.host.into()),
            ("query".into(), self.target.into()),
            ("credentials".into(), self.credentials.into()),
        ]);
        for (name, value) in &self.headers {
            fields.entry(format!("header {}", String::from_utf8_lossy(name))).or_default().extend(*value);
        }
        fields
    }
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
        // What the origin lets every user share is for a URL, and a signed URL is another URL.
        let in_query: Vec<_> =
            distinct.credentials.iter().copied().filter(|(name, _)| *name == QUERY).collect();
        if in_query.is_empty() {
            push_field(key, b"")
        } else {
            push_field(key, digest(&in_query).as_bytes())
        }
        !distinct.credentials.is_empty()
    }

    /// The path and query as the key has them.
    pub fn keyed_target<'a>(&self, found: Option<Match>, uri: &'a Uri) -> Cow<'a, str> {
        self.rules(found).query.for_key(target(uri), drop)
    }

    /// Whether the header is in the key only because nothing is known of it.
    pub fn is_unknown(&self, found: Option<Match>, name: &str) -> bool {
        self.rules(found).headers.role(name) == Role::Unknown
    }

    /// Whether fills with one key always have the same value of this header, so that `Vary` need not compare it.
    ///
    /// Were it compared, `Vary: Cookie` would bring back the cookies that were removed, and entries would hold
    /// credentials in the clear.
    pub fn settles(&self, found: Match, name: &HeaderName) -> bool {
        let role = self.routes[found.index].rules.headers.role(name.as_str());
        matches!(
            role,
            Role::Keyed | Role::Unknown | Role::Credential | Role::Cookie | Role::Host | Role::Range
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
