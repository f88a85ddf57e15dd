//! On a route, a validator names the exact body, and the origin sees only its own.

use std::sync::Arc;

use parking_lot::Mutex;

use super::proxy_to;
use crate::harness::{Origin, Seawall, respond, until};

const MODIFIED: &str = "Thu, 01 Jan 2026 00:00:00 GMT";

/// A PUT replaces the body, if its `If-Match` is absent or `etag`. The validators stay the same whatever the body.
async fn start(etag: Option<&'static str>, config: &str) -> (Seawall, Origin) {
    let body = Arc::new(Mutex::new("first body".into()));
    let origin = Origin::start(move |seen| {
        let condition = seen.headers.get("if-match").map(|tag| tag.to_str().unwrap());
        let headers: Vec<_> =
            etag.map(|tag| ("etag", tag)).into_iter().chain([("last-modified", MODIFIED)]).collect();
        std::future::ready(match seen.method.as_str() {
            "PUT" if condition.is_some() && condition != etag => respond(412, &[], ""),
            "PUT" => {
                *body.lock() = seen.body;
                respond(204, &[], "")
            }
            _ if Some(seen.header("if-none-match")) == etag => respond(304, &headers, ""),
            _ => respond(200, &headers, bytes::Bytes::clone(&body.lock())),
        })
    })
    .await;
    (proxy_to(&origin.url(), config).await, origin)
}

#[tokio::test]
async fn a_304_or_a_part_comes_only_for_the_very_body_that_the_client_has() {
    for etag in [Some("\"v1\""), Some("W/\"v1\""), None] {
        let (mut sea, _origin) = start(etag, "").await;
        let old = sea.get("/route/1").await.header("etag").to_owned();
        assert_eq!(sea.get_with("/route/1", &[("if-none-match", &old)]).await.status, 304);
        sea.send("PUT", "/route/1", &[], "other body").await;
        for _before_and_after_a_restart in 0..2 {
            for condition in [
                [("if-none-match", old.as_str()), ("if-modified-since", MODIFIED)].as_slice(),
                &[("if-none-match", etag.unwrap_or("\"x\""))],
                &[("if-modified-since", MODIFIED)],
                &[("range", "bytes=5-"), ("if-range", &old)],
                &[("range", "bytes=5-"), ("if-range", MODIFIED)],
            ] {
                let answer = sea.get_with("/route/1", condition).await;
                assert_eq!((answer.status, answer.text()), (200, "other body"), "{condition:?}");
            }
            let new = sea.get("/route/1").await.header("etag").to_owned();
            sea.restart().await;
            assert_eq!(sea.get_with("/route/1", &[("if-none-match", &new)]).await.status, 304);
        }
    }
}

#[tokio::test]
async fn a_write_with_the_tag_that_a_read_gave_succeeds() {
    for etag in [Some("\"v1\""), Some("W/\"v1\""), Some("v1"), None] {
        let (sea, origin) = start(etag, "").await;
        let given = sea.get("/route/1").await.header("etag").to_owned();
        for target in ["/route/1", "/elsewhere"] {
            assert_eq!(sea.send("PUT", target, &[("if-match", &given)], "new").await.status, 204, "{etag:?}");
            assert_eq!(origin.seen().last().unwrap().header("if-match"), etag.unwrap_or_default());
        }
        assert_eq!(sea.send("PUT", "/route/1", &[("if-match", "\"v0\"")], "new").await.status, 412);
    }
}

#[tokio::test]
async fn an_expired_entry_is_revalidated_with_the_origins_own_tag_and_keeps_the_clients() {
    for etag in [Some("\"v1\""), None] {
        let (sea, origin) = start(etag, "defaults = { ttl = '50ms', grace = '0s' }").await;
        let given = sea.get("/route/1").await.header("etag").to_owned();
        until("it has expired", async || sea.get("/route/1").await.reason() == "expired").await;
        assert_eq!(origin.seen()[1].header("if-none-match"), etag.unwrap_or_default());
        assert_eq!(sea.get("/route/1").await.header("etag"), given);
    }
}
