//! Standbys that the config does not list.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::harness::{Database, ITEM_ROUTE, ITEMS, Stack, until};

async fn standby(primary: &Database, name: &str, delay: &str) -> Database {
    let settings = [("cluster_name", name), ("recovery_min_apply_delay", delay)];
    let standby = Database { server: primary.server.standby(&settings).await.unwrap() };
    let streaming =
        format!("select count(replay_lsn) from pg_stat_replication where application_name = '{name}'");
    until("the standby streams", async || primary.number(&streaming).await == 1).await;
    standby
}

/// The origin reads from `standby`, and seawall follows `url`.
async fn start(standby: Database, url: &str, config: &str) -> Stack {
    let config = format!("postgres.url = '{url}'\ndefaults.ttl = '1h'\n{config}\n{ITEM_ROUTE}");
    Stack::on(standby, &[], &config).await
}

/// Changes a row, has the old one cached from the paused standby, and lets the standby go on.
async fn a_late_replay_shows(primary: &Database, sea: &Stack) {
    sea.db.run("select pg_wal_replay_pause()").await;
    let paused = "select (pg_get_wal_replay_pause_state() = 'paused')::int";
    until("the standby is paused", async || sea.db.number(paused).await == 1).await;
    primary.run("update items set name = 'new' where id = 1").await;
    sea.caught_up().await;
    sea.warm(&["/items/1"]).await;
    assert_eq!(sea.get("/items/1").await.text(), "item 1");
    sea.db.run("select pg_wal_replay_resume()").await;
    until("the change shows", async || sea.get("/items/1").await.text() == "new").await;
}

#[tokio::test]
async fn a_change_shows_once_the_standby_has_it_whatever_follows_and_however_slow_another_is() {
    let primary = Database::start(&[], ITEMS).await;
    let (reading, _archive) =
        (standby(&primary, "reading", "2s").await, standby(&primary, "archive", "1h").await);
    let sea = start(reading, &primary.url(), "").await;
    // The standby has then passed the start of the feed, which drops everything once.
    primary.run("update items set name = 'first' where id = 4").await;
    until("the first change shows", async || sea.get("/items/4").await.text() == "first").await;
    sea.warm(&["/items/1", "/items/2"]).await;

    primary.run("update items set name = 'new' where id = 1").await;
    sleep(Duration::from_millis(1800)).await;
    sea.get("/items/1").await;
    // The standby waits to replay this, and meanwhile does not report by itself.
    primary.run("update items set name = 'later' where id = 3").await;
    until("the standby has it", async || {
        sea.db.number("select count(*) from items where name = 'new'").await == 1
    })
    .await;
    let replayed = Instant::now();
    until("the change shows", async || sea.get("/items/1").await.text() == "new").await;
    assert!(replayed.elapsed() < Duration::from_millis(1500), "{:?}", replayed.elapsed());
    sea.expect("/items/2", "item 2", "memory").await;
    assert!(sea.degraded("standby \"archive\"").await.contains("postgres.ignore_standbys"));
}

#[tokio::test]
async fn a_standby_that_was_cut_off_is_made_up_for_when_it_returns() {
    let primary = Database::start(&[], ITEMS).await;
    let sea = start(standby(&primary, "reading", "0").await, &primary.url(), "").await;
    let connect_to = async |source: &str| {
        sea.db.run(&format!("alter system set primary_conninfo = '{source}'")).await;
        sea.db.run("select pg_reload_conf()").await;
    };
    connect_to("").await;
    let standbys = "select count(*) from pg_stat_replication where application_name = 'reading'";
    until("it is cut off", async || primary.number(standbys).await == 0).await;
    primary.run("update items set name = 'new' where id = 1").await;
    sea.caught_up().await;
    sea.warm(&["/items/1"]).await;
    sea.expect("/items/1", "item 1", "memory").await;
    connect_to(&primary.url()).await;
    until("the change shows", async || sea.get("/items/1").await.text() == "new").await;
}

#[tokio::test]
async fn a_role_that_may_not_see_positions_repeats_its_deletes_and_is_told_so() {
    let schema =
        format!("{ITEMS} create role web login replication; create publication seawall for table items");
    let primary = Database::start(&[], &schema).await;
    let sea = start(standby(&primary, "reading", "0").await, &primary.url_as("web"), "").await;
    a_late_replay_shows(&primary, &sea).await;
    assert!(sea.cli(&["check"]).await.unwrap().contains("GRANT pg_read_all_stats TO web;"));
    primary.run("grant pg_read_all_stats to web").await;
    assert!(sea.cli(&["check"]).await.unwrap().contains("standby \"reading\""));
}

#[tokio::test]
async fn other_consumers_and_ignored_standbys_cost_no_statement_for_each_commit() {
    let schema =
        format!("{ITEMS} create role web login replication; create publication seawall for table items");
    let primary = Database::start(&[("log_statement", "all")], &schema).await;
    let (_delayed, archive) = (standby(&primary, "delayed_1", "1h").await, tempfile::tempdir().unwrap());
    let mut archiver = tokio::process::Command::new(primary.server.program("pg_receivewal"));
    let archiver =
        archiver.args(["--no-sync", "--dbname", &primary.url(), "--directory"]).arg(archive.path());
    let _archiver = archiver.stderr(std::process::Stdio::null()).kill_on_drop(true).spawn().unwrap();
    let streaming = "select count(*) from pg_stat_replication where state = 'streaming'";
    until("the archiver streams", async || primary.number(streaming).await == 2).await;
    let (config, web) =
        (format!("postgres.ignore_standbys = ['delayed_*']\n{ITEM_ROUTE}"), primary.url_as("web"));
    let sea = Stack::on(primary, &[], &config).await;

    let looks = || sea.db.server.log().matches("pg_stat_get_activity").count() as u64;
    let (began, before) = (Instant::now(), looks());
    for round in 0..5 {
        sea.write(&format!("update items set name = '{round}' where id = 1")).await;
    }
    assert!(looks() - before <= began.elapsed().as_secs() + 1, "{} looks", looks() - before);
    for url in [sea.db.url(), web] {
        sea.edit_config(&format!("postgres.url = '{url}'"));
        let checked = sea.cli(&["check"]).await.unwrap();
        assert!(!checked.contains("standby"), "{checked}");
    }
}
