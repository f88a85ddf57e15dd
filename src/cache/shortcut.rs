//! Takes the hottest keys past moka, and past the bookkeeping that it shares among cores.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::{Entry, HotTable};

/// A slot's copy of its key outlives the entry, and is not counted against `cache.memory`.
const MAX_KEY: usize = 512;

struct Found {
    key: Box<[u8]>,
    /// Weak, so that the table keeps nothing in memory that moka has let go.
    entry: Weak<Entry>,
    /// The memory tier's turnover when it last saw the key.
    seen: u64,
}

thread_local! {
    static TABLE: RefCell<HotTable<Found, { 1 << 14 }>> = RefCell::default();
}

/// The entry that was found for a hot key, if it is still `good` and that was within `recent` turnovers. Otherwise
/// what `find` finds.
#[inline]
pub fn get(
    key: &[u8],
    hash: u64,
    recent: std::ops::RangeInclusive<u64>,
    good: impl FnOnce(&Entry) -> bool,
    find: impl FnOnce() -> Option<Arc<Entry>>,
) -> Option<Arc<Entry>> {
    TABLE.with_borrow_mut(|table| {
        let Some(slot) = table.claim(hash).filter(|_| key.len() <= MAX_KEY) else { return find() };
        let seen_lately = slot.as_ref().filter(|found| recent.contains(&found.seen) && *found.key == *key);
        if let Some(entry) = seen_lately.and_then(|found| found.entry.upgrade()).filter(|entry| good(entry)) {
            return Some(entry);
        }
        find().inspect(|entry| {
            let key =
                slot.take().map(|found| found.key).filter(|own| **own == *key).unwrap_or_else(|| key.into());
            *slot = Some(Found { key, entry: Arc::downgrade(entry), seen: *recent.end() });
        })
    })
}
