//! Changes that Postgres does not stream, and what it costs to look for them.

use std::time::Instant;

use crate::guard::{GUARDED, item, refuses};
use crate::harness::{Database, ITEM_ROUTE, ITEMS, Stack, until};

#[tokio::test]
async fn a_change_to_anything_behind_a_view_drops_its_entries_and_no_others() {
    let schema = format!(
        "{ITEMS} create type mood as enum ('glad'); create domain feeling as mood; create type pair as (a feeling[]);
         create table things (id int primary key, pair pair); insert into things values (1, row('{{glad}}'));
         create function inner_word() returns text stable language sql as $$select 'a'$$;
         create function word() returns text stable language plpgsql as $$begin return INNER_WORD(); end$$;
         create function admits(int) returns bool stable language sql as 'select true';
         create role owner; grant select on things to owner;
         alter table things enable row level security; create policy some_rows on things using (admits(id));
         create view shown as select word(), (select to_jsonb(pair) from things); alter view shown owner to owner"
    );
    let config = format!("{ITEM_ROUTE}[[route]]\npath = '/shown'\ndepends_on = ['shown']");
    let sea = Stack::start(&schema, &[("shown", "select concat(word, to_jsonb) from shown")], &config).await;
    let replace = |function, returns, value| {
        format!(
            "create or replace function {function} returns {returns} stable language sql as $$select {value}$$"
        )
    };
    for (change, expected) in [
        (replace("inner_word()", "text", "'b'"), r#"b{"a": ["glad"]}"#),
        (replace("word()", "text", "'c'"), r#"c{"a": ["glad"]}"#),
        ("alter type mood rename value 'glad' to 'sad'".into(), r#"c{"a": ["sad"]}"#),
        ("alter type pair rename attribute a to z".into(), r#"c{"z": ["sad"]}"#),
        (replace("admits(int)", "bool", "false"), "c"),
        ("alter policy some_rows on things using (true)".into(), r#"c{"z": ["sad"]}"#),
    ] {
        sea.warm(&["/shown", "/items/1"]).await;
        sea.write(&change).await;
        assert_eq!(sea.get("/shown").await.text(), expected, "{change}");
        sea.expect("/items/1", "item 1", "memory").await;
    }
    sea.warm(&["/shown"]).await;
    sea.write(&format!("{}; create type other as enum ('x'); analyze", replace("unused()", "int", "1")))
        .await;
    assert_eq!(sea.get("/shown").await.reason(), "memory");
}

#[tokio::test]
async fn a_materialized_view_is_cached_until_it_is_refreshed() {
    let schema = format!(
        "{ITEMS} create materialized view total as select count(*) from items; create unique index on total (count)"
    );
    let config = "[[route]]\npath = '/total'\ndepends_on = ['total']\nconsistency = 'strict'";
    let sea = Stack::start(&schema, &[("total", "select count::text from total")], config).await;
    for (id, how) in (1..=10).zip(["", "concurrently"].into_iter().cycle()) {
        sea.warm(&["/total"]).await;
        sea.write(&format!("delete from items where id = {id}")).await;
        assert_ne!(sea.get("/total").await.reason(), "changed");
        sea.db.run(&format!("refresh materialized view {how} total")).await;
        assert_eq!(sea.get("/total").await.text(), (100 - id).to_string());
    }
}

#[tokio::test]
async fn a_name_without_a_schema_means_that_table_in_every_schema() {
    let tenant = |name: &str, id| {
        format!(
            "create table {name}.items (like public.items including all); insert into {name}.items values ({id}, 'old');"
        )
    };
    let schema = format!(
        "{ITEMS} create schema a; create schema b; create schema c; {} create schema log; create table log.items (line text);
         create schema api; create view api.items as table public.items;
         create table c.later (like items including all); insert into c.later values (7000, 'old');
         create function name_of(id int) returns text language plpgsql as $$ declare name text; begin
             execute format('select name from %I.items where id = $1', chr(92 + id / 1000)) into name using id; return name;
         end $$",
        tenant("a", 5000)
    );
    let query = "select case when $1::int between 5000 and 7000 then name_of($1::int) end";
    let sea = Stack::start(&schema, &[("items", query)], GUARDED).await;
    let follows = async |schema, id| {
        sea.caught_up().await;
        sea.live().await;
        refuses(&sea, item).await;
        sea.warm(&[&item(id)]).await;
        sea.write(&format!("update {schema}.items set name = 'new'")).await;
        sea.expect(&item(id), "new", "changed").await;
    };
    follows("a", 5000).await;
    sea.db.run(&tenant("b", 6000)).await;
    assert_eq!(sea.get(&item(6000)).await.text(), "old");
    follows("b", 6000).await;
    sea.db.run("alter table c.later rename to items").await;
    let published = "select count(*) from pg_publication_tables where tablename = 'items'";
    until("it is published", async || sea.db.number(published).await == 4).await;
    follows("c", 7000).await;

    sea.db.run("alter table log.items add id int").await;
    let reason = sea.degraded("could mean public.items or a.items or log.items").await;
    assert!(reason.contains("log.items has no primary key"), "{reason}");
}

/// The tables here stand in for those extensions' catalogs.
#[tokio::test]
async fn tables_whose_rows_an_extension_keeps_elsewhere_are_not_taken_for_followed() {
    let schema = format!(
        "{ITEMS} create table readings (id int primary key); create schema _timescaledb_catalog;
         create table _timescaledb_catalog.hypertable as select 'public'::name as schema_name, 'readings'::name as table_name;
         create table pg_dist_partition as select 'items'::regclass as logicalrelid"
    );
    let config = format!("{ITEM_ROUTE}[[route]]\npath = '/readings'\ndepends_on = ['readings']");
    let sea = Stack::starting(Database::start(&[], &schema).await, &[], &config).await;
    let status = sea.until_status("both are named", |status| status.to_string().contains("hypertable")).await;
    assert!(status["routes"][0]["problem"].as_str().unwrap().contains("Citus"), "{status}");
    assert_eq!(sea.db.number("select count(*) from pg_publication_tables").await, 0);
}

#[tokio::test]
async fn following_many_tables_reads_little_of_the_catalog() {
    let tables: String =
        (0..200).map(|n| format!("create table t{n} (id int primary key, name text);")).collect();
    let routes: String =
        (0..200).map(|n| format!("[[route]]\npath = '/{n}'\ndepends_on = ['t{n}']\n")).collect();
    let sea = Stack::on(Database::start(&[("autovacuum", "off")], &tables).await, &[], &routes).await;
    let mut session = sea.db.session("").await;
    let reads = "select sum(heap_blks_hit + heap_blks_read) from pg_statio_sys_tables where relname = 'pg_publication_rel'";
    // A session reports its counts up to a second late.
    let mut counts = vec![];
    for round in 0..2 {
        let began = Instant::now();
        while began.elapsed().as_secs() < 2 {
            session.run(&format!("insert into t{round} select count(*) from t{round}")).await;
            sea.caught_up().await;
        }
        counts.push(session.number(reads).await);
    }
    assert!(counts[0] > 0 && counts[1] - counts[0] < 200, "{counts:?}");
}

#[tokio::test]
async fn a_materialized_view_does_not_stand_for_the_tables_that_it_was_made_from() {
    let schema = format!("{ITEMS} create materialized view total as select count(*) from items");
    let config = "[[route]]\npath = '/both'\nsql = 'select name, count from items, total where id = 1'\ndepends_on = ['total']";
    let sea = Stack::start(&schema, &[], config).await;
    assert!(sea.cli(&["check"]).await.is_err());
    until("it follows both", async || sea.db.number("select count(*) from pg_publication_tables").await == 1)
        .await;
    sea.live().await;
    sea.warm(&["/both"]).await;
    sea.write("update items set name = 'new' where id = 1").await;
    assert!(sea.get("/both").await.text().contains("new"));
}
