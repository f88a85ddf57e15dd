//! Databases that are set up, shared or changed in unusual ways come to no harm, and leave nothing stale.

use seawall::demo::LocalRedis;
use sqlx::{Connection, PgConnection};

use crate::harness::{
    Database, Fleet, ITEM_ROUTE, ITEMS, Origin, Relay, Seawall, Stack, base_config, merge, until,
};

const GUARDED: &str =
    "[[route]]\npath = '/items/{id}'\ndepends_on = ['items.id = {id}']\nguard = 'items.id = {id}'\n";

#[tokio::test]
async fn a_durable_slot_is_given_up_when_its_cap_is_removed() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let fleet = Fleet::start(1, &format!("redis.url = '{}'", server.url())).await;
    let slots = async |kind| {
        fleet.db.number(&format!("select count(*) from pg_replication_slots where {kind}")).await
    };
    assert_eq!(slots("not temporary").await, 1);
    fleet.db.run("alter system set max_slot_wal_keep_size = -1").await;
    fleet.db.run("select pg_reload_conf()").await;
    until("the slot is a temporary one", async || slots("temporary").await == 1).await;
    assert_eq!(slots("not temporary").await, 0);
    fleet.live().await;
}

#[tokio::test]
async fn a_row_that_postgres_cannot_send_does_not_stop_a_durable_slot_for_good() {
    let (server, db) = (
        LocalRedis::start(&[]).await.unwrap(),
        Database::start(&[("max_slot_wal_keep_size", "1GB")], "").await,
    );
    db.run("create database old encoding 'WIN1252' template template0").await;
    let url = format!("{}?dbname=old", db.url());
    let mut sql = PgConnection::connect(&url).await.unwrap();
    sqlx::raw_sql(ITEMS).execute(&mut sql).await.unwrap();
    let origin = Origin::sql(&db, &[]).await;
    let config =
        format!("postgres.url = '{url}'\nredis.url = '{}'\nredis.timeout = '5s'\n{ITEM_ROUTE}", server.url());
    let sea = Seawall::start(&merge(&base_config(&db, &origin), &config)).await;
    sea.live().await;
    // This byte has no equivalent in UTF-8.
    sqlx::raw_sql("update items set name = chr(129) where id = 1").execute(&mut sql).await.unwrap();
    sea.caught_up().await;
    assert!(sea.log().contains("has no equivalent"));
    sea.live().await;
}

#[tokio::test]
async fn coverage_waits_for_an_unlisted_replica_to_replay_what_came_before() {
    // `copy` stands in for the replica.
    let schema = format!("{ITEMS} create table copy as table items; update items set name = 'new'");
    let db = Database::start(&[], &schema).await;
    let mut replica = db.session("").await;
    let config = merge(ITEM_ROUTE, "cache.second_delete = '5s'");
    let read = async {
        let sea = Stack::on(db, &[("items", "select name from copy where id = $1::int")], &config).await;
        sea.expect("/items/1", "new", "cold").await;
        sea
    };
    tokio::join!(read, replica.run("select pg_sleep(2); update copy set name = 'new'"));
}

#[tokio::test]
async fn a_scan_takes_no_predicate_locks_where_transactions_are_serializable() {
    let db = Database::start(&[("default_transaction_isolation", "serializable")], ITEMS).await;
    // Predicate locks outlive their transaction for as long as one that overlaps it is open.
    let _open = db.session("begin; select 1").await;
    let sea = Stack::on(db, &[], GUARDED).await;
    assert_eq!(sea.db.number("select count(*) from pg_locks where mode = 'SIReadLock'").await, 0);
}

#[tokio::test]
async fn a_renamed_label_is_noticed_through_a_domain() {
    let schema = "create type colour as enum ('red'); create domain paint as colour;
        create table items (id paint primary key); insert into items values ('red')";
    let sea =
        Stack::start(schema, &[("items", "select id::text from items where id::text = $1")], GUARDED).await;
    sea.warm(&["/items/red"]).await;
    sea.write("alter type colour rename value 'red' to 'blue'").await;
    assert_eq!(sea.get("/items/red").await.status, 404);
    assert_eq!(sea.get("/items/blue").await.status, 200);
}

