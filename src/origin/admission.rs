//! Bounding the work that a backend is given. Knows nothing of HTTP, so it serves SQL routes too.

use std::collections::BTreeMap;
use std::mem::DropGuard;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use xxhash_rust::xxh3::xxh3_64;

use super::Error;
use super::breaker::{Breaker, Entry, FAILURES_TO_OPEN, State};
use super::outage::Outage;
use crate::clock::Moment;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_concurrency: usize,
    pub max_passthrough: usize,
    /// For fills and for other requests, each.
    pub max_queue: usize,
    pub queue_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A fill that a client is waiting for.
    Fill,
    /// The same, of a key that the backend has answered before.
    Refill,
    /// A refill that nobody is waiting for. It never queues, and is refused while the backend is busy.
    Refresh,
    Pass,
}

pub struct Admission {
    limits: Limits,
    fills: Gate,
    passes: Gate,
    unrouted: Arc<Lane>,
    lanes: Mutex<BTreeMap<String, Arc<Lane>>>,
    cut_off: AtomicU64,
    outage: Arc<Outage>,
}

/// One route's breakers and share of the fills, which keep its trouble from the others.
pub struct Lane {
    name: String,
    breaker: Breaker,
    /// For refills. A flood of made-up URLs that the backend chokes on opens only the other.
    proven: Breaker,
    share: Arc<Semaphore>,
    /// Of all routes together, and of this one: a route that needs no database goes on working when the others stop.
    outages: (Arc<Outage>, Outage),
}

struct Gate {
    size: usize,
    slots: Arc<Semaphore>,
    queued: AtomicUsize,
    admitted: AtomicU64,
    refused: AtomicU64,
}

/// Leave to use the backend, until dropped. Dropping it without an outcome tells the breaker nothing.
pub struct Permit {
    lane: Arc<Lane>,
    class: Class,
    target: u64,
    resource: u64,
    entry: Entry,
    slots: Option<Slots>,
}

type Slots = (Option<OwnedSemaphorePermit>, OwnedSemaphorePermit);

#[derive(Clone, Debug, Serialize)]
pub struct Stats {
    pub fills: GateStats,
    pub passthrough: GateStats,
    /// Requests that a breaker has refused.
    pub cut_off: u64,
    /// By lane. Requests on no route share `*`.
    pub breakers: BTreeMap<String, State>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct GateStats {
    pub limit: usize,
    pub in_flight: usize,
    pub queued: usize,
    pub admitted: u64,
    pub refused: u64,
}

impl Admission {
    pub fn new(limits: Limits) -> Self {
        let outage = Arc::new(Outage::new(1));
        Self {
            limits,
            fills: Gate::new(limits.max_concurrency),
            passes: Gate::new(limits.max_passthrough),
            unrouted: Lane::new("*", limits, &outage),
            lanes: Mutex::default(),
            cut_off: AtomicU64::new(0),
            outage,
        }
    }

    /// The lane of this name, made on first use. Look it up once for each route, not for each request.
    pub fn lane(&self, name: &str) -> Arc<Lane> {
        self.lanes
            .lock()
            .entry(name.to_owned())
            .or_insert_with(|| Lane::new(name, self.limits, &self.outage))
            .clone()
    }

