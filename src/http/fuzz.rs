use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};

use super::directives::RequestDirectives;
use super::encoding::Accepted;
use super::policy::{Fill, Policy};
use super::vary::Vary;
use super::{Body, header_map, reply};
use crate::fuzz;

/// A list's members in lower case, as a reader that knows nothing of quotes finds them.
fn members(headers: &HeaderMap, name: &str) -> Vec<String> {
    let lines = headers.get_all(name).iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    lines.map(|member| String::from_utf8_lossy(member.trim_ascii()).to_ascii_lowercase()).collect()
}

fn with_headers(seeds: &[&str], words: &str, check: impl Fn(HeaderMap)) {
    fuzz::bytes(seeds, words, |lines| fuzz::headers(lines).map(&check).is_some());
}

#[test]
fn cache_control_never_gives_more_than_it_says() {
    let seeds = [
        "cache-control: public, max-age=60, x=y, private\nage: 3",
        "cache-control: s-maxage=\"9\", stale-if-error=5, no-store\netag: \"a\"",
        "cdn-cache-control: max-age=60\nexpires: Thu, 01 Jan 2026 00:00:30 GMT\ndate: Thu Jan  1 00:00:00 2026",
    ];
    with_headers(&seeds, ", no-cache|, max-age=|, min-fresh=|, private|\ncache-control: |9999", |headers| {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_767_225_600);
        let fill = Fill::plain(now);
        let directives = members(&headers, "cache-control");
        let has = |name: &str| directives.iter().any(|directive| directive == name);
        let has_quotes = directives.iter().any(|directive| directive.contains('"'));
        if !has_quotes {
            assert!(RequestDirectives::of(&headers).no_store || !has("no-store"));
        }
        let Ok(policy) = Policy::of(&fill, StatusCode::OK, &headers) else { return };
        assert!(policy.initial_age.as_secs() <= 1 << 31);
        if !has_quotes && !headers.contains_key("cdn-cache-control") {
            assert!(!has("private") && !has("no-store"));
            assert!(
                policy.must_revalidate && policy.lifetime == Some(std::time::Duration::ZERO)
                    || !has("no-cache")
            );
        }
    });
}

#[test]
fn a_reply_is_the_body_or_the_part_of_it_that_it_names_or_a_304_that_was_asked_for() {
    const MODIFIED: &str = "Thu, 01 Jan 2026 00:00:00 GMT";
    let seeds = [
        "range: bytes=2-4",
        "range: bytes=-3\nif-range: \"a\"",
        "range: bytes=7-\nif-none-match: \"x\", W/\"a\"",
        &format!("if-modified-since: {MODIFIED}"),
    ];
    let (stored, whole) = (header_map(&format!("etag: \"a\"\nlast-modified: {MODIFIED}")), b"0123456789");
    with_headers(&seeds, "1|9|10|W/|\nif-range: \"b\"|2025", |request| {
        let body = Bytes::from_static(whole);
        let (head, body) =
            reply::from_stored(&Method::GET, &request, StatusCode::OK, stored.clone(), body.clone())
                .into_parts();
        let tags = members(&request, "if-none-match");
        match (head.status.as_u16(), body) {
            (200, Body::Full(body)) => assert_eq!(body, whole[..]),
            (206, Body::Full(part)) => {
                let (first, last) = (part[0] - b'0', part[part.len() - 1] - b'0');
                assert_eq!(head.headers["content-range"], format!("bytes {first}-{last}/10"));
                assert!(request.get("if-range").is_none_or(|tag| tag == "\"a\"" || tag == MODIFIED));
                let asked =
                    String::from_utf8_lossy(&request["range"].as_bytes()[6..]).replace([',', ' ', '\t'], "");
                let number = |digits: &str| digits.parse().unwrap_or(u8::MAX);
                let expected = match asked.split_once('-').unwrap() {
                    ("", suffix) => (10_u8.saturating_sub(number(suffix)), 9),
                    (from, to) => (number(from), number(to).min(9)),
                };
                assert_eq!((first, last), expected);
            }
            (304, Body::Empty) if tags.is_empty() => assert!(request.contains_key("if-modified-since")),
            (304, Body::Empty) => assert!(tags.iter().any(|tag| ["*", "\"a\"", "w/\"a\""].contains(&&**tag))),
            (416, _) => assert_eq!(head.headers["content-range"], "bytes */10"),
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn a_selector_holds_the_names_and_values_that_vary() {
    let seeds =
        ["vary: A, b\nvary: accept-encoding\na: 1\na: 2\nc: 3", "vary: accept-language\naccept-language: en"];
    with_headers(&seeds, ", c|\nb: |\nvary: |:", |headers| {
        let Some(vary) = Vary::of(&headers) else { return };
        let selector = vary.selector(&headers);
        assert_eq!(Vary::of_selector(&selector), vary);
        for name in
            members(&headers, "vary").iter().filter(|name| !["", "accept-encoding"].contains(&&***name))
        {
            assert_ne!(name, "*");
            let mut other = headers.clone();
            other.append(http::HeaderName::try_from(name).unwrap(), http::HeaderValue::from_static(""));
            assert_ne!(vary.selector(&other), selector);
        }
    });
}

#[test]
fn the_coding_asked_for_is_one_that_the_client_accepts() {
    let seeds = ["accept-encoding: gzip, deflate, br", "accept-encoding: br;q=0.5, gzip ; q=0.0, *;q=1"];
    with_headers(&seeds, ";q=0|;q=1|;level=9|, gzip|, br|, *", |mut headers| {
        let (class, offers) = (Accepted::of(&headers), members(&headers, "accept-encoding"));
        let wants = |names: &[&str]| {
            let parts = offers.iter().map(|offer| offer.split(';').map(str::trim_ascii).collect::<Vec<_>>());
            let is_zero = |part: &&str| ["q=0", "q=0.0"].contains(part);
            let named = parts.filter(|parts| names.contains(&parts[0]));
            named.map(|parts| !parts.iter().any(is_zero)).max()
        };
        if offers.iter().all(|offer| !offer.contains('"')) {
            match class {
                Accepted::Gzip => assert_eq!(wants(&["gzip", "x-gzip"]).or(wants(&["*"])), Some(true)),
                Accepted::Brotli => assert_eq!(wants(&["br"]), Some(true)),
                Accepted::Identity => {}
            }
        }
        class.ask(&mut headers);
        assert_eq!(Accepted::of(&headers), class);
    });
}