/// Postgres 18 refuses updates while a published table's identity has a generated column that is not published.
#[tokio::test]
async fn generated_columns_never_make_updates_fail() {
    let db = Database::start(&[], &format!("{ITEMS} alter table items replica identity full")).await;
    let has_virtual = db.number("current_setting('server_version_num')").await >= 180_000;
    let kind = if has_virtual { "virtual" } else { "stored" };
    db.run(&format!(
        "create table sums (id int primary key, n int, twice int generated always as (2 * n) {kind});
         insert into sums values (1, 1)"
    ))
    .await;
    let config = format!("{ITEM_ROUTE}[[route]]\npath = '/sums/{{n}}'\ndepends_on = ['sums.n = {{n}}']");
    let sea = Stack::on(db, &[], &config).await;
    sea.db.run("alter table items add twice int generated always as (2 * id) stored").await;
    sea.db.run("update items set name = 'new'").await;

    let advice = sea.cli(&["check"]).await.unwrap();
    assert_eq!(advice.contains("ALTER TABLE sums REPLICA IDENTITY FULL;"), !has_virtual, "{advice}");
    sea.write("alter table sums replica identity full").await;
    sea.db.run("update sums set n = 2").await;
}

#[tokio::test]
async fn a_thousand_partitions_are_followed_and_guarded() {
    let schema = "create table items (id int primary key, name text) partition by list (id);
        do $$ begin for n in 1..1000 loop
            execute format('create table items_%s partition of items for values in (%s)', n, n);
        end loop; end $$;
        insert into items select n, 'item' from generate_series(1, 1000) n";
    let sea = Stack::start(schema, &[], GUARDED).await;
    sea.warm(&["/items/1", "/items/1000"]).await;
    sea.write("update items set name = 'new' where id = 1000").await;
    sea.expect("/items/1000", "new", "changed").await;
    sea.expect("/items/1", "item", "memory").await;
}

#[tokio::test]
async fn very_large_rows_are_not_held_in_memory() {
    let sea = Stack::items("").await;
    sea.warm(&["/items/1"]).await;
    sea.write("update items set name = repeat('x', 4000000) where id > 1").await;
    sea.expect("/items/1", "item 1", "memory").await;
    let resident =
        std::process::Command::new("ps").args(["-o", "rss=", "-p", &sea.pid().to_string()]).output();
    let kilobytes: u64 = str::from_utf8(&resident.unwrap().stdout).unwrap().trim().parse().unwrap();
    assert!(kilobytes < 150_000, "{kilobytes} kB");
}

#[tokio::test]
async fn a_listed_replica_that_is_paused_down_or_promoted_fails_no_request() {
    let primary = Database::start(&[], ITEMS).await;
    let mut standby = Database { server: primary.server.standby(&[]).await.unwrap() };
    let config = format!(
        "postgres.replicas = ['{}']\ndefaults.max_staleness = '1s'\norigin.queue_timeout = '200ms'\n{ITEM_ROUTE}",
        standby.url()
    );
    let sea = Stack::on(primary, &[], &config).await;
    let a_write_shows = async |name: &str| {
        sea.warm(&["/items/1"]).await;
        sea.db.run(&format!("update items set name = '{name}' where id = 1")).await;
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        assert_eq!(sea.get("/items/1").await.text(), name);
    };
    standby.run("select pg_wal_replay_pause()").await;
    a_write_shows("paused").await;
    sea.degraded("postgres.replicas").await;
    standby.server.stop().await.unwrap();
    sea.degraded("postgres.replicas[0]: cannot reach").await;
    a_write_shows("down").await;
    standby.server.restart().await.unwrap();
    sea.live().await;
    standby.server.promote().await.unwrap();
    sea.degraded("postgres.replicas[0] has been promoted").await;
    a_write_shows("promoted").await;
}

