//! Routes that a statement answers, with no origin.

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::harness::{Database, ITEMS, Relay, Seawall, merge, until};

pub fn config(db: &Database, routes: &str) -> String {
    merge(
        &format!("postgres.url = '{}'\ncache.second_delete = '0s'\ndefaults.max_staleness = '10m'", db.url()),
        routes,
    )
}

pub async fn start(schema: &str, routes: &str) -> (Database, Seawall) {
    let db = Database::start(&[], &format!("{ITEMS} {schema}")).await;
    let sea = Seawall::start(&config(&db, routes)).await;
    sea.live().await;
    (db, sea)
}

async fn write(db: &Database, sea: &Seawall, sql: &str) {
    db.run(sql).await;
    sea.caught_up().await;
}

const ONE: &str =
    "[[route]]\npath = '/items/{id}'\nsql = 'select id, name from items where id = {id}'\nreturns = 'one'\n";

#[tokio::test]
async fn one_row_is_an_object_that_is_cached_until_it_changes() {
    let (db, sea) = start("", &format!("{ONE}depends_on = ['items.id = {{id}}']")).await;
    sea.warm(&["/items/1", "/items/2", "/items/200"]).await;
    let answer = sea.get("/items/1").await;
    assert_eq!(
        (answer.json(), answer.header("content-type")),
        (json!({ "id": 1, "name": "item 1" }), "application/json")
    );
    assert_eq!(sea.get("/items/200").await.status, 404);

    write(&db, &sea, "update items set name = 'é\"' where id = 1; insert into items values (200, 'born')")
        .await;
    sea.expect("/items/1", r#"{"id":1,"name":"é\""}"#, "changed").await;
    sea.expect("/items/200", r#"{"id":200,"name":"born"}"#, "changed").await;
    sea.expect("/items/2", r#"{"id":2,"name":"item 2"}"#, "memory").await;
}

#[tokio::test]
async fn without_depends_on_it_depends_on_all_that_the_statement_reads() {
    let schema = "create table parents (id int primary key, name text); insert into parents values (0, 'even'), (1, 'odd');
        create view named as select i.id, p.name from items i join parents p on p.id = i.parent;
        create table other (id int primary key)";
    let route = "[[route]]\npath = '/named'\n\
        sql = 'select * from named where {?name}::text is null or name = {?name} order by id desc limit {?n};'";
    let (db, sea) = start(schema, route).await;
    sea.warm(&["/named?n=2", "/named?name=odd&n=1"]).await;
    write(&db, &sea, "insert into other values (1)").await;
    sea.expect("/named?n=2", r#"[{"id":100,"name":"even"},{"id":99,"name":"odd"}]"#, "memory").await;
    write(&db, &sea, "update parents set name = 'uneven' where id = 1").await;
    sea.expect("/named?name=odd&n=1", "[]", "changed").await;
}

#[tokio::test]
async fn a_table_that_depends_on_leaves_out_is_reported_and_still_followed() {
    let route = "[[route]]\npath = '/n/{id}'\ndepends_on = ['items.id = {id}']\nreturns = 'one'\n\
        sql = 'select (select count(*) from notes) as n from items where id = {id}'";
    let (db, sea) = start("create table notes (id int primary key)", route).await;
    assert!(sea.log().contains("reads notes, which depends_on leaves out"));
    sea.warm(&["/n/1"]).await;
    write(&db, &sea, "insert into notes values (1)").await;
    sea.expect("/n/1", r#"{"n":1}"#, "changed").await;
}

#[tokio::test]
async fn values_are_bound_and_a_bad_one_gets_a_400_that_names_it() {
    let schema =
        "create domain positive as int check (value > 0); create table codes (code char(3) primary key);
        insert into codes values ('abc')";
    let route = "[[route]]\npath = '/find/{id}'\n\
        sql = 'select {?text} as text, code from codes where code = {?code} and {id}::positive > 0 \
        and coalesce(code::text ~ {?pattern}, true) limit{?n}'";
    let (_db, sea) = start(schema, route).await;
    let found = sea.get("/find/1?code=abc&text=a+%27%3B+drop+table+codes+--").await.json();
    assert_eq!(found, json!([{ "text": "a '; drop table codes --", "code": "abc" }]));
    for (target, named) in [
        ("/find/x", "path parameter `id`"),
        ("/find/0?code=none", "path parameter `id`"),
        ("/find/99999999999", "path parameter `id`"),
        ("/find/1?n=many", "query parameter `n`"),
        ("/find/1?code=abc&n=-1", "negative"),
        ("/find/1?code=abc&pattern=(", "pattern"),
        ("/find/1?text=%00", "`text`"),
        ("/find/1?code=a&code=b", "`code`"),
    ] {
        let answer = sea.get(target).await;
        assert!(answer.status == 400 && answer.text().contains(named), "{target}: {answer:?}");
    }
}

#[tokio::test]
async fn a_statement_cannot_write_or_run_long_and_its_failure_shows_nothing_of_the_database() {
    let routes = [
        ("/write", "select nextval('secret_sequence')", ""),
        ("/slow", "select pg_sleep(600)", "statement_timeout = '50ms'"),
        ("/two", "select * from items", "returns = 'one'"),
        ("/huge", "select repeat('secret', 100000) from generate_series(1, 1000)", ""),
        ("/fine", "select 1 as n", ""),
    ];
    let routes = routes
        .map(|(path, sql, more)| format!("[[route]]\npath = '{path}'\nsql = \"{sql}\"\n{more}\n"))
        .concat();
    let (db, sea) =
        start("create sequence secret_sequence", &format!("postgres.sql_connections = 1\n{routes}")).await;
    for (target, status) in [("/write", 500), ("/slow", 504), ("/two", 500), ("/huge", 500), ("/fine", 200)] {
        let answer = sea.get(target).await;
        assert!(answer.status == status && !answer.text().contains("secret"), "{target}: {answer:?}");
    }
    assert_eq!(db.number("select is_called::int from secret_sequence").await, 0);
}

#[tokio::test]
async fn it_answers_requests_that_skip_the_cache_and_takes_no_writes() {
    let (_db, sea) = start("", ONE).await;
    assert_eq!(sea.get_with("/items/1", &[("cookie", "session=1")]).await.json()["name"], "item 1");
    let refusal = sea.send("DELETE", "/items/1", &[], "").await;
    assert_eq!((refusal.status, refusal.header("allow")), (405, "GET, HEAD"));
    assert_eq!(sea.get("/elsewhere").await.status, 404);
}

#[tokio::test]
async fn a_backup_copy_outlives_postgres() {
    let (mut db, sea) = start("", &format!("{ONE}ttl = '1ms'\ngrace = '0s'")).await;
    assert_eq!(sea.get("/items/1").await.status, 200);
    db.server.stop().await.unwrap();
    until("the copy is a backup", async || sea.get("/items/1").await.reason() == "backup").await;
    assert_eq!(sea.get("/items/2").await.status, 503);
}

#[tokio::test]
async fn it_starts_while_postgres_is_down_and_learns_its_tables_later() {
    let mut db = Database::start(&[], ITEMS).await;
    db.server.stop().await.unwrap();
    let sea = Seawall::start(&config(&db, ONE)).await;
    db.server.restart().await.unwrap();
    sea.live().await;
    sea.warm(&["/items/1"]).await;
    write(&db, &sea, "update items set name = 'new' where id = 1").await;
    sea.expect("/items/1", r#"{"id":1,"name":"new"}"#, "changed").await;
}

#[tokio::test]
async fn a_function_behind_a_view_needs_depends_on() {
    let schema = "create function total() returns bigint stable language plpgsql
        as 'begin return (select count(*) from items); end';
        create table shops (id int primary key); create view totals as select total() from shops";
    let db = Database::start(&[], &format!("{ITEMS} {schema}")).await;
    let sea = Seawall::start(&config(&db, "[[route]]\npath = '/n'\nsql = 'select * from totals'")).await;
    sea.degraded("calls total()").await;
}

#[tokio::test]
async fn a_frozen_seawall_does_not_keep_its_locks() {
    let route = "[[route]]\npath = '/n'\nsql = 'select id from items, pg_sleep(1)'\nstatement_timeout = '1m'";
    let (db, sea) = start("", route).await;
    let migrate = async {
        let napping = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
        until("the statement runs", async || db.number(napping).await == 1).await;
        sea.signal(Signal::SIGSTOP);
        db.run("set local lock_timeout = '20s'; alter table items add column more int").await;
        sea.signal(Signal::SIGCONT);
    };
    tokio::join!(sea.get("/n"), migrate);
}

#[tokio::test]
async fn a_second_row_does_not_cost_a_connection() {
    let routes = "postgres.sql_connections = 1
        [[route]]\npath = '/two'\nsql = 'select * from items'\nreturns = 'one'
        [[route]]\npath = '/pid'\nsql = 'select pg_backend_pid()'\ncache = false";
    let (_db, sea) = start("", routes).await;
    let before = sea.get("/pid").await.json();
    assert_eq!(sea.get("/two").await.status, 500);
    assert_eq!(sea.get("/pid").await.json(), before);
}

#[tokio::test]
async fn a_connection_that_never_answers_gives_up_its_place() {
    let routes = "postgres.sql_connections = 1
        [[route]]\npath = '/nap/{s}'\nsql = 'select pg_sleep({s})'\ncache = false\nstatement_timeout = '3s'";
    let (db, sea) = start("", routes).await;
    let napping = "application_name = 'seawall sql' and wait_event = 'PgSleep'";
    let freeze = async {
        let count = format!("select count(*) from pg_stat_activity where {napping}");
        until("the statement runs", async || db.number(&count).await == 1).await;
        db.signal_backends(napping, Signal::SIGSTOP).await;
    };
    assert_eq!(tokio::join!(sea.get("/nap/60"), freeze).0.status, 504);
    let next = sea.get("/nap/0").await;
    db.signal_backends(napping, Signal::SIGCONT).await;
    assert_eq!(next.status, 200);
}

#[tokio::test]
async fn a_client_that_hangs_up_on_a_frozen_connection_does_not_cost_its_place() {
    let routes = "postgres.sql_connections = 1
        [[route]]\npath = '/nap/{s}'\nsql = 'select pg_sleep({s})'\ncache = false\nstatement_timeout = '3s'";
    let (db, sea) = start("", routes).await;
    let napping = "application_name = 'seawall sql' and wait_event = 'PgSleep'";
    let mut client = tokio::net::TcpStream::connect(("127.0.0.1", sea.port)).await.unwrap();
    client.write_all(b"GET /nap/60 HTTP/1.1\r\nhost: api.test\r\n\r\n").await.unwrap();
    let count = format!("select count(*) from pg_stat_activity where {napping}");
    until("the statement runs", async || db.number(&count).await == 1).await;
    db.signal_backends(napping, Signal::SIGSTOP).await;
    drop(client);
    // The first may give up just before the place is freed.
    let (_, next) = (sea.get("/nap/0").await, sea.get("/nap/0").await);
    db.signal_backends(napping, Signal::SIGCONT).await;
    assert_eq!(next.status, 200);
}

#[tokio::test]
async fn those_who_wait_for_a_failing_statement_do_not_run_it_again() {
    let route = "[[route]]\npath = '/slow'\nsql = 'select pg_sleep(600)'\nstatement_timeout = '1s'";
    let (_db, sea) = start("", route).await;
    let answers = join_all((0..10).map(|_| sea.get("/slow"))).await;
    assert!(answers.iter().all(|answer| answer.status == 504));
    // One may come too late for the first flight.
    assert!(sea.status().await["origin"]["fills"]["admitted"].as_u64().unwrap() <= 2);
}

#[tokio::test]
async fn a_value_in_the_path_may_hold_any_character() {
    let schema = "create table tags (name text primary key, uses int default 1);
        insert into tags values ('C#'), ('CI/CD'), ('100%'), ('a;b')";
    let route = "[[route]]\npath = '/tags/{name}'\nsql = 'select uses from tags where name = {name}'
        returns = 'one'\ndepends_on = ['tags.name = {name}']\nguard = 'tags.name = {name}'";
    let (db, sea) = start(schema, route).await;
    let targets = ["/tags/C%23", "/tags/CI%2FCD", "/tags/100%25", "/tags/a;b"];
    for target in targets {
        sea.expect(target, r#"{"uses":1}"#, "cold").await;
    }
    write(&db, &sea, "update tags set uses = 2").await;
    for target in targets {
        sea.expect(target, r#"{"uses":2}"#, "changed").await;
    }
}

#[tokio::test]
async fn statements_leave_an_old_primary_when_the_feed_does() {
    let old = Database::start(&[], ITEMS).await;
    let new = Database { server: old.server.standby(&[]).await.unwrap() };
    let address = Relay::to(old.server.port()).await;
    let url = format!("postgres.url = 'postgres://postgres@127.0.0.1:{}/postgres'", address.port);
    let sea = Seawall::start(&config(&old, &format!("{url}\n{ONE}"))).await;
    sea.live().await;
    sea.warm(&["/items/1"]).await;
    new.server.promote().await.unwrap();
    address.retarget(new.server.port());
    until("the feed has moved", async || new.number("select count(*) from pg_replication_slots").await == 1)
        .await;
    write(&new, &sea, "update items set name = 'new' where id = 1").await;
    assert_eq!(sea.get("/items/1").await.json()["name"], "new");
}
