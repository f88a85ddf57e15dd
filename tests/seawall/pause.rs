//! `seawall pause`, and what is done to a whole database.

use std::process::Output;

use seawall::demo::{LocalRedis, Signal};

use crate::harness::{Database, Fleet, ITEMS, Seawall, Stack, command, until};

fn paused(sea: &Seawall, db: &Database, script: &str) -> tokio::process::Command {
    let mut run = tokio::process::Command::from(command());
    let path = format!("{}:{}", db.server.program("").display(), std::env::var("PATH").unwrap());
    run.env("PATH", path).env("URL", db.url()).kill_on_drop(true);
    run.arg("pause").arg("--config").arg(sea.config_file()).args(["--", "sh", "-ec", script]);
    run
}

fn assert_success(output: std::io::Result<Output>) {
    let output = output.unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[tokio::test]
async fn a_migration_that_drops_a_key_and_updates_in_one_transaction_works_under_a_pause() {
    let redis = LocalRedis::start(&[]).await.unwrap();
    let fleet = Fleet::start(2, &format!("redis.url = '{}'", redis.url())).await;
    let (sea, db) = (&fleet.nodes[0], &fleet.db);
    sea.warm(&["/items/1"]).await;
    let script = r#"psql -qX "$URL" -c "alter table items drop constraint items_pkey; update items set name = 'migrated';
            alter table items add primary key (id); alter table items set unlogged; alter table items set logged"
        test "$(psql -AtX "$URL" -c 'select count(*) from pg_replication_slots')" = 0"#;
    assert_success(paused(sea, db, script).output().await);
    for node in &fleet.nodes {
        until("the migration shows", async || node.get("/items/1").await.text() == "migrated").await;
    }
    fleet.live().await;
    assert_eq!(paused(sea, db, "exit 7").status().await.unwrap().code(), Some(7));
}

#[tokio::test]
async fn a_pause_outlasts_a_restart_and_ends_when_it_is_killed() {
    let mut sea = Stack::items("defaults.max_staleness = '200ms'").await;
    let script = r#"psql -qX "$URL" -c "update items set name = 'paused'"; read line"#;
    let mut pause = paused(&sea, &sea.db, script).stdin(std::process::Stdio::piped()).spawn().unwrap();
    until("the change shows", async || sea.get("/items/1").await.text() == "paused").await;
    sea.db.server.restart().await.unwrap();
    let uptime = "extract(epoch from now() - pg_postmaster_start_time())";
    until("instances have had time to return", async || sea.db.number(uptime).await >= 4).await;
    sea.degraded("`seawall pause` is running").await;
    assert_eq!(sea.db.number("select count(*) from pg_replication_slots").await, 0);
    pause.kill().await.unwrap();
    sea.live().await;
}

#[tokio::test]
async fn a_database_can_be_dropped_and_restored_under_a_pause() {
    let db = Database::start(&[], "create database shop").await;
    let shop = db.url().trim_suffix("/postgres").to_owned() + "/shop";
    let psql =
        |sql: &str| std::process::Command::new(db.server.program("psql")).args([&shop, "-qXc", sql]).output();
    assert_success(psql(ITEMS));
    let route = "[[route]]\npath = '/name'\nsql = 'select name from items where id = 1'";
    let sea = Seawall::start(&format!("postgres.url = '{shop}'\n{route}")).await;
    sea.live().await;
    let dump = tempfile::NamedTempFile::new().unwrap();
    let script = r#"pg_dump -Fc "$SHOP" > "$DUMP"; psql -qX "$URL" -c 'drop database shop (force)' -c 'create database shop'
        pg_restore -d "$SHOP" "$DUMP"; pg_restore --clean -d "$SHOP" "$DUMP""#;
    assert_success(paused(&sea, &db, script).env("SHOP", &shop).env("DUMP", dump.path()).output().await);
    sea.live().await;
    sea.warm(&["/name"]).await;
    assert_success(psql("update items set name = 'restored'"));
    until("the change shows", async || sea.get("/name").await.text().contains("restored")).await;
}

#[tokio::test]
async fn pg_restore_is_left_to_make_the_publication() {
    let sea = Stack::items("").await;
    let mut restore = sea.db.session("set application_name = pg_restore; drop publication seawall").await;
    sea.degraded("waiting for pg_restore").await;
    restore.run("create publication seawall; alter publication seawall add table only items").await;
    drop(restore);
    sea.live().await;
}

#[tokio::test]
async fn rows_from_before_a_restore_of_the_stopped_directory_are_not_served() {
    let redis = LocalRedis::start(&[]).await.unwrap();
    let mut fleet = Fleet::start(2, &format!("redis.url = '{}'", redis.url())).await;
    let (copy, data) = (tempfile::tempdir().unwrap(), fleet.db.server.data_dir().to_owned());
    let sh = |script: &str| {
        assert_success(
            std::process::Command::new("sh").args(["-ec", script, ""]).arg(&data).arg(copy.path()).output(),
        );
    };
    fleet.db.server.stop().await.unwrap();
    sh(r#"cp -a "$1" "$2/data""#);
    fleet.db.server.restart().await.unwrap();
    fleet.db.run("update items set name = 'lost'").await;
    for node in &fleet.nodes {
        node.caught_up().await;
        node.live().await;
        node.warm(&["/items/1"]).await;
        assert_eq!(node.get("/items/1").await.text(), "lost");
    }
    fleet.nodes.iter().for_each(|node| node.signal(Signal::SIGSTOP));
    fleet.db.server.crash().await.unwrap();
    sh(r#"rm -r "$1"; cp -a "$2/data" "$1""#);
    fleet.db.server.restart().await.unwrap();
    // The WAL passes its old position before anyone looks.
    fleet.db.run("create table filler as select generate_series(1, 100000)").await;
    fleet.nodes.iter().for_each(|node| node.signal(Signal::SIGCONT));
    for node in &fleet.nodes {
        node.caught_up().await;
        until("the origin answers", async || node.get("/items/1").await.reason() != "backup").await;
        assert_eq!(node.get("/items/1").await.text(), "item 1");
    }
}
