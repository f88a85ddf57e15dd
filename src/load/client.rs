//! One HTTP/1.1 connection, reopened when it closes. There is no pool, so `--connections` is exact.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio_rustls::TlsConnector;

use super::Server;
use crate::demo::{STATS_PATH, Stats};
use crate::net::Stream;
use crate::origin::{SetupError, tls_connector};

/// The most of a body that is kept to find its version. The rest is read and dropped.
const MAX_KEPT: usize = 4 << 20;

type Sender = SendRequest<Full<Bytes>>;

/// What all connections share.
#[derive(Clone)]
pub struct Client {
    headers: HeaderMap,
    pub timeout: Duration,
    tls: Arc<OnceCell<TlsConnector>>,
}

pub struct Connection {
    client: Client,
    server: Server,
    sender: Option<Sender>,
}

pub struct Answer {
    pub status: StatusCode,
    /// Whether a cache said that it had the answer.
    pub hit: bool,
    pub body: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
#[error("no answer within {0:?}")]
pub struct TimedOut(pub Duration);

impl Client {
    pub fn new(headers: HeaderMap, timeout: Duration) -> Self {
        Self { headers, timeout, tls: Arc::default() }
    }

    pub fn connection(&self, server: &Server) -> Connection {
        let mut client = self.clone();
        if let Ok(host) = HeaderValue::try_from(server.authority()) {
            client.headers.entry(HOST).or_insert(host);
        }
        Connection { client, server: server.clone(), sender: None }
    }
}

impl Connection {
    pub async fn get(&mut self, path: &str, keep_body: bool) -> Result<Answer> {
        self.send(Method::GET, path, Bytes::new(), keep_body).await
    }

    /// The counters of the demo's API, if that is what answers.
    pub async fn demo_stats(&mut self) -> Result<Option<Stats>> {
        Ok(serde_json::from_slice(&self.get(STATS_PATH, true).await?.body).ok())
    }

    pub async fn send(&mut self, method: Method, path: &str, body: Bytes, keep_body: bool) -> Result<Answer> {
        let mut headers = self.client.headers.clone();
        if !body.is_empty() {
            headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        }
        let mut request = Request::builder().method(method).uri(path).body(Full::new(body))?;
        *request.headers_mut() = headers;
        let limit = self.client.timeout;
        tokio::time::timeout(limit, self.exchange(request, keep_body)).await.map_err(|_| TimedOut(limit))?
    }

    /// The sender is put back only after a whole answer, so a failure or a timeout closes the connection.
    async fn exchange(&mut self, request: Request<Full<Bytes>>, keep_body: bool) -> Result<Answer> {
        let mut sender = self.sender().await?;
        let (head, mut incoming) = sender.send_request(request).await?.into_parts();
        let mut body = Vec::new();
        while let Some(frame) = incoming.frame().await {
            if let Some(data) = frame?.data_ref().filter(|_| keep_body && body.len() < MAX_KEPT) {
                body.extend_from_slice(data);
            }
        }
        self.sender = Some(sender);
        Ok(Answer { status: head.status, hit: is_hit(&head.headers), body })
    }

    async fn sender(&mut self) -> Result<Sender> {
        if let Some(mut sender) = self.sender.take()
            && sender.ready().await.is_ok()
        {
            return Ok(sender);
        }
        let stream = TcpStream::connect((&*self.server.host, self.server.port)).await?;
        stream.set_nodelay(true)?;
        if !self.server.tls {
            return handshake(stream).await;
        }
        let name = self.server.host.clone().try_into().context("the host is not a valid TLS name")?;
        let tls = self.client.tls.get_or_try_init(async || trusting_system_roots()).await?;
        handshake(tls.connect(name, stream).await?).await
    }
}

async fn handshake(stream: impl Stream) -> Result<Sender> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    sender.ready().await?;
    Ok(sender)
}

fn trusting_system_roots() -> Result<TlsConnector> {
    match tls_connector(None) {
        Err(SetupError::NoRoots) => {
            bail!(
                "there are no certificates to verify the server with: install the system's, or set SSL_CERT_FILE"
            )
        }
        connector => Ok(connector?),
    }
}

/// RFC 9211's `hit` parameter, or the word in the headers that other caches use.
fn is_hit(headers: &HeaderMap) -> bool {
    ["cache-status", "x-cache", "x-cache-status", "cf-cache-status"]
        .into_iter()
        .flat_map(|name| headers.get_all(name))
        .flat_map(|value| value.as_bytes().split(|byte| b";, ".contains(byte)))
        .any(|word| word.eq_ignore_ascii_case(b"hit"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hit_is_known_by_its_header() {
        let says_hit = |name: &str, value: &str| {
            is_hit(&HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]))
        };
        assert!(says_hit("cache-status", "seawall; hit; ttl=3"));
        assert!(says_hit("x-cache", "Hit from cloudfront"));
        assert!(!says_hit("cache-status", "seawall; fwd=uri-miss; detail=hit-for-pass"));
    }
}
