//! Requests for missing rows stop at the guard, and requests for real rows never do.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use seawall::demo::{LocalRedis, Signal};

use crate::harness::{
    Database, Fleet, ITEMS, Origin, Seawall, Stack, base_config, merge, redis, respond, until,
};

pub const GUARDED: &str =
    "[[route]]\npath = '/items/{id}'\ndepends_on = ['items.id = {id}']\nguard = 'items.id = {id}'\n";

/// Waits until missing keys under this prefix are refused.
pub async fn refuses(sea: &Seawall, target: impl Fn(u32) -> String) {
    until("the guard refuses", async || {
        sea.get(&target(fastrand::u32(1 << 28..1 << 30))).await.reason() == "guard"
    })
    .await;
}

pub fn item(id: u32) -> String {
    format!("/items/{id}")
}

#[tokio::test]
async fn missing_rows_are_refused_and_postgres_is_asked_little() {
    let sea = Stack::on(Database::start(&[("log_statement", "all")], ITEMS).await, &[], GUARDED).await;
    let statements = || sea.db.server.log().matches("LOG:  execute").count();
    let (began, before) = (std::time::Instant::now(), statements());
    let ask = async |id| sea.get(&item(id)).await;
    let answers: Vec<_> = stream::iter(1_000..11_000).map(ask).buffer_unordered(64).collect().await;
    assert!(answers.iter().all(|answer| answer.status == 404));
    // On a busy machine a barrier may be late, and the requests that wait for it pass.
    let refused = answers.iter().filter(|answer| answer.reason() == "guard").count();
    assert!(refused > 5_000 && sea.origin.total() == 10_000 - refused, "{refused} refused");
    let own = statements() - before - sea.origin.total();
    assert!(own as f64 <= 1_000.0 * began.elapsed().as_secs_f64() + 20.0, "{own} statements");
    sea.expect("/items/1", "item 1", "cold").await;
}

/// Each of 50 clients inserts rows and asks an instance for each the moment that its INSERT returns.
async fn none_is_refused(db: &Database, nodes: &[&Seawall], ids: std::ops::Range<u32>) {
    let client = async |client: u32| {
        let mut sql = db.session(&format!("set synchronous_commit = {}", client.is_multiple_of(2))).await;
        for id in ids.clone().filter(|id| id % 50 == client) {
            sql.run(&format!("insert into items values ({id}, 'new')")).await;
            let answer = nodes[fastrand::usize(..nodes.len())].get(&item(id)).await;
            assert_eq!(answer.status, 200, "row {id}: {answer:?}");
        }
    };
    join_all((0..50).map(client)).await;
}

#[tokio::test]
async fn a_row_is_never_refused_on_any_instance_through_rebuilds_and_a_cut_feed() {
    // SEAWALL_TEST_ROWS=100000 makes it a soak test.
    let rows: u32 = std::env::var("SEAWALL_TEST_ROWS").map_or(6_000, |rows| rows.parse().unwrap());
    let server = LocalRedis::start(&[]).await.unwrap();
    let fleet = Fleet::on(&server, &merge(GUARDED, "defaults.max_staleness = '1s'")).await;
    let nodes: Vec<_> = fleet.nodes.iter().collect();
    let troubles = [
        "select 1",
        "insert into items select -n, '' from generate_series(1, 20000) n; delete from items where id < 0",
        "select pg_terminate_backend(active_pid) from pg_replication_slots",
        "alter table items add extra int",
    ];
    for (phase, trouble) in (0..).zip(troubles) {
        for node in &nodes {
            refuses(node, item).await;
        }
        let first = 1_000 + phase * rows / 4;
        tokio::join!(none_is_refused(&fleet.db, &nodes, first..first + rows / 4), fleet.db.run(trouble));
    }
}

#[tokio::test]
async fn with_a_frozen_feed_requests_pass() {
    let sea = Stack::items(GUARDED).await;
    refuses(&sea, item).await;
    sea.db.signal_walsender(Signal::SIGSTOP).await;
    none_is_refused(&sea.db, &[&sea], 1_000..1_100).await;
    sea.db.signal_walsender(Signal::SIGCONT).await;
    refuses(&sea, item).await;
}

