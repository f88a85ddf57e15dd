//! Requests share a response only if they differ in nothing that could matter.

use futures_util::future::join_all;

use crate::harness::{Origin, Seawall, respond, until};

const FRESH: (&str, &str) = ("cache-control", "max-age=600");

/// An origin that answers with whatever identifies the client.
async fn start(extra: &'static [(&str, &str)]) -> (Seawall, Origin) {
    let origin = Origin::start(move |seen| async move {
        let header = |name: &str| seen.header(name);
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
            ("x-kong-request-id", &id),
            ("x-railway-request-id", &id),
            ("rndr-id", &id),
            ("x-client-port", &id),
            ("do-connecting-ip", &address),
            ("x-unheard-of-trace-id", &id),
            ("x-unheard-of-client-ip", &address),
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
async fn a_response_that_hands_out_a_session_is_shared_with_nobody() {
    let cases: [(&[_], _); 3] = [
        (&[("set-cookie", "session=new")], "set-cookie"),
        (&[("x-auth-token", "new")], "token"),
        (&[("x-guest", "eyJhbGciOiJIUzI1NiJ9.eyJhIjoxfQ.c2ln")], "token"),
    ];
    for (headers, reason) in cases {
        let (sea, origin) = start(headers).await;
        origin.delay(std::time::Duration::from_millis(100));
        let answers = join_all((0..10).map(|_| sea.get("/me"))).await;
        assert!(
            answers
                .iter()
                .all(|answer| answer.reason() == reason && answer.header(headers[0].0) == headers[0].1)
        );
        assert_eq!(origin.total(), 10);
    }
}

#[tokio::test]
async fn a_token_for_paging_or_in_not_credentials_is_shared() {
    let (sea, _origin) = start(&[FRESH, ("x-next-page-token", "2"), ("x-deploy-token", "7")]).await;
    for target in ["/me", "/elsewhere"] {
        for _ in 0..2 {
            sea.expect(target, "", "token").await;
        }
    }
    assert_eq!(sea.reload("defaults.not_credentials = ['X-Deploy-*']").await.status, 200);
    sea.warm(&["/me", "/elsewhere"]).await;
}

#[tokio::test]
async fn off_a_route_a_users_response_is_shared_only_if_the_origin_addresses_shared_caches() {
    let origin = Origin::start(async |seen| {
        let lines = seen.target[1..].replace('_', " ");
        let (name, value) = lines.split_once(':').unwrap();
        let status = if seen.header("if-none-match") == "\"same\"" { 304 } else { 200 };
        respond(status, &[(name, value.trim()), ("etag", "\"same\"")], seen.header("cookie").to_owned())
    })
    .await;
    let sea = Seawall::start(&format!("origin.url = '{}'", origin.url())).await;
    let body = async |target: &str, cookie: &str| {
        let headers = [("cache-control", "max-stale"), ("cookie", cookie)];
        sea.get_with(target, &headers).await.text().to_owned()
    };
    for value in [
        "public,max-age=0",
        "max-age=60,must-revalidate",
        "public,max-age=60",
        "no-cache,must-revalidate",
        "public,s-maxage=0,stale-while-revalidate=60",
        "s-maxage=60,no-cache",
    ] {
        for cookie in ["s=alice", "s=bob", "", "s=alice", ""] {
            assert_eq!(body(&format!("/cache-control:_{value}"), cookie).await, cookie, "{value}");
        }
    }
    for target in ["/cache-control:_s-maxage=60", "/cdn-cache-control:_max-age=60"] {
        assert_eq!([body(target, "s=alice").await, body(target, "s=bob").await], ["s=alice"; 2]);
    }
    // Once it has expired, nobody's request revalidates Alice's copy.
    for (cookie, target) in [("s=bob", "/cache-control:_s-maxage=1,a"), ("", "/cache-control:_s-maxage=1,b")]
    {
        body(target, "s=alice").await;
        until("it is fetched whole", async || body(target, cookie).await == cookie).await;
    }
}

#[tokio::test]
async fn off_a_route_an_unknown_header_is_in_the_key_unless_the_defaults_ignore_it() {
    let (sea, _origin) = start(&[FRESH]).await;
    for reason in ["cold", "memory"] {
        for tenant in ["a", "b"] {
            let answer = sea.get_with("/elsewhere", &[("x-tenant", tenant)]).await;
            assert_eq!((answer.text(), answer.reason()), (tenant, reason));
        }
    }
    assert_eq!(sea.reload("defaults.ignore_headers = ['X-Build', 'X-Api-Key']").await.status, 200);
    for (build, reason) in [("1", "cold"), ("2", "memory")] {
        assert_eq!(sea.get_with("/elsewhere", &[("x-build", build)]).await.reason(), reason);
    }
    assert_eq!(sea.get_with("/elsewhere", &[("x-api-key", "k")]).await.text(), "k");
}

#[tokio::test]
async fn a_credential_in_the_query_follows_credentials_as_a_header_does() {
    let origin = Origin::start(async |seen| respond(200, &[FRESH], seen.target)).await;
    let route = |name| format!("[[route]]\npath = '/{name}'\ndepends_on = []\ncredentials = '{name}'\n");
    let routes = ["bypass", "per_user", "public"].map(route).concat();
    let sea = Seawall::start(&format!(
        "origin.url = '{}'\ndefaults.not_credentials = ['sig']\n{routes}",
        origin.url()
    ))
    .await;
    for query in
        ["access_token=k", "a=1&apiKey=k", "API%5FKEY=k", "key=k", "a=1;token=k", "X-Amz-Signature=k"]
    {
        for target in ["/bypass", "/elsewhere", "/bypass", "/elsewhere"].map(|path| format!("{path}?{query}"))
        {
            sea.expect(&target, &target, "credentials").await;
        }
    }
    sea.warm(&["/bypass?page_token=2", "/bypass?author=ann", "/bypass?sig=1", "/elsewhere?sig=1"]).await;

    for (user, reason) in [("ann", "cold"), ("bob", "cold"), ("ann", "memory")] {
        let target = format!("/per_user?token={user}&a=1");
        sea.expect(&target, &target, reason).await;
    }
    let lifetime = sea.get("/per_user?token=ann&a=1").await.header("cache-status").to_owned();
    assert!(["ttl=60;", "ttl=59;", "ttl=58;"].iter().any(|ttl| lifetime.contains(ttl)), "{lifetime}");
    sea.send("PUT", "/per_user?a=1&token=bob", &[], "").await;
    sea.expect("/per_user?token=ann&a=1", "/per_user?token=ann&a=1", "changed").await;

    sea.expect("/public?token=ann&a=1", "/public?a=1", "cold").await;
    sea.expect("/public?a=1&token=bob", "/public?a=1", "memory").await;
    sea.expect("/public?key=colour", "/public?key=colour", "cold").await;
}

#[tokio::test]
async fn a_signed_url_that_the_origin_lets_shared_caches_keep_serves_only_that_url() {
    let origin =
        Origin::start(async |seen| respond(200, &[("cache-control", "s-maxage=60")], seen.target)).await;
    let sea = Seawall::start(&format!("origin.url = '{}'", origin.url())).await;
    for (target, reason) in
        [("/f?sig=a", "cold"), ("/f?sig=a", "memory"), ("/f?sig=b", "cold"), ("/f", "cold")]
    {
        sea.expect(target, target, reason).await;
    }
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
