//! What is stored, and how it is served.

use std::io::Read;

use super::wire::{OK, Wire, WireOrigin};
use super::{answering, proxy_to};
use crate::harness::{Origin, respond, until};

const FRESH: (&str, &str) = ("cache-control", "max-age=600");
const BOTH: [&str; 2] = ["/route/1", "/plain"];

fn gzip(text: &str) -> Vec<u8> {
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(text.as_bytes(), Default::default()).read_to_end(&mut packed).unwrap();
    packed
}

#[tokio::test]
async fn off_a_route_only_an_explicit_lifetime_is_cached() {
    let (sea, origin) = answering(&[("last-modified", "Wed, 01 Jan 2020 00:00:00 GMT")], "").await;
    for _ in 0..2 {
        sea.expect("/plain", "0123456789", "no-lifetime").await;
    }
    assert_eq!(origin.total(), 2);
}

#[tokio::test]
async fn a_hit_has_the_origins_age_and_not_its_request_id() {
    let (sea, _origin) = answering(&[FRESH, ("age", "100"), ("x-request-id", "first")], "").await;
    for target in BOTH {
        assert_eq!(sea.get(target).await.header("x-request-id"), "first");
        let hit = sea.get(target).await;
        assert_eq!((hit.reason(), hit.header("x-request-id")), ("memory", ""));
        assert!(hit.header("age").parse::<u32>().unwrap() >= 100);
    }
}

#[tokio::test]
async fn a_route_adds_an_etag_and_answers_304() {
    let (sea, origin) = answering(&[], "").await;
    let etag = sea.get("/route/1").await.header("etag").to_owned();
    // The second URL is cold, and has the same body.
    for target in ["/route/1", "/route/2"] {
        let answer = sea.get_with(target, &[("if-none-match", &etag)]).await;
        assert_eq!((answer.status, answer.header("etag"), answer.text()), (304, etag.as_str(), ""));
        sea.expect(target, "0123456789", "memory").await;
    }
    assert!(origin.seen().iter().all(|seen| seen.header("if-none-match").is_empty()));
}

#[tokio::test]
async fn a_head_or_a_range_never_stands_for_the_whole() {
    let origin = Origin::start(async |seen| match seen.header("range") {
        "" => respond(200, &[FRESH], "0123456789"),
        _ => respond(206, &[FRESH, ("content-range", "bytes 2-4/10")], "234"),
    })
    .await;
    let sea = proxy_to(&origin.url(), "").await;
    for (by_head, by_range) in [("/route/1", "/route/2"), ("/plain/1", "/plain/2")] {
        for _cold_then_cached in 0..2 {
            let head = sea.send("HEAD", by_head, &[], "").await;
            assert_eq!((head.status, head.header("content-length"), head.text()), (200, "10", ""));
            assert_eq!(sea.get(by_head).await.text(), "0123456789");
            let part = sea.get_with(by_range, &[("range", "bytes=2-4")]).await;
            assert_eq!(
                (part.status, part.header("content-range"), part.text()),
                (206, "bytes 2-4/10", "234")
            );
            assert_eq!(sea.get(by_range).await.text(), "0123456789");
        }
        let beyond = sea.get_with(by_range, &[("range", "bytes=10-")]).await;
        assert_eq!((beyond.status, beyond.reason()), (416, "memory"));
    }
    assert_eq!(origin.total(), 2 + 4);
}