#[tokio::test]
async fn rows_hidden_by_row_level_security_keep_the_guard_down() {
    let schema = format!(
        "{ITEMS} create role app login replication; grant select on items to app; create publication seawall for table items;
         alter table items enable row level security; create policy few on items using (id < 5)"
    );
    let db = Database::start(&[], &schema).await;
    let config = merge(GUARDED, &format!("postgres.url = '{}'", db.url_as("app")));
    let sea = Stack::starting(db, &[], &config).await;
    let policy = "CREATE POLICY app_guard ON items FOR SELECT TO app USING (true);";
    sea.degraded(policy).await;
    none_is_refused(&sea.db, &[&sea], 1_000..1_100).await;
    assert_eq!(sea.get("/items/50").await.status, 200);
    sea.db.run(&format!("{policy} create policy narrow on items as restrictive using (id < 5)")).await;
    sea.degraded("restrictive policy narrow").await;
    sea.db.run("drop policy narrow on items; revoke select on items from app; grant select (ctid, id) on items to app").await;
    refuses(&sea, item).await;
    assert_eq!(sea.get("/items/51").await.status, 200);
}

#[tokio::test]
async fn rows_that_move_during_a_scan_are_not_missed() {
    // Half of each page is free at the front of the table only, so updates move rows to where the scan has been.
    let schema = "create table items (id int primary key, name text);
        insert into items select n, repeat('x', 200) from generate_series(1, 150000) n;
        delete from items where id <= 75000";
    let db = Database::start(&[], schema).await;
    db.run("vacuum (truncate false) items").await;
    let sea = Stack::starting(db, &[], GUARDED).await;
    let (mut sql, mut last) = (sea.db.session("").await, 150_000);
    while sea.status().await["state"] != "live" && last > 75_000 {
        sql.run(&format!(
            "update items set name = repeat('y', 200) where id between {} and {last}",
            last - 19
        ))
        .await;
        last -= 20;
    }
    sea.live().await;
    let ask = async |id| assert_eq!(sea.get(&item(id)).await.status, 200, "row {id}");
    stream::iter(last..=150_000).for_each_concurrent(16, ask).await;
}

#[tokio::test]
async fn uuid_text_and_composite_keys_work_and_routes_share_a_filter() {
    let schema = "create table t (u uuid, slug text, n int, primary key (slug, n)) partition by hash (n);
        create table t0 partition of t for values with (modulus 2, remainder 0);
        create table t1 partition of t for values with (modulus 2, remainder 1);
        insert into t values ('a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'blå', 1), (null, 'red', 2)";
    let routes = [
        ("u/{a}", "u = {a}"),
        ("s/{a}", "slug = {a}"),
        ("too/{a}", "slug = {a}"),
        ("c/{a}/{b}", "slug = {a} and n = {b}"),
    ];
    let route = |(path, key)| format!("[[route]]\npath = '/{path}'\ndepends_on = ['t']\nguard = 't.{key}'\n");
    let custom = "guard_response = { status = 410, body = 'gone', content_type = 'text/plain' }";
    let queries = [
        ("u", "select slug from t where u = $1::uuid"),
        ("s", "select slug from t where slug = $1"),
        ("c", "select slug from t where slug = $1 and n = $2::int"),
    ];
    let sea = Stack::start(schema, &queries, &(routes.map(route).concat() + custom)).await;
    assert_eq!(sea.status().await["guards"].as_array().unwrap().len(), 3);
    refuses(&sea, |n| format!("/u/{n:032}")).await;
    refuses(&sea, |n| format!("/s/{n}")).await;
    refuses(&sea, |n| format!("/c/red/{n}")).await;
    until("a refusal looks like the origin's", async || {
        let answer = sea.get(&format!("/c/red/{}", fastrand::u32(5..1 << 30))).await;
        (answer.status, answer.text(), answer.header("content-type")) == (410, "gone", "text/plain")
    })
    .await;
    for target in ["/u/A0EEBC999C0B4EF8BB6D6BB9BD380A11", "/s/bl%C3%A5", "/s/red", "/c/red/002"] {
        assert_eq!(sea.get(target).await.status, 200, "{target}");
    }
    // A value that does not read as the type gets no verdict.
    assert_ne!(sea.get("/c/red/search").await.reason(), "guard");
}

#[tokio::test]
async fn a_filter_is_rebuilt_when_it_fills_up_or_its_rows_are_deleted() {
    let sea = Stack::items(GUARDED).await;
    let bytes = |status: &serde_json::Value| status["guards"][0]["bytes"].as_u64().unwrap();
    let small = bytes(&sea.status().await);
    sea.db.run("insert into items select n, '' from generate_series(101, 40000) n").await;
    sea.until_status("the filter has grown", |status| bytes(status) > 3 * small).await;
    sea.db.run("delete from items where id > 100").await;
    sea.until_status("the filter has shrunk", |status| bytes(status) == small).await;
    refuses(&sea, |n| item(101 + n % 30_000)).await;
}

#[tokio::test]
async fn in_a_fleet_only_the_leader_scans() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let fleet = Fleet::on(&server, GUARDED).await;
    fleet.db.run("alter system set log_statement = 'all'").await;
    fleet.db.run("select pg_reload_conf()").await;
    let newcomer = Seawall::start(&fleet.config).await;
    refuses(&newcomer, item).await;
    assert_eq!(newcomer.get("/items/7").await.status, 200);
    assert!(!fleet.db.server.log().contains("ctid"));
}

