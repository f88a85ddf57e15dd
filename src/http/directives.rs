//! `Cache-Control` (RFC 9111 §5.2) and `CDN-Cache-Control` (RFC 9213), parsed.

use std::time::Duration;

use http::header::{CACHE_CONTROL, PRAGMA};
use http::{HeaderMap, HeaderName};
use sfv::{Dictionary, ListEntry};

use super::fields;

static CDN_CACHE_CONTROL: HeaderName = HeaderName::from_static("cdn-cache-control");

/// §1.2.2: any larger number of seconds means this one.
const MAX_SECONDS: u64 = 1 << 31;

pub(super) fn seconds(digits: &[u8]) -> Option<Duration> {
    fields::number(digits).map(|n| Duration::from_secs(n.min(MAX_SECONDS)))
}

/// Each directive's lower-case name, and its argument if that is a number of seconds.
fn cache_control(headers: &HeaderMap) -> impl Iterator<Item = (String, Option<Duration>)> {
    fields::members(headers, &CACHE_CONTROL).map(|member| {
        let (name, argument) = fields::split_once(member, b'=');
        let argument = argument.unwrap_or_default();
        let unquoted = argument.strip_circumfix(b"\"", b"\"");
        (
            String::from_utf8_lossy(name.trim_ascii()).to_ascii_lowercase(),
            seconds(unquoted.unwrap_or(argument)),
        )
    })
}

/// What a response tells a shared cache (§5.2.2, RFC 5861).
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct ResponseDirectives {
    pub max_age: Option<Duration>,
    pub s_maxage: Option<Duration>,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    pub no_store: bool,
    pub no_cache: bool,
    pub private: bool,
    pub public: bool,
    pub must_revalidate: bool,
    pub proxy_revalidate: bool,
    pub must_understand: bool,
    /// `Expires` is the fallback for clients that know no better, so it yields even to a disregarded directive.
    pub ignore_expires: bool,
    /// They come from `CDN-Cache-Control`.
    pub targeted: bool,
}

impl ResponseDirectives {
    /// Leaves out the directives named in `disregarded`.
    pub fn of(headers: &HeaderMap, disregarded: &[String]) -> Self {
        let disregards = |name: &str| disregarded.iter().any(|other| other.eq_ignore_ascii_case(name));
        let targeted = targeted(headers);
        let mut parsed = Self { targeted: targeted.is_some(), ..Self::default() };
        parsed.ignore_expires = parsed.targeted || disregards("expires");
        for (name, seconds) in targeted.unwrap_or_else(|| cache_control(headers).collect()) {
            parsed.ignore_expires |= name == "max-age" || name == "s-maxage";
            if !disregards(&name) {
                parsed.add(&name, seconds);
            }
        }
        // A quote that is never closed swallows the directives after it, and one of them may be `private`.
        parsed.no_store |=
            headers.get_all(CACHE_CONTROL).iter().any(|line| fields::has_open_quote(line.as_bytes()));
        parsed
    }

    fn add(&mut self, name: &str, seconds: Option<Duration>) {
        // §4.2.1: the first of two values counts, and an invalid one makes the response stale.
        let set = |slot: &mut Option<Duration>| *slot = slot.or(Some(seconds.unwrap_or_default()));
        match name {
            "max-age" => set(&mut self.max_age),
            "s-maxage" => set(&mut self.s_maxage),
            "stale-while-revalidate" => set(&mut self.stale_while_revalidate),
            "stale-if-error" => set(&mut self.stale_if_error),
            "no-store" => self.no_store = true,
            // With a list of field names these two cover only those fields. Covering all is allowed, and safer.
            "no-cache" => self.no_cache = true,
            "private" => self.private = true,
            "public" => self.public = true,
            "must-revalidate" => self.must_revalidate = true,
            "proxy-revalidate" => self.proxy_revalidate = true,
            "must-understand" => self.must_understand = true,
            _ => {}
        }
    }
}

