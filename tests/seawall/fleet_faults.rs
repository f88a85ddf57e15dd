//! Redis and the leader fail in every way while clients read and write. No request fails, no answer is older than
//! `max_staleness`, and the fleet heals by itself.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use seawall::demo::{LocalRedis, Signal};

use crate::harness::{Fleet, Relay, Seawall, merge, redis, redis_info, replicate, until};

const MAX_STALENESS: Duration = Duration::from_secs(1);
const ROWS: usize = 10;
const DEFAULTS: &str =
    "defaults.max_staleness = '1s'\ncache.second_delete = '500ms'\nredis.timeout = '250ms'";

async fn start(redis: &str) -> Fleet {
    let mut fleet = Fleet::start(3, &merge(DEFAULTS, redis)).await;
    fleet.write("update items set name = '0'").await;
    fleet.leader_first().await;
    fleet
}

async fn on_one_server() -> (Fleet, LocalRedis) {
    let server = LocalRedis::start(&[]).await.unwrap();
    (start(&format!("redis.url = '{}'", server.url())).await, server)
}

/// Long enough for anything stale to outlive `max_staleness`.
async fn a_while() {
    tokio::time::sleep(MAX_STALENESS * 3 / 2).await;
}

/// Runs `fault` under load on `nodes`, and then until they are all live again.
///
/// Each row is written only every two seconds, so that a later write does not cover up a lost invalidation.
async fn survives(fleet: &Fleet, nodes: &[Seawall], fault: impl Future<Output = ()>) {
    let commits = RefCell::new(vec![vec![]; ROWS + 1]);
    let writer = async {
        let mut sql = fleet.db.session("").await;
        for row in (1..=ROWS).cycle() {
            sql.run(&format!("update items set name = (name::int + 1)::text where id = {row}")).await;
            commits.borrow_mut()[row].push(Instant::now());
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    let reader = async |node: &Seawall| {
        for row in (1..=ROWS).cycle() {
            let due = commits.borrow()[row]
                .iter()
                .filter(|commit: &&Instant| commit.elapsed() > MAX_STALENESS)
                .count();
            let answer = node.get(&format!("/items/{row}")).await;
            assert_eq!(answer.status, 200, "{answer:?}");
            assert!(
                answer.text().parse::<usize>().unwrap() >= due,
                "row {row} should be at {due}: {answer:?}"
            );
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let story = async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        fault.await;
        join_all(nodes.iter().map(Seawall::live)).await;
        a_while().await;
    };
    tokio::select! {
        () = writer => {}
        _ = join_all(nodes.iter().map(reader)) => {}
        () = story => {}
    }
    fleet.live().await;
    fleet.shares().await;
}

#[tokio::test]
async fn redis_frozen() {
    let (fleet, server) = on_one_server().await;
    let fault = async {
        server.signal(Signal::SIGSTOP).unwrap();
        fleet.nodes[1].degraded("").await;
        a_while().await;
        server.signal(Signal::SIGCONT).unwrap();
    };
    survives(&fleet, &fleet.nodes, fault).await;
}

#[tokio::test]
async fn redis_killed_and_restored_from_an_old_snapshot() {
    let (fleet, mut server) = on_one_server().await;
    let fault = async {
        redis::<()>(&server, "SAVE").await;
        a_while().await;
        server.kill().await.unwrap();
        a_while().await;
        server.restart().await.unwrap();
    };
    survives(&fleet, &fleet.nodes, fault).await;
}

#[tokio::test]
async fn redis_flushed_of_keys_and_of_scripts() {
    let (fleet, server) = on_one_server().await;
    let fault = async {
        for command in
            ["SCRIPT FLUSH", "FLUSHALL", "DEL seawall:v1:{feed}:state", "DEL seawall:v1:{feed}:stream"]
        {
            redis::<()>(&server, command).await;
            fleet.shares().await;
        }
    };
    survives(&fleet, &fleet.nodes, fault).await;
}

#[tokio::test]
async fn redis_out_of_memory_under_each_kind_of_policy() {
    let (fleet, server) = on_one_server().await;
    let fault = async {
        for policy in ["noeviction", "allkeys-random", "volatile-ttl"] {
            redis::<()>(&server, &format!("CONFIG SET maxmemory-policy {policy} maxmemory 1")).await;
            a_while().await;
        }
        redis::<()>(&server, "CONFIG SET maxmemory 0").await;
    };
    survives(&fleet, &fleet.nodes, fault).await;
}

#[tokio::test]
async fn redis_demoted_and_rewound_on_an_open_connection() {
    let (fleet, server) = on_one_server().await;
    let past = LocalRedis::start(&[]).await.unwrap();
    let fault = async {
        replicate(&past, &server).await;
        redis::<()>(&past, "REPLICAOF NO ONE").await;
        a_while().await;
        replicate(&server, &past).await;
        a_while().await;
        redis::<()>(&server, "REPLICAOF NO ONE").await;
    };
    survives(&fleet, &fleet.nodes, fault).await;
}

#[tokio::test]
async fn a_token_that_a_rewind_brings_back_is_not_believed() {
    let (server, past) = (LocalRedis::start(&[]).await.unwrap(), LocalRedis::start(&[]).await.unwrap());
    let mut fleet = Fleet::on(&server, "defaults.max_staleness = '3s'").await;
    fleet.leader_first().await;
    fleet.nodes[0].get("/items/1").await;
    fleet.nodes[0].caught_up().await;
    replicate(&past, &server).await;
    redis::<()>(&past, "REPLICAOF NO ONE").await;
    fleet.nodes[1].send("PUT", "/items/1?", &[], "new").await;

    // With the leader frozen, nothing starts a new epoch, and the follower's last heartbeat is still recent.
    fleet.nodes[0].signal(Signal::SIGSTOP);
    fleet.nodes[1].signal(Signal::SIGSTOP);
    replicate(&server, &past).await;
    redis::<()>(&server, "REPLICAOF NO ONE").await;
    fleet.nodes[1].signal(Signal::SIGCONT);
    assert_eq!(fleet.nodes[1].get("/items/1").await.text(), "new");
}

#[tokio::test]
async fn redis_failed_over_by_a_sentinel() {
    let (mut master, replica) =
        (LocalRedis::start(&[]).await.unwrap(), LocalRedis::start(&[]).await.unwrap());
    replicate(&replica, &master).await;
    let sentinel = master.sentinel("main", 1).await.unwrap();
    let fleet = start(&format!("[redis]\nsentinels = ['{}']\nmaster = 'main'", sentinel.url())).await;
    let fault = async {
        master.kill().await.unwrap();
        until("the replica is promoted", async || {
            redis::<(String, u16)>(&sentinel, "SENTINEL get-master-addr-by-name main").await.1
                == replica.port()
        })
        .await;
    };
    survives(&fleet, &fleet.nodes, fault).await;
}

#[tokio::test]
async fn redis_switched_over_with_the_old_primary_left_as_a_replica() {
    let (old, new) = (LocalRedis::start(&[]).await.unwrap(), LocalRedis::start(&[]).await.unwrap());
    let address = Relay::to(old.port()).await;
    let fleet = start(&format!("redis.url = 'redis://127.0.0.1:{}'", address.port)).await;
    replicate(&new, &old).await;
    let fault = async {
        // FAILOVER loses nothing and closes no connection, so the stream flows on through the old primary.
        redis::<()>(&old, "FAILOVER").await;
        address.retarget(new.port());
        until("the roles are swapped", async || {
            redis::<String>(&old, "INFO").await.contains("link_status:up")
        })
        .await;
        join_all(fleet.nodes.iter().map(Seawall::caught_up)).await;
    };
    survives(&fleet, &fleet.nodes, fault).await;
    until("all have left the old primary", async || redis_info(&old, "connected_clients").await <= 2).await;
}

#[tokio::test]
async fn each_cluster_shard_down_in_turn() {
    let mut shards = LocalRedis::cluster(3, &["--cluster-require-full-coverage", "no"]).await.unwrap();
    let fleet =
        start(&format!("redis.cluster = {:?}", shards.iter().map(LocalRedis::url).collect::<Vec<_>>())).await;
    fleet.shares().await;
    let fault = async {
        for shard in &mut shards {
            redis::<()>(shard, "SAVE").await;
            shard.kill().await.unwrap();
            a_while().await;
            shard.restart().await.unwrap();
            fleet.live().await;
        }
    };
    survives(&fleet, &fleet.nodes, fault).await;
}

#[tokio::test]
async fn a_link_that_drops_packets_without_closing() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let relay = Relay::to(server.port()).await;
    let fleet = start(&format!("redis.url = 'redis://127.0.0.1:{}'", relay.port)).await;
    let fault = async {
        relay.cut();
        a_while().await;
        relay.mend();
    };
    survives(&fleet, &fleet.nodes, fault).await;
}

#[tokio::test]
async fn a_leader_cut_off_from_redis_gives_way() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let relay = Relay::to(server.port()).await;
    let mut fleet =
        Fleet::start(1, &merge(DEFAULTS, &format!("redis.url = 'redis://127.0.0.1:{}'", relay.port))).await;
    fleet.write("update items set name = '0'").await;
    fleet.nodes.push(Seawall::start(&merge(&fleet.config, &format!("redis.url = '{}'", server.url()))).await);
    fleet.live().await;
    let fault = async {
        relay.cut();
        fleet.nodes[1].until_status("the follower leads", |status| status["fleet"]["role"] == "leader").await;
        relay.mend();
    };
    survives(&fleet, &fleet.nodes, fault).await;
}

#[tokio::test]
async fn the_leader_frozen_and_thawed() {
    let (fleet, _server) = on_one_server().await;
    let fault = async {
        fleet.nodes[0].signal(Signal::SIGSTOP);
        a_while().await;
        join_all(fleet.nodes[1..].iter().map(Seawall::live)).await;
        fleet.nodes[0].signal(Signal::SIGCONT);
        let committed: usize = fleet.db.number("select name from items where id = 1").await as usize;
        assert!(fleet.nodes[0].get("/items/1").await.text().parse::<usize>().unwrap() + 1 >= committed);
    };
    survives(&fleet, &fleet.nodes[1..], fault).await;
}

#[tokio::test]
async fn the_leader_killed() {
    let (mut fleet, _server) = on_one_server().await;
    let mut leader = fleet.nodes.remove(0);
    let fault = async {
        leader.kill();
        a_while().await;
    };
    survives(&fleet, &fleet.nodes, fault).await;
}

#[tokio::test]
async fn the_slot_dropped_and_then_lost() {
    let (fleet, _server) = on_one_server().await;
    let while_all_are_frozen = async |sql: &[&str]| {
        fleet.nodes.iter().for_each(|node| node.signal(Signal::SIGSTOP));
        fleet.db.run("select pg_terminate_backend(active_pid, 10000) from pg_replication_slots").await;
        tokio::time::sleep(Duration::from_millis(500)).await;
        for statement in sql {
            fleet.db.run(statement).await;
        }
        fleet.nodes.iter().for_each(|node| node.signal(Signal::SIGCONT));
        join_all(fleet.nodes.iter().map(Seawall::caught_up)).await;
    };
    let fault = async {
        while_all_are_frozen(&["select pg_drop_replication_slot(slot_name) from pg_replication_slots"]).await;
        let segment = "select pg_logical_emit_message(true, '', ''), pg_switch_wal()";
        let cap = ["alter system set max_slot_wal_keep_size = '1MB'", "select pg_reload_conf()"];
        let lost = "select 1 / count(*) from pg_replication_slots where wal_status = 'lost'";
        while_all_are_frozen(&[cap[0], cap[1], segment, segment, segment, "checkpoint", lost]).await;
    };
    survives(&fleet, &fleet.nodes, fault).await;
}

#[tokio::test]
async fn a_follower_that_falls_off_the_end_of_the_stream() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let mut fleet = Fleet::on(&server, "").await;
    fleet.leader_first().await;
    let (leader, follower) = (&fleet.nodes[0], &fleet.nodes[1]);
    follower.warm(&["/items/1"]).await;
    follower.signal(Signal::SIGSTOP);
    // Its last read is answered with this heartbeat, so it never sees the write.
    leader.caught_up().await;
    fleet.db.run("update items set name = 'new' where id = 1").await;
    leader.caught_up().await;
    leader.caught_up().await;
    redis::<()>(&server, "XTRIM seawall:v1:{feed}:stream MAXLEN 0").await;
    follower.signal(Signal::SIGCONT);
    follower.caught_up().await;
    assert_eq!(follower.get("/items/1").await.text(), "new");
    fleet.shares().await;
}

