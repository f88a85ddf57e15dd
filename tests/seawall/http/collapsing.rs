//! Requests wait for one another only while they might share a response.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::join_all;
use tokio::sync::Barrier;

use super::proxy_to;
use super::wire::{OK, Wire, WireOrigin};
use crate::harness::{Origin, respond};

const CLIENTS: usize = 20;
/// The first client then gets the answer to its own fill, and the origin one request for each client.
const AS_CLIENT: &str = "defaults.fill_as_client = true";

#[tokio::test]
async fn an_unshareable_response_frees_all_waiters_at_once_and_is_remembered() {
    for header in [("set-cookie", "id=1"), ("cache-control", "private"), ("vary", "*")] {
        // After the first, requests are answered only if a whole crowd is at the origin together.
        let (count, crowd) = (AtomicUsize::new(0), Arc::new(Barrier::new(CLIENTS - 1)));
        let origin = Origin::start(move |_| {
            let (n, crowd) = (count.fetch_add(1, Ordering::Relaxed), crowd.clone());
            async move {
                if n > 0 {
                    crowd.wait().await;
                }
                respond(200, &[("cache-control", "public, max-age=600"), header], n.to_string())
            }
        })
        .await;
        let sea = proxy_to(&origin.url(), AS_CLIENT).await;
        origin.delay(std::time::Duration::from_millis(200));
        let mut answers = join_all((0..CLIENTS).map(|_| sea.get("/route/1"))).await;
        answers.extend(join_all((1..CLIENTS).map(|_| sea.get("/route/1"))).await);
        let mut bodies: Vec<usize> = answers.iter().map(|answer| answer.text().parse().unwrap()).collect();
        bodies.sort_unstable();
        assert_eq!(bodies, Vec::from_iter(0..2 * CLIENTS - 1), "{header:?}");
    }
}

#[tokio::test]
async fn waiters_are_freed_by_the_headers_alone() {
    let (sea, origin) = WireOrigin::behind(AS_CLIENT).await;
    let mut first = Wire::get(&sea, "/route/1").await;
    let mut unfinished = origin.accept().await;
    let mut second = Wire::get(&sea, "/route/1").await;
    unfinished.answer("HTTP/1.1 200 OK\nset-cookie: id=1\ncontent-length: 9\n\n").await;
    origin.accept().await.answer("HTTP/1.1 200 OK\nset-cookie: id=2\ncontent-length: 0\n\n").await;
    assert!(second.head().await.contains("set-cookie: id=2"));
    assert!(first.head().await.contains("set-cookie: id=1"));
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_up_nobody() {
    const SIZE: usize = 24 << 20;
    let origin = Origin::start(async |_| respond(200, &[], vec![b'x'; SIZE])).await;
    let sea = proxy_to(&origin.url(), "cache.max_body = '32MiB'\norigin.max_concurrency = 1").await;
    origin.hold();
    let _deaf = Wire::get(&sea, "/route/1").await;
    origin.until_holding(1).await;
    let mut other = Wire::get(&sea, "/route/1").await;
    origin.release();
    assert_eq!(other.status().await, 200);
    other.skip(SIZE).await;
    assert_eq!(origin.total(), 1);
}

#[tokio::test]
async fn off_a_route_credentials_share_only_what_is_marked_shareable() {
    let origin = Origin::start(async |seen| {
        let marking = if seen.target == "/public" { "s-maxage=600" } else { "public, max-age=600" };
        respond(200, &[("cache-control", marking)], format!("{:?}", seen.headers.get("cookie")))
    })
    .await;
    let sea = proxy_to(&origin.url(), "").await;
    let as_user = async |target, cookie| sea.get_with(target, &[("cookie", cookie)]).await;
    assert!(as_user("/mine", "sid=a").await.text().contains("sid=a"));
    sea.expect("/mine", "None", "cold").await;
    assert!(as_user("/mine", "sid=b").await.text().contains("sid=b"));
    as_user("/public", "sid=a").await;
    assert_eq!(as_user("/public", "sid=b").await.reason(), "memory");
}

#[tokio::test]
async fn off_a_route_nobody_waits_out_another_clients_long_poll() {
    let (sea, origin) = WireOrigin::behind("origin.timeout = '10m'").await;
    let _polling = Wire::get(&sea, "/poll").await;
    let _unanswered = origin.accept().await;
    let mut second = Wire::get(&sea, "/poll").await;
    origin.accept().await.answer(OK).await;
    assert_eq!(second.status().await, 200);
}