#[tokio::test]
async fn a_guard_that_the_origin_contradicts_switches_off_and_widens() {
    let schema =
        "create table colours (name text primary key, hex text); insert into colours values ('blue', '00f')";
    let query = ("colours", "select hex from colours where name = split_part($1, '.', 1)");
    let route =
        "[[route]]\npath = '/colours/{n}'\ndepends_on = ['colours.name = {n}']\nguard = 'colours.name = {n}'";
    let sea = Stack::start(schema, &[query], route).await;
    until("the guard is off", async || {
        sea.get("/colours/blue.json").await.status == 200 && sea.status().await["state"] != "live"
    })
    .await;
    assert!(sea.degraded("The guard is off").await.contains("/colours/blue.json"));
    sea.caught_up().await;
    sea.warm(&["/colours/blue.json", "/colours/blue.xml"]).await;
    sea.write("update colours set hex = '00e'").await;
    sea.expect("/colours/blue.json", "00e", "changed").await;
}

/// The leader scans one table after another. While it is on the first, a migration replaces the guard of the second.
/// The old one hears of no more keys, so a filter built for it would lack the rows inserted during its scan.
#[tokio::test]
async fn a_guard_that_is_replaced_while_it_waits_for_its_scan_refuses_nothing() {
    let schema = "create table a (id int primary key); create table b (like a including all);
        insert into a select generate_series(1, 200000); insert into b table a";
    let settings = [("max_slot_wal_keep_size", "1GB"), ("log_statement", "all")];
    let (server, db) = (LocalRedis::start(&[]).await.unwrap(), Database::start(&settings, schema).await);
    let origin = Origin::start(async |_| respond(404, &[], "")).await;
    let route = |t| format!("[[route]]\npath = '/{t}/{{id}}'\ndepends_on = []\nguard = '{t}.id = {{id}}'\n");
    let redis = format!("redis.url = '{}'\nredis.timeout = '5s'\n{}{}", server.url(), route("a"), route("b"));
    let config = merge(&base_config(&db, &origin), &redis);
    let nodes = join_all([Seawall::start(&config), Seawall::start(&config)]).await;
    until("the first scan has begun", async || db.server.log().contains("tablesample")).await;
    let mut sql = db.session("alter table a add x int; alter table b add x int").await;

    let mut id = 0;
    until("the leader has rebuilt both guards", async || {
        id -= 1;
        sql.run(&format!("insert into a values ({id}); insert into b values ({id})")).await;
        let states = join_all(nodes.iter().map(Seawall::status)).await;
        for (node, table) in nodes.iter().flat_map(|node| [(node, "a"), (node, "b")]) {
            let target = format!("/{table}/{}", fastrand::i32(id..0));
            // The query makes it a miss, so that it comes before the guard.
            assert_ne!(node.get(&format!("{target}?n={id}")).await.reason(), "guard", "{target}");
        }
        states.iter().all(|status| status["state"] == "live")
    })
    .await;
}

#[tokio::test]
async fn a_table_that_is_rewritten_during_its_scan_loses_no_key() {
    let schema = "create table items (id int primary key, name text);
        insert into items select n, 'item' from generate_series(200000, 1, -1) n";
    let sea = Stack::starting(Database::start(&[("log_statement", "all")], schema).await, &[], GUARDED).await;
    until("the scan has begun", async || sea.db.server.log().contains("ctid")).await;
    // This reverses the order of the rows, and sends none of them.
    sea.write("cluster items using items_pkey").await;
    refuses(&sea, item).await;
    for id in (1..=200_000).step_by(4_999) {
        assert_eq!(sea.get(&item(id)).await.status, 200, "row {id}");
    }
    sea.write("truncate items; insert into items values (-1, 'new')").await;
    refuses(&sea, item).await;
    assert_eq!(sea.get("/items/-1").await.status, 200);
}

#[tokio::test]
async fn a_redirect_does_not_switch_a_guard_off() {
    let sea = Stack::items(GUARDED).await;
    sea.origin.fail_with(Some(301));
    assert_eq!(sea.get("/items/1000").await.status, 301);
    sea.caught_up().await;
    assert!(!sea.log().contains("The guard is off"));
    sea.origin.fail_with(None);
    refuses(&sea, item).await;
}

