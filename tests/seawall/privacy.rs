//! Requests share a response only if they differ in nothing that could matter.

use futures_util::future::join_all;

use crate::harness::{Origin, Seawall, respond};

/// An origin that answers with whatever identifies the client.
async fn start(extra: &'static [(&str, &str)]) -> (Seawall, Origin) {
    let origin = Origin::start(move |seen| async move {
        let header = |name: &str| seen.headers.get(name).map_or("", |value| value.to_str().unwrap());
        let body = ["cookie", "authorization", "x-api-key", "x-tenant"].map(header).concat();
        respond(200, &[&[("x-request-id", header("x-request-id"))], extra].concat(), body)
    })
    .await;
    let config = format!("origin.url = '{}'\n[[route]]\npath = '/me'\ndepends_on = []", origin.url());
    (Seawall::start(&config).await, origin)
}

#[tokio::test]
async fn browsers_behind_a_load_balancer_share_one_entry() {
    let (sea, origin) = start(&[]).await;
    for n in 0..5 {
        let (id, address) = (format!("request-{n}"), format!("203.0.113.{n}"));
        let cookies = format!("_ga=GA1.1.{n}; _gid={n}; AWSALB={n}; __cf_bm={n}");
        let agent = format!("Mozilla/5.0 (X11; Linux x86_64) Chrome/13{n}.0.0.0 Safari/537.36");
        let headers = [
            ("accept", "*/*"),
            ("accept-encoding", if n % 2 == 0 { "gzip, deflate, br, zstd" } else { "gzip, br" }),
            ("user-agent", &agent),
            ("sec-ch-ua-platform", "\"Linux\""),
            ("sec-fetch-mode", "cors"),
            ("priority", "u=1, i"),
            ("cache-control", "no-cache"),
            ("cookie", &cookies),
            ("x-request-id", &id),
            ("x-amzn-trace-id", &id),
            ("x-cloud-trace-context", &id),
            ("traceparent", &id),
            ("cf-ray", &id),
            ("cf-connecting-ip", &address),
            ("x-forwarded-for", &address),
            ("x-forwarded-proto", "https"),
        ];
        let answer = sea.get_with("/me", &headers).await;
        let (reason, request_id) = if n == 0 { ("cold", "request-0") } else { ("memory", "") };
        assert_eq!((answer.text(), answer.reason(), answer.header("x-request-id")), ("", reason, request_id));
    }
    assert_eq!(origin.total(), 1);
}

#[tokio::test]
async fn clients_with_credentials_or_unknown_headers_never_get_each_others_answers() {
    let (sea, origin) = start(&[]).await;
    origin.delay(std::time::Duration::from_millis(50));
    let clients = ["cookie", "authorization", "x-api-key", "x-tenant"].into_iter();
    let clients: Vec<_> =
        clients.flat_map(|name| ["ann", "bob"].map(|who| (name, format!("{name}={who}")))).collect();
    for _ in 0..3 {
        let ask = async |(name, value): &(&str, String)| {
            assert_eq!(sea.get_with("/me", &[(name, value)]).await.text(), value)
        };
        join_all(clients.iter().map(ask)).await;
        assert_eq!(sea.get("/me").await.text(), "");
    }
    assert_eq!(sea.get_with("/me", &[("cookie", "session=1")]).await.reason(), "credentials");
    assert_eq!(sea.get_with("/me", &[("x-tenant", "x-tenant=ann")]).await.reason(), "memory");
}

#[tokio::test]
async fn an_unclosed_quote_does_not_hide_private() {
    let (sea, _origin) = start(&[("cache-control", "max-age=60, note=\"open, private")]).await;
    for _ in 0..2 {
        sea.expect("/me", "", "no-store").await;
    }
}

#[tokio::test]
async fn a_response_that_sets_a_cookie_is_shared_with_nobody() {
    let (sea, origin) = start(&[("set-cookie", "session=new")]).await;
    origin.delay(std::time::Duration::from_millis(100));
    let answers = join_all((0..10).map(|_| sea.get("/me"))).await;
    assert!(answers.iter().all(|answer| answer.reason() == "set-cookie"));
    assert_eq!(origin.total(), 10);
}

#[tokio::test]
async fn one_clients_no_store_does_not_keep_a_url_out_of_the_cache() {
    let (sea, _origin) = start(&[("cache-control", "max-age=60")]).await;
    assert_eq!(sea.get_with("/elsewhere", &[("cache-control", "no-store")]).await.reason(), "request");
    sea.expect("/elsewhere", "", "cold").await;
    sea.expect("/elsewhere", "", "memory").await;
}

#[tokio::test]
async fn an_error_that_sets_a_cookie_fails_those_who_wait_and_shows_them_nothing() {
    let origin = Origin::start(async |_| respond(503, &[("set-cookie", "session=new")], "secret")).await;
    let sea = crate::http::proxy_to(&origin.url(), "").await;
    origin.delay(std::time::Duration::from_millis(500));
    let answers = join_all((0..10).map(|_| sea.get("/route/1"))).await;
    assert!(answers.iter().all(|answer| answer.status == 503));
    let shown =
        answers.iter().filter(|answer| answer.text() == "secret" || !answer.header("set-cookie").is_empty());
    assert_eq!((shown.count(), origin.most_at_once()), (origin.total(), 1));
}

#[tokio::test]
async fn a_public_route_never_sends_credentials_for_a_response_that_cannot_be_shared() {
    let (sea, origin) = start(&[("cache-control", "no-store")]).await;
    assert_eq!(sea.reload("defaults.credentials = 'public'").await.status, 200);
    for _ in 0..2 {
        let headers = [("authorization", "ann"), ("cookie", "session=1"), ("if-none-match", "\"1\"")];
        assert_eq!(sea.get_with("/me", &headers).await.text(), "");
    }
    assert!(origin.seen().last().unwrap().headers.contains_key("if-none-match"));
}
