//! SQL routes give way to migrations and to the application, and still answer.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;

use crate::harness::{Database, ITEMS, Seawall, until};
use crate::sql_routes::{config, start};

const NOTES: &str = "create table notes (id int primary key); insert into notes values (1);";

fn route(path: &str, sql: &str, timeout: &str) -> String {
    format!(
        "[[route]]\npath = '{path}'\nsql = \"{sql}\"\nreturns = 'one'\ncache = false\nstatement_timeout = '{timeout}'\n"
    )
}

#[tokio::test]
async fn a_migration_wins_a_deadlock_however_soon_it_looks_for_one() {
    let schema = format!("{NOTES} create view joined as select id from items join notes using (id)");
    let routes = route("/tables", "select id from items join notes using (id)", "1m")
        + &route("/view", "table joined", "1m");
    let (db, sea) = start(&schema, &routes).await;
    for (round, (first, second)) in [("notes", "items"), ("items", "notes")].into_iter().enumerate() {
        let alter = |table| format!("alter table {table} add column more{round} int");
        let mut migration = db.session(&format!("set deadlock_timeout = 1; begin; {}", alter(first))).await;
        let migrate = async {
            tokio::time::sleep(Duration::from_millis(200)).await;
            migration.run(&format!("{}; commit", alter(second))).await;
        };
        let (answers, ()) =
            tokio::join!(join_all(["/tables", "/view"].map(|target| sea.get(target))), migrate);
        answers.iter().for_each(|answer| assert_eq!(answer.json(), json!({ "id": 1 })));
    }
}

#[tokio::test]
async fn a_slow_statement_gives_up_a_lock_that_another_role_waits_for() {
    let schema = "create role reader; create role web login replication in role reader; alter role web set role reader;
        create table pause (seconds int); insert into pause values (600); grant select (seconds) on pause to reader";
    let db = Database::start(&[], &format!("{ITEMS} {schema}")).await;
    let routes = route("/slow", "select seconds from pause, pg_sleep(seconds)", "1m");
    let sea = Seawall::start(&config(&db, &format!("postgres.url = '{}'\n{routes}", db.url_as("web")))).await;
    let migrate = async {
        let napping = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
        until("the statement runs", async || db.number(napping).await == 1).await;
        db.run("set local lock_timeout = '5s'; lock pause; update pause set seconds = 0").await;
    };
    assert_eq!(tokio::join!(sea.get("/slow"), migrate).0.json(), json!({ "seconds": 0 }));
}

#[tokio::test]
async fn tries_are_bounded_and_end_with_the_timeout() {
    let routes = format!("postgres.sql_connections = 30\n{}", route("/n", "table notes", "1s"));
    let (db, sea) = start(NOTES, &routes).await;
    assert_eq!(sea.get("/n").await.status, 200);
    let (_migration, began) = (db.session("begin; lock notes").await, Instant::now());
    let answers = join_all((0..30).map(|_| sea.get("/n"))).await;
    assert!(answers.iter().all(|answer| answer.status == 504), "{answers:?}");
    let tries = db.server.log().matches("could not obtain lock").count() as u128;
    assert!((31..=30 + 12 + began.elapsed().as_millis() / 20).contains(&tries), "{tries}");
}

#[tokio::test]
async fn a_statement_is_not_held_up_by_relations_that_it_does_not_read() {
    let schema = "create table events (id int primary key) partition by list (id);
        create table old partition of events for values in (1); create table new partition of events for values in (2);
        insert into events values (2); create view latest as select id from events where id = 2";
    let (db, sea) = start(schema, &route("/latest", "table latest", "2s")).await;
    assert_eq!(sea.get("/latest").await.status, 200);
    db.run("alter table events rename to happenings").await;
    let _maintenance = db.session("begin; lock old").await;
    assert_eq!(sea.get("/latest").await.json(), json!({ "id": 2 }));
}