    /// Fails with [`Error::Saturated`] or [`Error::CircuitOpen`]. `target` tells the lane's URLs apart.
    pub async fn admit(&self, class: Class, lane: Option<&Arc<Lane>>, target: &str) -> Result<Permit, Error> {
        let lane = lane.unwrap_or(&self.unrouted);
        // Where the path names the row, its queries are only views of it.
        let path = target
            .split_once('?')
            .filter(|_| lane.name.contains('{'))
            .map(|(path, _)| xxh3_64(path.as_bytes()));
        let target = xxh3_64(target.as_bytes());
        let mut permit = Permit {
            entry: self.enter(lane, class, target)?,
            lane: lane.clone(),
            class,
            target,
            resource: path.unwrap_or(target),
            slots: None,
        };
        let (gate, share) = match class {
            Class::Pass => (&self.passes, None),
            Class::Fill | Class::Refill | Class::Refresh => (&self.fills, Some(&lane.share)),
        };
        // The last quarter is kept for clients. The semaphore is fair, so nothing here can overtake its queue.
        if class != Class::Refresh || gate.slots.available_permits() > gate.size / 4 {
            permit.slots = gate.try_enter(share);
        }
        if permit.slots.is_none() && class != Class::Refresh {
            permit.slots = Box::pin(gate.queue(share, self.limits)).await;
            // The failures that freed the slot may have opened the breaker.
            if permit.entry == Entry::Normal {
                permit.entry = self.enter(lane, class, target)?;
            }
        }
        if permit.slots.is_none() {
            gate.refused.fetch_add(1, Relaxed);
            return Err(Error::Saturated);
        }
        gate.admitted.fetch_add(1, Relaxed);
        Ok(permit)
    }

    fn enter(&self, lane: &Lane, class: Class, target: u64) -> Result<Entry, Error> {
        lane.breaker(class).enter(target).ok_or_else(|| {
            self.cut_off.fetch_add(1, Relaxed);
            Error::CircuitOpen
        })
    }

    pub fn stats(&self) -> Stats {
        let lanes = self.lanes.lock();
        let breakers = lanes.values().chain([&self.unrouted]).map(|lane| (lane.name.clone(), lane.state()));
        Stats {
            fills: self.fills.stats(),
            passthrough: self.passes.stats(),
            cut_off: self.cut_off.load(Relaxed),
            breakers: breakers.collect(),
        }
    }
}

impl Lane {
    /// A route that hangs takes until its timeout to trip the breaker. Meanwhile an eighth is left for the others.
    fn new(name: &str, limits: Limits, outage: &Arc<Outage>) -> Arc<Self> {
        let share = Semaphore::new(limits.max_concurrency - limits.max_concurrency / 8).into();
        Arc::new(Self {
            name: name.to_owned(),
            breaker: Breaker::default(),
            proven: Breaker::default(),
            share,
            outages: (outage.clone(), Outage::new(FAILURES_TO_OPEN as usize)),
        })
    }

    fn breaker(&self, class: Class) -> &Breaker {
        if matches!(class, Class::Refill | Class::Refresh) { &self.proven } else { &self.breaker }
    }

    /// When the backend began to fail as a whole, if it does.
    pub fn outage(&self) -> Option<Moment> {
        self.outages.0.began().into_iter().chain(self.outages.1.began()).min()
    }

    pub fn state(&self) -> State {
        self.breaker.state().max(self.proven.state())
    }
}

impl Gate {
    fn new(size: usize) -> Self {
        Self {
            size,
            slots: Semaphore::new(size).into(),
            queued: AtomicUsize::new(0),
            admitted: AtomicU64::new(0),
            refused: AtomicU64::new(0),
        }
    }

    fn try_enter(&self, share: Option<&Arc<Semaphore>>) -> Option<Slots> {
        let share = share.map(|share| share.clone().try_acquire_owned()).transpose().ok()?;
        Some((share, self.slots.clone().try_acquire_owned().ok()?))
    }

    async fn queue(&self, share: Option<&Arc<Semaphore>>, limits: Limits) -> Option<Slots> {
        self.queued.try_update(Relaxed, Relaxed, |n| (n < limits.max_queue).then_some(n + 1)).ok()?;
        let _place = DropGuard::new(&self.queued, |queued| _ = queued.fetch_sub(1, Relaxed));
        let turn = async {
            let share = match share {
                Some(share) => Some(share.clone().acquire_owned().await.ok()?),
                None => None,
            };
            Some((share, self.slots.clone().acquire_owned().await.ok()?))
        };
        tokio::time::timeout(limits.queue_timeout, turn).await.ok()?
    }

