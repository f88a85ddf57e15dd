//! HTTP/2, TLS and Unix sockets. One seawall in front of another tries both sides of each.

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::HandshakeKind;
use rustls::crypto::aws_lc_rs::{DEFAULT_KX_GROUPS, kx_group};
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::wire::{Wire, WireOrigin, soon};
use super::{answering, proxy_to};
use crate::harness::connect_tls;

/// A self-signed certificate for `localhost`.
struct Certificate {
    directory: TempDir,
    der: rustls::pki_types::CertificateDer<'static>,
}

impl Certificate {
    fn new() -> Self {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let directory = TempDir::new().unwrap();
        std::fs::write(directory.path().join("cert"), made.cert.pem()).unwrap();
        std::fs::write(directory.path().join("key"), made.signing_key.serialize_pem()).unwrap();
        Self { directory, der: made.cert.der().clone() }
    }

    fn served(&self) -> String {
        format!("tls = {{ cert = '{0}/cert', key = '{0}/key' }}", self.directory.path().display())
    }

    fn trusted(&self) -> String {
        format!("origin.ca_file = '{}/cert'", self.directory.path().display())
    }
}

pub async fn over_http2(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: http::request::Builder,
) -> Response<Bytes> {
    let (mut sender, connection) =
        http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    let response = sender.send_request(request.body(Empty::<Bytes>::new()).unwrap());
    let (head, body) = soon("a response", response).await.unwrap().into_parts();
    Response::from_parts(head, body.collect().await.unwrap().to_bytes())
}

#[tokio::test]
async fn http2_clients_share_the_cache_and_reach_an_http1_origin() {
    let (sea, origin) = answering(&[], "").await;
    let ask =
        async |request| over_http2(TcpStream::connect(("127.0.0.1", sea.port)).await.unwrap(), request).await;
    sea.warm(&["/route/1"]).await;
    assert_eq!(ask(Request::get("http://api.test/route/1")).await.body(), "0123456789");
    let head = ask(Request::head("http://api.test/route/1")).await;
    assert_eq!((head.headers()["content-length"].as_bytes(), head.body().len()), (b"10".as_slice(), 0));
    assert_eq!(origin.total(), 1);
    origin.fail_with(Some(403));
    assert_eq!(ask(Request::head("http://api.test/route/2")).await.body(), "");

    ask(Request::post("http://api.test/x?y").header("cookie", "a=1").header("cookie", "b=2")).await;
    let seen = origin.seen().pop().unwrap();
    assert_eq!(seen.target, "/x?y");
    assert_eq!(
        ["host", "cookie", "via"].map(|name| &seen.headers[name]),
        ["api.test", "a=1; b=2", "2 seawall"]
    );
}

#[tokio::test]
async fn tls_clients_are_offered_http2() {
    let certificate = Certificate::new();
    let (sea, origin) = answering(&[], &certificate.served()).await;
    let offer = async |protocols: &[&str]| {
        connect_tls(sea.port, &certificate.der, DEFAULT_KX_GROUPS, protocols).await.unwrap()
    };
    assert_eq!(offer(&["http/1.0"]).await.get_ref().1.alpn_protocol(), Some(b"http/1.0".as_slice()));
    let tls = offer(&["h2", "http/1.1"]).await;
    assert_eq!(tls.get_ref().1.alpn_protocol(), Some(b"h2".as_slice()));
    assert_eq!(over_http2(tls, Request::get("https://localhost/")).await.body(), "0123456789");
    assert_eq!(origin.seen()[0].headers["x-forwarded-proto"], "https");
}

#[tokio::test]
async fn a_tls_handshake_takes_the_key_share_that_the_client_opens_with() {
    let certificate = Certificate::new();
    let (sea, _origin) = answering(&[], &certificate.served()).await;
    for first in [kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1] {
        let tls = connect_tls(sea.port, &certificate.der, &[first, kx_group::SECP384R1], &[]).await.unwrap();
        assert_eq!(tls.get_ref().1.handshake_kind(), Some(HandshakeKind::Full), "{first:?}");
    }
}

#[tokio::test]
async fn the_origin_is_reached_over_every_transport() {
    let (certificate, sockets) = (Certificate::new(), TempDir::new().unwrap());
    let unix = format!("unix:{}/socket", sockets.path().display());
    for (scheme, listen) in
        [("http", String::new()), ("https", certificate.served()), ("unix", format!("listen = '{unix}'"))]
    {
        let (back, origin) = answering(&[], &listen).await;
        let url = if scheme == "unix" { unix.clone() } else { format!("{scheme}://localhost:{}", back.port) };
        for (http2, via) in [(false, "1.1 seawall, 1.1 seawall"), (true, "1.1 seawall, 2 seawall")] {
            let trust = if scheme == "https" { certificate.trusted() } else { String::new() };
            let front = proxy_to(&url, &format!("origin.http2 = {http2}\n{trust}")).await;
            front.expect(&format!("/route/{http2}"), "0123456789", "cold").await;
            assert_eq!(front.send("POST", "/x", &[], "upload").await.text(), "0123456789");
            let seen = origin.seen().pop().unwrap();
            assert_eq!(["host", "via"].map(|name| &seen.headers[name]), ["api.test", via], "{scheme}");
            assert_eq!(seen.body, "upload");
        }
    }
}

#[tokio::test]
async fn an_origin_with_the_wrong_certificate_is_not_spoken_to() {
    let (certificate, other) = (Certificate::new(), Certificate::new());
    let (back, origin) = answering(&[], &certificate.served()).await;
    for (host, trusted) in [("localhost", &other), ("127.0.0.1", &certificate)] {
        let front = proxy_to(&format!("https://{host}:{}", back.port), &trusted.trusted()).await;
        assert_eq!(front.get("/").await.status, 502);
    }
    assert_eq!(origin.total(), 0);
}

#[tokio::test]
async fn an_http2_origin_takes_many_streams_and_may_restart() {
    let (mut back, origin) = answering(&[], "").await;
    let front = proxy_to(&back.url(""), "origin.http2 = true").await;
    origin.hold();
    let targets: Vec<_> = (0..300).map(|n| format!("/{n}")).collect();
    let release = async {
        origin.until_holding(targets.len()).await;
        origin.release();
    };
    let (answers, ()) = tokio::join!(join_all(targets.iter().map(|target| front.get(target))), release);
    assert!(answers.iter().all(|answer| answer.status == 200));
    back.restart().await;
    assert_eq!(front.get("/again").await.status, 200);
}

#[tokio::test]
async fn an_upgrade_to_an_http2_origin_goes_by_http1() {
    let (sea, origin) = WireOrigin::behind("origin.http2 = true").await;
    let _client =
        Wire::to(&sea, "GET / HTTP/1.1\nhost: a\nconnection: upgrade\nupgrade: websocket\n\n").await;
    assert!(origin.accept().await.head().await.starts_with("GET / HTTP/1.1\n"));
}

#[tokio::test]
async fn a_socket_left_by_a_killed_instance_is_taken_over() {
    let sockets = TempDir::new().unwrap();
    let unix = format!("unix:{}/socket", sockets.path().display());
    let (mut back, _origin) = answering(&[], &format!("listen = '{unix}'")).await;
    back.restart().await;
    assert_eq!(proxy_to(&unix, "").await.get("/").await.status, 200);
}
