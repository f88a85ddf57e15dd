//! What a route shares is fetched as nobody in particular, and what it cannot share as the client.

use axum::response::Response;
use futures_util::future::join_all;

use crate::harness::{Answer, Origin, Seawall, Seen, respond, until};
use crate::http::proxy_to;

const OFFICE: &str = "203.0.113.7";
const HOME: &str = "198.51.100.9";

async fn start(
    config: &str,
    answer: impl Fn(&Seen) -> Response + Send + Sync + 'static,
) -> (Seawall, Origin) {
    let origin = Origin::start(move |seen| std::future::ready(answer(&seen))).await;
    (proxy_to(&origin.url(), config).await, origin)
}

fn address(seen: &Seen) -> String {
    seen.header("x-forwarded-for").split(',').next().unwrap().into()
}

async fn from(sea: &Seawall, address: &str, target: &str) -> Answer {
    sea.get_with(target, &[("x-forwarded-for", address)]).await
}

#[tokio::test]
async fn nothing_in_a_shared_fill_describes_its_first_client() {
    let (sea, origin) =
        start("defaults.ignore_headers = ['X-Peer', 'X-Build']", |_| respond(200, &[], "")).await;
    let headers = [
        ("user-agent", "Badbot/1"),
        ("referer", "https://intranet.test/"),
        ("sec-ch-ua-mobile", "?1"),
        ("sec-fetch-site", "same-origin"),
        ("via", "1.1 office-proxy"),
        ("x-client-port", "4711"),
        ("x-forwarded-for", "203.0.113.7, 10.0.0.1"),
        ("forwarded", "for=\"[2001:db8::1]\";proto=https, for=10.0.0.1"),
        ("do-connecting-ip", OFFICE),
        ("cloudfront-viewer-address", "203.0.113.7:4711"),
        ("x-peer", OFFICE),
        ("x-build", "9"),
        ("x-request-id", "r1"),
        ("traceparent", "t1"),
    ];
    sea.get_with("/route/1", &headers).await;
    let seen = &origin.seen()[0];
    let expected = [
        concat!("seawall/", env!("CARGO_PKG_VERSION")),
        "",
        "",
        "",
        "1.1 seawall",
        "",
        "192.88.99.1, 192.88.99.1, 192.88.99.1",
        "for=192.88.99.1;proto=https, for=192.88.99.1, for=192.88.99.1;proto=http",
        "192.88.99.1",
        "192.88.99.1:49152",
        "192.88.99.1",
        "9",
        "r1",
        "t1",
    ];
    assert_eq!(headers.map(|(name, _)| seen.header(name)), expected);
}

#[tokio::test]
async fn fill_as_client_a_keyed_header_and_a_users_own_entry_show_the_client() {
    for (config, agent, from) in [
        ("fill_as_client = true", "Firefox", OFFICE),
        ("credentials = 'per_user'", "Firefox", OFFICE),
        ("credentials = 'public', key_headers = ['User-Agent']", "Firefox", "192.88.99.1"),
    ] {
        let (sea, origin) = start(&format!("defaults = {{ {config} }}"), |_| respond(200, &[], "")).await;
        let cookie = if config.contains("credentials") { "s=1" } else { "" };
        let headers = [("user-agent", "Firefox"), ("x-forwarded-for", OFFICE), ("cookie", cookie)];
        sea.get_with("/route/1", &headers).await;
        assert_eq!(sea.get_with("/route/1", &headers).await.reason(), "memory");
        assert_eq!((origin.seen()[0].header("user-agent"), &*address(&origin.seen()[0])), (agent, from));
    }
}

#[tokio::test]
async fn a_page_for_one_address_goes_to_that_address_only_and_is_asked_for_once_a_request() {
    for status in [401, 403, 406, 429, 302] {
        let (sea, origin) = start("", move |seen| match address(seen) == OFFICE {
            true => respond(200, &[], "secret"),
            false => respond(status, &[], "no"),
        })
        .await;
        // When the office does not come first, its answer might mean that the page has been published.
        for (target, clients, fills) in [("/route/1", [OFFICE, HOME], 1), ("/route/2", [HOME, OFFICE], 2)] {
            for client in clients.repeat(5) {
                let answer = from(&sea, client, target).await;
                let expected = if client == OFFICE { (200, "secret") } else { (status, "no") };
                assert_eq!((answer.status, answer.text()), expected);
            }
            assert_eq!(origin.fetches(target), 10 + fills, "{status}");
            assert_eq!(from(&sea, OFFICE, target).await.reason(), "refused");
        }
    }
}

#[tokio::test]
async fn a_page_that_was_refused_to_all_is_shared_as_soon_as_it_is_published() {
    for status in [403, 302] {
        let (sea, origin) = start("", |_| respond(200, &[], "launched")).await;
        origin.fail_with(Some(status));
        assert_eq!(sea.get("/route/1").await.status, status);
        origin.fail_with(None);
        for reason in ["refused", "cold", "memory"] {
            sea.expect("/route/1", "launched", reason).await;
        }
    }
}

