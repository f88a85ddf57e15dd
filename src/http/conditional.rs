//! Validators and conditional requests (RFC 9110 §13, RFC 9111 §4.3).

use http::header::{
    AGE, CACHE_CONTROL, CONTENT_LOCATION, DATE, ETAG, EXPIRES, IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH,
    IF_RANGE, IF_UNMODIFIED_SINCE, LAST_MODIFIED, RANGE, VARY,
};
use http::{HeaderMap, HeaderValue};

use super::fields;

/// A strong validator that every instance computes alike.
pub fn etag(body: &[u8]) -> HeaderValue {
    let tag = format!("\"{}\"", &blake3::hash(body).to_hex()[..24]);
    HeaderValue::try_from(tag).expect("hex digits in quotes are a valid header value")
}

/// Whether the request has a condition that only the origin may judge (RFC 9111 §4.3.2).
pub fn is_for_origin(request: &HeaderMap) -> bool {
    request.contains_key(IF_MATCH) || request.contains_key(IF_UNMODIFIED_SINCE)
}

/// Whether the client already has the stored response (RFC 9111 §4.3.2).
pub fn is_not_modified(request: &HeaderMap, stored: &HeaderMap) -> bool {
    if request.contains_key(IF_NONE_MATCH) {
        let ours = stored.get(ETAG).map(|tag| opaque(tag.as_bytes()));
        return fields::members(request, &IF_NONE_MATCH).any(|tag| tag == b"*" || Some(opaque(tag)) == ours);
    }
    let Some(since) = fields::date(request, &IF_MODIFIED_SINCE) else { return false };
    // Date is not used in place of Last-Modified: a row can change within the second that it names.
    fields::date(stored, &LAST_MODIFIED).is_some_and(|modified| modified <= since)
}

/// The part of an entity tag that weak comparison looks at (RFC 9110 §8.8.3.2).
fn opaque(tag: &[u8]) -> &[u8] {
    tag.trim_prefix(b"W/")
}

/// Whether a `Range` applies, given the request's `If-Range` (RFC 9110 §13.1.5).
pub(super) fn range_applies(request: &HeaderMap, stored: &HeaderMap) -> bool {
    let Some(condition) = request.get(IF_RANGE) else { return true };
    if condition.as_bytes().starts_with(b"\"") {
        return stored.get(ETAG) == Some(condition);
    }
    // A date is a strong validator only once its second is over (§8.8.2.2).
    stored.get(LAST_MODIFIED) == Some(condition)
        && fields::date(stored, &LAST_MODIFIED).is_some_and(|at| Some(at) < fields::date(stored, &DATE))
}

/// The headers of a 304 (RFC 9110 §15.4.5), with those that a browser checks on every cross-origin answer.
pub(super) fn not_modified_headers(stored: &HeaderMap) -> HeaderMap {
    let kept = stored.iter().filter(|(name, _)| {
        [AGE, CACHE_CONTROL, CONTENT_LOCATION, DATE, ETAG, EXPIRES, LAST_MODIFIED, VARY].contains(name)
            || matches!(name.as_str(), "cache-status" | "cdn-cache-control" | "via")
            || name.as_str().starts_with("access-control-")
    });
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// Makes one client's request ask for the whole response, which can then answer any client.
pub fn strip(request: &mut HeaderMap) {
    for name in [IF_NONE_MATCH, IF_MODIFIED_SINCE, IF_MATCH, IF_UNMODIFIED_SINCE, IF_RANGE, RANGE] {
        request.remove(name);
    }
}

/// Makes a stripped request ask whether `stored` is still good (RFC 9111 §4.3.1). False if it has no validator.
pub fn revalidate(request: &mut HeaderMap, stored: &HeaderMap) -> bool {
    let mut asked = false;
    for (validator, condition) in [(ETAG, IF_NONE_MATCH), (LAST_MODIFIED, IF_MODIFIED_SINCE)] {
        if let Some(value) = stored.get(validator) {
            request.insert(condition, value.clone());
            asked = true;
        }
    }
    asked
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::header_map;

    const THEN: &str = "Thu, 01 Jan 2026 00:00:00 GMT";
    const LATER: &str = "Thu, 01 Jan 2026 00:00:09 GMT";

    fn stored() -> HeaderMap {
        header_map(&format!("etag: \"a,b\"\nlast-modified: {THEN}\ndate: {LATER}"))
    }

    #[test]
    fn entity_tags_compare_weakly_and_outrank_dates() {
        let has = |lines: &str| is_not_modified(&header_map(lines), &stored());
        assert!(has("if-none-match: \"x\", W/\"a,b\""));
        assert!(has("if-none-match: *"));
        assert!(has(&format!("if-modified-since: {THEN}")));
        assert!(!has(&format!("if-none-match: \"x\"\nif-modified-since: {LATER}")));
        assert!(!has("if-modified-since: Wed, 31 Dec 2025 23:59:59 GMT"));
        assert!(!has(""));
    }

    #[test]
    fn if_range_compares_strongly() {
        let applies = |value: &str| range_applies(&header_map(&format!("if-range: {value}")), &stored());
        assert!(applies("\"a,b\"") && applies(THEN));
        assert!(!applies("W/\"a,b\"") && !applies(LATER));
    }

    #[test]
    fn revalidation_replaces_the_clients_conditions() {
        let mut request = header_map("if-none-match: \"mine\"\nrange: bytes=0-1");
        strip(&mut request);
        assert!(revalidate(&mut request, &stored()));
        assert_eq!(request, header_map(&format!("if-none-match: \"a,b\"\nif-modified-since: {THEN}")));
    }
}
