//! A page on another site can read seawall's own errors wherever the origin lets it read answers.

use serde_json::json;

use super::proxy_to;
use super::wire::Wire;
use crate::harness::{Answer, Browser, Origin, Seawall, respond};

const APP: &str = "https://app.test";

/// The origin allows `APP` everywhere but under `/closed`, and every page under `/open`.
async fn start(config: &str) -> (Seawall, Origin) {
    let origin = Origin::start(async |seen| match seen.target.split('/').nth(1).unwrap() {
        "open" => respond(200, &[("access-control-allow-origin", "*")], ""),
        part if part == "closed" || seen.header("origin") != APP => respond(200, &[], ""),
        _ => respond(
            200,
            &[("access-control-allow-origin", APP), ("access-control-allow-credentials", "true")],
            "ok",
        ),
    })
    .await;
    (proxy_to(&origin.url(), config).await, origin)
}

fn permission(answer: &Answer) -> (u16, &str, &str) {
    (
        answer.status,
        answer.header("access-control-allow-origin"),
        answer.header("access-control-allow-credentials"),
    )
}

#[tokio::test]
async fn an_error_allows_only_what_the_origin_has_been_seen_to_allow() {
    let (sea, origin) = start("origin.timeout = '500ms'").await;
    let ask = async |page, target| sea.get_with(target, &[("origin", page)]).await;
    for (page, target) in [(APP, "/route/1"), (APP, "/closed/1"), ("https://evil.test", "/route/1")] {
        ask(page, target).await;
    }
    origin.hold();
    assert_eq!(permission(&ask(APP, "/route/2").await), (504, APP, "true"));
    assert_eq!(permission(&ask("https://new.test", "/route/2").await), (504, "", ""));
    origin.release();
    sea.get("/open/1").await;
    origin.stop().await;
    assert_eq!(permission(&ask(APP, "/unseen").await), (502, APP, "true"));
    assert_eq!(permission(&sea.send("POST", "/route/2", &[("origin", APP)], "").await), (502, APP, "true"));
    assert_eq!(permission(&ask("https://new.test", "/open/2").await), (502, "*", ""));
    assert_eq!(permission(&ask(APP, "/closed/2").await), (502, "", ""));
    assert_eq!(permission(&ask("https://evil.test", "/route/2").await), (502, "", ""));
    assert_eq!(
        permission(&sea.get_with("/route/2", &[("origin", APP), ("host", "other.test")]).await),
        (502, "", "")
    );
    let beyond = sea.get_with("/route/1", &[("origin", APP), ("range", "bytes=5-")]).await;
    assert_eq!(beyond.header("access-control-allow-origin"), APP);
}

#[tokio::test]
async fn the_503_past_max_connections_can_be_read() {
    let (sea, _origin) = start("limits.max_connections = 1").await;
    let request = format!("GET /route/1 HTTP/1.1\nhost: a\norigin: {APP}\n\n");
    let mut first = Wire::to(&sea, &request).await;
    assert_eq!(first.status().await, 200);
    let head = Wire::to(&sea, &request).await.head().await;
    assert!(
        head.contains(" 503 ") && head.contains(&format!("access-control-allow-origin: {APP}")),
        "{head}"
    );
}

#[tokio::test]
async fn preflights_have_an_allowance_of_their_own_and_past_it_get_the_origins_last_answer() {
    let (sea, origin) = start("rate_limit.limit = '2/h'").await;
    let preflight = async |target| {
        sea.send("OPTIONS", target, &[("origin", APP), ("access-control-request-method", "PUT")], "").await
    };
    for _ in 0..30 {
        assert_eq!(permission(&preflight("/route/1").await), (200, APP, "true"));
    }
    assert_eq!([preflight("/route/2").await.status, preflight("/other").await.status], [200, 429]);
    assert_eq!(origin.total(), 20);
    for status in [200, 200, 429] {
        assert_eq!(
            permission(&sea.send("PUT", "/route/1", &[("origin", APP)], "").await),
            (status, APP, "true")
        );
    }
}

#[tokio::test]
async fn a_browser_reads_a_429_with_its_retry_after_and_a_502() {
    let api = Origin::start(async |seen| {
        let allowed = [("access-control-allow-headers", "x-app"), ("access-control-max-age", "0")];
        respond(200, &[("access-control-allow-origin", seen.header("origin")), allowed[0], allowed[1]], "")
    })
    .await;
    let site = Origin::start(async |_| respond(200, &[("content-type", "text/html")], "<p>app")).await;
    let (sea, browser) = (proxy_to(&api.url(), "rate_limit.limit = '3/h'").await, Browser::start().await);
    browser.open(&site.url()).await;
    let fetch = format!(
        "fetch({:?}, {{ method: 'POST', headers: {{ 'x-app': '1' }} }})
            .then(it => [it.status, it.headers.has('retry-after')], String)",
        sea.url("/route/1")
    );
    for _ in 0..2 {
        assert_eq!(browser.value(&fetch).await, json!([200, false]));
    }
    api.stop().await;
    assert_eq!(browser.value(&fetch).await, json!([502, false]));
    assert_eq!(browser.value(&fetch).await, json!([429, true]));
}
