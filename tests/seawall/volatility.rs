//! Statements and views whose results change with no row changing.

use std::time::Duration;

use serde_json::json;

use crate::harness::{Database, ITEMS, Seawall, Stack, until};
use crate::sql_routes::{config, start};

const SCHEMA: &str = "
    create type period as enum ('today', 'ever');
    create table offers (id int primary key, name text, ends timestamptz, period period);
    insert into offers values (1, 'today', '2999-01-01', 'today');
    create view open as select * from offers where ends > now();
    create view nested as select id from open;
    create view cast_late as select id from offers where ends > 'now'::text::timestamptz;
    create view plain as select id, to_char(ends, 'YYYY') from offers where name = 'today';
    create function dice() returns int language sql as 'select 4';
    create function year() returns numeric stable language plpgsql as 'begin return extract(year from current_date); end';
    create function since(at timestamptz default now()) returns timestamptz immutable return at;
    create function count_open() returns bigint stable language sql as 'select count(*) from nested';
    create function dynamic() returns text stable language plpgsql
        as $$ declare t text; begin execute 'select now()' into t; return t; end $$;
    create function is_open(offers) returns bool stable return $1.ends > now();
    create function shout(text) returns text stable language sql as 'select upper($1) -- not now()';
    create function later(timestamptz) returns bool stable return $1 > now();
    create operator @>@ (function = later, rightarg = timestamptz);
    create role web login replication; create role staff;
    create table mine (id int primary key, ends date); create table theirs (like mine including all);
    alter table mine enable row level security; alter table theirs enable row level security;
    create policy unexpired on mine to web using (ends > current_date);
    create policy unexpired on theirs to staff using (ends > current_date);
    create view staffs as table theirs; alter view staffs owner to staff;
    grant select on all tables in schema public to web, staff;
    create publication seawall for all tables";

/// Each statement, and its cause.
const STATEMENTS: &[(&str, Option<&str>)] = &[
    ("select id from offers where ends > NOW ()", Some("the statement calls now()")),
    ("select pg_catalog.statement_timestamp()", Some("the statement calls statement_timestamp()")),
    ("select current_date", Some("the statement uses current_date")),
    ("select CURRENT_TIMESTAMP(0)", Some("the statement uses current_timestamp")),
    ("select localtime", Some("the statement uses localtime")),
    ("select age(coalesce(ends, ends)) from offers", Some("the statement calls age()")),
    ("select clock_timestamp()", Some("the statement calls clock_timestamp()")),
    ("select id from offers order by random()", Some("the statement calls random()")),
    ("select id from offers tablesample system (50)", Some("the statement calls system()")),
    (
        "select id from offers where period = 'today' and ends > 'Tomorrow 10:00'",
        Some("the statement uses 'Tomorrow 10:00'"),
    ),
    ("select cast('now'::text as date)", Some("the statement uses 'now'")),
    ("table nested", Some("view open calls now()")),
    ("table cast_late", Some("view cast_late uses 'now'")),
    ("select dice()", Some("the statement calls dice(), which is declared volatile")),
    ("select year()", Some("function year() uses current_date")),
    ("select since()", Some("function since() calls now()")),
    ("select count_open()", Some("view open calls now()")),
    ("select dynamic()", Some("function dynamic() calls now()")),
    ("select o.is_open from offers o", Some("function is_open() calls now()")),
    ("select @>@ ends from offers", Some("function later() calls now()")),
    ("table mine", Some("policy unexpired on mine uses current_date")),
    ("table staffs", Some("policy unexpired on theirs uses current_date")),
    ("table theirs", None),
    ("table plain", None),
    ("select to_char(ends, 'YYYY'), concat(id, name), ends::date, row_to_json(offers) from offers", None),
    ("select age(ends, ends), since(ends), shout(name) from offers", None),
    ("select 'now()' as localtime, id as open from offers where name = 'today' and period = 'today'", None),
];

