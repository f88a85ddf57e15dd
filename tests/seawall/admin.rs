//! What the admin server tells, and to whom.

use nix::sys::signal::Signal;
use seawall::demo::LocalRedis;
use serde_json::{Value, json};

use crate::harness::{Fleet, Origin, Seawall, Stack, get, redis, respond, send, until};

async fn until_traffic(sea: &Seawall, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
    let mut traffic = Value::Null;
    until(what, async || {
        traffic = get(&sea.admin_url("/traffic")).await.json();
        condition(&traffic)
    })
    .await;
    traffic
}

fn total(traffic: &Value, of: &str) -> u64 {
    traffic["seconds"].as_array().unwrap().iter().map(|second| second[of].as_u64().unwrap()).sum()
}

#[tokio::test]
async fn a_token_closes_all_but_health_and_metrics() {
    let origin = Origin::start(async |_| respond(200, &[], "")).await;
    let sea = Seawall::start(&format!("origin.url = '{}'\nadmin.token = 'sesame'", origin.url())).await;
    for path in ["/healthz", "/readyz", "/metrics"] {
        assert_eq!(get(&sea.admin_url(path)).await.status, 200, "{path}");
    }
    for (method, path, body) in [
        ("GET", "/status", ""),
        ("GET", "/traffic", ""),
        ("POST", "/reload", ""),
        ("POST", "/explain", r#"{"url": "/"}"#),
        ("POST", "/purge", r#"{"all": true}"#),
    ] {
        for (token, status) in [("", 401), ("Bearer sesam", 401), ("Bearer sesame", 200)] {
            let headers = [("authorization", token), ("content-type", "application/json")];
            assert_eq!(
                send(method, &sea.admin_url(path), &headers, body).await.status,
                status,
                "{path} {token}"
            );
        }
    }
}

#[tokio::test]
async fn no_secret_or_body_is_shown_or_logged() {
    let server = LocalRedis::start(&["--requirepass", "redis-hush"]).await.unwrap();
    let config = format!(
        "access_log = true\nredis.url = 'redis://:redis-hush@127.0.0.1:{}'\n[[route]]\npath = '/items/{{id}}'
         depends_on = ['items.id = {{id}}', 'items.parent = {{?parent}}']\ncredentials = 'per_user'",
        server.port()
    );
    let sea = Stack::items(&config).await;
    sea.write("update items set name = 'body-hush'").await;
    sea.origin.fail_with(Some(404));
    for _ in 0..3 {
        sea.get_with("/items/mine-hush", &[("authorization", "Bearer user-hush")]).await;
        sea.get("/reset/link-hush").await;
        sea.get("/items/2?code=query-hush&parent=1").await;
        sea.get("/items/3?signature=query-hush").await;
    }
    sea.origin.fail_with(None);
    sea.warm(&["/items/1"]).await;

    let traffic =
        until_traffic(&sea, "both keys are hot", |traffic| traffic["hot_keys"][1].is_object()).await;
    assert_eq!(traffic["hot_keys"][0]["key"], "/items/2?parent=1");
    for path in ["/status", "/traffic", "/metrics"] {
        let answer = get(&sea.admin_url(path)).await;
        assert!(!answer.text().contains("hush"), "{path}: {}", answer.text());
    }
    let log = sea.log().replace("/items/mine-hush", "").replace("/reset/link-hush", "");
    assert!(log.contains("/items/2") && !log.contains("hush"), "{log}");
}

#[tokio::test]
async fn logs_can_be_json_and_trace_headers_pass_without_splitting_the_cache() {
    let origin = Origin::start(async |_| respond(200, &[], "ok")).await;
    let config = format!(
        "access_log = true\norigin.url = '{}'\n[[route]]\npath = '/a'\ndepends_on = []",
        origin.url()
    );
    let sea = Seawall::start_with(&config, &["--log-format", "json"]).await;
    let trace = |id| [("traceparent", id), ("tracestate", id), ("x-b3-traceid", id), ("x-request-id", id)];
    assert_eq!(sea.get_with("/a", &trace("first")).await.reason(), "cold");
    assert_eq!(sea.get_with("/a", &trace("second")).await.reason(), "memory");
    sea.send("POST", "/a", &trace("third"), "x").await;
    for (seen, id) in origin.seen().iter().zip(["first", "third"]) {
        assert!(trace(id).iter().all(|(name, _)| seen.headers[*name] == id), "{seen:?}");
    }

    let lines: Vec<Value> = sea.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let access = lines.iter().filter(|line| line["target"] == "seawall::access");
    let access: Vec<_> = access.map(|line| json!([line["path"], line["status"], line["reason"]])).collect();
    assert_eq!(json!(access), json!([["/a", 200, "cold"], ["/a", 200, "memory"], ["/a", 200, "method"]]));
}

#[tokio::test]
async fn metrics_count_by_route_whatever_the_urls() {
    let routes = "[[route]]\npath = '/items/{id}'\nquery = { view = ['full'] }\ndepends_on = ['items']
                  [[route]]\npath = '/items/{id}'\ndepends_on = ['items.id = {id}']";
    let sea = Stack::items(routes).await;
    sea.origin.fail_with(Some(404));
    for id in 0..20 {
        for target in ["/items/ID", "/items/ID", "/items/ID?view=full", "/other/ID"] {
            sea.get(&target.replace("ID", &id.to_string())).await;
        }
    }
    let page = get(&sea.admin_url("/metrics")).await;
    let requests: Vec<_> =
        page.text().lines().filter_map(|line| line.strip_prefix("seawall_requests_total")).collect();
    let expected = [
        r#"{route="*",outcome="miss",reason="no-lifetime"} 20"#,
        r#"{route="/items/{id}",outcome="hit",reason="memory"} 20"#,
        r#"{route="/items/{id}",outcome="miss",reason="cold"} 40"#,
    ];
    assert_eq!(requests, expected);
    for line in [
        r#"seawall_state{state="live"} 1"#,
        r#"seawall_origin_requests_total{class="fill"} 40"#,
        "seawall_miss_duration_seconds_count 60",
    ] {
        assert!(page.text().contains(line), "{line} is not in {}", page.text());
    }
}

#[tokio::test]
async fn the_fleets_figures_add_up_and_go_on_without_redis() {
    let mut server = LocalRedis::start(&[]).await.unwrap();
    let mut fleet = Fleet::on(&server, "trusted_proxies = ['127.0.0.1']").await;
    fleet.leader_first().await;
    for (index, node) in fleet.nodes.iter().enumerate() {
        for client in index..index + 4 {
            node.get_with("/items/1", &[("x-forwarded-for", &format!("192.0.2.{client}"))]).await;
        }
    }
    let fetches = fleet.origin.total() as u64;
    let all_in = |traffic: &Value| total(traffic, "requests") >= 12 && total(traffic, "origin") >= fetches;
    let traffic = until_traffic(&fleet.nodes[1], "all have reported", all_in).await;
    assert_eq!(traffic["distinct_clients"], 6);
    assert_eq!(traffic["hot_keys"][0]["key"], "/items/1");
    assert_eq!(traffic["requests"]["/items/{id}"]["memory"], 9);
    let members = traffic["members"].as_array().unwrap();
    assert_eq!((members.len(), members.iter().filter(|member| member["role"] == "leader").count()), (3, 1));
    let keys = async || redis::<Vec<String>>(&server, "KEYS *:members:*").await;
    until("Redis has the list and its three members", async || keys().await.len() == 4).await;
    for key in keys().await {
        assert!(redis::<i64>(&server, &format!("TTL {key}")).await > 0, "{key} never expires");
    }

    fleet.nodes[2].signal(Signal::SIGTERM);
    until_traffic(&fleet.nodes[1], "one has left", |traffic| traffic["members"][2].is_null()).await;
    server.kill().await.unwrap();
    let alone =
        until_traffic(&fleet.nodes[1], "it is alone", |traffic| traffic["members"][1].is_null()).await;
    assert_eq!(alone["distinct_clients"], 4);
}