#[tokio::test]
async fn sentinels_that_are_down_are_got_past_at_the_first_try() {
    let master = LocalRedis::start(&[]).await.unwrap();
    let (up, mut down) =
        (master.sentinel("main", 1).await.unwrap(), master.sentinel("main", 1).await.unwrap());
    down.kill().await.unwrap();
    let sentinels = [down.url(), down.url(), down.url(), up.url()];
    let fleet = Fleet::start(1, &format!("[redis]\nsentinels = {sentinels:?}\nmaster = 'main'")).await;
    for _ in 0..4 {
        fleet.nodes[0].cli(&["check"]).await.unwrap();
    }
}

#[tokio::test]
async fn a_redis_that_stays_slow_but_within_its_timeout_is_done_without() {
    let server = LocalRedis::start(&["--enable-debug-command", "yes"]).await.unwrap();
    let fleet = Fleet::start(1, &format!("redis.url = '{}'\nredis.timeout = '1s'", server.url())).await;
    // A probe comes a second after the last was answered, and so waits for 0.7 s.
    let slow = async {
        loop {
            redis::<()>(&server, "DEBUG SLEEP 0.85").await;
        }
    };
    let is_closed = |status: &serde_json::Value| {
        status["fleet"]["redis_problem"].as_str().is_some_and(|problem| problem.contains("over half"))
    };
    tokio::select! {
        () = slow => {}
        _ = fleet.nodes[0].until_status("requests do without Redis", is_closed) => {}
    }
    fleet.nodes[0]
        .until_status("Redis is used again", |status| status["fleet"]["redis_problem"].is_null())
        .await;
}
