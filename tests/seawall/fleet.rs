//! Several instances acting as one cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use seawall::demo::{LocalRedis, Signal};
use tokio::sync::Barrier;

use crate::harness::{Fleet, ITEM_ROUTE, Origin, Seawall, merge, redis, respond, until};

async fn start(config: &str) -> (Fleet, LocalRedis) {
    let server = LocalRedis::start(&[]).await.unwrap();
    (Fleet::on(&server, config).await, server)
}

async fn locks(server: &LocalRedis) -> Vec<String> {
    redis(server, "KEYS *:lock").await
}

#[tokio::test]
async fn one_fill_serves_every_instance_and_one_write_reaches_them_all() {
    let (fleet, server) = start("defaults.ttl = 'never'").await;
    for (name, first, others) in [("item 1", "cold", "redis"), ("new", "changed", "redis")] {
        fleet.nodes[0].expect("/items/1", name, first).await;
        for node in &fleet.nodes[1..] {
            node.expect("/items/1", name, others).await;
            node.expect("/items/1", name, "memory").await;
        }
        fleet.write("update items set name = 'new' where id = 1").await;
    }
    assert_eq!(fleet.origin.total(), 2);
    assert_eq!(fleet.db.number("select count(*) from pg_replication_slots").await, 1);
    for key in redis::<Vec<String>>(&server, "KEYS *").await {
        assert!(key.starts_with("seawall:v1:"));
        assert_ne!(redis::<i64>(&server, &format!("PTTL {key}")).await, -1, "{key} never expires");
    }
}

#[tokio::test]
async fn nine_hundred_requests_make_one_fetch_although_it_outlasts_the_lease() {
    let (fleet, _server) = start("").await;
    fleet.origin.delay(Duration::from_secs(3));
    let answers = join_all((0..900).map(|n| fleet.nodes[n % 3].get("/items/1"))).await;
    assert!(answers.iter().all(|answer| answer.text() == "item 1"));
    assert_eq!(fleet.origin.total(), 1);
}

#[tokio::test]
async fn another_instance_takes_over_from_a_killed_holder() {
    let (mut fleet, _server) = start("").await;
    let mut holder = fleet.nodes.pop().unwrap();
    fleet.origin.hold();
    tokio::select! {
        _ = holder.get("/items/1") => unreachable!("the origin is holding it"),
        () = fleet.origin.until_holding(1) => {}
    }
    holder.kill();
    fleet.origin.release();
    let answers = join_all(fleet.nodes.iter().map(|node| node.get("/items/1"))).await;
    assert!(answers.iter().all(|answer| answer.text() == "item 1"));
}

#[tokio::test]
async fn a_holder_whose_lock_is_deleted_stores_nothing_and_leaves_the_next_lock_alone() {
    let (fleet, server) = start("").await;
    let [first, second, third] = &fleet.nodes[..] else { unreachable!() };
    fleet.origin.hold();
    let rest = async {
        fleet.origin.until_holding(1).await;
        redis::<()>(&server, &format!("DEL {}", locks(&server).await[0])).await;
        fleet.write("update items set name = 'new' where id = 1").await;
        // The second fill is stuck in Postgres while the first one ends.
        let lock = fleet.db.session("begin; lock items in exclusive mode; lock items").await;
        let release = async {
            until("the second fill has begun", async || fleet.origin.total() == 2).await;
            fleet.origin.release();
            first
                .until_status("the first fill has ended", |status| {
                    status["routes"][0]["requests"]["cold"] == 1
                })
                .await;
            tokio::time::sleep(Duration::from_millis(100)).await;
            assert_eq!(
                (locks(&server).await.len(), redis::<Vec<String>>(&server, "KEYS *:e:*}").await),
                (1, vec![])
            );
            drop(lock);
        };
        tokio::join!(second.get("/items/1"), release).0
    };
    let (old, new) = tokio::join!(first.get("/items/1"), rest);
    assert_eq!((old.text(), new.text()), ("item 1", "new"));
    for node in [third, first] {
        assert_eq!(node.get("/items/1").await.text(), "new");
    }
}