#[tokio::test]
async fn an_old_primary_that_is_left_running_is_left_behind() {
    let old = Database::start(&[], ITEMS).await;
    let new = Database { server: old.server.standby(&[]).await.unwrap() };
    let address = Relay::to(old.server.port()).await;
    let config =
        format!("postgres.url = 'postgres://postgres@127.0.0.1:{}/postgres'\n{GUARDED}", address.port);
    let sea = Stack::on(new, &[], &config).await;
    sea.warm(&["/items/1"]).await;
    sea.db.server.promote().await.unwrap();
    address.retarget(sea.db.server.port());
    sea.db.run("update items set name = 'new' where id = 1; insert into items values (101, 'added')").await;
    until("the change shows", async || sea.get("/items/1").await.text() == "new").await;
    sea.live().await;
    assert_eq!(sea.get("/items/101").await.text(), "added");
}

#[tokio::test]
async fn a_listed_replica_that_becomes_the_primary_is_followed_once_the_address_moves() {
    let (server, old) = (LocalRedis::start(&[]).await.unwrap(), Database::start(&[], ITEMS).await);
    let new = Database { server: old.server.standby(&[]).await.unwrap() };
    let address = Relay::to(old.server.port()).await;
    let config = format!(
        "postgres.url = 'postgres://postgres@127.0.0.1:{}/postgres'\npostgres.replicas = ['{}']
         redis.url = '{}'\nredis.timeout = '5s'\ndefaults.max_staleness = '1s'\n{ITEM_ROUTE}",
        address.port,
        new.url(),
        server.url()
    );
    let sea = Stack::on(new, &[], &config).await;
    sea.db.server.promote().await.unwrap();
    sea.degraded("has been promoted").await;

    // Each session now fails as soon as it has opened, and the pauses between them grow.
    let sessions = || sea.log().matches("following the WAL").count();
    let (began, before) = (std::time::Instant::now(), sessions());
    until("it has tried again and again", async || sessions() >= before + 7).await;
    assert!(began.elapsed().as_secs() >= 3, "{:?}", began.elapsed());

    address.retarget(sea.db.server.port());
    sea.live().await;
    sea.warm(&["/items/1"]).await;
    sea.write("update items set name = 'new' where id = 1").await;
    assert_eq!(sea.get("/items/1").await.text(), "new");
}

#[tokio::test]
async fn postgres_probes_idle_sessions() {
    let db = Database::start(&[], "").await;
    let mut sql = seawall::postgres::Database::new(&db.url()).unwrap().connect().await.unwrap();
    let idle: String = sqlx::query_scalar("show tcp_keepalives_idle").fetch_one(&mut sql).await.unwrap();
    assert_eq!(idle, "30");
}

#[tokio::test]
async fn an_unknown_parameter_of_the_url_is_logged_by_name_only() {
    let db = Database::start(&[], ITEMS).await;
    let config =
        format!("postgres.url = '{}?sslmode=disable&pasword=hunter2&hunter3'\n{ITEM_ROUTE}", db.url());
    let log = Stack::on(db, &[], &config).await.log();
    assert!(log.contains("pasword") && !log.contains("hunter") && !log.contains("ignored: sslmode"), "{log}");
}

/// It takes a server from before 14.18, 15.13, 16.9 or 17.5 to get this wrong. `SEAWALL_PG_BIN` names one.
#[tokio::test]
async fn a_transaction_that_straddles_the_publishing_of_its_table_does_not_hide_later_ones() {
    let db = Database::start(&[], &format!("{ITEMS} create publication seawall")).await;
    // This lock keeps the table from being published, and lets the slot be made.
    let mut vacuum = db.session("begin; lock items in share update exclusive mode").await;
    let sea = Stack::starting(db, &[], ITEM_ROUTE).await;
    sea.degraded("locked by another session").await;
    let mut open = sea.db.session("begin; update items set name = 'before' where id = 2").await;
    vacuum.run("commit").await;
    let published = async || sea.db.number("select count(*) from pg_publication_rel").await == 1;
    until("the table is published", published).await;
    open.run("update items set name = 'after' where id = 2; commit").await;
    sea.live().await;
    sea.warm(&["/items/1"]).await;
    sea.write("update items set name = 'new' where id = 1").await;
    sea.expect("/items/1", "new", "changed").await;
}
