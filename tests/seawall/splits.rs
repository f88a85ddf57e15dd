//! A header that splits a route's keys is named, with the setting that mends it.

use crate::harness::{Browser, Origin, respond};
use crate::http::proxy_to;

#[tokio::test]
async fn a_header_that_is_new_on_every_request_is_named_in_the_status_the_dashboard_and_one_log_line() {
    let origin = Origin::start(async |_| respond(200, &[("cache-control", "max-age=600")], "same")).await;
    let sea = proxy_to(&origin.url(), "defaults.ignore_headers = ['x-other']").await;
    let ask = async |target, n: u32| {
        sea.get_with(target, &[("x-edge-hop", &n.to_string()), ("x-edge", "fra")]).await
    };
    for n in 0..30 {
        for target in ["/route/1", "/plain"] {
            assert_eq!(ask(target, n).await.reason(), "cold");
        }
    }
    let (status, setting) = (sea.status().await, r#"ignore_headers = ["x-other", "x-edge-hop"]"#);
    for advice in [&status["routes"][0]["advice"], &status["off_route_advice"]] {
        assert!(advice[0].as_str().unwrap().ends_with(setting) && advice[1].is_null(), "{advice}");
    }
    assert_eq!(
        (sea.log().lines().filter(|line| line.contains(setting)).count(), &status["state"]),
        (1, &"live".into())
    );
    let browser = Browser::start().await;
    browser.open(&sea.admin_url("/")).await;
    browser.shows("#routes", setting).await;

    assert_eq!(sea.reload(&format!("defaults.{setting}")).await.status, 200);
    for target in ["/route/1", "/plain"] {
        assert_eq!([ask(target, 1).await.reason(), ask(target, 2).await.reason()], ["cold", "memory"]);
    }
    assert!(!sea.status().await.to_string().contains("x-edge-hop"));
}

#[tokio::test]
async fn a_header_that_chooses_the_answer_is_not_named() {
    let origin = Origin::start(async |seen| {
        respond(200, &[], ["x-brand", "x-tenant-id", "x-edge-hop"].map(|name| seen.header(name)).concat())
    })
    .await;
    let sea = proxy_to(&origin.url(), "").await;
    for n in 0..60 {
        sea.get_with(&format!("/route/{}", n / 5), &[("x-brand", &(n % 5).to_string())]).await;
        sea.get_with("/route/tenants", &[("x-tenant-id", &n.to_string())]).await;
        sea.get_with("/route/echo", &[("x-edge-hop", &n.to_string())]).await;
    }
    let advice = &sea.status().await["routes"][0]["advice"];
    let first = advice[0].as_str().unwrap();
    assert!(
        first.contains("x-edge-hop") && first.contains("only if it has no say") && advice[1].is_null(),
        "{advice}"
    );
}