#[tokio::test]
async fn a_key_under_constant_writes_has_one_fetch_at_a_time_across_the_fleet() {
    let (fleet, _server) = start("").await;
    fleet.origin.delay(Duration::from_millis(100));
    let writer = async {
        let mut sql = fleet.db.session("").await;
        loop {
            sql.run("update items set name = name where id = 1; select pg_sleep(0.01)").await;
        }
    };
    let client = async |n: usize| {
        for _ in 0..8 {
            assert_eq!(fleet.nodes[n % 3].get("/items/1").await.status, 200);
        }
    };
    tokio::select! {
        () = writer => {}
        _ = join_all((0..30).map(client)) => {}
    }
    assert_eq!(fleet.origin.most_at_once(), 1);
}

#[tokio::test]
async fn own_writes_and_strict_reads_hold_on_every_instance() {
    let strict =
        "[[route]]\npath = '/parents/{id}'\ndepends_on = ['items.id = {id}']\nconsistency = 'strict'";
    let (fleet, _server) = start(&format!("{ITEM_ROUTE}{strict}")).await;
    let client = async |id: usize| {
        let mut sql = fleet.db.session("set synchronous_commit = off").await;
        let (item, parent) = (format!("/items/{id}"), format!("/parents/{id}"));
        for round in 0..50 {
            let (node, value) = (&fleet.nodes[(id + round) % 3], round.to_string());
            join_all(fleet.nodes.iter().flat_map(|node| [node.get(&item), node.get(&parent)])).await;
            // The query makes it another URL, which only the barrier connects with the read.
            node.send("PUT", &format!("{item}?"), &[], &value).await;
            assert_eq!(node.get(&item).await.text(), value);
            sql.run(&format!("update items set parent = {round} where id = {id}")).await;
            assert_eq!(node.get(&parent).await.text(), value);
        }
    };
    join_all((1..=12).map(client)).await;
    for node in &fleet.nodes {
        node.warm(&["/parents/1"]).await;
    }
}

#[tokio::test]
async fn a_rolling_deploy_that_adds_a_route_is_covered_by_the_old_leader() {
    let (mut fleet, _server) = start("").await;
    fleet.db.run("create table tags (id int primary key)").await;
    let routes = "[[route]]\npath = '/items/{id}'\ndepends_on = ['items.id = {id}', 'tags']\nguard = 'items.id = {id}'";
    let new = Seawall::start(&merge(&fleet.config, routes)).await;
    new.live().await;
    assert_eq!(new.status().await["fleet"]["role"], "follower");
    fleet.live().await;
    fleet.nodes[0].warm(&["/items/1"]).await;
    // The route has changed, so the old instances' entries are not its own.
    new.expect("/items/1", "item 1", "cold").await;
    fleet.nodes.push(new);
    fleet.write("insert into tags values (1)").await;
    fleet.nodes[0].expect("/items/1", "item 1", "memory").await;
    fleet.nodes[3].expect("/items/1", "item 1", "changed").await;
}

#[tokio::test]
async fn a_new_leader_and_a_restarted_instance_keep_the_cache() {
    let (mut fleet, _server) = start("").await;
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        fleet.leader_first().await;
        for node in &fleet.nodes {
            node.warm(&["/items/1", "/items/2"]).await;
        }
        let mut old = fleet.nodes.remove(0);
        old.signal(signal);
        old.exited().await;
        fleet.write(&format!("update items set name = '{signal}' where id = 2")).await;
        for node in &fleet.nodes {
            node.expect("/items/1", "item 1", "memory").await;
            assert_eq!(node.get("/items/2").await.text(), signal.as_str());
        }
        old.restart().await;
        old.live().await;
        old.expect("/items/1", "item 1", "redis").await;
        fleet.nodes.push(old);
    }
    assert_eq!(fleet.origin.fetches("/items/1"), 1);
}

#[tokio::test]
async fn a_change_made_while_redis_and_the_leader_are_down_is_not_lost() {
    let mut server = LocalRedis::start(&[]).await.unwrap();
    let mut fleet = Fleet::start(1, &format!("redis.url = '{}'", server.url())).await;
    fleet.nodes[0].warm(&["/items/1", "/items/2"]).await;
    until("the entries are stored", async || redis::<Vec<String>>(&server, "KEYS *:e:*}").await.len() == 2)
        .await;
    redis::<()>(&server, "SAVE").await;
    server.kill().await.unwrap();
    fleet.write("update items set name = 'new' where id = 1").await;
    let queue = fleet.nodes[0]
        .until_status("retries fail", |status| status["fleet"]["retry_queue"]["failures"] != 0)
        .await;
    assert_ne!(queue["fleet"]["retry_queue"]["depth"], 0);
    fleet.nodes[0].kill();

    server.restart().await.unwrap();
    fleet.nodes[0].restart().await;
    until("it is live again", async || {
        let live = fleet.nodes[0].status().await["state"] == "live";
        // A new key each time, so that each request looks in Redis.
        fleet.nodes[0].send("PUT", "/items/1", &[], "").await;
        assert_eq!(fleet.nodes[0].get("/items/1").await.text(), "new");
        live
    })
    .await;
}

