//! Every command and every kind of connection goes the same way to Postgres.

use std::process::Stdio;
use std::time::{Duration, Instant};

use seawall::demo::{Signal, free_port};
use sqlx::postgres::PgPoolOptions;

use super::judge::Judge;
use super::tls;
use crate::harness::{Database, ITEMS, Seawall, command, get, until};

#[tokio::test]
async fn every_command_takes_what_check_takes() {
    let (mut db, judge) = tls::server().await;
    tls::show(&mut db, &judge, "old").await;
    let standby = db.server.standby(&[]).await.unwrap();
    let judge = judge.with("STANDBY", standby.port());
    judge.write("passwords", "localhost:*:*:scram:hunter2🔑\n");
    let url = "host=localhost,localhost port=$STANDBY,$PORT user=scram dbname=postgres passfile=$HOME/passwords \
               sslmode=verify-full sslrootcert=$HOME/root.crt channel_binding=require target_session_attrs=";
    let (url, replica) = (judge.expand(url) + "read-write", judge.expand(url) + "standby");
    let succeeds = async |args: &[&str]| {
        let (works, text) = judge.seawall(args, &url, "").await;
        assert!(works, "{args:?}: {text}");
        text
    };

    let mut sea = Seawall::start(&format!(
        "postgres = {{ url = '{url}', replicas = ['{replica}'] }}\ndefaults.max_staleness = '10m'
         [[route]]\npath = '/items/{{id}}'\nsql = 'select name from items where id = {{id}}'"
    ))
    .await;
    sea.live().await;
    sea.warm(&["/items/1"]).await;
    db.run("update items set name = 'new' where id = 1").await;
    sea.caught_up().await;
    assert!(sea.get("/items/1").await.text().contains("new"));
    let write = "update items set name = 'loaded' where id = 2 and $1 is not null";
    let load =
        ["load", "zipf", "--url", &sea.url("/items/{key}"), "--keys=5", "--duration=300ms", "--writes=20/s"];
    succeeds(&[&load[..], &["--database-url", &url, "--write-sql", write]].concat()).await;
    assert_eq!(db.number("select count(*) from items where name = 'loaded'").await, 1);
    sea.kill();

    assert!(succeeds(&["init", "--origin", &sea.url(""), "--output", "-"]).await.contains("/items/{id}"));
    until("the slot is gone", async || db.number("select count(*) from pg_replication_slots").await == 0)
        .await;
    succeeds(&["remove"]).await;
    assert_eq!(db.number("select count(*) from pg_publication").await, 0);

    let listen = format!("127.0.0.1:{}", free_port().unwrap());
    let mut shop = judge.prepare(command().into(), &url, "");
    shop.args(["demo", "api", "--database-url", &url, "--listen", &listen, "--products=5"]);
    let _shop = shop.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    until("the shop listens", async || tokio::net::TcpStream::connect(&listen).await.is_ok()).await;
    assert_eq!(get(&format!("http://{listen}/products/1")).await.status, 200);
}

#[tokio::test]
async fn a_frozen_host_is_waited_for_once_and_used_again_when_it_answers() {
    let (first, second) = tokio::join!(Database::start(&[], ""), Database::start(&[], ""));
    let (ports, patience) = ([first.server.port(), second.server.port()], Duration::from_secs(2));
    let url =
        format!("host=127.0.0.1,127.0.0.1 port={},{} user=postgres connect_timeout=2", ports[0], ports[1]);
    let reached = async || {
        let database = seawall::postgres::Database::new(&url).unwrap();
        let (began, pool) = (Instant::now(), database.pool(PgPoolOptions::new(), &[]).unwrap());
        let port: i32 = sqlx::query_scalar("select inet_server_port()").fetch_one(&pool).await.unwrap();
        (port as u16, began.elapsed() >= patience)
    };
    first.server.signal_all(Signal::SIGSTOP).unwrap();
    assert_eq!([reached().await, reached().await], [(ports[1], true), (ports[1], false)]);
    first.server.signal_all(Signal::SIGCONT).unwrap();
    until("the first host is used again", async || reached().await.0 == ports[0]).await;
}

#[tokio::test]
async fn a_pool_gives_the_cause_of_a_failure_to_connect() {
    let url = format!("postgres://postgres@127.0.0.1:{}", free_port().unwrap());
    let database = seawall::postgres::Database::new(&url).unwrap();
    let pooled = database.pool(PgPoolOptions::new(), &[]).unwrap().acquire().await.unwrap_err();
    assert_eq!(seawall::postgres::Problem::from(pooled), database.connect().await.unwrap_err());
}

#[tokio::test]
async fn a_pooler_is_named_whether_it_refuses_settings_or_drops_them() {
    let db = Database::start(&[], ITEMS).await;
    for (mode, ignored) in [("transaction", ""), ("transaction", "options"), ("session", "options")] {
        let port = free_port().unwrap();
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nauth_type = any\nunix_socket_dir =\npool_mode = {mode}\n\
             ignore_startup_parameters = extra_float_digits,{ignored}\n",
            db.server.port()
        );
        db.server.write_file("pgbouncer.ini", settings).unwrap();
        let mut pooler = tokio::process::Command::new("pgbouncer");
        pooler.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap())).stderr(Stdio::null());
        if nix::unistd::geteuid().is_root() {
            pooler.args(["--user", "nobody"]);
        }
        let _pooler =
            pooler.arg(db.server.data_dir().join("pgbouncer.ini")).kill_on_drop(true).spawn().unwrap();
        until("it listens", async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        let url = format!("postgres://postgres@127.0.0.1:{port}/postgres");
        let (works, text) = Judge::new(&db).seawall(&["check"], &url, "").await;
        assert!(!works && text.contains("a connection pooler is in the way"), "{mode} {ignored}: {text}");
    }
}