/// RFC 9213 §2.2: a valid, non-empty targeted field replaces `Cache-Control` and `Expires`.
fn targeted(headers: &HeaderMap) -> Option<Vec<(String, Option<Duration>)>> {
    let lines: Vec<_> = headers.get_all(&CDN_CACHE_CONTROL).iter().map(|line| line.as_bytes()).collect();
    let dictionary: Dictionary = sfv::Parser::new(&lines.join(b", ".as_slice())).parse().ok()?;
    let mut directives = Vec::new();
    for (name, entry) in &dictionary {
        let ListEntry::Item(item) = entry else { continue };
        let number = item.bare_item.as_integer().and_then(|n| u64::try_from(i64::from(n)).ok());
        if matches!(name.as_str(), "max-age" | "s-maxage") && number.is_none() {
            return None;
        }
        if item.bare_item.as_boolean() != Some(false) {
            directives
                .push((name.as_str().to_owned(), number.map(|n| Duration::from_secs(n.min(MAX_SECONDS)))));
        }
    }
    (!dictionary.is_empty()).then_some(directives)
}

/// What a client asks of a cache (§5.2.1). Routes disregard it.
///
/// `max-stale` is always disregarded: only the origin can allow a stale response to be served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestDirectives {
    pub no_store: bool,
    pub no_cache: bool,
    pub only_if_cached: bool,
    pub max_age: Option<Duration>,
    pub min_fresh: Option<Duration>,
}

impl RequestDirectives {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut parsed = Self::default();
        if !headers.contains_key(CACHE_CONTROL) {
            parsed.no_cache = fields::members(headers, &PRAGMA).any(|m| m.eq_ignore_ascii_case(b"no-cache"));
            return parsed;
        }
        for (name, seconds) in cache_control(headers) {
            match name.as_str() {
                "no-store" => parsed.no_store = true,
                "no-cache" => parsed.no_cache = true,
                "only-if-cached" => parsed.only_if_cached = true,
                "max-age" => parsed.max_age = seconds,
                "min-fresh" => parsed.min_fresh = seconds,
                _ => {}
            }
        }
        parsed
    }

    /// Whether the client refuses a response of this age without validation, however fresh it is.
    pub fn refuses(&self, age: Duration, lifetime: Duration) -> bool {
        self.no_cache
            || self.max_age.is_some_and(|most| age >= most)
            || self.min_fresh.is_some_and(|least| lifetime.saturating_sub(age) < least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::header_map;

    fn max_age(lines: &str) -> Option<u64> {
        ResponseDirectives::of(&header_map(lines), &[]).max_age.map(|age| age.as_secs())
    }

    #[test]
    fn max_age_in_its_spellings() {
        assert_eq!(max_age("cache-control: foo, MaX-AgE=0060"), Some(60));
        assert_eq!(max_age("cache-control: max-age=\"60\""), Some(60));
        assert_eq!(max_age("cache-control: x=\"a, max-age=60\", max-age=1"), Some(1));
        assert_eq!(max_age("cache-control: max-age=99999999999999999999999"), Some(MAX_SECONDS));
        assert_eq!(max_age("cache-control: max-age=-60"), Some(0));
    }

    #[test]
    fn a_valid_targeted_field_wins() {
        assert_eq!(max_age("cache-control: max-age=1\ncdn-cache-control: max-age=60"), Some(60));
        assert_eq!(max_age("cache-control: max-age=1\ncdn-cache-control: no-store"), None);
        assert_eq!(max_age("cache-control: max-age=1\ncdn-cache-control: max-age=\"60\""), Some(1));
        assert_eq!(max_age("cache-control: max-age=1\ncdn-cache-control: max-age=60, &&"), Some(1));
    }

    #[test]
    fn clients_bound_the_age() {
        let s = Duration::from_secs;
        let of = |lines| RequestDirectives::of(&header_map(lines));
        assert!(of("pragma: no-cache").refuses(s(0), s(60)));
        assert!(of("cache-control: max-age=0").refuses(s(0), s(60)));
        assert!(!of("cache-control: max-age=10").refuses(s(5), s(60)));
        assert!(of("cache-control: min-fresh=10").refuses(s(55), s(60)));
        assert_eq!(of("cache-control: max-stale"), RequestDirectives::default());
    }
}