#[tokio::test]
async fn a_schema_change_made_while_all_were_down_is_noticed() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let mut fleet = Fleet::start(1, &format!("redis.url = '{}'", server.url())).await;
    fleet.nodes[0].warm(&["/items/1"]).await;
    fleet.nodes[0].caught_up().await;
    fleet.nodes[0].kill();
    fleet.db.run("alter table items alter name type text using upper(name)").await;
    fleet.nodes[0].restart().await;
    fleet.live().await;
    assert_eq!(fleet.nodes[0].get("/items/1").await.text(), "ITEM 1");
}

#[tokio::test]
async fn with_the_origin_and_postgres_gone_a_new_instance_answers_from_redis() {
    let (mut fleet, server) = start("defaults.max_staleness = '200ms'").await;
    let targets: Vec<_> = (1..=50).map(|id| format!("/items/{id}")).collect();
    join_all(targets.iter().map(|target| fleet.nodes[0].get(target))).await;
    fleet.write("update items set name = 'new' where id = 50").await;
    until("the entries are stored", async || locks(&server).await.is_empty()).await;
    fleet.origin.stop().await;
    fleet.db.server.stop().await.unwrap();
    fleet.nodes[1].restart().await;
    fleet.nodes[1]
        .until_status("it has found Redis", |status| status["fleet"]["redis_problem"].is_null())
        .await;
    tokio::time::sleep(Duration::from_millis(300)).await;
    for node in &fleet.nodes {
        for (id, target) in (1..50).zip(&targets) {
            node.expect(target, &format!("item {id}"), "backup").await;
        }
        assert!(node.get("/items/50").await.status >= 500, "a copy that is known to have changed was served");
    }
}

#[tokio::test]
async fn big_bodies_stay_in_memory_and_a_flood_stays_within_the_budget() {
    let (fleet, server) = start("[redis]\nmax_body = '1KiB'\nmemory = '256KiB'").await;
    fleet.write("update items set name = repeat('x', 2000) where id = 2").await;
    for node in &fleet.nodes[..2] {
        assert_eq!(node.get("/items/2").await.reason(), "cold");
    }
    fleet.nodes[0].warm(&["/items/1"]).await;
    let miss = async |id| drop(fleet.nodes[0].get(&format!("/items/{id}")).await);
    stream::iter(1_000..4_000).for_each_concurrent(16, miss).await;
    until("the budget is kept", async || redis::<usize>(&server, "DBSIZE").await < 1_100).await;
    fleet.nodes[1].expect("/items/1", "item 1", "redis").await;
}

#[tokio::test]
async fn a_damaged_entry_is_a_miss() {
    let (fleet, server) = start("").await;
    fleet.nodes[0].get("/items/1").await;
    fleet.nodes[1].expect("/items/1", "item 1", "redis").await;
    let key = &redis::<Vec<String>>(&server, "KEYS *:e:*}").await[0];
    redis::<()>(&server, &format!("SETRANGE {key} 30 damage")).await;
    fleet.nodes[2].expect("/items/1", "item 1", "cold").await;
}

