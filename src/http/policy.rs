//! Whether a response may be stored and shared, and for how long (RFC 9111 §3 and §4.2).

use std::time::{Duration, SystemTime};

use http::header::{AGE, CONTENT_TYPE, DATE, ETAG, EXPIRES, LAST_MODIFIED, SET_COOKIE};
use http::{HeaderMap, StatusCode};

use super::directives::{self, ResponseDirectives};
use super::fields;
use super::vary::Vary;

/// The circumstances of a fill, which is always a GET without a body.
#[derive(Clone, Copy, Debug)]
pub struct Fill<'a> {
    /// A route supplies a lifetime of its own, and has dealt with credentials through its key.
    pub on_route: bool,
    pub has_credentials: bool,
    /// The request's `Range` is in its key, so a 206 is the whole answer to it.
    pub has_keyed_range: bool,
    /// The route's `override_origin`: directive names, or `expires`.
    pub disregarded: &'a [String],
    pub sent: SystemTime,
    pub received: SystemTime,
}

/// The terms on which a response may be reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// The origin's explicit lifetime, which `initial_age` counts against. Absent only on a route.
    pub lifetime: Option<Duration>,
    pub initial_age: Duration,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    /// Never to be served once stale. The two allowances above are then absent.
    pub must_revalidate: bool,
    /// May be stored for, and may answer, requests that carry credentials.
    pub shareable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unstorable {
    Status,
    NoStore,
    Private,
    /// `no-cache`, with no validator to revalidate by.
    NoCache,
    SetCookie,
    Token,
    EventStream,
    VaryStar,
    Credentials,
    NoLifetime,
    /// Stale on arrival, with no validator and no leave to serve it stale.
    Expired,
}

impl Policy {
    pub fn of(fill: &Fill<'_>, status: StatusCode, headers: &HeaderMap) -> Result<Self, Unstorable> {
        let directives = ResponseDirectives::of(headers, fill.disregarded);
        let status = if status == StatusCode::PARTIAL_CONTENT && fill.has_keyed_range {
            StatusCode::OK
        } else {
            status
        };
        forbidden(&directives, status, headers).map_or(Ok(()), Err)?;

        // §3.5 lets `public` and `must-revalidate` suffice, but frameworks send those with private pages too.
        let for_shared_caches = directives.s_maxage.or(directives.max_age.filter(|_| directives.targeted));
        let shareable = !directives.no_cache && for_shared_caches.is_some_and(|lifetime| !lifetime.is_zero());
        if fill.has_credentials && !fill.on_route && !shareable {
            return Err(Unstorable::Credentials);
        }

        let explicit = lifetime(&directives, headers, fill.received);
        let marked_cacheable = explicit.is_some() || (directives.public && !status.is_server_error());
        if !marked_cacheable && !matches!(status.as_u16(), 200 | 404 | 410) {
            return Err(Unstorable::Status);
        }
        let lifetime = if directives.no_cache { Some(Duration::ZERO) } else { explicit };
        if lifetime.is_none() && !fill.on_route {
            return Err(Unstorable::NoLifetime);
        }

        // §5.2.2.10 has s-maxage imply proxy-revalidate, but an origin that adds a stale allowance means it.
        let allows_stale = directives.stale_while_revalidate.or(directives.stale_if_error).is_some();
        let must_revalidate = directives.no_cache
            || directives.must_revalidate
            || directives.proxy_revalidate
            || (directives.s_maxage.is_some() && !allows_stale);
        let initial_age = initial_age(fill, headers);
        let has_validator = headers.contains_key(ETAG) || headers.contains_key(LAST_MODIFIED);
        let is_stale = lifetime.is_some_and(|lifetime| lifetime <= initial_age);
        if is_stale && !has_validator && (must_revalidate || !allows_stale) {
            return Err(if directives.no_cache { Unstorable::NoCache } else { Unstorable::Expired });
        }
        Ok(Self {
            lifetime,
            initial_age,
            stale_while_revalidate: directives.stale_while_revalidate.filter(|_| !must_revalidate),
            stale_if_error: directives.stale_if_error.filter(|_| !must_revalidate),
            must_revalidate,
            shareable,
        })
    }
}

