//! One trip to the origin for a response that may be shared.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::{HeaderMap, Response, StatusCode};

use super::{Proxy, Reason, Reply, Visit};
use crate::cache::{Basis, Demand, Entry, Fence, Key, Stage};
use crate::clock::Moment;
use crate::http::buffer::{self, Buffered};
use crate::http::encoding::Accepted;
use crate::http::policy::{self, Policy, Unstorable};
use crate::http::vary::Vary;
use crate::http::{forward, stored};
use crate::origin::{self, Class};
use crate::route::Standing;

/// How long a body of unknown length is held back in the hope that it ends.
const STREAM_PATIENCE: Duration = Duration::from_secs(2);
/// The same, for a key whose last response could not be shared.
const KNOWN_STREAM_PATIENCE: Duration = Duration::from_millis(50);
/// How much of such a body is read, for a key whose last response was too large.
const KNOWN_LARGE_BYTES: usize = 64 << 10;

/// What a request missed, and so what is to be fetched.
#[derive(Clone)]
pub struct Fill {
    pub key: Key,
    /// The length of the key without the part that names a variant.
    pub base: usize,
    pub stale: Option<Arc<Entry>>,
    pub reason: Reason,
    pub demand: Demand,
    pub class: Class,
    /// Since when the request has waited for anything other than another request's fetch.
    pub held_since: Moment,
}

impl Fill {
    pub fn new(visit: &Visit, key: Key, reason: Reason, demand: Demand, class: Class) -> Self {
        Self { base: key.len(), key, stale: None, reason, demand, class, held_since: visit.began }
    }
}

pub enum Fetched {
    /// `reason` is the fill's own if the entry can be reused, and otherwise says why not.
    Whole {
        entry: Arc<Entry>,
        own_headers: HeaderMap,
        reason: Reason,
    },
    /// For the client that asked, and nobody else.
    Unshared(Reply),
    Failed(Arc<origin::Error>),
}

impl Proxy {
    /// Fetches a response, and stores it if it may be and no change has overtaken it.
    pub(super) async fn fetch(&self, visit: &Visit, fill: &Fill, fence: Fence) -> Fetched {
        let fetched =
            self.try_fetch(visit, fill, fence).await.unwrap_or_else(|error| Fetched::Failed(Arc::new(error)));
        self.remember(visit, fill, &fetched);
        fetched
    }

    pub(super) async fn try_fetch(
        &self,
        visit: &Visit,
        fill: &Fill,
        mut fence: Fence,
    ) -> Result<Fetched, origin::Error> {
        let began = fence.as_of;
        self.wait_for_replicas(&mut fence, &fill.demand).await;
        // After a change the origin's validator is not asked: it may be too coarse to have noticed.
        // Nor is another variant's, which a shared flight may have found: variants can have the same one.
        let validating = fill.stale.as_ref().filter(|stale| {
            stale.meets(&fill.demand.renewed(self.progress()))
                && stale.other_variant(&visit.request.headers).is_none()
        });
        let (request, conditional) = self.fill_request(visit, validating);
        let sent = SystemTime::now();
        let (response, permit) = self.send(visit, request, fill.class).await?;
        let (mut head, mut body) = response.into_parts();
        if let Some(stale) = validating.filter(|_| conditional && head.status == StatusCode::NOT_MODIFIED) {
            head.headers = stored::freshen(&stale.response.headers(), &head.headers);
            (head.status, body) = (stale.response.status(), stale.response.body().into());
        }

        let unshared =
            |head, body, reason| Ok(Fetched::Unshared(Reply::new(Response::from_parts(head, body), reason)));
        let terms = match self.terms(visit, sent, head.status, &head.headers) {
            _ if visit.directives().is_some_and(|asked| asked.no_store) => {
                return unshared(head, body, Reason::Request);
            }
            // All who wait get the one error, or each would go and fetch its own.
            Err(Unstorable::Status) if visit.route.is_some() && origin::is_failure(head.status) => None,
            Err(why) => return unshared(head, body, why.into()),
            Ok(_) if varies_by_peer(visit, &head.headers) => return unshared(head, body, Reason::Varies),
            Ok(_) if origin::is_failure(head.status) && self.has_backup(visit, fill) => None,
            Ok(terms) => Some(terms),
        };
        let limits = self.buffer_limits(visit, fill);
        let body = match buffer::read(body, limits, &self.core.traffic.read_ahead).await? {
            Buffered::Whole(body) => {
                Accepted::of(&visit.request.headers).conform(&mut head.headers, body, limits.max_bytes)
            }
            Buffered::Stream(body, why) => return unshared(head, body, why.into()),
            // Keeping the permit until the client had taken the body would let slow clients starve all fills.
            Buffered::NoRoom(why) => {
                drop(permit);
                return self.stream_afresh(visit, fill.class, why.into()).await;
            }
        };

        self.complete_fence(visit, &mut fence, began, &head.headers, &body);
        let entry = self.entry(visit, &head, &body, terms, fence);
        let reason = match terms {
            None => Reason::Status,
            Some(_) if entry.life.stage(Moment::now()) > Stage::Grace => Reason::NoCache,
            Some(_) => fill.reason,
        };
        let own_headers = head.headers.iter().filter(|(name, _)| stored::is_per_exchange(name));
        let own_headers = own_headers.map(|(name, value)| (name.clone(), value.clone())).collect();
        Ok(Fetched::Whole { entry: Arc::new(entry), own_headers, reason })
    }

