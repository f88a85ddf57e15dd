//! Bounded load on the origin, and answers while it is saturated, failing or gone.

use std::time::Duration;

use futures_util::future::join_all;
use seawall::demo::Signal;

use crate::harness::{Answer, Origin, Seawall, Stack, merge, respond, until};

const ROUTES: &str = "route = [{ path = '/a/{id}', depends_on = [] }, { path = '/b/{id}', depends_on = [] }]";
const BRIEF_LIFE: &str = "defaults = { ttl = '1s', jitter = '0%', grace = '0s' }";

/// The origin echoes the path, and fails for any that contains `bad`.
async fn start(config: &str) -> (Seawall, Origin) {
    let status = |target: &str| if target.contains("bad") { 500 } else { 200 };
    let origin =
        Origin::start(move |seen| async move { respond(status(&seen.target), &[], seen.target) }).await;
    (Seawall::start(&merge(&format!("origin.url = '{}'\n{ROUTES}", origin.url()), config)).await, origin)
}

async fn get_many(sea: &Seawall, prefix: &str, count: usize) -> Vec<Answer> {
    join_all((0..count).map(async |n| sea.get(&format!("{prefix}{n}")).await)).await
}

async fn outlive_brief_life() {
    tokio::time::sleep(Duration::from_millis(1100)).await;
}

/// Requests new URLs until the breaker refuses one.
async fn trip(sea: &Seawall, prefix: &str) {
    let mut n = 0;
    until("the breaker opens", async || {
        n += 1;
        sea.get(&format!("{prefix}{n}")).await.reason() == "circuit-open"
    })
    .await;
}

#[tokio::test]
async fn a_crowd_of_misses_queues_and_all_are_answered() {
    let (sea, origin) = start("origin = { max_concurrency = 4, queue_timeout = '1m' }").await;
    origin.delay(Duration::from_millis(10));
    let (a, b) = tokio::join!(get_many(&sea, "/a/", 100), get_many(&sea, "/b/", 100));
    assert!(a.iter().chain(&b).all(|answer| answer.status == 200));
    assert!(origin.most_at_once() <= 4, "{} at once", origin.most_at_once());
}

#[tokio::test]
async fn a_route_that_hangs_does_not_hold_up_the_others() {
    let origin = Origin::start(async |seen| {
        if seen.target.starts_with("/a/") {
            std::future::pending::<()>().await;
        }
        respond(200, &[], "")
    })
    .await;
    let limits = "origin.max_concurrency = 8\norigin.timeout = '1h'\norigin.queue_timeout = '1h'";
    let sea = Seawall::start(&format!("origin.url = '{}'\n{limits}\n{ROUTES}", origin.url())).await;
    let others = async {
        sea.until_status("the route is stuck", |status| status["origin"]["fills"]["queued"] == 23).await;
        get_many(&sea, "/b/", 30).await
    };
    tokio::select! {
        _ = get_many(&sea, "/a/", 30) => panic!("the stuck route answered"),
        answers = others => assert!(answers.iter().all(|answer| answer.status == 200)),
    }
}

#[tokio::test]
async fn past_the_queue_timeout_comes_the_backup_or_a_503() {
    let (sea, origin) =
        start(&format!("origin = {{ max_concurrency = 1, queue_timeout = '50ms' }}\n{BRIEF_LIFE}")).await;
    sea.get("/a/old").await;
    outlive_brief_life().await;
    origin.hold();
    let others = async {
        origin.until_holding(1).await;
        sea.expect("/a/old", "/a/old", "backup").await;
        let refused = sea.get("/a/new").await;
        assert_eq!(
            (refused.status, refused.header("retry-after"), refused.reason()),
            (503, "1", "saturated")
        );
        // Writes have an allowance of their own.
        assert_eq!(sea.send("POST", "/a/1", &[], "").await.status, 200);
        origin.release();
    };
    assert_eq!(tokio::join!(sea.get("/a/slow"), others).0.status, 200);
}