/// What rules a response out whoever asked for it and however fresh it is.
fn forbidden(directives: &ResponseDirectives, status: StatusCode, headers: &HeaderMap) -> Option<Unstorable> {
    // These answer a request's conditions or range, and are not the resource.
    let is_partial = status.is_informational() || matches!(status.as_u16(), 206 | 304 | 412 | 416);
    // RFC 6585: these are about one client, whatever lifetime a blanket rule gave them.
    let is_personal = matches!(status.as_u16(), 428 | 429 | 431 | 511);
    let media_type = headers.get(CONTENT_TYPE).map(|value| fields::split_once(value.as_bytes(), b';').0);
    if is_partial || is_personal || (directives.must_understand && status.canonical_reason().is_none()) {
        Some(Unstorable::Status)
    } else if directives.no_store && !directives.must_understand {
        Some(Unstorable::NoStore)
    } else if directives.private {
        Some(Unstorable::Private)
    } else if headers.contains_key(SET_COOKIE) {
        Some(Unstorable::SetCookie)
    } else if media_type.is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"text/event-stream")) {
        Some(Unstorable::EventStream)
    } else if Vary::of(headers).is_none() {
        Some(Unstorable::VaryStar)
    } else {
        None
    }
}

/// §4.2.1.
fn lifetime(directives: &ResponseDirectives, headers: &HeaderMap, received: SystemTime) -> Option<Duration> {
    if directives.ignore_expires || !headers.contains_key(EXPIRES) {
        return directives.s_maxage.or(directives.max_age);
    }
    let date = fields::date(headers, &DATE).unwrap_or(received);
    // §5.3: an invalid date is in the past.
    Some(fields::date(headers, &EXPIRES).and_then(|at| at.duration_since(date).ok()).unwrap_or_default())
}

/// §4.2.3.
fn initial_age(fill: &Fill<'_>, headers: &HeaderMap) -> Duration {
    // Without an Age the response was made for this request, so the wait for it is work and not transit.
    let delay = fill.received.duration_since(fill.sent).unwrap_or_default();
    let stated = fields::members(headers, &AGE).next().and_then(directives::seconds);
    let corrected = stated.map_or(Duration::ZERO, |age| age + delay);
    if fill.on_route {
        // An origin whose clock runs slow must not use up the route's lifetime.
        return corrected;
    }
    // Date is rounded down to the second, so the first second of the difference may be none at all.
    let since_date = fields::date(headers, &DATE).and_then(|date| fill.received.duration_since(date).ok());
    corrected.max(since_date.unwrap_or_default().saturating_sub(Duration::from_secs(1)))
}