#[tokio::test]
async fn every_way_to_read_the_clock_is_found_and_stable_functions_are_not() {
    let db = Database::start(&[], SCHEMA).await;
    let routes = STATEMENTS
        .iter()
        .enumerate()
        .map(|(index, (sql, _))| format!("[[route]]\npath = '/{index}'\nsql = \"{sql}\"\ndepends_on = []\n"));
    let routes = format!("postgres.url = '{}'\n{}", db.url_as("web"), routes.collect::<String>());
    let sea = Seawall::start(&config(&db, &routes)).await;
    sea.live().await;
    let mut checked = tokio::process::Command::from(crate::harness::command());
    let checked = checked.arg("check").arg("--config").arg(sea.config_file()).output().await.unwrap();
    let (status, checked) = (sea.status().await, String::from_utf8(checked.stdout).unwrap());
    for (index, (sql, cause)) in STATEMENTS.iter().enumerate() {
        let advice = status["routes"][index]["advice"][0].as_str();
        assert_eq!(advice.and_then(|advice| advice.split(", so ").next()), *cause, "{sql}");
        assert_eq!(
            checked.contains(&format!("route /{index}: {}", cause.unwrap_or(""))),
            cause.is_some(),
            "{checked}"
        );
    }
}

#[tokio::test]
async fn such_a_response_lasts_max_staleness_unless_its_route_has_a_ttl() {
    let routes = "postgres.sql_connections = 1\ndefaults = { max_staleness = '1s', ttl = '1h' }
        [[route]]\npath = '/now'\nsql = 'select now()'
        [[route]]\npath = '/literal'\nsql = \"select 'now'::timestamptz\"
        [[route]]\npath = '/at/{at}'\nsql = 'select {at}::timestamptz'
        [[route]]\npath = '/text/{at}'\nsql = 'select {at}::text::timestamptz'
        [[route]]\npath = '/word/{word}'\nsql = 'select {word}::text'
        [[route]]\npath = '/own'\nsql = 'select now()'\nttl = '1h'";
    let (_db, sea) = start("", routes).await;
    let (moving, still) =
        (["/now", "/literal", "/at/now", "/text/NOW"], ["/at/2020-01-01", "/word/now", "/own"]);
    let mut before = vec![];
    for target in moving {
        sea.warm(&[target]).await;
        before.push(sea.get(target).await.json());
    }
    sea.warm(&still).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    for (target, before) in moving.into_iter().zip(before) {
        assert_ne!(sea.get(target).await.json(), before, "{target}");
    }
    for target in still {
        assert_eq!(sea.get(target).await.reason(), "memory", "{target}");
    }
    let explained = sea.cli(&["explain", "/at/today"]).await.unwrap();
    assert!(explained.contains("only max_staleness, because the value of {at}"), "{explained}");
}

#[tokio::test]
async fn a_view_that_comes_to_read_the_clock_shortens_the_routes_on_it() {
    let routes = "defaults.max_staleness = '1s'
        [[route]]\npath = '/stamp/{id}'\ndepends_on = ['stamped']
        [[route]]\npath = '/sql'\nsql = 'select at from stamped where id = 1'";
    let schema = format!("{ITEMS} create view stamped as select id, 'never' as at from items");
    let sea = Stack::start(&schema, &[("stamp", "select at from stamped where id = $1::int")], routes).await;
    sea.warm(&["/stamp/1", "/sql"]).await;
    assert_eq!(sea.status().await["routes"][0]["advice"], json!([]));
    sea.write("create or replace view stamped as select id, now()::text as at from items").await;
    for (index, target) in ["/stamp/1", "/sql"].into_iter().enumerate() {
        let is_advised = |status: &serde_json::Value| status["routes"][index]["advice"][0].is_string();
        sea.until_status("the view is noticed", is_advised).await;
        sea.warm(&[target]).await;
        let first = sea.get(target).await;
        until("time moves on", async || sea.get(target).await.text() != first.text()).await;
    }
    let checked = sea.cli(&["check"]).await.unwrap();
    assert!(checked.contains("route /stamp/{id}: view stamped calls now()"), "{checked}");
}
