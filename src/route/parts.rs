//! What a key is made of, in words, for `explain` and shadow mode.

use http::HeaderValue;
use http::request::Parts;

use super::key::{Distinct, QUERY, digest};
use super::{Match, Router, cookies, query};
use crate::config::Credentials;
use crate::http::encoding::Accepted;

/// One thing that a key is made of. The value of a credential or cookie is a short hash.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KeyPart {
    pub kind: PartKind,
    /// Of the parameter, header or cookie. Empty for the other kinds.
    pub name: String,
    pub value: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum PartKind {
    Scheme,
    Host,
    Path,
    Query,
    Encoding,
    Header,
    Credential,
    Cookie,
}

impl Router {
    /// What tells this request's key from others on its route, or off any route.
    pub fn key_parts(&self, found: Option<Match>, request: &Parts, tls: bool) -> Vec<KeyPart> {
        let distinct = Distinct::of(self.rules(found), request);
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let part = |kind, name: &[u8], value: &[u8]| KeyPart { kind, name: text(name), value: text(value) };

        let (path, query) = distinct.target.split_once('?').unwrap_or((&distinct.target, ""));
        let encoding = Accepted::of(&request.headers).header_value();
        let mut parts = vec![
            part(PartKind::Scheme, b"", if tls { b"https" } else { b"http" }),
            part(PartKind::Host, b"", distinct.host),
            part(PartKind::Path, b"", path.as_bytes()),
        ];
        let parameters = query.split('&').filter(|pair| !pair.is_empty()).map(query::split_pair);
        parts
            .extend(parameters.map(|(name, value)| part(PartKind::Query, name.as_bytes(), value.as_bytes())));
        parts.push(part(
            PartKind::Encoding,
            b"",
            encoding.as_ref().map_or(b"identity", HeaderValue::as_bytes),
        ));
        let keyed = distinct.keyed.iter().filter(|(name, value)| *name != "forwarded" || !value.is_empty());
        parts.extend(keyed.map(|(name, value)| part(PartKind::Header, name.as_bytes(), value)));
        if found.is_some_and(|found| self.route(found).policy.credentials != Credentials::Public) {
            parts.extend(distinct.credentials.iter().map(|&(name, value)| {
                let hash = digest(&[(name, value)]).to_hex();
                let hash = &hash.as_bytes()[..8];
                match name {
                    // A cookie with no `=` is all value.
                    "cookie" if value.contains(&b'=') => part(PartKind::Cookie, cookies::name(value), hash),
                    QUERY => part(PartKind::Credential, cookies::name(value), hash),
                    _ => part(PartKind::Credential, name.as_bytes(), hash),
                }
            }));
        }
        parts
    }
}
