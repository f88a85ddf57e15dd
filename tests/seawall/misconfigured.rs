//! Databases that are not ready for seawall: each gets a message with its cure, and no harm.

use std::process::{Command, Stdio};

use seawall::demo::free_port;

use crate::harness::{Database, ITEM_ROUTE, ITEMS, Stack, command, merge};

async fn starting(settings: &[(&str, &str)], schema: &str, login: &str) -> Stack {
    let db = Database::start(settings, schema).await;
    let config = merge(ITEM_ROUTE, &format!("postgres.url = '{}'", db.url_as(login)));
    Stack::starting(db, &[], &config).await
}

/// Runs the SQL that a message advises, and checks that it was the cure.
async fn cure(sea: &Stack, advice: &str) {
    let reason = sea.degraded(advice).await;
    assert_eq!(sea.get("/items/1").await.text(), "item 1");
    let errors = sea.log().lines().filter(|line| line.contains("ERROR") && line.contains(&reason)).count();
    assert_eq!(errors, 1, "it should be logged once");
    sea.db.run(advice).await;
}

#[tokio::test]
async fn a_wrong_config_names_the_file_line_and_fix() {
    let file = tempfile::Builder::new().suffix(".toml").tempfile().unwrap();
    std::fs::write(&file, "[origin]\nurl = 'http://127.0.0.1:1'\ntimout = '3s'\n").unwrap();
    let output = command().arg("run").arg("--config").arg(file.path()).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert!(
        message.contains(&format!("{}:3", file.path().display())) && message.contains("timeout"),
        "{message}"
    );
}

#[tokio::test]
async fn unknown_and_unpublishable_tables_are_named_and_spare_other_routes() {
    let schema = format!(
        "{ITEMS} create table bare (id int); insert into bare values (1); create unlogged table scratch (id int primary key);
         create table lazy (id int primary key deferrable); insert into lazy values (1); 
         create foreign data wrapper nowhere; create server far foreign data wrapper nowhere; create foreign table sums () server far"
    );
    let cases = [
        ("itmes", "the nearest is items"),
        ("items.parnet = {x}", "the nearest is parent"),
        ("bare", "ALTER TABLE bare REPLICA IDENTITY FULL;"),
        ("lazy", "ALTER TABLE lazy REPLICA IDENTITY FULL;"),
        ("scratch", "ALTER TABLE scratch SET LOGGED;"),
        ("sums", "foreign table"),
    ];
    let route = |(n, (dependency, _)): (usize, &(&str, &str))| {
        format!("[[route]]\npath = '/{n}/{{x}}'\ndepends_on = ['{dependency}']\n")
    };
    let routes = cases.iter().enumerate().map(route).collect::<String>() + ITEM_ROUTE;
    let sea = Stack::starting(Database::start(&[], &schema).await, &[], &routes).await;
    let status = sea
        .until_status("the good route is covered", |status| status["routes"][6]["problem"].is_null())
        .await;
    for (index, (_, advice)) in cases.iter().enumerate() {
        assert!(status["routes"][index]["problem"].as_str().unwrap().contains(advice), "{status}");
    }
    sea.db.run("update bare set id = 2; delete from lazy").await;
}

#[tokio::test]
async fn each_missing_right_is_named_in_turn() {
    let schema = format!("{ITEMS} create role reader login; grant select on items to reader");
    let sea = starting(&[], &schema, "reader").await;
    cure(&sea, &sea.db.publication_advice("items").await).await;
    sea.db.run("alter publication seawall drop table items").await;
    cure(&sea, "ALTER ROLE reader REPLICATION;").await;
    cure(&sea, "ALTER PUBLICATION seawall ADD TABLE ONLY items;").await;

    // The role has only REPLICATION and SELECT.
    sea.live().await;
    sea.warm(&["/items/1"]).await;
    sea.write("update items set name = 'new' where id = 1").await;
    sea.expect("/items/1", "new", "changed").await;
}

#[tokio::test]
async fn a_publication_that_leaves_changes_out_is_refused() {
    let sea = starting(
        &[],
        &format!("{ITEMS} create publication seawall for all tables with (publish = 'insert')"),
        "postgres",
    )
    .await;
    let advice = "ALTER PUBLICATION seawall SET (publish = 'insert, update, delete, truncate', publish_via_partition_root = false);";
    cure(&sea, advice).await;
    sea.live().await;
}

