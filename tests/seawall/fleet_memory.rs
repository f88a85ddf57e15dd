//! seawall's use of Redis's memory, beside an application that keeps its sessions there.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use seawall::demo::LocalRedis;

use crate::harness::{Fleet, Origin, Seawall, merge, redis, redis_info, respond, until};

const SMALL: [&str; 4] = ["--maxmemory", "25mb", "--maxmemory-policy", "volatile-lru"];
const MIB: u64 = 1 << 20;

/// Instances in front of an origin whose every answer is 100 KB.
async fn start(size: usize, config: &str) -> (Fleet, Origin) {
    let origin = Origin::start(async |_| respond(200, &[], "x".repeat(100_000))).await;
    let base = format!("origin = {{ url = '{}', max_concurrency = 400 }}", origin.url());
    (Fleet::start(size, &merge(&base, config)).await, origin)
}

async fn add_sessions(server: &LocalRedis, name: &str, count: usize, size: usize) {
    let mut sessions = redis::pipe();
    for id in 0..count {
        sessions.set_ex(format!("{name}{id}"), "s".repeat(size), 3600);
    }
    sessions.exec(&mut redis::Client::open(server.url()).unwrap()).unwrap();
}

async fn fill(node: &Seawall, route: &str, ids: std::ops::Range<u32>) {
    let get = async |id| assert_eq!(node.get(&format!("/{route}/{id}")).await.status, 200);
    stream::iter(ids).for_each_concurrent(300, get).await;
}

async fn entries(server: &LocalRedis) -> usize {
    until("the fills are stored", async || redis::<Vec<String>>(server, "KEYS *:lock").await.is_empty())
        .await;
    redis::<Vec<String>>(server, "KEYS *:e:*}").await.len()
}

#[tokio::test]
async fn a_burst_of_fills_evicts_no_session_and_room_is_given_back_as_the_sessions_grow() {
    let server = LocalRedis::start(&SMALL).await.unwrap();
    add_sessions(&server, "session", 1_000, 1_000).await;
    let (fleet, origin) = start(1, &format!("redis.url = '{}'", server.url())).await;
    let node = &fleet.nodes[0];
    origin.hold();
    tokio::join!(fill(node, "items", 0..600), async {
        origin.until_holding(300).await;
        origin.release();
    });
    assert!(entries(&server).await > 30);

    for round in 0..4 {
        let before = entries(&server).await;
        add_sessions(&server, &format!("more{round}:"), 1_000, 4_000).await;
        until("room is given back", async || entries(&server).await + 7 < before).await;
    }
    add_sessions(&server, "last", 1_000, 4_000).await;
    node.degraded("no room under maxmemory").await;
    node.warm(&["/items/1000"]).await;
    assert_eq!(redis_info(&server, "evicted_keys").await, 0);

    redis::<()>(&server, "CONFIG SET maxmemory 100mb").await;
    node.live().await;
    fill(node, "items", 2_000..2_100).await;
    assert!(entries(&server).await > 90);
}

#[tokio::test]
async fn a_user_that_may_not_ask_takes_little_unless_it_is_told_to() {
    let server = LocalRedis::start(&SMALL).await.unwrap();
    redis::<()>(&server, "ACL SETUSER app on nopass ~seawall:* &seawall:* +@all -@dangerous -@admin").await;
    let (mut fleet, _origin) =
        start(1, &format!("redis.url = 'redis://app:any@127.0.0.1:{}'", server.port())).await;
    let node = &mut fleet.nodes[0];
    fill(node, "items", 0..100).await;
    assert!((20..40).contains(&entries(&server).await));
    assert!(node.log().contains("+info") && node.cli(&["check"]).await.unwrap().contains("+info"));

    node.edit_config("redis.memory = '16MiB'");
    node.restart().await;
    node.live().await;
    fill(node, "items", 100..200).await;
    assert!(entries(&server).await >= 100);
}