    fn stats(&self) -> GateStats {
        GateStats {
            limit: self.size,
            in_flight: self.size - self.slots.available_permits(),
            queued: self.queued.load(Relaxed),
            admitted: self.admitted.load(Relaxed),
            refused: self.refused.load(Relaxed),
        }
    }
}

impl Permit {
    pub fn succeeded(&mut self) {
        if self.class != Class::Pass {
            self.lane.outages.0.succeeded();
            self.lane.outages.1.succeeded();
        }
        if self.lane.breaker(self.class).succeeded() {
            tracing::info!(
                route = self.lane.name,
                "the origin answers again; letting requests back gradually"
            );
        }
    }

    /// `is_unreachable` says that the request did not get as far as the backend.
    pub fn failed(&mut self, is_unreachable: bool) {
        // Made-up URLs that the backend chokes on are no outage.
        if is_unreachable || matches!(self.class, Class::Refill | Class::Refresh) {
            self.lane.outages.0.failed(self.resource, is_unreachable, Moment::now());
            self.lane.outages.1.failed(self.resource, is_unreachable, Moment::now());
        }
        if self.lane.breaker(self.class).failed(self.target) {
            tracing::warn!(route = self.lane.name, "the origin keeps failing; sending only probes");
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.entry == Entry::Trial {
            self.lane.breaker(self.class).end_trial();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::future::join_all;
    use futures_util::poll;

    use super::*;

    fn admission(max_concurrency: usize) -> Admission {
        let queue_timeout = Duration::from_secs(5);
        Admission::new(Limits { max_concurrency, max_passthrough: 1, max_queue: 1, queue_timeout })
    }

    #[tokio::test(start_paused = true)]
    async fn the_queue_is_bounded_in_length_and_time() {
        let admission = admission(1);
        let _held = admission.admit(Class::Fill, None, "/").await.unwrap();
        let mut queued = pin!(admission.admit(Class::Fill, None, "/"));
        assert!(poll!(&mut queued).is_pending());
        assert!(poll!(pin!(admission.admit(Class::Fill, None, "/"))).is_ready());
        assert!(admission.admit(Class::Pass, None, "/").await.is_ok());
        assert!(matches!(queued.await, Err(Error::Saturated)));
        let GateStats { in_flight, queued, refused, .. } = admission.stats().fills;
        assert_eq!((in_flight, queued, refused), (1, 0, 2));
    }

    #[tokio::test(start_paused = true)]
    async fn a_refresh_yields_to_a_waiting_client() {
        let admission = admission(1);
        let held = admission.admit(Class::Refresh, None, "/").await.unwrap();
        let mut client = pin!(admission.admit(Class::Fill, None, "/"));
        assert!(poll!(&mut client).is_pending());
        drop(held);
        assert!(matches!(admission.admit(Class::Refresh, None, "/").await, Err(Error::Saturated)));
        assert!(client.await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_route_that_hangs_leaves_room_for_others() {
        let admission = admission(16);
        let (hung, other) = (admission.lane("hung"), admission.lane("other"));
        let held = join_all((0..20).map(|_| admission.admit(Class::Fill, Some(&hung), "/"))).await;
        assert_eq!(held.iter().flatten().count(), 14);
        assert!(admission.admit(Class::Fill, Some(&other), "/").await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn each_lane_has_its_own_breaker() {
        let admission = admission(1);
        let broken = admission.lane("broken");
        let mut failures = 0;
        while let Ok(mut permit) = admission.admit(Class::Fill, Some(&broken), &failures.to_string()).await {
            permit.failed(false);
            failures += 1;
        }
        assert!(admission.admit(Class::Fill, None, "/").await.is_ok());
        let expected = [("*".to_owned(), State::Closed), ("broken".to_owned(), State::Open)];
        assert_eq!((failures, admission.stats().breakers), (20, expected.into()));
    }
}
