//! One fetch per key, and the lifetimes that keep clients from waiting for one.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::io::AsyncWriteExt;

use crate::harness::{ITEMS, Stack, until};

#[tokio::test]
async fn a_thousand_clients_make_one_fetch_even_if_the_first_hangs_up() {
    let sea = Stack::items("").await;
    sea.origin.hold();
    let mut first = tokio::net::TcpStream::connect(("127.0.0.1", sea.port)).await.unwrap();
    first.write_all(b"GET /items/1 HTTP/1.1\r\nhost: api.test\r\n\r\n").await.unwrap();
    sea.origin.until_holding(1).await;
    drop(first);

    let release = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        sea.origin.release();
    };
    let (answers, ()) = tokio::join!(join_all((0..1000).map(|_| sea.get("/items/1"))), release);
    assert!(answers.iter().all(|answer| answer.text() == "item 1"));
    assert!(answers.iter().any(|answer| answer.reason() == "collapsed"));
    assert_eq!(sea.origin.total(), 1);
}

#[tokio::test]
async fn a_fetch_that_hangs_frees_its_key_at_the_timeout() {
    let sea = Stack::items("origin.timeout = '1s'").await;
    sea.origin.hold();
    let answers = join_all((0..20).map(|_| sea.get("/items/1"))).await;
    assert!(answers.iter().all(|answer| answer.status == 504 && answer.json()["status"] == 504));
    assert_eq!(sea.origin.most_at_once(), 1);
    sea.origin.release();
    until("the key is fetched again", async || sea.get("/items/1").await.text() == "item 1").await;
}

#[tokio::test]
async fn a_key_under_constant_writes_has_one_fetch_at_a_time_and_answers_everyone() {
    let sea = Stack::items("").await;
    sea.origin.delay(Duration::from_millis(200));
    let writer = async {
        let (mut sql, mut ticks) =
            (sea.db.session("").await, tokio::time::interval(Duration::from_millis(10)));
        for version in 0..i32::MAX {
            ticks.tick().await;
            sql.run(&format!("update items set name = '{version}' where id = 1")).await;
        }
    };
    let client = async |_| {
        for _ in 0..8 {
            assert_eq!(sea.get("/items/1").await.status, 200);
        }
    };
    tokio::select! {
        () = writer => {}
        _ = join_all((0..50).map(client)) => {}
    }
    assert_eq!(sea.origin.most_at_once(), 1);
}

#[tokio::test]
async fn a_waiter_does_not_take_a_result_that_was_overtaken_before_it_came() {
    let sea = Stack::items("").await;
    sea.origin.hold();
    let late = async {
        sea.origin.until_holding(1).await;
        sea.write("update items set name = 'new' where id = 1").await;
        let release = async {
            sea.caught_up().await;
            sea.origin.release();
        };
        tokio::join!(sea.get("/items/1"), release).0
    };
    let (early, late) = tokio::join!(sea.get("/items/1"), late);
    assert_eq!((early.text(), late.text(), sea.origin.total()), ("item 1", "new", 2));
}

#[tokio::test]
async fn an_expired_entry_is_served_while_one_refresh_runs() {
    let sea = Stack::items("defaults.ttl = '300ms'").await;
    sea.get("/items/1").await;
    sea.origin.hold();
    until("it has expired", async || sea.get("/items/1").await.reason() == "grace").await;
    sea.origin.until_holding(1).await;
    for _ in 0..20 {
        sea.expect("/items/1", "item 1", "grace").await;
    }
    assert_eq!(sea.origin.total(), 2);
    sea.origin.release();
    sea.warm(&["/items/1"]).await;
}

#[tokio::test]
async fn entries_filled_together_expire_evenly_over_the_jitter() {
    let sea = Stack::items("defaults.not_found_ttl = '1000s'").await;
    let ttl = async |id| {
        let answer = sea.get(&format!("/items/{id}")).await;
        answer
            .header("cache-status")
            .split("ttl=")
            .nth(1)
            .unwrap()
            .split(';')
            .next()
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    let mut tenths = BTreeMap::new();
    for ttl in stream::iter(1_000..11_000).map(ttl).buffer_unordered(32).collect::<Vec<_>>().await {
        *tenths.entry((ttl.max(1_000) - 1_000) / 40).or_insert(0) += 1;
    }
    assert_eq!(tenths.keys().copied().collect::<Vec<_>>(), Vec::from_iter(0..10));
    assert!(tenths.values().all(|count| (800..1_200).contains(count)), "{tenths:?}");
}

#[tokio::test]
async fn a_missing_row_is_cached_for_its_own_ttl_and_never_means_until_a_write() {
    let sea = Stack::items("[defaults]\nttl = 'never'\nnot_found_ttl = '2s'\ngrace = '0s'").await;
    sea.warm(&["/items/1", "/items/404"]).await;
    until("the 404 expires", async || sea.get("/items/404").await.reason() == "expired").await;
    assert_eq!(sea.get("/items/1").await.header("cache-status"), "seawall; hit; detail=memory");
    assert_eq!(sea.origin.fetches("/items/1"), 1);
    sea.write("update items set name = 'new' where id = 1").await;
    sea.expect("/items/1", "new", "changed").await;
}

#[tokio::test]
async fn a_flood_of_distinct_urls_leaves_hot_entries_in_memory() {
    let sea = Stack::items("cache.memory = '256KiB'").await;
    let hot: Vec<_> = (1..=10).map(|id| format!("/items/{id}")).collect();
    let rounds = stream::iter(0..60).for_each(async |round| {
        join_all((0..100).map(async |n| sea.get(&format!("/items/{}", 1_000 + round * 100 + n)).await)).await;
        for _ in 0..3 {
            join_all(hot.iter().map(|target| sea.get(target))).await;
        }
    });
    rounds.await;
    assert!(hot.iter().all(|target| sea.origin.fetches(target) == 1));
    assert!(sea.status().await["cache"]["bytes"].as_u64().unwrap() <= 256 * 1024);
}

#[tokio::test]
async fn waiters_share_the_next_fetch_when_each_is_overtaken_through_a_row_in_its_body() {
    let touch = "update items set name = name where id = 1 returning json_build_object('id', id)::text";
    let route = "[[route]]\npath = '/top'\ndepends_on = ['items.id = {$.id}']";
    let sea = Stack::start(ITEMS, &[("top", touch)], route).await;
    sea.origin.delay(Duration::from_millis(200));
    let answers = join_all((0..200).map(|_| sea.get("/top"))).await;
    assert!(answers.iter().all(|answer| answer.status == 200));
    assert_eq!(sea.origin.most_at_once(), 1);
}