#[tokio::test]
async fn the_smallest_shard_of_a_cluster_is_not_filled() {
    let shards = LocalRedis::cluster(2, &["--maxmemory", "500mb", SMALL[2], SMALL[3]]).await.unwrap();
    redis::<()>(&shards[1], "CONFIG SET maxmemory 15mb").await;
    let (fleet, _origin) = start(1, &format!("redis.cluster = ['{}']", shards[0].url())).await;
    fill(&fleet.nodes[0], "items", 0..400).await;
    assert!(entries(&shards[1]).await > 5);
    assert_eq!(redis_info(&shards[1], "evicted_keys").await, 0);
    fleet.nodes[0].cli(&["purge", "--all"]).await.unwrap();
    until("dead entries are gone from each shard", async || {
        entries(&shards[0]).await + entries(&shards[1]).await == 0
    })
    .await;
}

#[tokio::test]
async fn invalidated_and_expired_entries_make_way_for_live_ones() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let config = format!(
        "redis = {{ url = '{}', memory = '3MiB' }}
         route = [
           {{ path = '/items/{{id}}', depends_on = ['items.id = {{id}}'], ttl = '1d' }},
           {{ path = '/brief/{{id}}', depends_on = [], ttl = '1s', grace = '0s', backup = '0s' }},
           {{ path = '/pages/{{id}}', depends_on = [], ttl = '5m' }},
         ]",
        server.url()
    );
    let (fleet, _origin) = start(2, &config).await;
    fill(&fleet.nodes[0], "items", 1..21).await;
    fill(&fleet.nodes[0], "brief", 1..3).await;
    fleet.write("update items set name = 'new' where id > 1").await;
    until("only the live entry counts", async || {
        redis::<u64>(&server, "GET seawall:v1:{feed}:used").await * 128 < 200_000
    })
    .await;

    let (tokens, mut lasting) = (redis::<Vec<String>>(&server, "KEYS *:t:*").await, 0);
    for token in tokens {
        lasting += u32::from(redis::<i64>(&server, &format!("TTL {token}")).await > 60);
    }
    assert_eq!(lasting, 5, "only the live entry's tokens last");

    // These expire sooner than the dead ones would have, and so were the first to be evicted.
    fill(&fleet.nodes[0], "pages", 0..20).await;
    assert_eq!(entries(&server).await, 21);
    for target in (0..20).map(|id| format!("/pages/{id}")).chain(["/items/1".into()]) {
        assert_eq!(fleet.nodes[1].get(&target).await.reason(), "redis", "{target}");
    }
}

#[tokio::test]
async fn the_stream_and_a_large_filter_keep_to_the_room_that_there_is() {
    let server = LocalRedis::start(&["--maxmemory", "6mb", SMALL[2], SMALL[3]]).await.unwrap();
    let guarded =
        "route = [{ path = '/items/{id}', depends_on = ['items.id = {id}'], guard = 'items.id = {id}' }]";
    let fleet = Fleet::start(2, &format!("redis.url = '{}'\n{guarded}", server.url())).await;
    for round in 1..=8 {
        fleet
            .write(&format!(
                "insert into items select {round} * 100000 + n, '' from generate_series(1, 40000) n"
            ))
            .await;
    }
    for node in &fleet.nodes {
        let is_whole = |status: &serde_json::Value| status["guards"][0]["bytes"].as_u64() > Some(MIB / 2);
        node.until_status("it has the large filter", is_whole).await;
    }
    assert_eq!(redis_info(&server, "evicted_keys").await, 0);
    until("the filter has passed", async || {
        redis::<Vec<String>>(&server, "KEYS *:filter:*").await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_crowd_of_reads_is_not_cut_off_by_the_limit_for_subscribers() {
    let server =
        LocalRedis::start(&["--client-output-buffer-limit", "pubsub", "64kb", "0", "0"]).await.unwrap();
    let (fleet, _origin) = start(2, &format!("redis.url = '{}'", server.url())).await;
    fill(&fleet.nodes[0], "items", 0..50).await;
    assert_eq!(entries(&server).await, 50);
    let answers = join_all((0..50).map(async |id| fleet.nodes[1].get(&format!("/items/{id}")).await)).await;
    assert!(answers.iter().all(|answer| answer.reason() == "redis"));
}
