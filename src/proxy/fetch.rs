//! One trip to the origin for a response that may be shared.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::{HeaderMap, Response, StatusCode};

use super::guard::Missing;
use super::send::Exchange;
use super::sharing::{self, Sender};
use super::{Proxy, Reason, Reply, Visit};
use crate::cache::{Basis, Demand, Entry, Fence, Key, Stage};
use crate::clock::Moment;
use crate::http::buffer::{self, Buffered};
use crate::http::encoding::Accepted;
use crate::http::policy::{self, Policy, Unstorable};
use crate::http::vary::Vary;
use crate::http::{forward, range, stored};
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
    /// The guard wants to know what the origin answers.
    pub sample: Option<Missing>,
    /// It is sent as the client even where the route shares, and so must not be stored.
    pub as_client: bool,
}

impl Fill {
    pub fn new(visit: &Visit, key: Key, reason: Reason, demand: Demand, class: Class) -> Self {
        Self {
            base: key.len(),
            key,
            stale: None,
            reason,
            demand,
            class,
            held_since: visit.began,
            sample: None,
            as_client: false,
        }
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
    /// It was fetched as nobody and cannot be shared, so it is no client's answer.
    Discarded(StatusCode, Reason),
    Failed(Arc<origin::Error>),
}

/// What a response's headers allow.
enum Judgement {
    /// Without terms, only with those who are already waiting.
    Share(Option<Policy>),
    Withhold(Reason),
    SendAgainAs(Sender),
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
        let validating = fill.stale.as_deref().filter(|stale| self.may_revalidate(visit, fill, stale));
        let mut exchange = self.exchange(visit, fill, validating).await?;
        let mut judgement = self.judge_response(visit, fill, &exchange);
        if let Judgement::SendAgainAs(sender) = judgement {
            drop(exchange);
            exchange = self.exchange_as(sender, visit, fill.class, None).await?;
            judgement = self.judge_response(visit, fill, &exchange);
        }
        let Exchange { mut head, mut body, permit, sender, .. } = exchange;
        if let Some(missing) = &fill.sample {
            body =
                self.sample(visit, missing, &head, !matches!(judgement, Judgement::Share(_)), body).await?;
        }

        let unshared =
            |head, body, reason| Ok(Fetched::Unshared(Reply::new(Response::from_parts(head, body), reason)));
        let is_for_nobody = sender != Sender::Client && !origin::is_failure(head.status);
        let terms = match judgement {
            Judgement::Share(terms) => terms,
            Judgement::SendAgainAs(_) => return Ok(Fetched::Discarded(head.status, Reason::Varies)),
            Judgement::Withhold(reason) if is_for_nobody && sharing::is_asked_again(visit, &head, reason) => {
                return Ok(Fetched::Discarded(head.status, reason));
            }
            Judgement::Withhold(reason) => return unshared(head, body, reason),
        };
        let limits = self.buffer_limits(self.why_unshared(visit, &fill.key), self.has_backup(visit, fill));
        let body = match buffer::read(body, limits, &self.core.traffic.read_ahead).await? {
            Buffered::Whole(body) => {
                Accepted::of(&visit.request.headers).conform(&mut head.headers, body, limits.max_bytes)
            }
            Buffered::Stream(body, why) => return unshared(head, body, why.into()),
            // Keeping the permit until the client had taken the body would let slow clients starve all fills.
            Buffered::NoRoom(why) => {
                drop(permit);
                // This time none of the body is read ahead of the client.
                let again = self.exchange_as(Sender::Client, visit, fill.class, None).await?;
                return unshared(again.head, again.body, why.into());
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

    /// Whether a 304 from the origin would show that `stale` is the answer to this request.
    fn may_revalidate(&self, visit: &Visit, fill: &Fill, stale: &Entry) -> bool {
        // After a change, the origin's validator may be too coarse to have noticed. Variants can have the same one, and
        // so can two users' pages.
        stale.meets(&fill.demand.renewed(self.progress()))
            && stale.other_variant(&visit.request.headers).is_none()
            && visit.standing != Standing::Bypass
            && !stale.from_credentials
    }

    fn judge_response(&self, visit: &Visit, fill: &Fill, exchange: &Exchange) -> Judgement {
        let (status, headers) = (exchange.head.status, &exchange.head.headers);
        if visit.directives().is_some_and(|asked| asked.no_store) {
            return Judgement::Withhold(Reason::Request);
        }
        if exchange.sender != Sender::Client && sharing::is_refusal(status) {
            return Judgement::Withhold(Reason::Refused);
        }
        match self.terms(visit, exchange.sent, status, headers) {
            // All who wait get the one error, or each would go and fetch its own.
            Err(Unstorable::Status) if visit.route.is_some() && origin::is_failure(status) => {
                Judgement::Share(None)
            }
            Err(why) => Judgement::Withhold(why.into()),
            Ok(_) if varies_by_peer(visit, headers) => Judgement::Withhold(Reason::Varies),
            Ok(_) if origin::is_failure(status) && self.has_backup(visit, fill) => Judgement::Share(None),
            Ok(terms) => match self.better_sender(visit, &exchange.sender, headers) {
                Some(sender) => Judgement::SendAgainAs(sender),
                None => Judgement::Share(Some(terms)),
            },
        }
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
            has_keyed_range: range::is_for_origin(&visit.request.headers),
            disregarded: self.route(visit).map_or(&[], |(route, _)| &route.policy.override_origin),
            sent,
            received: SystemTime::now(),
        };
        let has_token = || headers.iter().any(|(name, value)| self.router.is_token(visit.route, name, value));
        match Policy::of(&circumstances, status, headers) {
            // An error that is not stored may still be shared with those who wait for it.
            Ok(_) | Err(Unstorable::Status) if has_token() => Err(Unstorable::Token),
            terms => terms,
        }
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

    /// `known` is why the key's last response could not be shared.
    pub(super) fn buffer_limits(&self, known: Option<Reason>, has_backup: bool) -> buffer::Limits {
        let timeout = self.config.origin.as_ref().map_or(STREAM_PATIENCE, |origin| origin.timeout);
        let max_bytes = self.config.cache.max_body as usize;
        buffer::Limits {
            max_bytes,
            max_unsized: if known == Some(Reason::TooLarge) { KNOWN_LARGE_BYTES } else { max_bytes },
            patience: match known {
                Some(_) => Some(KNOWN_STREAM_PATIENCE),
                // Its last response ended, so a pause is the origin failing.
                None if has_backup => None,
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