    /// Asks again, and reads none of the body ahead of the client.
    async fn stream_afresh(
        &self,
        visit: &Visit,
        class: Class,
        reason: Reason,
    ) -> Result<Fetched, origin::Error> {
        let (response, _) = self.send(visit, self.fill_request(visit, None).0, class).await?;
        Ok(Fetched::Unshared(Reply::new(response, reason)))
    }

    /// Whether a response to a request that was sent at `sent` may be reused, and how.
    pub(super) fn terms(
        &self,
        visit: &Visit,
        sent: SystemTime,
        status: StatusCode,
        headers: &HeaderMap,
    ) -> Result<Policy, Unstorable> {
        let circumstances = policy::Fill {
            on_route: visit.route.is_some(),
            has_credentials: visit.standing == Standing::Bypass,
            disregarded: self.route(visit).map_or(&[], |(route, _)| &route.policy.override_origin),
            sent,
            received: SystemTime::now(),
        };
        Policy::of(&circumstances, status, headers)
    }

    fn has_backup(&self, visit: &Visit, fill: &Fill) -> bool {
        let is_good = |stale: &Entry| !origin::is_failure(stale.response.status());
        fill.stale.as_ref().is_some_and(|stale| is_good(stale) && self.is_backup(visit, stale))
    }

    /// An origin that reads from replicas is only as recent as they are, which a barrier usually vouches for. If
    /// none has, the fill waits for them, but no longer than it would queue.
    async fn wait_for_replicas(&self, fence: &mut Fence, demand: &Demand) {
        let replicas = self.core.feed.as_ref().and_then(|feed| feed.settings().replicas.as_ref());
        let Some(replicas) = replicas.filter(|_| !matches!(fence.basis, Basis::TimeOnly)) else { return };
        if demand.renewed(self.progress()).met_by(&fence.basis, Moment::LONG_AGO, Moment::NEVER) {
            fence.as_of = Moment::LONG_AGO;
            return;
        }
        let patience = self.config.origin.as_ref().map_or(Duration::ZERO, |origin| origin.queue_timeout);
        if let Ok(Some(replayed)) = tokio::time::timeout(patience, replicas.catch_up(demand.rows)).await {
            fence.as_of = fence.as_of.min(replayed);
        }
    }

    fn buffer_limits(&self, visit: &Visit, fill: &Fill) -> buffer::Limits {
        let timeout = self.config.origin.as_ref().map_or(STREAM_PATIENCE, |origin| origin.timeout);
        let (max_bytes, known) = (self.config.cache.max_body as usize, self.why_unshared(visit, &fill.key));
        buffer::Limits {
            max_bytes,
            max_unsized: if known == Some(Reason::TooLarge) { KNOWN_LARGE_BYTES } else { max_bytes },
            patience: match known {
                Some(_) => Some(KNOWN_STREAM_PATIENCE),
                // Its last response ended, so a pause is the origin failing.
                None if self.has_backup(visit, fill) => None,
                None => Some(STREAM_PATIENCE.min(timeout)),
            },
            timeout,
        }
    }
}

/// Whether the response is for the client's address, which seawall told the origin and the request does not hold.
fn varies_by_peer(visit: &Visit, response: &HeaderMap) -> bool {
    Vary::of(response).is_some_and(|vary| vary.names().contains(&forward::X_FORWARDED_FOR))
        && !visit.request.headers.contains_key(&forward::X_FORWARDED_FOR)
}