#[tokio::test]
async fn a_short_body_and_an_unasked_206_or_304_are_not_stored() {
    let (sea, origin) = WireOrigin::behind("defaults.fill_as_client = true").await;
    let fresh = "cache-control: max-age=600\nconnection: close";
    for (n, (response, status)) in [
        (format!("HTTP/1.1 200 OK\n{fresh}\ncontent-length: 9\n\nshort"), 502),
        (format!("HTTP/1.1 200 OK\n{fresh}\ntransfer-encoding: chunked\n\n5\nshort\n"), 502),
        (format!("HTTP/1.1 206 Partial\n{fresh}\ncontent-range: bytes 0-1/9\ncontent-length: 2\n\nsh"), 206),
        (format!("HTTP/1.1 304 Not Modified\n{fresh}\n\n"), 304),
    ]
    .into_iter()
    .enumerate()
    {
        for target in [format!("/route/{n}"), format!("/plain/{n}")] {
            let mut client = Wire::get(&sea, &target).await;
            origin.accept().await.answer(&response).await;
            assert_eq!(client.status().await, status, "{response}");
            let mut client = Wire::get(&sea, &target).await;
            origin.accept().await.answer(&OK.replacen('\n', "\nconnection: close\n", 1)).await;
            client.until("\n\nok").await;
        }
    }
}

#[tokio::test]
async fn a_get_with_a_body_is_passed_on_and_not_stored() {
    let origin = Origin::start(async |seen| respond(200, &[FRESH], seen.body)).await;
    let sea = proxy_to(&origin.url(), "").await;
    assert_eq!(sea.send("GET", "/route/1", &[], "query").await.text(), "query");
    let chunked = "GET /route/1 HTTP/1.1\nhost: api.test\ntransfer-encoding: chunked\n\n5\nother\n0\n\n";
    Wire::to(&sea, chunked).await.until("\n\nother").await;
    sea.expect("/route/1", "", "cold").await;
}

#[tokio::test]
async fn different_urls_never_share_a_key() {
    let origin = Origin::start(async |seen| {
        respond(200, &[FRESH], format!("{} {}", seen.header("host"), seen.target))
    })
    .await;
    let sea = proxy_to(&origin.url(), "").await;
    let tails =
        ["a", "A", "a/", "a?", "a?b", "a?b=", "a%3Fb", "%61", "a?x=1&y=2", "a?y=2&x=1", "./a", "/a", "a;b"];
    for round in 0..2 {
        for host in ["a", "a:80", "b"] {
            for target in tails.iter().flat_map(|tail| [format!("/route/{tail}"), format!("/plain/{tail}")]) {
                let answer = sea.get_with(&target, &[("host", host)]).await;
                assert_eq!(answer.text(), format!("{host} {target}"));
                assert_eq!(answer.reason() == "memory", round == 1, "{target}");
            }
        }
    }
}

#[tokio::test]
async fn a_stale_response_is_revalidated_and_updated() {
    let origin = Origin::start(async |seen| match seen.header("if-none-match") {
        "\"v1\"" => respond(304, &[FRESH, ("x-note", "new")], ""),
        _ => respond(200, &[("cache-control", "no-cache"), ("etag", "\"v1\""), ("x-note", "old")], "body"),
    })
    .await;
    let sea = proxy_to(&origin.url(), "").await;
    for target in BOTH {
        assert_eq!(sea.get(target).await.header("x-note"), "old");
        let validated = sea.get(target).await;
        assert_eq!((validated.status, validated.header("x-note"), validated.text()), (200, "new", "body"));
        sea.expect(target, "body", "memory").await;
    }
}

#[tokio::test]
async fn a_clients_no_cache_counts_only_off_a_route() {
    let (sea, _origin) = answering(&[FRESH], "").await;
    sea.warm(&BOTH).await;
    assert_eq!(sea.get_with("/route/1", &[("cache-control", "no-cache")]).await.reason(), "memory");
    assert_eq!(sea.get_with("/plain", &[("cache-control", "no-cache")]).await.reason(), "request");
}

#[tokio::test]
async fn the_origin_can_allow_stale_responses() {
    let (sea, origin) = answering(&[("cache-control", "max-age=0, stale-while-revalidate=600")], "").await;
    sea.get("/plain").await;
    origin.hold();
    sea.expect("/plain", "0123456789", "grace").await;
    until("it is refreshed", async || origin.total() == 2).await;

    let (sea, origin) = answering(&[("cache-control", "max-age=0, stale-if-error=600")], "").await;
    sea.get("/plain").await;
    origin.fail_with(Some(503));
    sea.expect("/plain", "0123456789", "backup").await;
}

