//! What the origin and the client see of each other, and connections to the origin.

use super::wire::{OK, Wire, WireOrigin};
use super::{answering, proxy_to};
use crate::harness::{Origin, respond};

const HOPS: &str = "connection: x-hop\nx-hop: 1\nkeep-alive: timeout=5\nproxy-connection: keep-alive\nte: gzip\n\
                    proxy-authorization: a\nproxy-authenticate: a\nupgrade: foo\nx-kept: 1";

fn assert_no_hops(head: &str) {
    for name in HOPS.lines().map(|line| line.split_once(':').unwrap().0) {
        assert_eq!(head.contains(&format!("\n{name}:")), name == "x-kept", "{name} in {head}");
    }
}

#[tokio::test]
async fn hop_by_hop_headers_stop_here_in_both_directions() {
    let (sea, origin) = WireOrigin::behind("").await;
    for (method, target) in [("GET", "/route/1"), ("GET", "/plain"), ("POST", "/other")] {
        let request = format!("{method} {target} HTTP/1.1\nhost: a\n{HOPS}\n\n");
        let mut client = Wire::to(&sea, &request).await;
        let response = format!(
            "HTTP/1.1 200 OK\n{HOPS}\nconnection: close\ncache-control: max-age=600\ncontent-length: 0\n\n"
        );
        assert_no_hops(&origin.accept().await.answer(&response).await);
        assert_no_hops(&client.head().await);
        if method == "GET" {
            client.send(&request).await;
            let hit = client.head().await;
            assert!(hit.contains("detail=memory"));
            assert_no_hops(&hit);
        }
    }
}

#[tokio::test]
async fn a_header_named_in_connection_is_in_neither_the_key_nor_the_fill() {
    let origin =
        Origin::start(async |seen| respond(200, &[], format!("{:?}", seen.headers.get("x-tenant")))).await;
    let sea = proxy_to(&origin.url(), "").await;
    assert_eq!(
        sea.get_with("/route/1", &[("x-tenant", "a"), ("connection", "x-tenant")]).await.text(),
        "None"
    );
    assert_eq!(sea.get_with("/route/1", &[("x-tenant", "a")]).await.text(), "Some(\"a\")");
}

#[tokio::test]
async fn the_origin_learns_who_asked() {
    let (sea, origin) = answering(&[], "").await;
    sea.get("/plain").await;
    sea.send("POST", "/", &[("x-forwarded-for", "192.0.2.1"), ("x-forwarded-proto", "https")], "").await;
    let names = ["host", "via", "x-forwarded-for", "x-forwarded-proto", "x-forwarded-host"];
    let seen: Vec<_> =
        origin.seen().iter().map(|seen| names.map(|name| seen.headers[name].clone())).collect();
    assert_eq!(seen[0], ["api.test", "1.1 seawall", "127.0.0.1", "http", "api.test"]);
    assert_eq!(seen[1], ["api.test", "1.1 seawall", "192.0.2.1, 127.0.0.1", "https", "api.test"]);

    let (sea, origin) = answering(&[], "origin.preserve_host = false").await;
    sea.get("/").await;
    assert!(origin.url().ends_with(origin.seen()[0].headers["host"].to_str().unwrap()));
}

#[tokio::test]
async fn old_and_unusual_messages_get_through() {
    let (sea, origin) = WireOrigin::behind("").await;
    for (request, sent) in [
        ("GET /old HTTP/1.0\n", "GET /old HTTP/1.1\n"),
        ("GET http://b/absolute?x HTTP/1.1\nhost: a\n", "GET /absolute?x HTTP/1.1\nhost: b\n"),
        ("OPTIONS * HTTP/1.1\nhost: a\n", "OPTIONS * HTTP/1.1\n"),
        ("PROPFIND /a/../b//c%2Fd HTTP/1.1\nhost: a\n", "PROPFIND /a/../b//c%2Fd HTTP/1.1\n"),
        ("GET /q?f[a]={b:1}|^é HTTP/1.1\nhost: a\n", "GET /q?f[a]={b:1}|^"),
    ] {
        let mut client = Wire::to(&sea, &format!("{request}\n")).await;
        let seen = origin.accept().await.answer("HTTP/1.0 200 OK\nx-folded: a\n b\n\nuntil the close").await;
        assert!(seen.starts_with(sent), "{seen}");
        assert!(client.until("until the close").await.contains("x-folded: a b\n"));
    }
}

#[tokio::test]
async fn a_get_on_a_connection_that_closes_is_retried_once() {
    let (sea, origin) = WireOrigin::behind("").await;
    let mut client = Wire::get(&sea, "/1").await;
    let mut pooled = origin.accept().await;
    pooled.answer(OK).await;
    client.until("ok").await;

    client.send("GET /2 HTTP/1.1\nhost: a\n\n").await;
    pooled.head().await;
    drop(pooled);
    let mut pooled = origin.accept().await;
    assert!(pooled.answer(OK).await.starts_with("GET /2"));
    assert!(client.until("ok").await.starts_with("HTTP/1.1 200"));

    client.send("GET /3 HTTP/1.1\nhost: a\n\n").await;
    pooled.head().await;
    drop(pooled);
    origin.accept().await.head().await;
    assert_eq!(client.status().await, 502);
}

#[tokio::test]
async fn a_post_that_may_have_been_sent_is_never_retried() {
    let (sea, origin) = WireOrigin::behind("").await;
    let mut client = Wire::get(&sea, "/1").await;
    let mut pooled = origin.accept().await;
    pooled.answer(OK).await;
    client.until("ok").await;

    client.send("POST /pay HTTP/1.1\nhost: a\ncontent-length: 0\n\n").await;
    // On a slow machine the pooled connection is by now too old for a POST, and is closed unused.
    if tokio::io::AsyncBufReadExt::fill_buf(&mut pooled.0).await.unwrap().is_empty() {
        pooled = origin.accept().await;
    }
    assert!(pooled.head().await.starts_with("POST /pay"));
    drop(pooled);
    assert_eq!(client.status().await, 502);
    let _client = Wire::get(&sea, "/next").await;
    assert!(origin.accept().await.head().await.starts_with("GET /next"));
}

#[tokio::test]
async fn an_origin_that_gives_no_response_gives_a_problem() {
    let (sea, origin) = WireOrigin::behind("origin.timeout = '200ms'").await;
    let silent = sea.get("/route/1").await;
    assert_eq!((silent.status, silent.header("content-type")), (504, "application/problem+json"));
    drop(origin);
    let gone = sea.send("POST", "/", &[], "").await;
    assert_eq!((gone.status, gone.reason()), (502, "origin-error"));
    assert_eq!(gone.json()["detail"], "the origin cannot be reached");
    assert!(sea.log().contains("the origin did not answer in time"));
}
