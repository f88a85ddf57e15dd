//! Entries by key, bounded in bytes.
//!
//! Nothing here expires or invalidates: an entry judges itself when it is looked at. There are two parts, each of
//! which drops what was used longest ago. A new entry joins the first. When it is dropped there, it moves on to the
//! second if it has had hits, or if there is room. So a flood of distinct URLs leaves hot entries be.
//!
//! moka's own admission policy would do that too, but under a weigher it keeps too few counts, and on real traces of
//! shops it hit less often than plain LRU.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::fast::RandomState;
use moka::notification::RemovalCause;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;

use super::{Entry, Key, Tag, shortcut};

const PROBATION_PERCENT: u64 = 40;
const HITS_TO_STAY: u8 = 2;
/// Hits may take the shortcut until one part in this many of the cache has moved ahead of their entry.
const SLACK: u64 = 16;

type Part = Cache<Key, Arc<Entry>, RandomState>;

pub struct Memory {
    probation: Part,
    proven: Part,
    hasher: RandomState,
    slack: u64,
    /// The weight of all that has been moved to the front of either part.
    turnover: AtomicU64,
}

fn weight(key: &[u8], entry: &Entry) -> u32 {
    u32::try_from(key.len() + entry.weight()).unwrap_or(u32::MAX)
}

fn count_hit(entry: &Arc<Entry>) {
    let _ = entry.hits.try_update(Relaxed, Relaxed, |hits| (hits < HITS_TO_STAY).then_some(hits + 1));
}

impl Memory {
    pub fn new(bytes: u64) -> Self {
        let part = |bytes| {
            let weigher = |key: &Key, entry: &Arc<Entry>| weight(key, entry);
            Cache::builder().max_capacity(bytes).weigher(weigher).eviction_policy(EvictionPolicy::lru())
        };
        let room = bytes - bytes / 100 * PROBATION_PERCENT;
        let proven: Part = part(room).build_with_hasher(RandomState::default());
        let next = proven.clone();
        let probation = part(bytes - room).eviction_listener(move |key, entry, cause| {
            let fits = || next.weighted_size() + u64::from(weight(&key, &entry)) <= room;
            if cause == RemovalCause::Size
                && entry.fence.is_intact()
                && (entry.hits.load(Relaxed) >= HITS_TO_STAY || fits())
            {
                next.insert(Key::clone(&key), entry);
                // This brings its size up to date for the next one.
                next.run_pending_tasks();
            }
        });
        Self {
            probation: probation.build_with_hasher(RandomState::default()),
            proven,
            hasher: RandomState::default(),
            slack: bytes / SLACK,
            turnover: AtomicU64::new(0),
        }
    }

    /// Like [`Memory::get`], but for a hot key it may give an entry that has been replaced, if that is still `good`.
    #[inline]
    pub fn get_any(&self, key: &[u8], good: impl FnOnce(&Entry) -> bool) -> Option<Arc<Entry>> {
        let now = self.turnover.load(Relaxed);
        let recent = now.saturating_sub(self.slack)..=now;
        shortcut::get(key, self.hasher.hash_one(key), recent, good, || self.find(key)).inspect(count_hit)
    }

    pub fn get(&self, key: &[u8]) -> Option<Arc<Entry>> {
        self.find(key).inspect(count_hit)
    }

    fn find(&self, key: &[u8]) -> Option<Arc<Entry>> {
        let entry = self.probation.get(key).or_else(|| self.proven.get(key))?;
        self.turnover.fetch_add(weight(key, &entry).into(), Relaxed);
        Some(entry)
    }

    pub fn insert(&self, key: Key, entry: Arc<Entry>) {
        self.turnover.fetch_add(weight(&key, &entry).into(), Relaxed);
        let is_proven = self.proven.contains_key(&key) && !self.probation.contains_key(&key);
        let part = if is_proven { &self.proven } else { &self.probation };
        part.insert(key, entry);
    }

    pub fn remove(&self, key: &[u8]) {
        self.probation.invalidate(key);
        self.proven.invalidate(key);
    }

    /// Walks the whole cache.
    pub fn tagged(&self, tag: Tag) -> impl Iterator<Item = (Key, Arc<Entry>)> {
        let all = self.probation.iter().chain(&self.proven);
        let carrying =
            all.filter(move |(_, entry)| entry.fence.tokens.iter().any(|token| token.tag() == tag));
        carrying.map(|(key, entry)| (Key::clone(&key), entry))
    }

    /// The number of entries and their weight in bytes.
    pub fn usage(&self) -> (u64, u64) {
        [&self.probation, &self.proven].into_iter().fold((0, 0), |(entries, bytes), part| {
            part.run_pending_tasks();
            (entries + part.entry_count(), bytes + part.weighted_size())
        })
    }
}