#[tokio::test]
async fn a_full_queue_refuses_at_once_and_pass_through_is_bounded_too() {
    let (sea, origin) = start("origin = { max_passthrough = 3, max_queue = 0, queue_timeout = '1h' }").await;
    origin.hold();
    let others = async {
        origin.until_holding(3).await;
        assert_eq!(sea.send("POST", "/", &[], "").await.reason(), "saturated");
        assert_eq!(sea.get("/plain").await.reason(), "saturated");
        origin.release();
    };
    tokio::join!(get_many(&sea, "/plain/", 3), others);
    assert_eq!(origin.total(), 3);
}

#[tokio::test]
async fn a_refresh_leaves_a_busy_origin_to_waiting_clients() {
    let (sea, origin) =
        start("origin.max_concurrency = 1\ndefaults = { ttl = '1s', jitter = '0%', grace = '1h' }").await;
    sea.get("/a/hot").await;
    outlive_brief_life().await;
    origin.hold();
    let others = async {
        origin.until_holding(1).await;
        sea.expect("/a/hot", "/a/hot", "grace").await;
        sea.until_status("the refresh gives way", |status| status["origin"]["fills"]["refused"] == 1).await;
        origin.release();
    };
    tokio::join!(sea.get("/a/cold"), others);
    assert_eq!(origin.fetches("/a/hot"), 1);
    until("a later hit refreshes it", async || sea.get("/a/hot").await.reason() == "memory").await;
}

#[tokio::test]
async fn the_breaker_opens_probes_and_closes() {
    let (sea, origin) = start(BRIEF_LIFE).await;
    sea.get("/a/old").await;
    outlive_brief_life().await;
    origin.fail_with(Some(503));
    trip(&sea, "/a/trip").await;
    assert_eq!(sea.status().await["origin"]["breakers"]["/a/{id}"], "open");

    let (before, began) = (origin.total(), std::time::Instant::now());
    let refused = get_many(&sea, "/a/flood", 200).await;
    assert!(refused.iter().all(|answer| answer.status == 503));
    let probes = origin.total() - before;
    assert!(probes as u128 <= 1 + began.elapsed().as_millis() / 500, "{probes} probes");
    sea.expect("/a/old", "/a/old", "backup").await;

    origin.fail_with(None);
    until("a probe gets through", async || sea.get("/a/new").await.status == 200).await;
    sea.until_status("it closes", |status| status["origin"]["breakers"]["/a/{id}"] == "closed").await;
    assert!(get_many(&sea, "/a/after", 100).await.iter().all(|answer| answer.status == 200));
}

#[tokio::test]
async fn a_broken_url_spares_its_route_and_a_broken_route_the_others() {
    let (sea, _origin) = start("").await;
    for n in 0..50 {
        assert_eq!(sea.get("/a/bad").await.status, 500);
        assert_eq!(sea.get(&format!("/plain/bad{n}")).await.status, 500);
    }
    sea.expect("/a/1", "/a/1", "cold").await;
    trip(&sea, "/a/bad").await;
    sea.expect("/b/1", "/b/1", "cold").await;
    // Nor do URLs that never worked cut off the route's writes, or its keys that did.
    assert_eq!(sea.send("PUT", "/a/1", &[], "").await.status, 200);
    sea.expect("/a/1", "/a/1", "changed").await;
}

#[tokio::test]
async fn an_error_or_a_timeout_gives_the_backup_and_never_replaces_it() {
    let (sea, origin) = start(&format!("origin.timeout = '2s'\n{BRIEF_LIFE}")).await;
    sea.get("/a/1").await;
    outlive_brief_life().await;
    for status in [500, 502, 503, 504] {
        origin.fail_with(Some(status));
        let backup = sea.get("/a/1").await;
        assert_eq!((backup.status, backup.text(), backup.reason()), (200, "/a/1", "backup"));
        assert!(backup.header("age").parse::<u32>().unwrap() >= 1);
        assert_eq!(sea.get("/a/2").await.status, status);
    }
    // A refusal is the client's to see, but says nothing about the resource.
    origin.fail_with(Some(429));
    assert_eq!(sea.get("/a/1").await.status, 429);
    origin.fail_with(None);
    origin.hold();
    sea.expect("/a/1", "/a/1", "backup").await;
}

