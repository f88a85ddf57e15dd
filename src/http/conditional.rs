//! Validators and conditional requests (RFC 9110 §13, RFC 9111 §4.3).

use http::header::{
    CONTENT_LOCATION, DATE, ETAG, IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, IF_UNMODIFIED_SINCE,
    LAST_MODIFIED, RANGE,
};
use http::{HeaderMap, HeaderValue};

use super::{etag, fields, range};

/// Whether the request has a condition that only the origin may judge (RFC 9111 §4.3.2).
pub fn is_for_origin(request: &HeaderMap) -> bool {
    request.contains_key(IF_MATCH)
        || request.contains_key(IF_UNMODIFIED_SINCE)
        || (request.contains_key(IF_RANGE) && range::is_for_origin(request))
}

/// Whether the client already has the stored response (RFC 9111 §4.3.2).
pub fn is_not_modified(request: &HeaderMap, stored: &HeaderMap) -> bool {
    if request.contains_key(IF_NONE_MATCH) {
        let ours = stored.get(ETAG).map(|tag| opaque(tag.as_bytes()));
        return fields::members(request, &IF_NONE_MATCH).any(|tag| tag == b"*" || Some(opaque(tag)) == ours);
    }
    let Some(since) = fields::date(request, &IF_MODIFIED_SINCE) else { return false };
    // Date is not used in place of Last-Modified: a row can change within the second that it names.
    !etag::has_hash(stored) && fields::date(stored, &LAST_MODIFIED).is_some_and(|modified| modified <= since)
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
    !etag::has_hash(stored)
        && stored.get(LAST_MODIFIED) == Some(condition)
        && fields::date(stored, &LAST_MODIFIED).is_some_and(|at| Some(at) < fields::date(stored, &DATE))
}

/// The headers of a 304 (RFC 9110 §15.4.5): all but those about the body. Others, such as a count of all results, can
/// change while the body does not.
pub(super) fn not_modified_headers(stored: &HeaderMap) -> HeaderMap {
    let kept = stored
        .iter()
        .filter(|(name, _)| !name.as_str().starts_with("content-") || **name == CONTENT_LOCATION);
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// Makes one client's request ask for the whole response, which can then answer any client.
pub fn strip(request: &mut HeaderMap) {
    for name in [IF_NONE_MATCH, IF_MODIFIED_SINCE, IF_MATCH, IF_UNMODIFIED_SINCE, IF_RANGE] {
        request.remove(name);
    }
    if !range::is_for_origin(request) {
        request.remove(RANGE);
    }
}

/// Makes a stripped request ask whether `stored` is still good (RFC 9111 §4.3.1). False if the origin gave it no
/// validator.
pub fn revalidate(request: &mut HeaderMap, stored: &HeaderMap) -> bool {
    let tag =
        stored.get(ETAG).and_then(|tag| HeaderValue::from_bytes(&etag::without_hash(tag.as_bytes())?).ok());
    let conditions = [(IF_NONE_MATCH, tag), (IF_MODIFIED_SINCE, stored.get(LAST_MODIFIED).cloned())];
    let before = request.len();
    request.extend(conditions.into_iter().filter_map(|(name, value)| Some((name, value?))));
    request.len() > before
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
