//! Bodies that pass through as they come.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use super::proxy_to;
use super::wire::{OK, Wire, WireOrigin, soon};
use crate::harness::{Origin, respond};

const CHUNKED: &str = "HTTP/1.1 200 OK\ntransfer-encoding: chunked";

#[tokio::test]
async fn events_arrive_one_by_one_and_outlast_every_timeout() {
    let (sea, origin) = WireOrigin::behind("origin.timeout = '2s'\nlimits.idle_timeout = '1s'").await;
    let mut client = Wire::get(&sea, "/route/1").await;
    let mut source = origin.accept().await;
    source.answer(&format!("{CHUNKED}\ncontent-type: text/event-stream\n\n3\none\n")).await;
    assert!(client.until("one").await.contains("detail=stream"));
    sleep(Duration::from_secs(4)).await;
    source.send("3\ntwo\n").await;
    client.until("two").await;
    drop(client);
    assert_eq!(source.rest().await, "");
}

#[tokio::test]
async fn a_stream_of_any_type_is_not_held_back() {
    let (sea, origin) = WireOrigin::behind("").await;
    let mut client = Wire::get(&sea, "/route/1").await;
    let mut source = origin.accept().await;
    source.answer(&format!("{CHUNKED}\ncontent-type: application/x-ndjson\n\n3\none\n")).await;
    client.until("one").await;
    // A stream that breaks must not look finished.
    drop(source);
    assert_eq!(client.rest().await, "\n");
}

#[tokio::test]
async fn trailers_pass_both_ways() {
    let (sea, origin) = WireOrigin::behind("").await;
    let with_trailer = "trailer: sum\n\n2\nhi\n0\nsum: 7\n\n";
    let post = format!("POST / HTTP/1.1\nhost: a\nte: trailers\ntransfer-encoding: chunked\n{with_trailer}");
    let mut client = Wire::to(&sea, &post).await;
    let mut server = origin.accept().await;
    assert!(server.until("0\nsum: 7\n\n").await.contains("te: trailers"));
    server.send(&format!("{CHUNKED}\nconnection: close\n{with_trailer}")).await;
    client.until("hi\n0\nsum: 7\n\n").await;

    client.send("GET /route/1 HTTP/1.1\nhost: a\nte: trailers\n\n").await;
    origin.accept().await.answer(&format!("{CHUNKED}\n{with_trailer}")).await;
    client.until("hi\n0\nsum: 7\n\n").await;
}

#[tokio::test]
async fn the_origin_decides_whether_an_upload_continues() {
    let (sea, origin) = WireOrigin::behind("").await;
    let put = "PUT / HTTP/1.1\nhost: a\nexpect: 100-continue\ncontent-length: 4\n\n";
    // The second origin ignores the expectation.
    for invitation in ["HTTP/1.1 100 Continue\n\n", ""] {
        let mut client = Wire::to(&sea, put).await;
        let mut server = origin.accept().await;
        server.answer(invitation).await;
        assert_eq!(client.status().await, 100);
        client.send("data").await;
        server.until("data").await;
        server.send("HTTP/1.1 201 Created\nconnection: close\ncontent-length: 0\n\n").await;
        assert_eq!(client.status().await, 201);
    }

    let began = std::time::Instant::now();
    let mut client = Wire::to(&sea, put).await;
    origin.accept().await.answer("HTTP/1.1 413 Too Large\ncontent-length: 0\n\n").await;
    let mut status = client.status().await;
    if status == 100 {
        assert!(
            began.elapsed() >= Duration::from_secs(1),
            "the client was invited before the origin had its say"
        );
        status = client.status().await;
    }
    assert_eq!(status, 413);
}

#[tokio::test]
async fn the_timeout_spares_an_upload_that_moves_and_blames_one_that_stops() {
    let (sea, origin) = WireOrigin::behind("origin.timeout = '3s'").await;
    let put = "PUT / HTTP/1.1\nhost: a\ncontent-length: 20\n\n";
    let mut stalled = Wire::to(&sea, put).await;
    let _waiting = origin.accept().await;
    let mut moving = Wire::to(&sea, put).await;
    let mut server = origin.accept().await;
    for _ in 0..20 {
        sleep(Duration::from_millis(200)).await;
        moving.send("#").await;
        server.until("#").await;
    }
    server.send(OK).await;
    assert_eq!((moving.status().await, stalled.status().await), (200, 408));
}

#[tokio::test]
async fn an_upload_that_is_cut_short_does_not_look_whole() {
    let (sea, origin) = WireOrigin::behind("").await;
    let client = Wire::to(&sea, "POST / HTTP/1.1\nhost: a\ntransfer-encoding: chunked\n\n4\nhalf\n").await;
    let mut server = origin.accept().await;
    server.until("half\n").await;
    drop(client);
    assert_eq!(server.rest().await, "");
}

#[tokio::test]
async fn a_refusal_reaches_a_client_that_is_still_uploading() {
    let (sea, origin) = WireOrigin::behind("").await;
    let mut client = Wire::to(&sea, "PUT / HTTP/1.1\nhost: a\ncontent-length: 999999999\n\nstart").await;
    let mut server = origin.accept().await;
    server.answer("HTTP/1.1 401 Unauthorized\ncontent-length: 0\n\n").await;
    assert_eq!(client.status().await, 401);
}

