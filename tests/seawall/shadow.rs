//! Shadow mode and the audit find a forgotten dependency, and do not blame a concurrent write.

use seawall::demo::Signal;
use serde_json::json;

use crate::harness::{Database, ITEM_ROUTE, ITEMS, Origin, Seawall, base_config, merge, until};

/// `/items/{id}` also shows a price, which its route does not declare.
async fn start(config: &str, args: &[&str]) -> (Seawall, Origin, Database) {
    let db = Database::start(&[], &format!("{ITEMS} create table prices as select 1 as price")).await;
    let query = "select json_build_object('name', name, 'offers', json_build_array(prices))::text from items, prices where id = $1::int";
    let origin = Origin::sql(&db, &[("items", query)]).await;
    let sea = Seawall::start_with(&merge(&merge(&base_config(&db, &origin), ITEM_ROUTE), config), args).await;
    sea.live().await;
    (sea, origin, db)
}

#[tokio::test]
async fn the_audit_names_the_path_that_differs_and_drops_the_entry() {
    let (sea, _origin, db) = start("defaults.audit = '100%'", &[]).await;
    sea.warm(&["/items/1"]).await;
    db.run("update prices set price = 2").await;
    until("the wrong entry is dropped", async || sea.get("/items/1").await.json()["offers"][0]["price"] == 2)
        .await;
    let last = &sea.status().await["routes"][0]["audit"]["last"];
    assert_eq!(*last, json!({ "path": "/items/1", "json_path": "$.offers[0].price" }));
}

#[tokio::test]
async fn a_write_during_the_audit_is_set_aside() {
    let (sea, _origin, db) = start("defaults.audit = '100%'", &[]).await;
    sea.get("/items/1").await;
    db.signal_walsender(Signal::SIGSTOP).await;
    db.run("update items set name = 'new' where id = 1").await;
    assert_eq!(sea.get("/items/1").await.reason(), "memory");
    db.signal_walsender(Signal::SIGCONT).await;
    let status =
        sea.until_status("it is audited", |status| status["routes"][0]["audit"]["checked"] == 1).await;
    assert_eq!(
        (&status["routes"][0]["audit"]["set_aside"], &status["routes"][0]["audit"]["mismatches"]),
        (&json!(1), &json!(0))
    );
}

#[tokio::test]
async fn shadow_mode_serves_the_origins_answers_and_reports_what_caching_would_do() {
    let (mut sea, origin, db) = start("rate_limit = { limit = '1/1h' }", &["--shadow"]).await;
    for n in 0..10 {
        sea.get_with("/items/1", &[("cookie", "_ga=1")]).await;
        sea.get_with("/items/2", &[("x-build", &n.to_string())]).await;
        sea.get(&format!("/orders/{n}")).await;
    }
    db.run("update prices set price = 2").await;
    let answer = sea.get("/items/1").await;
    assert_eq!((answer.reason(), &answer.json()["offers"][0]["price"]), ("shadow", &json!(2)));
    assert_eq!((origin.total(), origin.seen()[0].headers["cookie"].as_bytes()), (31, &b"_ga=1"[..]));

    let status = sea
        .until_status("the mismatch is found", |status| status["routes"][0]["audit"]["mismatches"] == 1)
        .await;
    assert_eq!(status["shadow"]["unrouted"], json!([["/orders/{id}", 10]]));
    let route = &status["shadow"]["routes"][0];
    assert_eq!(route["would"], json!({ "cold": 11, "memory": 10 }));
    assert_eq!(
        route["gains"],
        json!([{ "setting": "ignore_headers: x-build", "hit_rate": 0.429, "differing": 0.0 }])
    );
    sea.get("/items/+1.0").await;
    sea.signal(Signal::SIGTERM);
    sea.exited().await;
    for finding in [
        "/items/{id} would hit 45.5%: cold 11, memory 10",
        "/items/{id} would have been wrong in 1 of 10 hits, last at \"$.offers[0].price\" in \"/items/1\"",
        "/items/{id} widened a dependency to its whole table in 1 of its fills",
    ] {
        assert!(sea.log().contains(finding), "{finding}");
    }
}
