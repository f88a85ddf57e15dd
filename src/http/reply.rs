//! Answering a GET or HEAD from a whole response held in memory (RFC 9111 §4).

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, RANGE};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};

use super::range::{self, Selection};
use super::{Body, conditional, cors, problem};

/// The response itself, or the 304, 206 or 416 that the request calls for. `headers` are stored headers.
///
/// An answer to HEAD keeps its body, which the server measures and drops.
#[inline]
pub fn from_stored(
    method: &Method,
    request: &HeaderMap,
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
) -> Response<Body> {
    if status.is_success() && conditional::is_not_modified(request, &headers) {
        return response(StatusCode::NOT_MODIFIED, conditional::not_modified_headers(&headers), Body::Empty);
    }
    if let Some(range) = request.get(RANGE)
        && method == Method::GET
        && status == StatusCode::OK
        && !range::is_for_origin(request)
        && conditional::range_applies(request, &headers)
        && let Some(selection) = range::select(range.as_bytes(), body.len())
    {
        return partial(selection, headers, &body);
    }
    response(status, headers, Body::Full(body))
}

/// RFC 9110 §15.3.7 and §15.5.17.
#[cold]
fn partial(selection: Selection, mut headers: HeaderMap, body: &Bytes) -> Response<Body> {
    let (mut reply, range) = match selection {
        Selection::Part(part) => {
            headers.remove(CONTENT_LENGTH);
            let range = format!("{}-{}", part.start, part.end - 1);
            (response(StatusCode::PARTIAL_CONTENT, headers, Body::Full(body.slice(part))), range)
        }
        Selection::Unsatisfiable => {
            let mut reply =
                problem::response(StatusCode::RANGE_NOT_SATISFIABLE, "The range is outside the body.");
            reply.headers_mut().extend(cors::headers(&headers));
            if let Some(status) = headers.remove("cache-status") {
                reply.headers_mut().insert("cache-status", status);
            }
            (reply, "*".to_owned())
        }
    };
    let range = HeaderValue::try_from(format!("bytes {range}/{}", body.len())).expect("digits are valid");
    reply.headers_mut().insert(CONTENT_RANGE, range);
    reply
}

#[inline]
fn response(status: StatusCode, headers: HeaderMap, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}

#[cfg(test)]
mod tests {
    use http_body::Body as _;

    use super::*;
    use crate::http::header_map;

    fn reply(method: Method, status: StatusCode, request: &str) -> (u16, HeaderMap, u64) {
        let stored = header_map("etag: \"a\"\ncontent-type: text/plain");
        let (head, body) =
            from_stored(&method, &header_map(request), status, stored, "0123456789".into()).into_parts();
        (head.status.as_u16(), head.headers, body.size_hint().lower())
    }

    #[test]
    fn conditions_and_ranges_apply_to_successes_only() {
        let condition = "if-none-match: \"a\"\nrange: bytes=2-4";
        assert_eq!(reply(Method::GET, StatusCode::OK, condition), (304, header_map("etag: \"a\""), 0));
        assert_eq!(reply(Method::GET, StatusCode::NOT_FOUND, condition).0, 404);
        let (status, headers, length) = reply(Method::GET, StatusCode::OK, "range: bytes=2-4");
        assert_eq!((status, length), (206, 3));
        assert_eq!(headers[CONTENT_RANGE], "bytes 2-4/10");
        assert_eq!(reply(Method::GET, StatusCode::OK, "range: bytes=10-").1[CONTENT_RANGE], "bytes */10");
    }

    #[test]
    fn head_ignores_a_range() {
        let (status, _, length) = reply(Method::HEAD, StatusCode::OK, "range: bytes=2-4");
        assert_eq!((status, length), (200, 10));
    }
}
