//! A cacheable request, from its look in memory to its answer.

use std::sync::Arc;

use http::StatusCode;

use super::fetch::{Fetched, Fill};
use super::flight::{Landing, Shared};
use super::guard::Verdict;
use super::lookup::{Lookup, judge};
use super::{Next, Proxy, Reason, Reply, Visit};
use crate::cache::{Demand, Entry};
use crate::clock::Moment;
use crate::http::Body;
use crate::http::encoding::Accepted;
use crate::origin::{self, Class};
use crate::route::{self, Standing};

/// A flight that began after a request came always serves it, so two suffice unless `Vary` or Redis intervenes.
const MAX_FLIGHTS: usize = 5;

impl Proxy {
    /// Answers from memory, or says what is to be done instead.
    pub(super) fn look(self: &Arc<Self>, visit: &Visit, key: &mut Vec<u8>, now: Moment) -> Next {
        let (base, demand) = (key.len(), self.demand(visit));
        match self.lookup(visit, key, &demand, now) {
            Lookup::Hit(entry, reason) => Next::Reply(self.hit(visit, key, entry, reason, now)),
            Lookup::Miss(None, _) if let Some(next) = self.known_uncacheable(visit, key) => next,
            Lookup::Miss(stale, reason) => {
                let class = class(visit, stale.is_some());
                Next::Fill(Fill { base, stale, ..Fill::new(visit, key[..].into(), reason, demand, class) })
            }
        }
    }

    /// Looks in memory once all that was committed before the request has been applied to it.
    pub(super) async fn confirm(self: &Arc<Self>, visit: &Visit, mut key: Vec<u8>) -> Next {
        if let Some(feed) = &self.core.feed {
            feed.barriers.wait(visit.began).await;
        }
        self.look(visit, &mut key, Moment::now())
    }

    pub(super) async fn read(self: &Arc<Self>, visit: &Visit, mut fill: Fill) -> Reply {
        let sample = match self.guard(visit, &fill.key).await {
            Verdict::Refuse(reply) => return reply,
            Verdict::Sample(missing) => Some(missing),
            Verdict::Pass => None,
        };
        fill.sample = sample.clone();
        // Boxed, so that strict hits and refusals do not pay for its size.
        let reply = Box::pin(self.miss(visit, fill)).await;
        if let Some(missing) = sample {
            self.check_reading(visit, missing, &reply);
        }
        reply
    }

    /// Answers from an entry. One that is past its time is refreshed behind the client's back.
    pub(super) fn hit(
        self: &Arc<Self>,
        visit: &Visit,
        key: &[u8],
        entry: Arc<Entry>,
        reason: Reason,
        now: Moment,
    ) -> Reply {
        let reply = Reply::from_entry(visit, &entry, reason, now);
        if reason == Reason::Grace {
            self.refresh(visit, key, entry);
        } else {
            self.sample_hit(visit, key, &entry);
        }
        reply
    }

    async fn miss(self: &Arc<Self>, visit: &Visit, mut fill: Fill) -> Reply {
        if let Some(reply) = self.borrow_uncoded(visit, &fill) {
            return reply;
        }
        if visit.directives().is_some_and(|asked| asked.only_if_cached) {
            return Reply::problem(StatusCode::GATEWAY_TIMEOUT, "It is not in the cache.", Reason::Request);
        }
        let known_unshared = self.why_unshared(visit, &fill.key).is_some();
        if visit.wants_less_than_all() && (known_unshared || visit.route.is_none() && fill.stale.is_none()) {
            return self.pass(&mut self.as_keyed(visit), Body::Empty, fill.reason).await;
        }
        let mut not_to_fill = self.why_not_to_fill(visit, &fill);
        if !known_unshared
            && not_to_fill.is_none()
            && visit.standing != Standing::Bypass
            && fill.reason != Reason::Request
        {
            if let Some(reply) = self.collapse(visit, &mut fill).await {
                return reply;
            }
            not_to_fill = self.why_not_to_fill(visit, &fill);
        }
        if let Some(refusal) = self.charge_miss(visit).await {
            return refusal;
        }
        if let Some(reason) = not_to_fill {
            return self.or_backup(visit, self.ask_as_client(visit, &fill, reason, false).await, &fill);
        }
        let fetched = self.fetch(visit, &fill, self.fence(visit)).await;
        self.answer(visit, fetched, &fill).await
    }

