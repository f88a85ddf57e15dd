//! The guard answers as the origin does, and only while it knows how that is.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::response::Response;

use crate::guard::{GUARDED, item, refuses};
use crate::harness::{
    Answer, Database, ITEMS, Origin, Seawall, Seen, Stack, base_config, merge, respond, until,
};

/// The origin is asked only for rows that do not exist, and is given the id.
async fn start(config: &str, answer: impl Fn(&Seen, &str) -> Response + Send + Sync + 'static) -> Stack {
    let db = Database::start(&[], ITEMS).await;
    let origin =
        Origin::start(move |seen| std::future::ready(answer(&seen, seen.target.rsplit('/').next().unwrap())))
            .await;
    let sea = Seawall::start(&merge(&base_config(&db, &origin), &format!("{GUARDED}{config}"))).await;
    sea.live().await;
    Stack { sea, origin, db }
}

fn missing() -> String {
    item(fastrand::u32(1 << 28..1 << 30))
}

/// Asks until the guard answers, and returns that with the target.
async fn refusal(sea: &Seawall, headers: &[(&str, &str)]) -> (Answer, String) {
    let mut last = None;
    until("the guard refuses", async || {
        let target = missing();
        last.insert((sea.get_with(&target, headers).await, target)).0.reason() == "guard"
    })
    .await;
    last.unwrap()
}

async fn advice(sea: &Seawall) -> String {
    sea.status().await["routes"][0]["advice"].to_string()
}

#[tokio::test]
async fn a_refusal_has_the_status_headers_and_body_that_the_origin_gives_such_a_request() {
    let sea = start("", |seen, id| {
        let (page, took) = (seen.header("origin"), fastrand::u32(..).to_string());
        let allowed = if page == "https://app.test" { page } else { "null" };
        let (status, media_type, body) = match seen.header("accept") {
            "text/html" => (404, "text/html", format!("<p>{} is not here", seen.target)),
            _ => (410, "application/json", format!(r#"{{"id":{id},"trace":"trace-{took}"}}"#)),
        };
        respond(
            status,
            &[("content-type", media_type), ("access-control-allow-origin", allowed), ("x-took", &took)],
            body,
        )
    })
    .await;
    let (answer, target) = refusal(&sea, &[("origin", "https://app.test")]).await;
    assert_eq!((answer.status, answer.header("content-type")), (410, "application/json"));
    assert_eq!(format!("/items/{}", answer.json()["id"]), target);
    assert_eq!(
        (answer.header("access-control-allow-origin"), answer.header("x-took")),
        ("https://app.test", "")
    );

    let (answer, target) = refusal(&sea, &[("origin", "https://other.test"), ("accept", "text/html")]).await;
    assert_eq!((answer.status, answer.text()), (404, &*format!("<p>{target} is not here")));
    assert_eq!(answer.header("access-control-allow-origin"), "null");
}

#[tokio::test]
async fn an_answer_that_is_no_404_is_never_replaced() {
    let sea = start("", |seen, _| match seen.header("x-case") {
        "" => respond(404, &[], "missing"),
        status => respond(status.parse().unwrap(), &[], ""),
    })
    .await;
    refuses(&sea, item).await;
    for status in [401, 301, 403, 500] {
        for _ in 0..15 {
            assert_eq!(sea.get_with(&missing(), &[("x-case", &status.to_string())]).await.status, status);
        }
    }
    refuses(&sea, item).await;
}

#[tokio::test]
async fn a_redirect_for_a_renamed_row_ends_the_refusals_for_as_long_as_the_origin_gives_it() {
    let redirects = Arc::new(AtomicBool::new(true));
    let is_on = redirects.clone();
    let sea = start("", move |_, id| {
        match id.starts_with("500") && id.len() == 4 && is_on.load(Ordering::Relaxed) {
            true => respond(301, &[("location", "/items/1")], ""),
            false => respond(404, &[], "missing"),
        }
    })
    .await;
    refuses(&sea, item).await;
    sea.get("/items/5000").await;
    for target in ["/items/5000", "/items/5001", "/items/5002"] {
        assert_eq!(sea.get(target).await.status, 301, "{target}");
    }
    let asked = sea.origin.fetches("/items/5000");
    until("it has asked again", async || {
        assert_ne!(sea.get(&missing()).await.reason(), "guard");
        sea.origin.fetches("/items/5000") > asked + 1
    })
    .await;
    assert_eq!(sea.get("/items/5003").await.status, 301);
    assert!(advice(&sea).await.contains(r#"301 for \"/items/5000\""#));

    redirects.store(false, Ordering::Relaxed);
    refuses(&sea, item).await;
    assert_eq!(advice(&sea).await, "[]");
}

#[tokio::test]
async fn during_a_scan_another_client_still_gets_the_redirect_for_a_renamed_row() {
    let sea = start("", |_, id| respond(if id == "5000" { 301 } else { 404 }, &[], "")).await;
    refusal(&sea, &[("x-forwarded-for", "198.51.100.1")]).await;
    assert_eq!(sea.get_with("/items/5000", &[("x-forwarded-for", "203.0.113.7")]).await.status, 301);
}

#[tokio::test]
async fn bodies_that_differ_keep_the_guard_open_until_the_route_has_one_of_its_own() {
    let suggestion = || std::iter::repeat_with(fastrand::lowercase).take(12).collect::<String>();
    let sea =
        start("", move |_, _| respond(404, &[("x-site", "shop")], format!("Did you mean {}?", suggestion())))
            .await;
    until("it says why", async || {
        assert_ne!(sea.get(&missing()).await.reason(), "guard");
        advice(&sea).await.contains("guard_response")
    })
    .await;
    assert_eq!(sea.reload(&format!("{GUARDED}guard_response = {{ body = '{{}}' }}")).await.status, 200);
    let (answer, _) = refusal(&sea, &[]).await;
    assert_eq!((answer.status, answer.text(), answer.header("x-site")), (404, "{}", "shop"));
}

#[tokio::test]
async fn a_404_that_may_not_be_shared_is_learned_without_its_session() {
    let headers = [("cache-control", "private, no-store"), ("set-cookie", "s=1"), ("x-csrf-token", "t")];
    let sea = start("", move |seen, _| {
        respond(404, &headers, format!("missing for {}", seen.header("x-forwarded-for")))
    })
    .await;
    let (answer, _) = refusal(&sea, &[]).await;
    assert_eq!(answer.text(), "missing for 192.88.99.1");
    assert_eq!(headers.map(|(name, _)| answer.header(name)), ["private, no-store", "", ""]);
}

#[tokio::test]
async fn a_value_that_is_new_on_each_request_does_not_keep_the_guard_open() {
    let sea = start("", |seen, _| respond(404, &[], format!("missing {}", seen.header("x-unique")))).await;
    refuses(&sea, |id| format!("{}?_={}", item(id), id + 1)).await;
    until("the guard refuses", async || {
        let unique = fastrand::u64(..).to_string();
        let answer = sea.get_with(&missing(), &[("x-unique", &unique)]).await;
        assert_eq!(answer.text(), format!("missing {unique}"));
        answer.reason() == "guard"
    })
    .await;
}

#[tokio::test]
async fn a_key_that_the_origin_takes_for_malformed_does_not_keep_the_guard_open() {
    let sea = start("", |_, id| respond(if id == "0" { 400 } else { 404 }, &[], "")).await;
    refuses(&sea, item).await;
    until("it is sampled", async || sea.get("/items/0").await.status == 400).await;
    refuses(&sea, item).await;
}