#[tokio::test]
async fn only_the_origins_own_allowances_extend_a_lifetime_that_it_gave() {
    let origin = Origin::start(async |seen| {
        let allowance = if seen.target == "/route/allowed" { ", stale-while-revalidate=600" } else { "" };
        respond(200, &[("cache-control", &format!("max-age=600{allowance}")), ("age", "599")], "body")
    })
    .await;
    let sea = proxy_to(&origin.url(), "").await;
    for target in ["/route/1", "/route/2", "/route/allowed"] {
        sea.get(target).await;
    }
    until("they have expired", async || sea.get("/route/allowed").await.reason() == "grace").await;
    sea.expect("/route/1", "body", "expired").await;
    origin.fail_with(Some(503));
    assert_eq!(sea.get("/route/2").await.status, 503);
}

#[tokio::test]
async fn a_range_that_is_not_in_bytes_is_keyed_and_sent_on() {
    let origin = Origin::start(async |seen| match seen.header("range") {
        "" => respond(200, &[FRESH], "the whole list"),
        range => respond(206, &[FRESH, ("content-range", "2-3/9")], format!("page {range}")),
    })
    .await;
    let sea = proxy_to(&origin.url(), "").await;
    for target in BOTH {
        sea.warm(&[target]).await;
        for reason in ["cold", "memory"] {
            for range in ["2-3", "items=2-3", "items=4-5", "bytes 0-1"] {
                let page = sea.get_with(target, &[("range", range)]).await;
                assert_eq!(
                    (page.status, page.text(), page.reason()),
                    (206, &*format!("page {range}"), reason)
                );
                assert_eq!(page.header("content-range"), "2-3/9");
            }
        }
        sea.expect(target, "the whole list", "memory").await;
        let conditional = sea.get_with(target, &[("range", "2-3"), ("if-range", "\"old\"")]).await;
        assert_eq!(conditional.reason(), "unusual");
    }
}

#[tokio::test]
async fn a_successful_write_invalidates_its_url_and_location() {
    let (sea, origin) = answering(&[FRESH, ("location", "/route/1")], "").await;
    sea.warm(&["/route/1", "/plain", "/other"]).await;
    origin.fail_with(Some(409));
    sea.send("POST", "/plain", &[], "x").await;
    assert_eq!(sea.get("/plain").await.reason(), "memory");
    origin.fail_with(None);
    sea.send("POST", "/plain", &[], "x").await;
    for (target, reason) in [("/plain", "changed"), ("/route/1", "changed"), ("/other", "memory")] {
        sea.expect(target, "0123456789", reason).await;
    }
}

#[tokio::test]
async fn variants_are_kept_apart_and_bounded() {
    let origin = Origin::start(async |seen| {
        respond(200, &[FRESH, ("vary", "User-Agent")], seen.header("user-agent").to_owned())
    })
    .await;
    let sea = proxy_to(&origin.url(), "cache.max_variants = 3").await;
    for target in BOTH {
        for round in 0..2 {
            for (n, agent) in ["a", "b", "c", "d", "e"].into_iter().enumerate() {
                let answer = sea.get_with(target, &[("user-agent", agent)]).await;
                assert_eq!((answer.text(), answer.reason() == "memory"), (agent, round == 1 && n < 3));
            }
        }
        // Those that came first do not keep their places once they are out of date.
        sea.send("PUT", target, &[], "").await;
        sea.get_with(target, &[("user-agent", "e")]).await;
        assert_eq!(sea.get_with(target, &[("user-agent", "e")]).await.reason(), "memory");
    }
}

