//! Reading one parameter of a query string, and sorting out those that are ignored or are credentials.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use wildmatch::WildMatch;

use super::credentials::{Credential, CredentialRules};

pub enum Found<'a> {
    Absent,
    /// The value as it was sent.
    One(&'a str),
    /// Repeated, or spelt in a way that only some origins would take for this name.
    Unclear,
}

pub fn split_pair(pair: &str) -> (&str, &str) {
    split_at_first(pair, b'=').unwrap_or((pair, ""))
}

/// `split_once`, without the setting up of a search, which takes longer than a parameter does to read.
#[inline]
fn split_at_first(text: &str, separator: u8) -> Option<(&str, &str)> {
    let at = text.bytes().position(|byte| byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}

/// Decodes as an HTML form is decoded, with `+` for a space. `None` if the result is not UTF-8.
pub fn decode_form(raw: &str) -> Option<Cow<'_, str>> {
    if raw.contains('+') {
        return Some(percent_decode_str(&raw.replace('+', " ")).decode_utf8().ok()?.into_owned().into());
    }
    percent_decode_str(raw).decode_utf8().ok()
}

pub fn find<'a>(query: Option<&'a str>, wanted: &str) -> Found<'a> {
    let mut found = Found::Absent;
    for pair in query.unwrap_or_default().split('&') {
        // Some origins also split at semicolons.
        for piece in pair.split(';') {
            let (name, value) = split_pair(piece);
            let name = percent_decode_str(name).decode_utf8_lossy();
            if name == wanted && piece.len() == pair.len() && matches!(found, Found::Absent) {
                found = Found::One(value);
            } else if could_mean(&name, wanted) {
                return Found::Unclear;
            }
        }
    }
    found
}

/// Whether some origin reads `name` as `wanted`: `ID`, `id[]` and `id[gt]` for `id`, `user.id` for `user_id`.
fn could_mean(name: &str, wanted: &str) -> bool {
    fn letters(text: &str) -> impl Iterator<Item = char> {
        text.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase())
    }
    let mut ends = name.match_indices('[').map(|(at, _)| at).take(8).chain([name.len()]);
    ends.any(|end| letters(&name[..end]).eq(letters(wanted)))
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Keyed,
    /// In neither the key nor the fill.
    Removed,
    Credential,
}

pub struct QueryRules {
    pub ignored: Vec<WildMatch>,
    /// The parameters that the route reads, which are never removed.
    pub read: Vec<String>,
    pub credentials: CredentialRules,
    /// The route has `credentials = "public"`.
    pub is_public: bool,
}

impl QueryRules {
    #[inline]
    fn role(&self, pair: &str) -> Role {
        let credential = |pair| {
            let (name, value) = split_pair(pair);
            self.credentials.in_query(name, value)
        };
        // Some origins also split at semicolons. To others it is all one value, which must not be removed.
        let hidden =
            || split_at_first(pair, b';')?.1.split(';').find_map(credential).map(|_| Credential::Possible);
        let credential = credential(pair).or_else(hidden);
        if credential.is_none() && self.ignored.is_empty() {
            return Role::Keyed;
        }
        let name = percent_decode_str(split_pair(pair).0).decode_utf8_lossy();
        let is_unwanted = (self.is_public && credential == Some(Credential::Certain))
            || self.ignored.iter().any(|glob| glob.matches(&name));
        if is_unwanted && !self.read.iter().any(|read| could_mean(&name, read)) {
            Role::Removed
        } else if credential.is_some() && !self.is_public {
            Role::Credential
        } else {
            Role::Keyed
        }
    }

    /// The path and query as the key has them. Each `name=value` that is a credential goes to `credential` instead.
    #[inline]
    pub fn for_key<'a>(&self, target: &'a str, mut credential: impl FnMut(&'a str)) -> Cow<'a, str> {
        retain(target, |pair| {
            let role = self.role(pair);
            if role == Role::Credential {
                credential(pair);
            }
            role == Role::Keyed
        })
    }

    /// The path and query as the origin is sent them.
    pub fn for_fill<'a>(&self, target: &'a str) -> Cow<'a, str> {
        retain(target, |pair| self.role(pair) != Role::Removed)
    }
}

/// The target with only those parameters that `keep` says so of. It asks about each once.
#[inline]
fn retain<'a>(target: &'a str, mut keep: impl FnMut(&'a str) -> bool) -> Cow<'a, str> {
    let Some((path, query)) = target.split_once('?') else { return target.into() };
    let Some(first) = query.split('&').position(|pair| !keep(pair)) else { return target.into() };
    let kept = query.split('&').take(first).chain(query.split('&').skip(first + 1).filter(|pair| keep(pair)));
    let mut retained = String::with_capacity(target.len());
    retained.push_str(path);
    for (index, pair) in kept.enumerate() {
        retained.push(if index == 0 { '?' } else { '&' });
        retained.push_str(pair);
    }
    retained.into()
}
