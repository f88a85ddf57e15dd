//! What the origin really answers for missing keys. A guard refuses only once several samples of that agree.
//!
//! Samples are kept for each kind of request: those that differ in nothing but the key. Another `Accept`, `Origin` or
//! `Host` may well get another answer. Kinds that differ only in the values of parameters and unknown headers are a
//! family, which stands in for a kind that has no sample yet. Otherwise a cache buster would make each request a new kind.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use http::StatusCode;
use http::request::Parts;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;

use super::Refusal;
use crate::cache::Tag;
use crate::clock::{AtomicMoment, Moment};

/// Samples in a row, each of another key, that must agree.
const AGREEING: u32 = 8;
/// Requests that are sampled as they come, while the samples have yet to agree.
const EAGER_SAMPLES: u32 = 4 * AGREEING;
const INTERVAL: Duration = Duration::from_secs(1);
/// For requests that do not look like a scan, in which one client asks for each key once. They may follow an old link
/// to a renamed row.
const UNLIKE_A_SCAN_INTERVAL: Duration = Duration::from_millis(100);
/// Hashes of keys and of clients.
const REMEMBERED: usize = 1 << 16;
const MEMORY: u64 = 16 << 20;
/// A kind's bookkeeping, with the request that its last sample holds.
const KIND_OVERHEAD: usize = 8 << 10;

/// One answer of the origin's for a key that no row has.
pub struct Sample {
    pub key: Tag,
    pub request: Parts,
    pub answer: Refusal,
    /// The status is one that a guard may give.
    pub is_refusal: bool,
    /// The origin did not mean it to be shared, so nothing in its body may be one client's.
    pub is_private: bool,
}

/// Hashes of what a request is like.
#[derive(Clone, Copy)]
pub struct Names {
    pub kind: u64,
    /// `None` if it has no values but its key.
    pub family: Option<u64>,
}

#[derive(Default)]
pub struct Kind {
    /// The last sample, and how many in a row have agreed.
    last: Mutex<Option<(Arc<Sample>, u32)>>,
    earned: ArcSwapOption<Refusal>,
    eager_samples: AtomicU32,
    sampled: AtomicMoment,
    sampled_unlike_a_scan: AtomicMoment,
}

pub struct Samples {
    kinds: Cache<u64, Arc<Kind>, foldhash::fast::RandomState>,
    seen: Box<[AtomicU32]>,
}

impl Default for Samples {
    fn default() -> Self {
        let weigher = |_: &u64, kind: &Arc<Kind>| {
            let body = kind.last.lock().as_ref().map_or(0, |(sample, _)| sample.answer.size());
            u32::try_from(KIND_OVERHEAD + body).unwrap_or(u32::MAX)
        };
        let kinds =
            Cache::builder().max_capacity(MEMORY).weigher(weigher).eviction_policy(EvictionPolicy::lru());
        Self {
            kinds: kinds.build_with_hasher(Default::default()),
            seen: (0..REMEMBERED).map(|_| AtomicU32::new(0)).collect(),
        }
    }
}

impl Samples {
    fn kind(&self, name: u64) -> Arc<Kind> {
        self.kinds.get_with(name, Arc::default)
    }

    /// The samples by which a request is judged.
    pub fn judge(&self, names: Names) -> Arc<Kind> {
        let family = || self.kinds.get(&names.family?).filter(|family| family.earned.load().is_some());
        self.kinds.get(&names.kind).or_else(family).unwrap_or_else(|| self.kind(names.kind))
    }

    /// Whether a request for this missing key is to go to the origin as a sample. `client` is a hash of its address.
    pub fn is_due(&self, kind: &Kind, key: Tag, client: u64, now: Moment) -> bool {
        let was_seen = |hash: u64| {
            let mark = (hash >> 32) as u32;
            self.seen[hash as usize % REMEMBERED].swap(mark, Relaxed) == mark
        };
        let (is_old_key, is_old_client) = (was_seen(key.0), was_seen(client));
        let is_due = if kind.earned.load().is_some() {
            (is_old_key || !is_old_client) && kind.sampled_unlike_a_scan.claim(now, UNLIKE_A_SCAN_INTERVAL)
        } else {
            kind.eager_samples.try_update(Relaxed, Relaxed, |n| (n < EAGER_SAMPLES).then_some(n + 1)).is_ok()
        };
        kind.sampled.claim(now, INTERVAL) || is_due
    }

    /// Adds a sample. With `any_body`, the route has a body of its own, and the origin's need not agree.
    ///
    /// Returns this sample and the one before it if only one of them is a refusal, or they are different ones.
    pub fn add(&self, names: Names, sample: Sample, any_body: bool) -> Option<[Arc<Sample>; 2]> {
        let sample = Arc::new(sample);
        let add_to = |name| {
            let kind = self.kind(name);
            let before = kind.add(&sample, any_body);
            // This has it weighed again.
            self.kinds.insert(name, kind);
            before
        };
        let before = add_to(names.kind);
        // Only samples of different kinds can show that their values do not matter.
        if let Some(family) = names.family.filter(|_| before.is_none()) {
            add_to(family);
        }
        // A key that the origin will not even look up says nothing of rows that the table does not show.
        let is_malformed = |sample: &Sample| {
            matches!(sample.answer.status, StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY)
        };
        let disagrees = |before: &Arc<Sample>| {
            before.answer.status != sample.answer.status
                && (before.is_refusal || sample.is_refusal)
                && !(is_malformed(before) || is_malformed(&sample))
        };
        before.filter(disagrees).map(|before| [before, sample])
    }
}

impl Kind {
    /// What to answer, while the samples agree.
    pub fn refusal(&self) -> Option<Arc<Refusal>> {
        self.earned.load_full()
    }

    /// Whether the origin refuses such requests, but has long done so with bodies that differ.
    pub fn bodies_differ(&self) -> bool {
        self.eager_samples.load(Relaxed) == EAGER_SAMPLES
            && self.last.lock().as_ref().is_some_and(|(last, agreeing)| last.is_refusal && *agreeing == 0)
    }

    fn add(&self, sample: &Arc<Sample>, any_body: bool) -> Option<Arc<Sample>> {
        let last = &mut *self.last.lock();
        let (before, agreeing) = last.take().unzip();
        let agreeing = match (&before, agreeing) {
            (Some(before), Some(agreeing)) if before.answer.status == sample.answer.status => {
                let exactly = before.is_private || sample.is_private;
                let agrees = any_body || before.answer.has_body_like(&sample.answer, exactly);
                if agrees { agreeing.saturating_add(u32::from(before.key != sample.key)) } else { 0 }
            }
            _ => 1,
        };
        *last = Some((sample.clone(), agreeing));
        let earned = before.as_ref().filter(|_| sample.is_refusal && agreeing >= AGREEING).map(|before| {
            // A header that differs is about one request: its id, its time or its key.
            let is_steady = |name| sample.answer.headers.get_all(name) == before.answer.headers.get_all(name);
            let steady = sample.answer.headers.iter().filter(|(name, _)| is_steady(*name));
            let mut refusal = sample.answer.clone();
            refusal.headers = steady.map(|(name, value)| (name.clone(), value.clone())).collect();
            Arc::new(refusal)
        });
        if earned.is_some() || !sample.is_refusal {
            self.eager_samples.store(if sample.is_refusal { 0 } else { EAGER_SAMPLES }, Relaxed);
        } else if before.as_ref().is_some_and(|before| !before.is_refusal) {
            self.eager_samples.store(0, Relaxed);
        }
        self.earned.store(earned);
        before
    }
}