#[tokio::test]
async fn settings_that_rule_streaming_out_are_named() {
    for (setting, advice) in [
        (("wal_level", "replica"), "ALTER SYSTEM SET wal_level = logical;"),
        (("max_wal_senders", "1"), "ALTER SYSTEM SET max_wal_senders = 5;"),
        (("max_replication_slots", "1"), "ALTER SYSTEM SET max_replication_slots = 5;"),
        (("synchronous_standby_names", "*"), "seawall would become a synchronous standby"),
    ] {
        let sea = starting(&[setting, ("synchronous_commit", "local")], ITEMS, "postgres").await;
        sea.degraded(advice).await;
        assert_eq!(sea.db.number("select count(*) from pg_replication_slots").await, 0);
    }
}

#[tokio::test]
async fn a_pooler_in_the_way_is_named() {
    let (db, port) = (Database::start(&[], ITEMS).await, free_port().unwrap());
    let settings = format!(
        "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
         listen_port = {port}\nauth_type = any\nunix_socket_dir =\npool_mode = transaction\n",
        db.server.port()
    );
    db.server.write_file("pgbouncer.ini", settings).unwrap();
    let mut pooler = Command::new("pgbouncer");
    pooler.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap())).stderr(Stdio::null());
    if nix::unistd::geteuid().is_root() {
        pooler.args(["--user", "nobody"]);
    }
    let pooler = tokio::process::Command::from(pooler)
        .arg(db.server.data_dir().join("pgbouncer.ini"))
        .kill_on_drop(true)
        .spawn();
    let _pooler = pooler.unwrap();
    let config =
        merge(ITEM_ROUTE, &format!("postgres.url = 'postgres://postgres@127.0.0.1:{port}/postgres'"));
    Stack::starting(db, &[], &config).await.degraded("a connection pooler is in the way").await;
}

#[tokio::test]
async fn postgres_being_down_at_the_start_or_later_means_degraded_and_retrying() {
    let mut db = Database::start(&[], ITEMS).await;
    db.server.stop().await.unwrap();
    let mut sea = Stack::starting(db, &[], ITEM_ROUTE).await;
    for _ in 0..2 {
        sea.degraded("cannot reach Postgres").await;
        assert_eq!(crate::harness::get(&sea.admin_url("/readyz")).await.status, 200);
        sea.db.server.restart().await.unwrap();
        sea.live().await;
        sea.warm(&["/items/1"]).await;
        sea.db.server.stop().await.unwrap();
    }
}

#[tokio::test]
async fn passwords_work_and_appear_nowhere() {
    // A soft hyphen, which SASLprep removes, and characters that a URL must escape.
    let schema = format!("{ITEMS} create role app superuser login password 'hunter2\u{ad}@/'");
    let mut db = Database::start(&[], &schema).await;
    db.server
        .write_file(
            "pg_hba.conf",
            "host all app 127.0.0.1/32 scram-sha-256\nhost all postgres 127.0.0.1/32 trust\n",
        )
        .unwrap();
    db.server.restart().await.unwrap();
    let config = |password: &str| {
        merge(ITEM_ROUTE, &format!("postgres.url = '{}'", db.url_as(&format!("app:{password}"))))
    };
    let (right, wrong) = (config("hunter2%C2%AD%40%2F"), config("hunter2-wrong"));
    let sea = Stack::on(db, &[], &right).await;
    let refused =
        crate::harness::Seawall::start(&merge(&format!("origin.url = '{}'", sea.origin.url()), &wrong)).await;
    refused.degraded("password authentication failed").await;
    for sea in [&sea.sea, &refused] {
        assert!(!format!("{}{}", sea.log(), sea.status().await).contains("hunter2"));
    }
}

#[tokio::test]
async fn a_locked_table_is_never_waited_for() {
    let db = Database::start(&[], &format!("{ITEMS} create publication seawall")).await;
    // This lock takes no transaction id, so the slot can be made.
    let mut vacuum = db.session("begin; lock items in share update exclusive mode").await;
    let sea = Stack::starting(db, &[], ITEM_ROUTE).await;
    sea.degraded("locked by another session").await;
    sea.db.run("set lock_timeout = '1ms'; update items set name = 'free'").await;
    vacuum.run("commit").await;
    sea.live().await;
}
