//! The way to the origin: admission, circuit breakers, and a pooled HTTP client.

mod admission;
mod breaker;
mod connect;
mod error;
mod outage;
mod pool;
mod tunnel;
mod upload;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderValue, Request, Response, StatusCode, Version};
use hyper::upgrade::OnUpgrade;

pub use self::admission::{Admission, Class, GateStats, Lane, Limits, Permit, Stats};
pub use self::breaker::State as BreakerState;
use self::connect::Connector;
pub use self::connect::tls_connector;
pub use self::error::{Error, SetupError};
use self::pool::Pool;
use crate::clock::{AtomicMoment, Moment};
use crate::config::{self, Config};
use crate::http::{Body, forward};

const WARNING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Options {
    /// `http://host:port`, `https://host:port` or `unix:/path`.
    pub url: String,
    /// To the response's headers, counted from the last progress of the request's body.
    pub timeout: Duration,
    pub connect_timeout: Duration,
    /// Speaks only HTTP/2, by ALPN or prior knowledge, except to upgrade a connection.
    pub http2: bool,
    /// Trusted in place of the system's certificates.
    pub ca_file: Option<PathBuf>,
    pub preserve_host: bool,
}

impl From<&config::Origin> for Options {
    fn from(origin: &config::Origin) -> Self {
        Self {
            url: origin.url.to_string(),
            timeout: origin.timeout,
            connect_timeout: origin.connect_timeout,
            http2: origin.http2,
            ca_file: origin.ca_file.clone(),
            preserve_host: origin.preserve_host,
        }
    }
}

impl From<&config::Origin> for Limits {
    fn from(origin: &config::Origin) -> Self {
        let config::Origin { max_concurrency, max_passthrough, max_queue, queue_timeout, .. } = *origin;
        Self { max_concurrency, max_passthrough, max_queue, queue_timeout }
    }
}

impl From<&Config> for Limits {
    /// With no `[origin]` the fills are SQL statements, which queue under the same defaults.
    fn from(config: &Config) -> Self {
        config.origin.as_ref().unwrap_or(&config::Origin::unset()).into()
    }
}

/// Takes requests that have been through [`forward::request`], and gives responses without hop-by-hop headers.
pub struct Origin {
    pool: Pool,
    admission: Arc<Admission>,
    timeout: Duration,
    host: HeaderValue,
    preserve_host: bool,
    warned: AtomicMoment,
}

impl Origin {
    pub fn new(options: &Options, admission: Arc<Admission>) -> Result<Self, SetupError> {
        let connector = Connector::new(options)?;
        Ok(Self {
            host: connector.host(),
            pool: Pool::new(connector, options.http2),
            admission,
            timeout: options.timeout,
            preserve_host: options.preserve_host,
            warned: AtomicMoment::default(),
        })
    }

    /// Fetches a response for the cache. Hold the permit until the body has been read.
    ///
    /// `lane` is that of the request's route, if it has one.
    pub async fn fetch(
        &self,
        request: Request<Body>,
        class: Class,
        lane: Option<&Arc<Lane>>,
    ) -> Result<(Response<Body>, Permit), Error> {
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let mut permit = self.admission.admit(class, lane, target).await?;
        let result = self.send(request).await;
        match &result {
            // Off a route there is no telling one endpoint from another, so any answer is a sign of life.
            Ok(response) if lane.is_some() && is_failure(response.status()) => permit.failed(false),
            Ok(_) => permit.succeeded(),
            Err(error) if error.is_origins_fault() => {
                permit.failed(matches!(error, Error::Connect(_)));
                self.warn(error);
            }
            Err(_) => {}
        }
        Ok((result?, permit))
    }

    /// Passes a request through. If the origin switches protocols, the two connections are joined.
    pub async fn pass(
        &self,
        mut request: Request<Body>,
        lane: Option<&Arc<Lane>>,
    ) -> Result<Response<Body>, Error> {
        let client = request.extensions_mut().remove::<OnUpgrade>();
        let (mut response, _permit) = self.fetch(request, Class::Pass, lane).await?;
        if let Some(client) = client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
            tokio::spawn(tunnel::join(client, hyper::upgrade::on(&mut response)));
        }
        Ok(response)
    }

    /// Clients are not told the cause, so the log must be, without a line for every request of an outage.
    fn warn(&self, error: &Error) {
        if self.warned.claim(Moment::now(), WARNING_INTERVAL) {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
            tracing::warn!("{}", causes.map(ToString::to_string).collect::<Vec<_>>().join(": "));
        }
    }

    /// Sends a request past admission and the breakers, as a check of the origin does.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, Error> {
        if !self.preserve_host || !request.headers().contains_key(HOST) {
            request.headers_mut().insert(HOST, self.host.clone());
        }
        let may_upgrade = request.headers().contains_key(UPGRADE);
        let progress = upload::watch(&mut request, self.pool.is_http2());
        let exchange = self.pool.send(request, may_upgrade);
        let mut response = match progress {
            None => tokio::time::timeout(self.timeout, exchange).await.map_err(|_| Error::Timeout)??,
            Some(progress) => progress.supervise(self.timeout, exchange).await?,
        };

        *response.version_mut() = Version::HTTP_11;
        let switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let headers = response.headers_mut();
        let protocol = if switched { headers.remove(UPGRADE).filter(|_| may_upgrade) } else { None };
        // RFC 9112 §6.3: the body was read by its Transfer-Encoding, so a length beside that is not to be believed.
        if headers.contains_key(TRANSFER_ENCODING) {
            headers.remove(CONTENT_LENGTH);
        }
        forward::strip_hop_by_hop(headers);
        if switched {
            let protocol = protocol.ok_or_else(|| Error::Exchange("it switched protocols unasked".into()))?;
            forward::set_upgrade(headers, protocol);
        }
        Ok(response)
    }
}

/// The statuses that count as the origin failing (RFC 5861 §4).
pub fn is_failure(status: StatusCode) -> bool {
    matches!(status.as_u16(), 500 | 502 | 503 | 504)
}

/// Whether a status is about the origin's condition, and not about the resource.
pub fn says_nothing(status: StatusCode) -> bool {
    status.is_server_error() || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS)
}