#[tokio::test]
async fn acl_users_and_tls_work() {
    let (files, identity) =
        (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let (certificate, key) = (files.path().join("cert.pem"), files.path().join("key.pem"));
    std::fs::write(&certificate, identity.cert.pem()).unwrap();
    std::fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let user = "--requirepass other --user app on >hunter2 ~seawall:* &seawall:* +@all -@dangerous -@admin";
    let server =
        LocalRedis::start_tls(&certificate, &key, &user.split(' ').collect::<Vec<_>>()).await.unwrap();
    let url = format!("rediss://app:hunter2@127.0.0.1:{}/3", server.port());
    let fleet =
        Fleet::start(2, &format!("[redis]\nurl = '{url}'\nca_file = '{}'", certificate.display())).await;
    fleet.shares().await;

    let refused = Seawall::start(&fleet.config.replace("hunter2", "hunter2-wrong")).await;
    let status = refused
        .until_status("the password is refused", |status| status["fleet"]["redis_failures"] != 0)
        .await;
    assert!(!format!("{status}{}", refused.log()).contains("hunter2"));
}

#[tokio::test]
async fn a_variant_is_not_revalidated_with_the_validator_of_another() {
    // As with a row's version, every variant has the same ETag.
    let origin = Origin::start(async |seen| {
        if seen.headers.contains_key("if-none-match") {
            return respond(304, &[("set-cookie", "seen=1")], "");
        }
        let agent = seen.headers["user-agent"].to_str().unwrap();
        respond(200, &[("etag", "\"1\""), ("vary", "user-agent")], agent.to_owned())
    })
    .await;
    let (fleet, _server) =
        start(&format!("origin.url = '{}'\n[defaults]\nttl = '300ms'\ngrace = '0s'", origin.url())).await;
    let ask = async |node: usize, agent: &str| {
        assert_eq!(fleet.nodes[node].get_with("/items/1", &[("user-agent", agent)]).await.text(), agent);
    };
    ask(0, "first").await;
    tokio::time::sleep(Duration::from_millis(500)).await;

    // The other instance finds the first variant expired in Redis, and a request for the second joins that flight.
    // The cookie leaves it to fetch for itself, with the copy that the flight found in hand.
    origin.hold();
    let second = async {
        origin.until_holding(1).await;
        tokio::join!(ask(1, "second"), async {
            fleet.nodes[1].caught_up().await;
            origin.release();
        })
    };
    tokio::join!(ask(1, "first"), second);
}

#[tokio::test]
async fn when_the_holder_has_nothing_to_store_the_others_fetch_at_once() {
    for status in [200, 500] {
        // After the first, requests are answered only if both other instances are at the origin together.
        let (count, others) = (AtomicUsize::new(0), Arc::new(Barrier::new(2)));
        let origin = Origin::start(move |_| {
            let (n, others) = (count.fetch_add(1, Ordering::Relaxed), others.clone());
            async move {
                if n > 0 {
                    others.wait().await;
                }
                respond(status, &[], "x".repeat(2000))
            }
        })
        .await;
        let (fleet, server) = start(&format!(
            "origin = {{ url = '{}', timeout = '10s' }}\nredis.max_body = '1KiB'",
            origin.url()
        ))
        .await;
        origin.hold();
        let release = async {
            origin.until_holding(1).await;
            // A waiter marks the lock each time it looks, so by now both have looked.
            until("the others wait", async || {
                let calls = redis::<String>(&server, "INFO commandstats").await;
                let calls =
                    calls.split("cmdstat_setrange:calls=").nth(1).and_then(|rest| rest.split(',').next());
                calls.is_some_and(|calls| calls.parse::<u32>().unwrap() >= 6)
            })
            .await;
            origin.release();
        };
        let (answers, ()) =
            tokio::join!(join_all(fleet.nodes.iter().map(|node| node.get("/items/1"))), release);
        assert_eq!(answers.iter().map(|answer| answer.status).collect::<Vec<_>>(), [status; 3]);
        assert_eq!(origin.most_at_once(), 2);
    }
}

#[tokio::test]
async fn a_lock_that_is_won_too_late_is_released() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let fleet = Fleet::start(1, &format!("redis = {{ url = '{}', timeout = '500ms' }}", server.url())).await;
    // This has Redis load the scripts.
    fleet.nodes[0].get("/items/1").await;
    until("the entry is stored", async || locks(&server).await.is_empty()).await;
    until("the election's key has expired", async || {
        !redis::<bool>(&server, "EXISTS seawall:v1:{feed}:turn").await
    })
    .await;
    redis::<()>(&server, "CONFIG RESETSTAT").await;
    redis::<()>(&server, "CLIENT PAUSE 60000 WRITE").await;
    fleet.nodes[0].expect("/items/2", "item 2", "cold").await;
    redis::<()>(&server, "CLIENT UNPAUSE").await;
    until("the lock is gone", async || locks(&server).await.is_empty()).await;
    assert!(redis::<String>(&server, "INFO stats").await.contains("expired_keys:0"), "it ran out instead");
}
