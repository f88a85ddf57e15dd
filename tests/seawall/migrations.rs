//! Whatever a migration does to a published table, the application's statements go on working.

use crate::harness::{Database, ITEM_ROUTE, ITEMS, Stack, merge, until};

const PUBLISHED: &str = "select count(*) from pg_publication_tables where tablename = 'items'";

async fn until_updates_work(db: &Database) {
    let mut session = db.session("").await;
    until("updates work", async || {
        sqlx::raw_sql("update items set name = 'keyless' where id = 1").execute(&mut session.0).await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn a_table_that_loses_its_identity_leaves_the_publication_until_it_has_one_again() {
    let sea = Stack::items("defaults.max_staleness = '500ms'").await;
    let by_index =
        "create unique index by_id on items (id); alter table items replica identity using index by_id";
    for (loss, cure) in [
        ("alter table items drop constraint items_pkey", by_index),
        ("drop index by_id", "alter table items replica identity full"),
        ("alter table items replica identity nothing", "alter table items replica identity full"),
    ] {
        sea.get("/items/1").await;
        sea.db.run(loss).await;
        until_updates_work(&sea.db).await;
        assert_eq!(sea.db.number(PUBLISHED).await, 0);
        sea.degraded("items has no primary key or replica identity").await;
        until("the change shows", async || sea.get("/items/1").await.text() == "keyless").await;

        sea.db.run(cure).await;
        sea.live().await;
        sea.write("update items set name = 'keyed' where id = 1").await;
        assert_eq!((sea.get("/items/1").await.text(), sea.db.number(PUBLISHED).await), ("keyed", 1));
    }
}

#[tokio::test]
async fn a_table_that_no_route_needs_any_more_is_looked_after_too() {
    let schema = format!(
        "{ITEMS} create publication seawall for table items; create table other (id int primary key)"
    );
    let sea = Stack::start(&schema, &[], "[[route]]\npath = '/other'\ndepends_on = ['other']").await;
    sea.db.run("alter table items drop constraint items_pkey").await;
    until_updates_work(&sea.db).await;
    sea.live().await;
}

#[tokio::test]
async fn a_keyless_table_that_cannot_be_locked_suspends_the_publication() {
    let sea = Stack::items("").await;
    sea.signal(seawall::demo::Signal::SIGSTOP);
    sea.db.run("alter table items drop constraint items_pkey").await;
    let mut vacuum = sea.db.session("begin; lock items in share update exclusive mode").await;
    sea.signal(seawall::demo::Signal::SIGCONT);
    until_updates_work(&sea.db).await;
    sea.degraded("locked by another session").await;
    vacuum.run("commit").await;
    sea.degraded("items has no primary key").await;
    sea.db.run("delete from items where id = 2; alter table items add primary key (id)").await;
    sea.live().await;
}

#[tokio::test]
async fn a_role_that_cannot_take_a_keyless_table_out_says_how() {
    let schema =
        format!("{ITEMS} create role reader login replication; create publication seawall for table items");
    let db = Database::start(&[], &schema).await;
    let config = merge(ITEM_ROUTE, &format!("postgres.url = '{}'", db.url_as("reader")));
    let sea = Stack::on(db, &[], &config).await;
    sea.db.run("alter table items drop constraint items_pkey").await;
    let reason = sea.degraded("UPDATE and DELETE fail").await;
    sea.db.run(reason.rsplit(": ").next().unwrap()).await;
    sea.db.run("update items set name = 'new'").await;
}

#[tokio::test]
async fn the_publication_that_an_administrator_is_asked_for_breaks_no_update() {
    let schema = format!(
        "{ITEMS} create role reader login replication; create table bare (n int); insert into bare values (1);
         create table base (id int primary key); create table heir () inherits (base); insert into heir values (1);
         create schema app; create table app.orders (id int primary key) partition by hash (id);
         create table notes (id int primary key); create view shown as select * from notes;
         alter role reader set search_path = app, public"
    );
    let db = Database::start(&[], &schema).await;
    let routes =
        "[[route]]\npath = '/all'\ndepends_on = ['items', 'bare', 'base', 'app.orders', 'shown', 'absent']";
    let config = merge(routes, &format!("postgres.url = '{}'", db.url_as("reader")));
    let sea = Stack::starting(db, &[], &config).await;
    let reason = sea.degraded(&sea.db.publication_advice("ONLY notes, app.orders, items").await).await;
    sea.db.run(reason.rsplit(": ").next().unwrap()).await;
    sea.db.run("update bare set n = 2; update heir set id = 2").await;

    sea.db
        .run("alter publication seawall set (publish = 'insert'); alter publication seawall add table bare")
        .await;
    assert!(!sea.degraded("Give seawall another `name`").await.contains("ALTER"));
}

#[tokio::test]
async fn a_commit_that_waits_for_a_standby_is_never_released() {
    let sea = Stack::start(&format!("{ITEMS} create table unfollowed (n int)"), &[], ITEM_ROUTE).await;
    let mut admin = sea.db.session("alter system set synchronous_standby_names = 'absent'").await;
    let (position, slot) =
        ("pg_current_wal_lsn() - '0/0'", "select confirmed_flush_lsn - '0/0' from pg_replication_slots");
    admin
        .run("select pg_reload_conf(); set synchronous_commit = local; insert into unfollowed values (0)")
        .await;
    let written = admin.number(position).await;
    until("the slot moves on", async || admin.number(slot).await >= written).await;

    let waiting = "select count(*) from pg_stat_activity where wait_event = 'SyncRep'";
    let mut writers = vec![];
    for level in ["on", "remote_write", "remote_apply"] {
        let mut session = sea.db.session(&format!("set synchronous_commit = {level}")).await;
        writers.push(tokio::spawn(async move { session.run("insert into unfollowed values (1)").await }));
    }
    until("the commits wait", async || admin.number(waiting).await == 3).await;
    let since = std::time::Instant::now();
    until("the feed has long passed them", async || {
        sea.caught_up().await;
        since.elapsed().as_millis() > 1_500
    })
    .await;
    admin.run("alter system set synchronous_standby_names = '*'").await;
    admin.run("select pg_reload_conf()").await;
    sea.degraded("seawall would become a synchronous standby").await;
    assert_eq!(admin.number(waiting).await, 3);
    assert!(!writers.iter().any(|writer| writer.is_finished()));
}
