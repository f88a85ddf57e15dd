//! Rate limits, on one instance and across a fleet. Periods are long, so that no allowance grows back mid-test.

use futures_util::future::join_all;
use redis::Commands;
use seawall::demo::LocalRedis;

use crate::harness::{ITEM_ROUTE, Origin, Seawall, Stack, base_config, merge, respond};

async fn alone(config: &str) -> (Seawall, Origin) {
    let origin = Origin::start(async |_| respond(200, &[], "ok")).await;
    (Seawall::start(&merge(config, &format!("origin.url = '{}'", origin.url()))).await, origin)
}

fn limited_route(limit: &str) -> String {
    format!("[[route]]\npath = '/a/{{id}}'\ndepends_on = []\nrate_limit = {{ {limit} }}\n")
}

async fn statuses(sea: &Seawall, targets: &[&str], headers: &[(&str, &str)]) -> Vec<u16> {
    let mut statuses = Vec::new();
    for target in targets {
        statuses.push(sea.get_with(target, headers).await.status);
    }
    statuses
}

#[tokio::test]
async fn a_used_up_limit_gets_a_429_however_the_path_is_spelt() {
    let (sea, origin) = alone(&limited_route("limit = '2/h'")).await;
    assert_eq!(
        statuses(&sea, &["/a/1", "/a/1", "/a/%31", "//a/1/", "/other"], &[]).await,
        [200, 200, 429, 429, 200]
    );
    let refusal = sea.send("POST", "/a/1", &[], "x").await;
    assert_eq!((refusal.status, refusal.reason()), (429, "limited"));
    assert_eq!(refusal.header("content-type"), "application/problem+json");
    assert!((1700..=1800).contains(&refusal.header("retry-after").parse::<u32>().unwrap()));
    assert_eq!(origin.total(), 2);
}

#[tokio::test]
async fn counting_misses_leaves_hits_free_and_counts_what_passes_through() {
    let (sea, origin) =
        alone(&limited_route("limit = '2/h', count = 'misses', algorithm = 'sliding_window'")).await;
    assert_eq!(
        statuses(&sea, &["/a/1", "/a/1", "/a/2", "/a/3", "/a/1"], &[]).await,
        [200, 200, 200, 429, 200]
    );
    assert_eq!(statuses(&sea, &["/a/1"], &[("authorization", "x")]).await, [429]);
    assert_eq!(origin.total(), 2);
}

#[tokio::test]
async fn a_routes_refusal_spares_the_allowance_for_the_whole_api() {
    let (sea, _origin) =
        alone(&format!("rate_limit.limit = '3/h'\n{}", limited_route("limit = '1/h'"))).await;
    assert_eq!(
        statuses(&sea, &["/a/1", "/a/1", "/a/1", "/b", "/c", "/d"], &[]).await,
        [200, 429, 429, 200, 200, 429]
    );
}

#[tokio::test]
async fn clients_are_told_apart_by_header_or_by_an_address_that_a_trusted_proxy_gives() {
    for (config, header, second_client) in [
        ("rate_limit = { limit = '1/h', by = 'header.X-Api-Key' }", "x-api-key", 200),
        ("rate_limit.limit = '1/h'\ntrusted_proxies = ['127.0.0.0/8']", "x-forwarded-for", 200),
        ("rate_limit.limit = '1/h'", "x-forwarded-for", 429),
    ] {
        let (sea, _origin) = alone(config).await;
        assert_eq!(statuses(&sea, &["/", "/"], &[(header, "192.0.2.1")]).await, [200, 429], "{config}");
        assert_eq!(statuses(&sea, &["/"], &[(header, "192.0.2.2")]).await, [second_client], "{config}");
    }
}

async fn fleet(redis: &LocalRedis, limit: &str) -> (Stack, Seawall) {
    let config =
        format!("redis = {{ url = '{}', timeout = '30s' }}\nrate_limit = {{ {limit} }}", redis.url());
    instances(&config).await
}

async fn instances(config: &str) -> (Stack, Seawall) {
    let first = Stack::items(config).await;
    let second =
        Seawall::start(&merge(&base_config(&first.db, &first.origin), &merge(ITEM_ROUTE, config))).await;
    for sea in [&first.sea, &second] {
        sea.until_status("Redis answers", |status| status["fleet"]["redis_problem"].is_null()).await;
    }
    (first, second)
}

#[tokio::test]
async fn a_fleet_shares_one_allowance() {
    for algorithm in ["gcra", "sliding_window"] {
        let redis = LocalRedis::start(&[]).await.unwrap();
        let (first, second) = fleet(&redis, &format!("limit = '25/d', algorithm = '{algorithm}'")).await;
        let answers = join_all((0..100).map(|n| [&first.sea, &second][n % 2].get("/items/1"))).await;
        let count = |status| answers.iter().filter(|answer| answer.status == status).count();
        assert_eq!((count(200), count(429)), (25, 75), "{algorithm}");

        let mut redis = redis::Client::open(redis.url()).unwrap();
        let keys: Vec<String> = redis.keys("*:limit:*").unwrap();
        assert!(matches!(&keys[..], [key] if redis.ttl::<_, i64>(key).unwrap() > 86_000), "{keys:?}");
    }
}

