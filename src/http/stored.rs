//! The headers that are kept with a response (RFC 9111 §3.1 and §3.2).

use std::time::SystemTime;

use http::header::{AGE, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::forward;

/// Whether a header describes the fill rather than the resource, so that no other client should get it.
pub fn is_per_exchange(name: &HeaderName) -> bool {
    let name = name.as_str();
    name.starts_with("x-b3-")
        || ["request-id", "requestid", "correlation-id", "trace-id"].iter().any(|end| name.ends_with(end))
        || matches!(
            name,
            "traceparent"
                | "tracestate"
                | "traceresponse"
                | "b3"
                | "sentry-trace"
                | "x-cloud-trace-context"
                | "x-amz-id-2"
                | "cf-ray"
                | "authentication-info"
        )
}

/// The headers to store, with a `Date` (RFC 9110 §6.6.1). `Age` and `Content-Length` are made for each reply.
pub fn headers(response: &HeaderMap, received: SystemTime) -> HeaderMap {
    let mut response = response.clone();
    forward::strip_hop_by_hop(&mut response);
    if !response.contains_key(DATE)
        && let Ok(date) = httpdate::fmt_http_date(received).try_into()
    {
        response.insert(DATE, date);
    }
    let kept = response
        .iter()
        .filter(|(name, _)| **name != AGE && **name != CONTENT_LENGTH && !is_per_exchange(name));
    kept.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// A copy to keep. Headers as they are received share their connection's buffer, and would keep all of it in memory.
pub fn detached(headers: &HeaderMap) -> HeaderMap {
    headers.iter().map(|(name, value)| (name.clone(), detached_value(value))).collect()
}

pub fn detached_value(value: &HeaderValue) -> HeaderValue {
    HeaderValue::from_bytes(value.as_bytes()).unwrap_or_else(|_| value.clone())
}

/// The headers of the full response that a 304 stands for. Judge and store them as if they had just arrived.
pub fn freshen(stored: &HeaderMap, not_modified: &HeaderMap) -> HeaderMap {
    // These describe the stored bytes, which have not changed.
    let describes_body = |name: &HeaderName| {
        [CONTENT_LENGTH, CONTENT_ENCODING, CONTENT_RANGE].contains(name)
            || (name == ETAG && stored.contains_key(ETAG))
    };
    let mut merged = stored.clone();
    // The old Date would make the validated response look as old as it was.
    merged.remove(DATE);
    for name in not_modified.keys().filter(|name| !describes_body(name)) {
        merged.remove(name);
        for value in not_modified.get_all(name) {
            merged.append(name, value.clone());
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::header_map;

    #[test]
    fn only_the_resources_headers_are_stored() {
        let response = header_map(
            "connection: x-hop\nx-hop: 1\nkeep-alive: 5\nx-request-id: 7\nage: 3\ncontent-length: 2\nlink: a\nlink: b",
        );
        let expected = header_map("link: a\nlink: b\ndate: Thu, 01 Jan 1970 00:00:00 GMT");
        assert_eq!(headers(&response, SystemTime::UNIX_EPOCH), expected);
    }

    #[test]
    fn a_304_updates_all_but_what_describes_the_body() {
        let stored = header_map("a: 1\nb: 1\nb: 2\ncontent-encoding: gzip\ndate: old");
        let merged = freshen(&stored, &header_map("b: 3\ncontent-length: 0\ncontent-encoding: br"));
        assert_eq!(merged, header_map("a: 1\nb: 3\ncontent-encoding: gzip"));
    }
}
