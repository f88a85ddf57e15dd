//! The entity tags that responses on a route are given (RFC 9110 §8.8.3).
//!
//! An origin's validators may stay the same while the body changes, as when they miss an embedded row. So seawall adds
//! a hash of the body to the origin's tag, and takes it off again before the origin sees the tag:
//!
//! | The origin sends | Clients get    | The origin gets back |
//! |------------------|----------------|----------------------|
//! | `W/"v1"`         | `W/"v1-sw1f…"` | `W/"v1"`             |
//! | no tag           | `"sw1f…"`      | no condition         |

use std::borrow::Cow;

use http::header::{CONTENT_RANGE, ETAG, IF_MATCH, IF_NONE_MATCH};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::fields;

const MARK: &[u8] = b"sw";
const HASH_DIGITS: usize = 24;

/// Makes a response's tag name its exact body. Every instance computes it alike.
pub fn add_hash(response: &mut HeaderMap, body: &[u8]) {
    // A page of a list also says how long the list is, and a 304 cannot bring that up to date.
    let seed = xxh3_64(response.get(CONTENT_RANGE).map_or_default(HeaderValue::as_bytes));
    let hash = xxh3_128_with_seed(body, seed);
    let hash: &[u8; HASH_DIGITS] =
        &std::array::from_fn(|at| b"0123456789abcdef"[(hash >> (4 * at)) as usize % 16]);
    let tag = match response.get(ETAG).and_then(|tag| without_hash(tag.as_bytes())).as_deref() {
        Some(own) if let Some(open) = own.strip_suffix(b"\"") => [open, b"-", MARK, hash, b"\""].concat(),
        // Some origins leave the quotes out, and expect the tag back that way.
        Some(own) => [own, b"-", MARK, hash].concat(),
        None => [b"\"", MARK, hash, b"\""].concat(),
    };
    response.insert(ETAG, HeaderValue::from_bytes(&tag).expect("a valid value with hex digits added"));
}

/// Whether the response's tag names its exact body. Its `Last-Modified` then counts for nothing.
pub fn has_hash(response: &HeaderMap) -> bool {
    response.get(ETAG).is_some_and(|tag| before_hash(tag.as_bytes()).is_some())
}

/// The tag as the origin gave it, or `None` if it gave none.
pub fn without_hash(tag: &[u8]) -> Option<Cow<'_, [u8]>> {
    let Some((start, quote)) = before_hash(tag) else { return Some(tag.into()) };
    match start.strip_suffix(b"-") {
        Some(own) => Some([own, quote].concat().into()),
        // A proxy that compresses may have made the tag weak on its way.
        None if start.trim_prefix(b"W/") == b"\"" => None,
        None => Some(tag.into()),
    }
}

/// What comes before the hash, and the closing quote if there is one.
fn before_hash(tag: &[u8]) -> Option<(&[u8], &[u8])> {
    let (open, quote) = tag.split_at(tag.trim_suffix(b"\"").len());
    // Apache and Caddy add the coding to the tag of what they compress.
    let open = open.trim_suffix(b"-gzip").trim_suffix(b"-br").trim_suffix(b"-zstd");
    let (start, hash) = open.split_at(open.len().checked_sub(HASH_DIGITS)?);
    start.strip_suffix(MARK).filter(|_| hash.iter().all(u8::is_ascii_hexdigit)).map(|start| (start, quote))
}

/// Puts the origin's own tags in the conditions of a request that is passed to it.
///
/// A read's `If-None-Match` is left alone. The origin does not know the tag and sends the whole response, whereas with
/// its own it might wrongly answer 304.
pub fn restore_conditions(method: &Method, request: &mut HeaderMap) {
    restore_list(request, &IF_MATCH);
    if !method.is_safe() {
        restore_list(request, &IF_NONE_MATCH);
    }
}

fn restore_list(request: &mut HeaderMap, name: &HeaderName) {
    if fields::members(request, name).all(|tag| before_hash(tag).is_none()) {
        return;
    }
    let tags: Vec<_> = fields::members(request, name).filter_map(without_hash).collect();
    match HeaderValue::from_bytes(&tags.join(b", ".as_slice())) {
        Ok(list) if !list.is_empty() => request.insert(name, list),
        _ => request.remove(name),
    };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::header_map;

    fn tag(lines: &str, body: &str) -> String {
        let mut response = header_map(lines);
        add_hash(&mut response, body.as_bytes());
        assert!(has_hash(&response));
        response[ETAG].to_str().unwrap().into()
    }

    fn passed(method: Method, line: &str) -> HeaderMap {
        let mut request = header_map(line);
        restore_conditions(&method, &mut request);
        request
    }

    #[test]
    fn a_tag_follows_the_body_and_goes_back_as_it_came() {
        for own in ["\"v1\"", "W/\"a-b\"", "bare", "\"\"", "\"sw\"", "\"a,b\""] {
            let line = format!("etag: {own}");
            let given = tag(&line, "old");
            assert_ne!(given, tag(&line, "new"));
            assert_eq!(given, tag(&format!("etag: {given}"), "old"));
            let expected = header_map(&format!("if-match: \"x\", {own}"));
            assert_eq!(passed(Method::PUT, &format!("if-match: \"x\", {given}")), expected);
        }
        assert_ne!(tag("content-range: 0-1/5", "ab"), tag("content-range: 0-1/6", "ab"));
    }

    #[test]
    fn a_tag_that_the_origin_never_gave_does_not_reach_it_in_a_write() {
        let invented = tag("", "body");
        for line in
            ["if-match: ", "if-match: W/", "if-none-match: "].map(|start| start.to_owned() + &invented)
        {
            assert!(passed(Method::PATCH, &line).is_empty(), "{line}");
        }
        assert!(passed(Method::PUT, &format!("if-match: {}-gzip\"", invented.trim_suffix('"'))).is_empty());
        for line in ["if-match: *", "if-match: \"a\" ,\"b\"", &format!("if-none-match: {invented}")] {
            assert_eq!(passed(Method::GET, line), header_map(line));
        }
    }
}