#[tokio::test]
async fn a_fleets_allowance_grows_back() {
    for algorithm in ["gcra", "sliding_window"] {
        let redis = LocalRedis::start(&[]).await.unwrap();
        let (first, second) = fleet(&redis, &format!("limit = '2/s', algorithm = '{algorithm}'")).await;
        crate::harness::until("it is used up", async || first.get("/items/1").await.status == 429).await;
        crate::harness::until("it is back", async || second.get("/items/1").await.status == 200).await;
    }
}

#[tokio::test]
async fn without_redis_each_instance_goes_on_from_what_it_has_counted() {
    let mut redis = LocalRedis::start(&[]).await.unwrap();
    let (first, second) = fleet(&redis, "limit = '3/d'").await;
    assert_eq!(statuses(&first, &["/items/1"; 2], &[]).await, [200, 200]);
    redis.kill().await.unwrap();
    assert_eq!(statuses(&first, &["/items/1"; 2], &[]).await, [200, 429]);
    assert_eq!(statuses(&second, &["/items/1"; 4], &[]).await, [200, 200, 200, 429]);
}

#[tokio::test]
async fn redis_forgets_quiet_clients_before_it_grows_and_keeps_a_busy_one() {
    let redis = LocalRedis::start(&[]).await.unwrap();
    let mut redis = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    let script = redis::Script::new(include_str!("../../src/limit/take.lua"));
    let mut take = |client: &str| {
        let mut call = script.key(&["young", "old"]);
        call.arg((client, "gcra", 1, 3_600_000_000_u64, 16, 10)).invoke::<u64>(&mut redis).unwrap()
    };
    assert_eq!(take("busy"), 0);
    for client in 0..100 {
        assert_eq!(take(&client.to_string()), 0);
        assert_ne!(take("busy"), 0);
    }
    assert!(redis.hlen::<_, u32>("young").unwrap() + redis.hlen::<_, u32>("old").unwrap() <= 20);
}

#[tokio::test]
async fn a_cluster_counts_each_client_on_its_own_shard() {
    let nodes = LocalRedis::cluster(3, &[]).await.unwrap();
    let limit = "rate_limit = { limit = '1/d', by = 'header.X-Client' }";
    let config = format!("redis = {{ cluster = ['{}'], timeout = '30s' }}\n{limit}", nodes[0].url());
    let (first, second) = instances(&config).await;
    for client in 0..20 {
        let headers = [("x-client", &*client.to_string())];
        assert_eq!(statuses(&first, &["/items/1"], &headers).await, [200]);
        assert_eq!(statuses(&second, &["/items/1"], &headers).await, [429]);
    }
}

#[tokio::test]
async fn a_catch_all_route_is_no_way_around_a_limit() {
    let limited = |path| format!("{{ path = '{path}', depends_on = [], rate_limit.limit = '1/h' }}");
    let rest = "{ path = '/{*rest}', depends_on = [] }";
    let (sea, _origin) =
        alone(&format!("route = [{}, {}, {rest}]", limited("/search"), limited("/list/"))).await;
    assert_eq!(statuses(&sea, &["/search", "/search/", "/SEARCH/"], &[]).await, [200, 429, 429]);
    assert_eq!(statuses(&sea, &["/list/", "/list", "//List"], &[]).await, [200, 429, 429]);
    sea.warm(&["/other", "/other/"]).await;
}

#[tokio::test]
async fn refused_clients_do_not_send_those_who_wait_with_them_to_the_origin() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let (sea, _second) = fleet(&server, "limit = '1/d', count = 'misses', by = 'header.X-Request-Id'").await;
    let ask =
        async |target: &str, client: &str| sea.get_with(target, &[("x-request-id", client)]).await.status;
    assert_eq!(ask("/items/100", "greedy").await, 200);
    sea.origin.delay(std::time::Duration::from_millis(100));
    for id in 1..=4 {
        let target = format!("/items/{id}");
        // The pause gathers the crowd behind the first flight.
        crate::harness::redis::<()>(&server, "CLIENT PAUSE 300").await;
        let greedy = join_all((0..100).map(|_| ask(&target, "greedy")));
        let modest = join_all((0..4).map(async |n| ask(&target, &format!("{id}-{n}")).await));
        assert_eq!(tokio::join!(greedy, modest).1, [200; 4]);
        assert_eq!(sea.origin.fetches(&target), 1);
    }
}
