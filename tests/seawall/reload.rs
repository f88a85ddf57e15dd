//! A new config takes over while requests go on.

use nix::sys::signal::Signal;
use rustls::crypto::aws_lc_rs::DEFAULT_KX_GROUPS;
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{ITEM_ROUTE, ITEMS, Origin, Seawall, Stack, connect_tls, merge, respond};

const PARENTS: (&str, &str) = ("parents", "select parent::text from items where id = $1::int");
const PARENT_ROUTE: &str = "[[route]]\npath = '/parents/{id}'\ndepends_on = ['items.id = {id}']\n";
const SQL_ROUTE: &str = "[[route]]\npath = '/sql/{id}'\nsql = 'select name from items where id = {id}'\n";

#[tokio::test]
async fn unchanged_routes_keep_their_entries_and_still_follow_their_rows() {
    let sea = Stack::start(ITEMS, &[PARENTS], &[ITEM_ROUTE, SQL_ROUTE, PARENT_ROUTE].concat()).await;
    sea.warm(&["/items/1", "/parents/1", "/sql/1"]).await;

    assert_eq!(sea.reload(&[PARENT_ROUTE, "ttl = '1h'\n", SQL_ROUTE, ITEM_ROUTE].concat()).await.status, 200);
    sea.expect("/items/1", "item 1", "memory").await;
    assert_eq!(sea.get("/sql/1").await.reason(), "memory");
    sea.expect("/parents/1", "1", "cold").await;
    sea.write("update items set name = 'new' where id = 1").await;
    sea.expect("/items/1", "new", "changed").await;

    assert_eq!(sea.reload("cache.version = 'next'").await.status, 200);
    sea.expect("/items/1", "new", "cold").await;
}

#[tokio::test]
async fn a_new_route_is_followed_after_sighup() {
    let schema = format!(
        "{ITEMS} create table notes (id int primary key, body text); insert into notes values (1, 'old')"
    );
    let sea =
        Stack::start(&schema, &[("notes", "select body from notes where id = $1::int")], ITEM_ROUTE).await;
    sea.warm(&["/items/1"]).await;

    sea.edit_config(&format!(
        "{ITEM_ROUTE}\n[[route]]\npath = '/notes/{{id}}'\ndepends_on = ['notes.id = {{id}}']"
    ));
    sea.signal(Signal::SIGHUP);
    sea.until_status("it has reloaded", |status| status["reload"]["succeeded"] == 1).await;
    sea.live().await;
    sea.warm(&["/notes/1"]).await;
    sea.write("update notes set body = 'new'").await;
    sea.expect("/notes/1", "new", "changed").await;
    sea.expect("/items/1", "item 1", "memory").await;
}

#[tokio::test]
async fn a_request_under_way_and_its_connection_outlive_a_change_of_origin() {
    let old = Origin::start(async |_| respond(200, &[], "from the old")).await;
    let new = Origin::start(async |_| respond(200, &[], "from the new")).await;
    let sea = Seawall::start(&format!("origin.url = '{}'", old.url())).await;
    let mut client = TcpStream::connect(("127.0.0.1", sea.port)).await.unwrap();

    old.hold();
    client.write_all(b"GET /a HTTP/1.1\r\nhost: a\r\n\r\n").await.unwrap();
    old.until_holding(1).await;
    assert_eq!(sea.reload(&format!("origin.url = '{}'", new.url())).await.status, 200);
    old.release();
    client.write_all(b"GET /b HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n").await.unwrap();
    let mut both = String::new();
    client.read_to_string(&mut both).await.unwrap();
    assert!(both.contains("from the old") && both.contains("from the new"), "{both}");
}

#[tokio::test]
async fn a_bad_file_is_refused_by_name_and_nothing_of_it_applies() {
    let sea = Stack::items("").await;
    sea.warm(&["/items/1"]).await;
    let good = std::fs::read_to_string(sea.config_file()).unwrap();
    for (change, named) in [
        ("cache.memroy = '1GiB'", "did you mean `memory`"),
        ("cache.memory = '1GiB'\nworkers = 7", "a change to workers, cache.memory needs a restart"),
        ("origin.max_concurrency = 3", "origin.max_concurrency"),
        ("limits.idle_timeout = '3s'", "limits.idle_timeout"),
        ("postgres.url = 'postgres://app:hunter2@127.0.0.1:1/db'", "postgres.url"),
        ("redis.url = 'redis://127.0.0.1:1'", "[redis]"),
        ("origin.url = 'https://127.0.0.1:1'\norigin.ca_file = 'absent.pem'", "absent.pem"),
    ] {
        std::fs::write(sea.config_file(), merge(&good, "cache.version = 'next'")).unwrap();
        let answer = sea.reload(change).await;
        assert!(answer.status == 422 && answer.text().contains(named), "{change}: {answer:?}");
        assert_eq!(sea.status().await["reload"]["refusal"], answer.json()["detail"]);
        sea.expect("/items/1", "item 1", "memory").await;
    }
    assert!(!sea.log().contains("hunter2"));

    std::fs::write(sea.config_file(), good).unwrap();
    assert_eq!(sea.reload("").await.status, 200);
    assert!(sea.status().await["reload"]["refusal"].is_null());
}

#[tokio::test]
async fn shadow_mode_outlasts_a_reload() {
    let origin = Origin::start(async |_| respond(200, &[], "ok")).await;
    let config = format!("origin.url = '{}'\n[[route]]\npath = '/a'\ndepends_on = []", origin.url());
    let sea = Seawall::start_with(&config, &["--shadow"]).await;
    assert_eq!(sea.reload("").await.status, 200);
    sea.expect("/a", "ok", "shadow").await;
    sea.expect("/a", "ok", "shadow").await;
}

#[tokio::test]
async fn a_renewed_certificate_is_taken_up() {
    let folder = tempfile::tempdir().unwrap();
    let (cert, key) = (folder.path().join("cert.pem"), folder.path().join("key.pem"));
    let renew = || {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        std::fs::write(&cert, made.cert.pem()).unwrap();
        std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        made.cert.der().clone()
    };
    let (first, origin) = (renew(), Origin::start(async |_| respond(200, &[], "")).await);
    let sea =
        Seawall::start(&format!("origin.url = '{}'\ntls.cert = {cert:?}\ntls.key = {key:?}", origin.url()))
            .await;

    let second = renew();
    assert!(presents(sea.port, &first).await && !presents(sea.port, &second).await);
    assert_eq!(sea.reload("").await.status, 200);
    assert!(presents(sea.port, &second).await);
    std::fs::write(&key, "half written").unwrap();
    assert_eq!(sea.reload("").await.status, 422);
    assert!(presents(sea.port, &second).await);
}

async fn presents(port: u16, certificate: &CertificateDer<'static>) -> bool {
    connect_tls(port, certificate, DEFAULT_KX_GROUPS, &[]).await.is_ok()
}