    /// Answers from the key's flights. `None` if the request must fetch for itself.
    async fn collapse(self: &Arc<Self>, visit: &Visit, fill: &mut Fill) -> Option<Reply> {
        // A change to a row that only the body names is dated to the start of the flight. Whoever rejoins just after
        // that start can take the result only by the demand that it first came with.
        let (first, began) = (self.waiting(fill), Moment::now());
        let mut flights = 0;
        while flights < MAX_FLIGHTS {
            let demands = [first, self.waiting(fill)];
            let (own, landing) = self.join_flight(visit, fill).await;
            let Landing { shared, stale } = landing?;
            fill.held_since = Moment::now();
            fill.stale = stale.or(fill.stale.take());
            match (own, shared) {
                (Some(fetched), _) => return Some(self.answer(visit, fetched, fill).await),
                (None, Shared::Failed(error)) => {
                    return Some(self.answer(visit, Fetched::Failed(error), fill).await);
                }
                (None, Shared::Untried) if began.elapsed() < self.longest_fetch(visit) => {}
                (None, Shared::Untried | Shared::Nothing) => break,
                (None, Shared::Entry(entry, tier)) => match self.share(visit, entry, tier, &demands, fill) {
                    None => flights += 1,
                    reply => return reply,
                },
            }
        }
        None
    }

    /// The demand of a request that starts to wait now. Keep it whole: a later barrier would vouch for an entry
    /// despite the changes that this one overlooks.
    fn waiting(&self, fill: &Fill) -> Demand {
        fill.demand.renewed(self.progress()).waiting_from(Moment::now())
    }

    /// The visit less what its key leaves out, such as credentials on a `public` route.
    pub(super) fn as_keyed(&self, visit: &Visit) -> Visit {
        let mut visit = visit.clone();
        if let Some(found) = visit.route {
            self.router.prepare_fill(found, &mut visit.request);
        }
        visit
    }

    /// What the origin left uncompressed for a client that takes gzip is what it would send to any other.
    fn borrow_uncoded(&self, visit: &Visit, fill: &Fill) -> Option<Reply> {
        let mut key = route::key_for_gzip(&fill.key[..fill.base])?;
        let now = Moment::now();
        let Lookup::Hit(entry, Reason::Memory) = self.lookup(visit, &mut key, &fill.demand, now) else {
            return None;
        };
        Accepted::Identity.admits(&entry.response.headers()).then(|| {
            self.keep(fill, &entry);
            Reply::from_entry(visit, &entry, Reason::Memory, now)
        })
    }

    /// Answers with another request's result, if that meets this request's own promise. If not, readies `fill` for
    /// the next flight.
    fn share(
        self: &Arc<Self>,
        visit: &Visit,
        entry: Arc<Entry>,
        tier: Reason,
        demands: &[Demand],
        fill: &mut Fill,
    ) -> Option<Reply> {
        let now = Moment::now();
        let renewed = fill.demand.renewed(self.progress());
        if let Some(selector) = entry.other_variant(&visit.request.headers) {
            let mut key = [&fill.key[..fill.base], &selector].concat();
            let lookup = self.lookup(visit, &mut key, &renewed, now);
            (fill.key, fill.reason) = (key.into(), Reason::Vary);
            match lookup {
                Lookup::Hit(entry, reason) => return Some(self.hit(visit, &fill.key, entry, reason, now)),
                Lookup::Miss(stale, _) => fill.stale = stale,
            }
            return None;
        }
        if origin::is_failure(entry.response.status()) && entry.life.fresh_until <= now {
            return Some(self.or_backup(visit, Reply::from_entry(visit, &entry, Reason::Status, now), fill));
        }
        let demand = demands.iter().find(|demand| entry.meets(demand)).unwrap_or(&renewed);
        let Lookup::Hit(entry, reason) = judge(visit, entry, demand, visit.began) else { return None };
        Some(self.hit(visit, &fill.key, entry, if reason == Reason::Memory { tier } else { reason }, now))
    }

    /// Answers with the result of this request's own trip to the origin.
    async fn answer(&self, visit: &Visit, fetched: Fetched, fill: &Fill) -> Reply {
        let reply = match fetched {
            Fetched::Whole { entry, own_headers, reason } => {
                Reply::from_own_fill(visit, &entry, own_headers, reason)
            }
            // The fill asked for everything, and the client may want a sliver of something huge.
            Fetched::Unshared(reply)
                if visit.wants_less_than_all() && reply.response.status().is_success() =>
            {
                let reason = reply.reason;
                drop(reply);
                self.pass_uncharged(&mut self.as_keyed(visit), Body::Empty, reason).await
            }
            Fetched::Unshared(reply) => reply,
            Fetched::Discarded(_, reason) => self.ask_as_client(visit, fill, reason, true).await,
            Fetched::Failed(error) => Reply::failure(&error),
        };
        self.or_backup(visit, reply, fill)
    }

    fn or_backup(&self, visit: &Visit, reply: Reply, fill: &Fill) -> Reply {
        match origin::is_failure(reply.response.status()).then(|| self.backup(visit, fill, reply.reason)) {
            Some(Some(entry)) => Reply::from_entry(visit, entry, Reason::Backup, Moment::now()),
            _ => reply,
        }
    }
}

fn class(visit: &Visit, answered_before: bool) -> Class {
    match visit.route {
        // Nothing says that it is a quick read, so it must not take a fill's place.
        None => Class::Pass,
        Some(_) if answered_before => Class::Refill,
        Some(_) => Class::Fill,
    }
}