#[tokio::test]
async fn an_error_that_the_origin_marks_cacheable_does_not_replace_a_good_copy() {
    let failing = std::sync::atomic::AtomicBool::new(false);
    let origin = Origin::start(move |_| {
        std::future::ready(match failing.swap(true, std::sync::atomic::Ordering::Relaxed) {
            false => respond(200, &[], "good"),
            true => respond(503, &[("cache-control", "max-age=600")], "down"),
        })
    })
    .await;
    let sea = Seawall::start(&format!("origin.url = '{}'\n{ROUTES}\n{BRIEF_LIFE}", origin.url())).await;
    sea.get("/a/1").await;
    outlive_brief_life().await;
    for _ in 0..2 {
        sea.expect("/a/1", "good", "backup").await;
    }
}

#[tokio::test]
async fn must_revalidate_rules_out_a_backup() {
    let headers = [("cache-control", "max-age=1, must-revalidate")];
    let origin = Origin::start(move |_| async move { respond(200, &headers, "") }).await;
    let sea = Seawall::start(&format!("origin.url = '{}'\n{ROUTES}", origin.url())).await;
    sea.get("/a/1").await;
    outlive_brief_life().await;
    origin.stop().await;
    assert_eq!(sea.get("/a/1").await.status, 502);
}

#[tokio::test]
async fn with_the_origin_and_postgres_stopped_every_unchanged_key_is_answered() {
    let mut stack = Stack::items("defaults.max_staleness = '1s'").await;
    let targets: Vec<_> = (1..=60).map(|id| format!("/items/{id}")).collect();
    join_all(targets.iter().map(|target| stack.get(target))).await;
    stack.write("update items set name = 'new' where id = 1").await;
    stack.origin.stop().await;
    stack.db.server.stop().await.unwrap();
    until("entries are no longer trusted", async || stack.get("/items/2").await.reason() == "backup").await;
    for (id, target) in (1..).zip(&targets).skip(1) {
        stack.expect(target, &format!("item {id}"), "backup").await;
    }
    assert!(stack.get("/items/1").await.status >= 502);
}

#[tokio::test]
async fn after_a_gap_in_the_feed_a_copy_is_a_backup_only_while_the_origin_fails_as_a_whole() {
    let stack = Stack::items("").await;
    let targets: Vec<_> = (1..=13).map(|id| format!("/items/{id}")).collect();
    let views: Vec<_> = (0..10).map(|n| format!("/items/1?view{n}")).collect();
    join_all(targets.iter().chain(&views).map(|target| stack.get(target))).await;
    stack.db.signal_walsender(Signal::SIGSTOP).await;
    stack.db.run("delete from items where id = 1").await;
    stack.db.signal_walsender(Signal::SIGTERM).await;
    stack.db.signal_walsender(Signal::SIGCONT).await;
    until("the feed has started afresh", async || stack.log().matches("following the WAL").count() == 2)
        .await;
    stack.caught_up().await;
    stack.live().await;

    for (status, other) in [500, 502, 503, 504].into_iter().zip(&targets[9..]) {
        stack.origin.fail_with(Some(status));
        for view in &views {
            assert_eq!(stack.get(view).await.status, status);
        }
        stack.origin.fail_with(None);
        assert_eq!(stack.get(other).await.reason(), "unconfirmed");
    }
    stack.origin.fail_with(Some(500));
    for (id, target) in (2..).zip(&targets[1..9]) {
        let answer = stack.get(target).await;
        assert_eq!(answer.reason(), if id < 6 { "status" } else { "backup" }, "{target}");
    }
}

#[tokio::test]
async fn while_the_feed_is_down_a_lone_500_brings_back_no_deleted_row() {
    let stack = Stack::items("defaults.max_staleness = '1s'").await;
    stack.warm(&["/items/1"]).await;
    stack.db.signal_walsender(Signal::SIGSTOP).await;
    stack.db.run("delete from items where id = 1").await;
    stack.origin.fail_with(Some(500));
    until("the copy is in doubt", async || stack.get("/items/1").await.reason() != "memory").await;
    assert_eq!(stack.get("/items/1").await.status, 500);
    stack.db.signal_walsender(Signal::SIGCONT).await;
}
