//! Accepting clients: listeners, TLS, HTTP/1.1 and HTTP/2, limits, and draining at shutdown.

mod connection;
mod framing;
#[cfg(test)]
mod fuzz;
mod listener;
mod screen;
mod service;
mod socket;
mod tls;
mod watch;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::connection::Protocols;
use self::listener::{Accepted, Listener};
pub use self::screen::Refusal;
pub use self::tls::{Certificate, acceptor};
use self::watch::Watch;
use crate::config::Config;
use crate::http::{Body, BoxError};

/// Connections past the limit that may be in the course of being told so. Any more are just closed.
const MAX_REFUSALS: usize = 256;
/// From this many open connections on, their buffers weigh more than huge pages gain.
const CROWD: usize = 1024;

#[derive(Clone, Debug)]
pub struct Options {
    /// An address and port, or `unix:/path`.
    pub listen: String,
    pub tls: Option<Tls>,
    pub max_header_bytes: usize,
    pub max_url_bytes: usize,
    pub max_connections: usize,
    pub idle_timeout: Duration,
    pub header_timeout: Duration,
    pub drain_timeout: Duration,
}

impl From<&Config> for Options {
    fn from(config: &Config) -> Self {
        let limits = &config.limits;
        Self {
            listen: config.listen.to_string(),
            tls: config.tls.as_ref().map(|tls| Tls { cert: tls.cert.clone(), key: tls.key.clone() }),
            max_header_bytes: limits.max_header_bytes as usize,
            max_url_bytes: limits.max_url_bytes as usize,
            max_connections: limits.max_connections,
            idle_timeout: limits.idle_timeout,
            header_timeout: limits.header_timeout,
            drain_timeout: limits.drain_timeout,
        }
    }
}

/// PEM files.
#[derive(Clone, Debug)]
pub struct Tls {
    pub cert: PathBuf,
    pub key: PathBuf,
}

/// The other end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    /// Absent on a Unix socket.
    pub peer: Option<IpAddr>,
    pub tls: bool,
}

/// Answers requests. Each has one valid `Host`, on HTTP/2 too, unless it is HTTP/1.0 and has none. The headers
/// that its `Connection` named are gone. None of that need hold for one that comes with a refusal, which is its answer.
pub trait Handler: Clone + Send + Unpin + 'static {
    type Reply: Future<Output = Response<Body>> + Send + 'static;

    fn handle(
        &self,
        request: Request<Incoming>,
        client: &Arc<Client>,
        refusal: Option<Refusal>,
    ) -> Self::Reply;
}

impl<H, F> Handler for H
where
    H: Fn(Request<Incoming>, &Arc<Client>, Option<Refusal>) -> F + Clone + Send + Unpin + 'static,
    F: Future<Output = Response<Body>> + Send + 'static,
{
    type Reply = F;

    #[inline]
    fn handle(&self, request: Request<Incoming>, client: &Arc<Client>, refusal: Option<Refusal>) -> F {
        self(request, client, refusal)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {0}")]
    Listen(String, #[source] io::Error),
    #[error("cannot use {} for TLS", .0.display())]
    Tls(PathBuf, #[source] BoxError),
}

pub struct Server {
    listener: Listener,
    protocols: Arc<Protocols>,
    options: Options,
}

impl Server {
    /// Must be called on the runtime. Also raises the process's limit on open files.
    pub fn bind(mut options: Options) -> Result<Self, Error> {
        options.max_connections = listener::make_room_for(options.max_connections);
        let protocols = Arc::new(Protocols::new(&options)?);
        let listener =
            Listener::bind(&options.listen).map_err(|cause| Error::Listen(options.listen.clone(), cause))?;
        Ok(Self { listener, protocols, options })
    }

    /// Absent on a Unix socket.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.listener.local_addr()
    }

    pub fn certificate(&self) -> Certificate {
        self.protocols.tls.clone()
    }

    /// Serves until `stop`, then lets the requests under way finish, for at most `drain_timeout`.
    pub async fn serve<H, F>(self, handler: H, stop: CancellationToken)
    where
        H: Fn(Request<Incoming>, &Arc<Client>, Option<Refusal>) -> F + Clone + Send + Unpin + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let Self { listener, protocols, options } = self;
        let places = Arc::new(Semaphore::new(options.max_connections));
        let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
        let tasks = TaskTracker::new();
        let mut watch = Watch::new(options.idle_timeout, options.header_timeout);
        let mut sweeps = watch.sweeps();
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = sweeps.tick() => { watch.sweep(); continue }
                () = stop.cancelled() => break,
            };
            let (place, is_surplus) = match places.clone().try_acquire_owned() {
                Ok(place) => (place, false),
                Err(_) => match refusals.clone().try_acquire_owned() {
                    Ok(place) => (place, true),
                    Err(_) => continue,
                },
            };
            if options.max_connections - places.available_permits() == CROWD {
                forgo_huge_pages();
            }
            let (protocols, handler, activity) =
                (protocols.clone(), handler.clone(), watch.add(place, is_surplus));
            match accepted {
                Accepted::Tcp(stream, peer) => {
                    tasks.spawn(protocols.serve(stream, Some(peer), handler, activity))
                }
                Accepted::Unix(stream) => tasks.spawn(protocols.serve(stream, None, handler, activity)),
            };
        }

        drop(listener);
        tasks.close();
        watch.drain();
        if tokio::time::timeout(options.drain_timeout, tasks.wait()).await.is_err() {
            tracing::warn!(connections = tasks.len(), "closing connections that outlasted drain_timeout");
            watch.abort();
        }
    }
}

/// hyper gives a connection 16 KiB of buffers, of which an API's requests touch half. On the huge pages that the
/// allocator asks for, the other half is resident too.
fn forgo_huge_pages() {
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_thp_disable(true);
}
