//! Keys whose responses lately turned out not to be shareable. Requests for them need not wait for one another.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use strum::VariantArray;

use super::{Next, Proxy, Reason, Reply, Visit};
use crate::clock::Moment;
use crate::http::Body;
use crate::http::forward::X_FORWARDED_FOR;
use crate::route::Standing;

const SLOTS: usize = 1 << 16;
const SECONDS: u32 = 30;

/// Each slot holds 24 bits of a key's hash, the reason, and the second at which it is forgotten. A mistake either
/// way only changes who waits for whom, and whether one response is stored.
pub struct Unshared {
    slots: Box<[AtomicU64]>,
    hasher: foldhash::fast::RandomState,
}

/// A key's place in the table, as of its request's beginning.
#[derive(Clone, Copy)]
pub struct Mark {
    hash: u64,
    second: u32,
}

#[derive(Hash)]
pub enum Event {
    Request,
    /// A shared fill is tried again before the key's time is up.
    Retry,
}

impl Default for Unshared {
    fn default() -> Self {
        Self { slots: (0..SLOTS).map(|_| AtomicU64::new(0)).collect(), hasher: Default::default() }
    }
}

impl Unshared {
    /// Requests with and without `X-Forwarded-For` have one key, as off a route do those with and without credentials.
    /// What is true of one kind says nothing of the other.
    pub fn mark(&self, visit: &Visit, key: &[u8]) -> Mark {
        let is_forwarded = visit.request.headers.contains_key(&X_FORWARDED_FOR);
        let hash = self.hasher.hash_one((key, visit.standing == Standing::Bypass, is_forwarded));
        Mark { hash, second: visit.began.since(Moment::LONG_AGO).as_secs() as u32 }
    }

    pub fn insert(&self, mark: Mark, why: Reason) {
        let held = mark.hash >> 40 << 40 | (why as u64) << 32 | u64::from(mark.second.wrapping_add(SECONDS));
        self.slot(mark).store(held, Ordering::Relaxed);
    }

    pub fn remove(&self, mark: Mark) {
        if self.why(mark).is_some() {
            self.slot(mark).store(0, Ordering::Relaxed);
        }
    }

    pub fn why(&self, mark: Mark) -> Option<Reason> {
        let held = self.slot(mark).load(Ordering::Relaxed);
        let current = held >> 40 == mark.hash >> 40 && held as u32 >= mark.second;
        Reason::VARIANTS.get(usize::from((held >> 32) as u8)).copied().filter(|_| current)
    }

    /// Notes an event, and says whether it is the key's first of that kind lately.
    pub fn is_first(&self, event: Event, mark: Mark) -> bool {
        let noted = Mark { hash: self.hasher.hash_one((mark.hash, event)), ..mark };
        let is_first = self.why(noted).is_none();
        self.insert(noted, Reason::Cold);
        is_first
    }

    fn slot(&self, mark: Mark) -> &AtomicU64 {
        &self.slots[mark.hash as usize % SLOTS]
    }
}

impl Proxy {
    pub(super) fn why_unshared(&self, visit: &Visit, key: &[u8]) -> Option<Reason> {
        let unshared = &self.core.traffic.unshared;
        unshared.why(unshared.mark(visit, key))
    }

    /// Most of what is on no route cannot be stored, and need not pay for a fill each time to find that out.
    pub(super) fn known_uncacheable(&self, visit: &Visit, key: &[u8]) -> Option<Next> {
        visit.directives().filter(|asked| !asked.only_if_cached)?;
        let mark = self.core.traffic.unshared.mark(visit, key);
        let is_by_headers =
            |reason: &Reason| !matches!(reason, Reason::Stream | Reason::TooLarge | Reason::Varies);
        let reason = self.core.traffic.unshared.why(mark).filter(is_by_headers)?;
        Some(Next::PassAgain(reason, mark))
    }

    /// Passes such a request. If the response could have been stored after all, the next one will be.
    pub(super) async fn pass_again(&self, visit: &mut Visit, reason: Reason, mark: Mark) -> Reply {
        let reply = self.pass(visit, Body::Empty, reason).await;
        if self.terms(visit, SystemTime::now(), reply.response.status(), reply.response.headers()).is_ok() {
            self.core.traffic.unshared.remove(mark);
        }
        reply
    }
}