#[tokio::test]
async fn spellings_of_accept_encoding_share_two_copies() {
    let origin = Origin::start(async |seen| match seen.header("accept-encoding") {
        "gzip" => {
            respond(200, &[FRESH, ("vary", "Accept-Encoding"), ("content-encoding", "gzip")], gzip("text"))
        }
        _ => respond(200, &[FRESH, ("vary", "Accept-Encoding")], "text"),
    })
    .await;
    let sea = proxy_to(&origin.url(), "").await;
    for target in BOTH {
        for spelling in ["gzip, deflate, br, zstd", "gzip", "br;q=1.0, GZIP;q=0.5", "deflate,gzip", "*"] {
            assert_eq!(sea.get_with(target, &[("accept-encoding", spelling)]).await.body, gzip("text"));
        }
        for spelling in ["identity", "gzip;q=0", "", "zstd"] {
            assert_eq!(sea.get_with(target, &[("accept-encoding", spelling)]).await.body, "text");
        }
        assert_eq!(origin.fetches(target), 2);
    }
}

#[tokio::test]
async fn a_coding_that_the_client_did_not_ask_for_is_undone() {
    let headers = [FRESH, ("content-encoding", "gzip"), ("etag", "\"a\"")];
    let origin = Origin::start(move |_| async move { respond(200, &headers, gzip("text")) }).await;
    let sea = proxy_to(&origin.url(), "").await;
    for reason in ["cold", "memory"] {
        let plain = sea.get("/route/1").await;
        assert_eq!((plain.text(), plain.reason()), ("text", reason));
        assert_eq!(plain.header("content-encoding"), "");
        assert!(plain.header("etag").starts_with("W/\"a-"));
    }
}

#[tokio::test]
async fn a_body_past_max_body_streams_through() {
    let (sea, origin) = answering(&[FRESH], "cache.max_body = '9B'").await;
    for _ in 0..2 {
        sea.expect("/route/1", "0123456789", "too-large").await;
    }
    assert_eq!(origin.total(), 2);
}

#[tokio::test]
async fn an_uncompressed_response_serves_clients_that_take_no_coding() {
    let (sea, origin) = answering(&[FRESH], "").await;
    for target in BOTH {
        sea.get_with(target, &[("accept-encoding", "gzip")]).await;
        sea.expect(target, "0123456789", "memory").await;
        sea.send("PUT", target, &[], "").await;
        sea.expect(target, "0123456789", "changed").await;
        assert_eq!(origin.fetches(target), 2);
    }
}

#[tokio::test]
async fn a_response_that_varies_by_client_address_is_shared_only_by_address() {
    let (sea, _origin) = answering(&[("vary", "X-Forwarded-For")], "").await;
    for _ in 0..2 {
        sea.expect("/route/1", "0123456789", "varies").await;
    }
    for (address, reason) in [("192.0.2.1", "cold"), ("192.0.2.2", "vary"), ("192.0.2.1", "memory")] {
        assert_eq!(sea.get_with("/route/1", &[("x-forwarded-for", address)]).await.reason(), reason);
    }
}

#[tokio::test]
async fn a_path_that_an_origin_could_read_as_another_is_on_no_route() {
    let (sea, origin) = answering(&[], "").await;
    for target in ["/route/..", "/route/%2e%2E", "/route/a%2Fb", "/route/a%5cb", "//route/1", "/x/../route/1"]
    {
        sea.expect(target, "0123456789", "no-lifetime").await;
        assert_eq!(origin.fetches(target), 1);
    }
}

#[tokio::test]
async fn a_catch_all_does_not_cache_another_routes_path_with_a_trailing_slash() {
    let routes = "route = [{ path = '/p/mine', cache = false }, { path = '/p/{*rest}', depends_on = [] }]";
    let (sea, _origin) = answering(&[], routes).await;
    for target in ["/p/mine/", "/p/Mine/"] {
        sea.expect(target, "0123456789", "no-lifetime").await;
    }
    sea.warm(&["/p/other/", "/p/mine/more/"]).await;
}