/// The stream shows none of these rows, and with `max_staleness` at ten minutes no heartbeat is needed either.
#[tokio::test]
async fn rows_that_come_with_a_schema_change_are_never_refused_on_any_instance() {
    let schema =
        "drop table items; create table items (id int primary key, name text) partition by range (id);
        create table p0 partition of items for values from (0) to (100)";
    let server = LocalRedis::start(&[]).await.unwrap();
    let fleet = Fleet::start(2, &merge(GUARDED, &format!("redis.url = '{}'", server.url()))).await;
    fleet.write(schema).await;
    let fill = |table, first| {
        format!("insert into {table} select n, 'new' from generate_series({first}, {first} + 49) n")
    };
    let changes = [
        format!("create table p1 partition of items for values from (100) to (200); {}", fill("items", 100)),
        format!(
            "create table p2 (like items including all); {};
             alter table items attach partition p2 for values from (200) to (300)",
            fill("p2", 200)
        ),
        format!(
            "create table next (like items including all); {};
             alter table items rename to old; alter table next rename to items",
            fill("next", 300)
        ),
        "alter table items alter id type int using id + 100".into(),
    ];
    let mut sql = fleet.db.session("").await;
    for (first, change) in (100..).step_by(100).zip(changes) {
        for node in &fleet.nodes {
            refuses(node, item).await;
        }
        sql.run(&change).await;
        let answers =
            join_all((first..first + 50).map(async |id| fleet.nodes[id as usize % 2].get(&item(id)).await))
                .await;
        assert!(answers.iter().all(|answer| answer.text() == "new"), "{change}: {answers:?}");
    }
}

#[tokio::test]
async fn a_row_of_a_partition_that_was_just_attached_does_not_switch_a_guard_off() {
    let schema = "create table items (id int primary key, name text) partition by range (id);
        create table early partition of items for values from (0) to (100);
        create table late (like items including all); insert into late values (100, 'late')";
    let sea = Stack::start(schema, &[], GUARDED).await;
    let mut sql = sea.db.session("").await;
    // This opens the origin's connection, and leaves most of the time to the next heartbeat.
    sea.get("/items/search").await;
    sea.caught_up().await;
    sql.run("alter table items attach partition late for values from (100) to (200)").await;
    assert_eq!(sea.get("/items/100").await.text(), "late");
    sea.caught_up().await;
    assert!(!sea.log().contains("The guard is off"));
    refuses(&sea, item).await;
}

/// A seawall whose guard has begun to scan.
async fn scanning() -> Stack {
    let schema = "create table items (id int primary key, name text);
        insert into items select n, 'item' from generate_series(1, 200000) n";
    let sea = Stack::starting(Database::start(&[("log_statement", "all")], schema).await, &[], GUARDED).await;
    until("the scan has begun", async || sea.db.server.log().contains("ctid")).await;
    sea
}

fn scans(sea: &Stack) -> usize {
    sea.db.server.log().matches("tablesample").count()
}

#[tokio::test]
async fn a_scan_that_meets_a_lock_goes_on_where_it_was() {
    let sea = scanning().await;
    let mut migration = sea.db.session("begin; lock items").await;
    until("the scan has met the lock, or was too quick for it", async || {
        sea.db.server.log().contains("lock timeout") || sea.status().await["state"] == "live"
    })
    .await;
    migration.run("commit").await;
    sea.live().await;
    assert_eq!(scans(&sea), 1);
}

#[tokio::test]
async fn a_finished_scan_waits_for_a_slow_heartbeat() {
    let sea = scanning().await;
    sea.db.signal_walsender(Signal::SIGSTOP).await;
    sea.until_status("heartbeats are late", |status| {
        status["feed"]["confirmed_ms_ago"].as_u64() > Some(6_000)
    })
    .await;
    sea.db.signal_walsender(Signal::SIGCONT).await;
    sea.live().await;
    assert_eq!(scans(&sea), 1);
}

#[tokio::test]
async fn a_follower_that_misses_a_rebuilt_filter_asks_for_it() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let mut fleet = Fleet::start(2, &merge(GUARDED, &format!("redis.url = '{}'", server.url()))).await;
    fleet.leader_first().await;
    let bytes = |status: &serde_json::Value| status["guards"][0]["bytes"].as_u64().unwrap_or(0);
    let small = bytes(&fleet.nodes[1].status().await);
    redis::<()>(&server, "ACL SETUSER default resetkeys ~seawall:v1:[^f]* ~seawall:v1:f[^i]*").await;
    fleet.db.run("insert into items select n, '' from generate_series(101, 40000) n").await;
    until("the upload and the download have failed", async || {
        let errors: String = redis(&server, "INFO errorstats").await;
        errors.contains("NOPERM") && !errors.contains("NOPERM:count=1\r")
    })
    .await;
    redis::<()>(&server, "ACL SETUSER default allkeys").await;
    fleet.nodes[1].until_status("the follower's filter has grown", |status| bytes(status) > 3 * small).await;
}