#[cfg(test)]
impl Fill<'_> {
    pub fn plain(now: SystemTime) -> Self {
        Self {
            on_route: true,
            has_credentials: false,
            has_keyed_range: false,
            disregarded: &[],
            sent: now,
            received: now,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Unstorable::*;
    use super::*;
    use crate::http::header_map;

    const NOW: &str = "Thu, 01 Jan 2026 00:00:00 GMT";

    fn fill(on_route: bool) -> Fill<'static> {
        let now = httpdate::parse_http_date(NOW).unwrap();
        Fill { on_route, ..Fill::plain(now) }
    }

    fn policy(fill: Fill<'_>, status: u16, lines: &str) -> Result<Policy, Unstorable> {
        Policy::of(&fill, StatusCode::from_u16(status).unwrap(), &header_map(lines))
    }

    fn lifetime(fill: Fill<'_>, status: u16, lines: &str) -> Result<Option<u64>, Unstorable> {
        policy(fill, status, lines).map(|policy| policy.lifetime.map(|lifetime| lifetime.as_secs()))
    }

    #[test]
    fn only_routes_have_a_default_lifetime() {
        for status in [200, 404, 410] {
            assert_eq!(lifetime(fill(true), status, ""), Ok(None));
            assert_eq!(lifetime(fill(false), status, &format!("last-modified: {NOW}")), Err(NoLifetime));
        }
        assert_eq!(lifetime(fill(true), 301, ""), Err(Status));
        assert_eq!(lifetime(fill(true), 500, "cache-control: public"), Err(Status));
        assert_eq!(lifetime(fill(true), 301, "cache-control: max-age=9"), Ok(Some(9)));
    }

    #[test]
    fn some_responses_are_never_stored() {
        for (status, line, why) in [
            (206, "x: y", Status),
            (304, "x: y", Status),
            (429, "x: y", Status),
            (431, "x: y", Status),
            (200, "cache-control: No-Store", NoStore),
            (200, "cache-control: private=\"x\"", Private),
            (200, "cache-control: no-cache", NoCache),
            (200, "set-cookie: a=b", SetCookie),
            (200, "content-type: Text/Event-Stream; charset=utf-8", EventStream),
            (200, "vary: accept, *", VaryStar),
            (200, "age: 60", Expired),
        ] {
            for on_route in [true, false] {
                let lines = format!("cache-control: public, max-age=60\n{line}");
                assert_eq!(policy(fill(on_route), status, &lines), Err(why), "{line}");
            }
        }
    }

    #[test]
    fn lifetimes_in_order_of_precedence() {
        let expires = "expires: Thu, 01 Jan 2026 00:00:30 GMT";
        let of = |lines: &str| lifetime(fill(false), 200, lines);
        assert_eq!(of(expires), Ok(Some(30)));
        assert_eq!(of(&format!("{expires}\ncache-control: max-age=5")), Ok(Some(5)));
        assert_eq!(of("cache-control: max-age=5, s-maxage=7"), Ok(Some(7)));
        assert_eq!(of("expires: 0"), Err(Expired));
    }

    #[test]
    fn credentials_need_the_origins_leave_off_a_route() {
        let fill = Fill { has_credentials: true, ..fill(false) };
        for value in [
            "max-age=5",
            "public, max-age=5",
            "max-age=5, must-revalidate",
            "s-maxage=0, max-age=5",
            "s-maxage=5, no-cache",
            "max-age=5\ncdn-cache-control: public",
        ] {
            assert_eq!(
                policy(fill, 200, &format!("etag: \"a\"\ncache-control: {value}")),
                Err(Credentials),
                "{value}"
            );
        }
        for line in ["cache-control: s-maxage=5", "cdn-cache-control: max-age=5"] {
            assert!(policy(fill, 200, line).unwrap().shareable);
        }
    }

    #[test]
    fn a_route_can_disregard_the_rails_defaults() {
        let rails = "cache-control: max-age=0, private, must-revalidate\nexpires: 0";
        assert_eq!(policy(fill(true), 200, rails), Err(Private));
        let names = ["max-age", "private", "must-revalidate"].map(String::from);
        let fill = Fill { disregarded: &names, ..fill(true) };
        assert_eq!(policy(fill, 200, rails), Ok(Policy::default()));
        assert_eq!(policy(fill, 500, rails), Err(Status));
    }

    #[test]
    fn revalidation_cancels_stale_allowances() {
        let of =
            |value: &str| policy(fill(false), 200, &format!("etag: \"a\"\ncache-control: {value}")).unwrap();
        assert_eq!(of("max-age=1, must-revalidate, stale-if-error=9").stale_if_error, None);
        assert!(of("s-maxage=1").must_revalidate);
        assert!(of("s-maxage=1, stale-while-revalidate=9").stale_while_revalidate.is_some());
        let no_cache = of("max-age=60, no-cache");
        assert!(no_cache.must_revalidate && no_cache.lifetime == Some(Duration::ZERO));
    }

    #[test]
    fn an_old_date_ages_a_response_only_off_a_route() {
        let lines = "cache-control: max-age=99\ndate: Wed, 31 Dec 2025 23:59:00 GMT\nage: 5, 70";
        assert_eq!(policy(fill(false), 200, lines).unwrap().initial_age.as_secs(), 59);
        assert_eq!(policy(fill(true), 200, lines).unwrap().initial_age.as_secs(), 5);
    }
}
