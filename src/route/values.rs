//! The values that a request gives a dependency or a SQL statement.
//!
//! A wrong value means a response that no change ever reaches, and no value only means a wider tag. So wherever
//! origins differ on how to read a request, there is no value.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};

use http::header::FORWARDED;
use http::request::Parts;
use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

use super::headers::Role;
use super::key::{self, Distinct, KeyFields};
use super::query::{self, Found};
use super::{Match, Router, jwt, response};
use crate::config::{Credentials, Dependency, Source};

/// Decoded text, one for each of a shape's columns.
pub type Values<'a> = SmallVec<Cow<'a, str>, 2>;

/// Why a SQL parameter has no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unbound {
    #[error("is repeated, is spelt in another way, or has a ; that is not encoded")]
    Repeated,
    #[error("is not valid text")]
    NotText,
    #[error("does not have the expected form")]
    Pattern,
}

impl Router {
    /// `None` if any value is missing or in doubt, or is to be found in the response.
    pub fn values<'a>(
        &'a self,
        found: Match,
        dependency: &'a Dependency,
        request: &'a Parts,
    ) -> Option<Values<'a>> {
        dependency.sources.iter().map(|source| self.certain_value(found, source, request)).collect()
    }

    /// Feeds `state` a request's key without the values that the client is free to choose: those of path and query
    /// parameters and of unknown headers. Returns the ones that `dependency` does not read.
    pub fn hash_without_values(
        &self,
        found: Match,
        dependency: &Dependency,
        request: &Parts,
        key: &[u8],
        state: &mut impl Hasher,
    ) -> Vec<String> {
        let (mut fields, sources, mut others) = (KeyFields::of(key), &dependency.sources, vec![]);
        let query = str::from_utf8(std::mem::take(&mut fields.target)).ok().and_then(|it| it.split_once('?'));
        for pair in query.into_iter().flat_map(|(_, query)| query.split('&')) {
            let (name, value) = pair.split_once('=').unwrap_or(("", pair));
            name.hash(state);
            if !sources.iter().any(|source| matches!(source, Source::Query(read) if read == name)) {
                others.push(value.into());
            }
        }
        for name in self.route(found).path.parameters() {
            if !sources.iter().any(|source| matches!(source, Source::Path(read) if read == name)) {
                others.extend(self.raw_path_value(found, name, request).map(String::from));
            }
        }
        for source in sources {
            let header = match source {
                Source::Header(name) => name.as_str(),
                Source::Host => {
                    fields.host = b"";
                    "x-forwarded-host"
                }
                _ => continue,
            };
            fields.headers.retain(|(name, _)| *name != header.as_bytes());
        }
        for (name, value) in &mut fields.headers {
            if str::from_utf8(name).is_ok_and(|name| self.is_unknown(Some(found), name)) {
                others.push(String::from_utf8_lossy(std::mem::take(value)).into());
            }
        }
        fields.hash(state);
        others
    }

    /// The value that a SQL route binds. Here seawall is the origin, so its own reading is the right one.
    pub fn bound_value<'a>(
        &'a self,
        found: Match,
        source: &'a Source,
        request: &'a Parts,
    ) -> Result<Option<Cow<'a, str>>, Unbound> {
        self.read(found, source, request)?.map(|text| self.narrow(found, source, text)).transpose()
    }

    pub(super) fn certain_value<'a>(
        &'a self,
        found: Match,
        source: &'a Source,
        request: &'a Parts,
    ) -> Option<Cow<'a, str>> {
        let text = self.read(found, source, request).ok()??;
        let in_doubt = match source {
            Source::Literal(_) => return Some(text),
            // A + is a space to some origins and itself to others.
            Source::Path(name) => self.raw_path_value(found, name, request)?.contains('+'),
            // A comma makes a list for many.
            Source::Query(name) => {
                text.contains(',')
                    || matches!(query::find(request.uri.query(), name), Found::One(raw) if raw.contains('+'))
            }
            Source::Header(name) => {
                let fold = |byte| if byte == b'_' { b'-' } else { byte };
                let alike = |other: &str| other.bytes().map(fold).eq(name.as_str().bytes().map(fold));
                text.contains(',')
                    || request.headers.keys().any(|other| other != name && alike(other.as_str()))
            }
            Source::Host => {
                let mut forwarded = request.headers.get_all("x-forwarded-host").into_iter();
                let names_host = |line: &[u8]| line.windows(4).any(|word| word.eq_ignore_ascii_case(b"host"));
                text.ends_with('.')
                    || text.contains(|c: char| c.is_ascii_uppercase())
                    || forwarded.any(|host| host.to_str().ok().map(without_port) != Some(&text))
                    || request.headers.get_all(FORWARDED).iter().any(|line| names_host(line.as_bytes()))
            }
            Source::Jwt(_) | Source::Response(_) => false,
        };
        // Many origins trim a value before they use it.
        let value = self.narrow(found, source, text).ok()?;
        (!in_doubt && !value.is_empty() && value.trim() == value).then_some(value)
    }

    /// Applies the route's `params` pattern, if it has one for this source.
    pub(super) fn narrow<'a>(
        &self,
        found: Match,
        source: &Source,
        text: Cow<'a, str>,
    ) -> Result<Cow<'a, str>, Unbound> {
        match (self.route(found).pattern(source), text) {
            (_, text) if text.contains('\0') => Err(Unbound::NotText),
            (None, text) => Ok(text),
            (Some(pattern), Cow::Borrowed(text)) => {
                pattern.extract(text).map(Cow::from).ok_or(Unbound::Pattern)
            }
            (Some(pattern), text) => {
                pattern.extract(&text).map(|value| value.to_owned().into()).ok_or(Unbound::Pattern)
            }
        }
    }

    fn read<'a>(
        &'a self,
        found: Match,
        source: &'a Source,
        request: &'a Parts,
    ) -> Result<Option<Cow<'a, str>>, Unbound> {
        let route = &self.routes[found.index];
        let text = match source {
            Source::Literal(text) => Some(text.into()),
            Source::Response(_) => return Ok(None),
            Source::Path(name) => self
                .raw_path_value(found, name, request)
                .and_then(|raw| percent_decode_str(raw).decode_utf8().ok()),
            Source::Query(name) => match query::find(request.uri.query(), name) {
                Found::Absent => return Ok(None),
                Found::One(raw) => query::decode_form(raw),
                Found::Unclear => return Err(Unbound::Repeated),
            },
            Source::Header(name) => {
                let removed = route.definition.policy.credentials == Credentials::Public
                    && route.rules.headers.role(name.as_str()) == Role::Credential;
                let mut lines = request.headers.get_all(name).into_iter().filter(|_| !removed);
                match (lines.next(), lines.next()) {
                    (None, _) => return Ok(None),
                    (Some(line), None) => line.to_str().ok().map(Cow::from),
                    _ => return Err(Unbound::Repeated),
                }
            }
            Source::Host => return Ok(key::host(request).map(|host| without_port(host).into())),
            Source::Jwt(name) => {
                let credentials = Distinct::of(&route.rules, request).credentials;
                let mut claims =
                    credentials.iter().filter_map(|(_, credential)| jwt::claim(credential, name));
                let Some(claim) = claims.next() else { return Ok(None) };
                if claims.any(|other| other != claim) {
                    return Err(Unbound::Repeated);
                }
                response::scalar(&claim).map(|text| text.into_owned().into())
            }
        };
        text.map(Some).ok_or(Unbound::NotText)
    }

    fn raw_path_value<'a>(&self, found: Match, name: &str, request: &'a Parts) -> Option<&'a str> {
        let place = self.route(found).path.parameters().iter().position(|known| known == name)?;
        let (_, parameters) = self.paths.at(request.uri.path())?;
        parameters.iter().nth(place).map(|(_, value)| value)
    }
}

fn without_port(host: &str) -> &str {
    host.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map_or(host, |(name, _)| name)
}