#[tokio::test]
async fn those_who_wait_for_a_fill_that_cannot_be_shared_each_get_their_own_answer() {
    let (sea, origin) = start("", |seen| respond(200, &[("cache-control", "private")], address(seen))).await;
    origin.delay(std::time::Duration::from_millis(200));
    let addresses: Vec<_> = (0..10).map(|n| format!("203.0.113.{n}")).collect();
    let answers = join_all(addresses.iter().map(|address| from(&sea, address, "/route/1"))).await;
    assert_eq!(answers.iter().map(Answer::text).collect::<Vec<_>>(), addresses);
    assert_eq!(origin.total(), 11);
}

#[tokio::test]
async fn a_route_whose_pages_are_mostly_private_is_not_asked_twice_for_each_and_still_shares_the_rest() {
    let (sea, origin) = start("", |seen| match seen.target.as_str() {
        "/route/public" => respond(200, &[], address(seen)),
        _ => respond(200, &[("cache-control", "private")], address(seen)),
    })
    .await;
    for n in 0..50 {
        let answer = from(&sea, OFFICE, &format!("/route/{n}")).await;
        assert_eq!((answer.text(), answer.reason()), (OFFICE, "private"));
    }
    assert_eq!(origin.total(), 54);
    for body in [OFFICE, "192.88.99.1", "192.88.99.1"] {
        assert_eq!(from(&sea, OFFICE, "/route/public").await.text(), body);
    }
    assert_eq!(origin.fetches("/route/public"), 2);
}

#[tokio::test]
async fn the_origin_is_shown_just_the_headers_that_its_vary_names() {
    let (sea, origin) = start("", |seen| {
        let vary = if seen.target == "/route/plain" { "Accept" } else { "User-Agent" };
        respond(200, &[("vary", vary)], format!("{} {}", seen.header("user-agent"), address(seen)))
    })
    .await;
    let body = async |target, agent| sea.get_with(target, &[("user-agent", agent)]).await.text().to_owned();
    for (target, agent) in
        [("/route/1", "phone"), ("/route/1", "laptop"), ("/route/2", "phone"), ("/route/1", "phone")]
    {
        assert_eq!(body(target, agent).await, format!("{agent} 192.88.99.1"));
    }
    assert_eq!(origin.total(), 4);
    for agent in ["phone", "laptop"] {
        assert!(body("/route/plain", agent).await.starts_with("seawall/"));
    }
    assert_eq!(origin.fetches("/route/plain"), 2);
}

#[tokio::test]
async fn an_audit_notices_a_page_that_depends_on_who_asks_and_ends_its_sharing() {
    let (sea, _origin) = start("defaults.audit = '100%'", |seen| {
        let is_local = seen.target != "/route/same" && address(seen) == HOME;
        respond(200, &[], if is_local { "9 euros" } else { "10 dollars" })
    })
    .await;
    let ended = async |target| {
        until("its sharing has ended", async || from(&sea, HOME, target).await.reason() == "personal").await;
        assert_eq!(from(&sea, HOME, target).await.text(), "9 euros");
        assert_eq!(from(&sea, OFFICE, target).await.text(), "10 dollars");
    };
    ended("/route/1").await;
    sea.warm(&["/route/same"]).await;
    ended("/route/2").await;
    ended("/route/3").await;
    assert_eq!(from(&sea, HOME, "/route/4").await.text(), "9 euros");
    let route = &sea.status().await["routes"][0];
    assert!(route["advice"][0].as_str().unwrap().contains("The whole route is no longer shared"), "{route}");
    assert_eq!(route["audit"]["mismatches"], 0);
}

#[tokio::test]
async fn a_link_that_works_once_is_asked_for_once() {
    for (headers, link) in
        [(&[("set-cookie", "s=1")][..], "/route/"), (&[], "/route/confirm?code=8f3a91c07be4")]
    {
        let used = parking_lot::Mutex::new(std::collections::HashSet::new());
        let (sea, origin) = start("", move |seen| match used.lock().insert(seen.target.clone()) {
            true => respond(302, headers, ""),
            false => respond(410, &[], ""),
        })
        .await;
        for n in 0..8 {
            assert_eq!(sea.get(&format!("{link}{n}")).await.status, 302);
        }
        assert_eq!(origin.total(), 8);
    }
}

#[tokio::test]
async fn where_every_page_sets_a_cookie_each_request_is_sent_once_and_all_but_the_first_as_the_client() {
    let (sea, origin) = start("", |seen| respond(200, &[("set-cookie", "s=1")], address(seen))).await;
    sea.get("/route/first").await;
    for n in 0..20 {
        assert_eq!(from(&sea, OFFICE, &format!("/route/{}", n / 2)).await.text(), OFFICE);
    }
    assert_eq!(origin.total(), 21);
}