/// Writes until the other end has stopped reading for a while, and returns how much it took.
async fn flood(wire: &mut Wire, most: usize) -> usize {
    let (block, mut sent) = (vec![b'x'; 1 << 16], 0);
    while sent < most {
        let write = wire.0.write(&block[..block.len().min(most - sent)]);
        let Ok(written) = tokio::time::timeout(Duration::from_millis(500), write).await else { break };
        sent += written.unwrap();
    }
    sent
}

#[tokio::test]
async fn a_reader_that_pauses_holds_the_writer_back_and_loses_nothing() {
    const SIZE: usize = 256 << 20;
    async fn transfer(writer: &mut Wire, reader: &mut Wire) {
        let mut sent = flood(writer, SIZE).await;
        assert!(sent < SIZE / 2, "{sent} bytes were buffered");
        let finish = async {
            while sent < SIZE {
                sent += flood(writer, SIZE - sent).await;
            }
        };
        tokio::join!(soon("the rest to be written", finish), reader.skip(SIZE));
    }

    let (sea, origin) = WireOrigin::behind("").await;
    let mut client = Wire::to(&sea, &format!("PUT / HTTP/1.1\nhost: a\ncontent-length: {SIZE}\n\n")).await;
    let mut server = origin.accept().await;
    server.head().await;
    transfer(&mut client, &mut server).await;
    server.send("HTTP/1.1 204 No Content\nconnection: close\n\n").await;
    assert_eq!(client.status().await, 204);

    client.send("GET /route/1 HTTP/1.1\nhost: a\n\n").await;
    let mut server = origin.accept().await;
    server.answer(&format!("HTTP/1.1 200 OK\ncontent-length: {SIZE}\n\n")).await;
    assert_eq!(client.status().await, 200);
    transfer(&mut server, &mut client).await;
}

#[tokio::test]
async fn a_websocket_is_tunnelled_and_may_stay_silent() {
    let (sea, origin) = WireOrigin::behind("limits.idle_timeout = '1s'\norigin.max_passthrough = 1").await;
    let upgrade = "connection: upgrade\nupgrade: websocket\n";
    let mut client = Wire::to(&sea, &format!("GET /route/1 HTTP/1.1\nhost: a\n{upgrade}\n")).await;
    let mut server = origin.accept().await;
    let asked = server.answer(&format!("HTTP/1.1 101 Switching Protocols\n{upgrade}\nhello")).await;
    let agreed = client.until("hello").await;
    assert!(upgrade.lines().all(|line| asked.contains(line) && agreed.contains(line)), "{asked}{agreed}");

    let mut other = Wire::to(&sea, "POST / HTTP/1.1\nhost: a\n\n").await;
    origin.accept().await.answer(OK).await;
    assert_eq!(other.status().await, 200);

    sleep(Duration::from_secs(4)).await;
    client.send("ping").await;
    client.0.shutdown().await.unwrap();
    assert_eq!(server.rest().await, "ping");
    server.send("pong").await;
    drop(server);
    assert_eq!(client.rest().await, "pong");
}

#[tokio::test]
async fn a_chunked_body_that_stalls_gives_the_backup_and_leaves_it_in_place() {
    let (sea, origin) =
        WireOrigin::behind("origin.timeout = '3s'\ndefaults = { ttl = '1ms', grace = '0s' }").await;
    let fill = async {
        origin.accept().await.answer("HTTP/1.1 200 OK\nconnection: close\ncontent-length: 4\n\ngood").await
    };
    tokio::join!(sea.get_with("/route/1", &[("host", "a")]), fill);
    sleep(Duration::from_millis(10)).await;
    for _ in 0..2 {
        let mut client = Wire::get(&sea, "/route/1").await;
        let mut stalled = origin.accept().await;
        stalled.answer(&format!("{CHUNKED}\n\n3\nbad\n")).await;
        assert!(client.head().await.contains("detail=backup"));
        client.until("good").await;
    }
}

#[tokio::test]
async fn clients_that_do_not_read_oversized_bodies_hold_little_memory_and_no_fills() {
    const BLOCKS: usize = 160;
    static BLOCK: [u8; 1 << 16] = [b'x'; 1 << 16];
    let origin = Origin::start(async |_| {
        let blocks = (0..BLOCKS).map(|_| Ok::<_, std::io::Error>(&BLOCK[..]));
        respond(200, &[], axum::body::Body::from_stream(futures_util::stream::iter(blocks)))
    })
    .await;
    let sea = proxy_to(&origin.url(), "origin.max_concurrency = 1").await;
    // Once there is no room to keep what was read, the response is asked for again and not read ahead.
    let mut deaf = Vec::new();
    while origin.total() == deaf.len() {
        assert!(deaf.len() < 30, "each holds as much as cache.max_body");
        let mut client = Wire::get(&sea, &format!("/route/{}", deaf.len())).await;
        assert_eq!(client.status().await, 200);
        deaf.push(client);
    }
    assert_eq!(sea.get("/route/whole").await.body.len(), BLOCKS * BLOCK.len());
}
