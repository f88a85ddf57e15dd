//! A Redis that answers, but that seawall cannot use. `check` says so, and `run` settles down without it.

use std::time::Duration;

use futures_util::future::join_all;
use seawall::demo::LocalRedis;

use crate::harness::{Database, Fleet, ITEM_ROUTE, ITEMS, Relay, Stack, command, redis, until};

async fn start(config: &str) -> Stack {
    let db = Database::start(&[("max_slot_wal_keep_size", "1GB")], ITEMS).await;
    Stack::starting(db, &[], &format!("{config}\n{ITEM_ROUTE}")).await
}

/// What `check` prints, which must be an error.
async fn failed_check(sea: &Stack) -> String {
    let mut check = tokio::process::Command::from(command());
    let output = check.arg("check").arg("--config").arg(sea.config_file()).output().await.unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(!output.status.success(), "{text}");
    text
}

async fn is_told_and_done_without(sea: &Stack, why: &str) {
    let report = failed_check(sea).await;
    assert!(report.contains(why), "{report}");
    sea.degraded(why).await;
    sea.until_status("it has a feed", |status| status["routes"][0]["problem"].is_null()).await;
    sea.warm(&["/items/1"]).await;
    sea.write("update items set name = 'new' where id = 1").await;
    sea.expect("/items/1", "new", "changed").await;
    sea.caught_up().await;
    sea.expect("/items/1", "new", "memory").await;
    assert!(sea.log().matches("following the WAL").count() <= 2);
}

#[tokio::test]
async fn an_acl_that_lacks_anything() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let allow = async |rules: &str| {
        redis::<()>(&server, &format!("ACL SETUSER app reset on nopass ~seawall:* &seawall:* +@all {rules}"))
            .await
    };
    allow("-script").await;
    let sea =
        start(&format!("redis = {{ url = 'redis://app:any@127.0.0.1:{}', timeout = '5s' }}", server.port()))
            .await;
    is_told_and_done_without(&sea, "refuses SCRIPT").await;
    sea.signal(seawall::demo::Signal::SIGSTOP);
    for (rules, why) in [
        ("-subscribe", "SUBSCRIBE"),
        ("-multi", "MULTI"),
        ("-exec", "MULTI"),
        ("-rename", "RENAME"),
        ("-evalsha", "EVALSHA"),
        ("-xread", "XREAD"),
        ("-del", "DEL"),
        ("resetchannels", "PUBLISH"),
        ("resetkeys ~seawall:v1:{feed}:*", "UNLINK"),
    ] {
        allow(rules).await;
        let report = failed_check(&sea).await;
        assert!(report.contains("refuses") && report.contains(why), "{rules}: {report}");
    }
    assert_eq!(redis::<Vec<String>>(&server, "KEYS *trial*").await, [""; 0]);
    allow("-@dangerous -@admin").await;
    sea.signal(seawall::demo::Signal::SIGCONT);
    sea.live().await;
}

#[tokio::test]
async fn a_right_that_is_taken_from_a_running_fleet() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let fleet = Fleet::on(&server, "").await;
    redis::<()>(&server, "ACL SETUSER default -xadd").await;
    join_all(fleet.nodes.iter().map(|node| node.degraded("refuses XADD"))).await;
    fleet.write("update items set name = 'new' where id = 1").await;
    let durable = "select count(*) from pg_replication_slots where not temporary";
    until("no slot is left to hold WAL", async || fleet.db.number(durable).await == 0).await;
    redis::<()>(&server, "ACL SETUSER default +xadd").await;
    fleet.live().await;
    fleet.shares().await;
}

#[tokio::test]
async fn each_node_of_a_cluster_given_as_a_plain_url() {
    let shards = LocalRedis::cluster(2, &[]).await.unwrap();
    join_all(shards.iter().map(async |shard| {
        is_told_and_done_without(&start(&format!("redis.url = '{}'", shard.url())).await, "redis.cluster")
            .await;
    }))
    .await;
}

#[tokio::test]
async fn one_that_is_too_far_away() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let relay = Relay::to(server.port()).await;
    relay.delay(Duration::from_millis(15));
    let sea = start(&format!("redis.url = 'redis://127.0.0.1:{}'", relay.port)).await;
    is_told_and_done_without(&sea, "over half of redis.timeout").await;
}
