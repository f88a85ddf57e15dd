//! Ready-made headers for the hottest entries. They change once a second, and copying them costs far less than
//! making them.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use http::HeaderMap;

use crate::cache::{Entry, HotTable};

/// Larger headers are not kept, which bounds the table.
const MAX_HEADER_BYTES: usize = 4096;

struct Prepared {
    /// Keeps the entry's address from being used again, and nothing else alive.
    entry: Weak<Entry>,
    age: u64,
    headers: HeaderMap,
}

thread_local! {
    static TABLE: RefCell<HotTable<Prepared, { 1 << 11 }>> = RefCell::default();
}

/// What `complete` makes of the entry's headers. It may depend on nothing but the entry and its age in seconds.
#[inline]
pub fn headers(entry: &Arc<Entry>, age: u64, complete: impl FnOnce(HeaderMap) -> HeaderMap) -> HeaderMap {
    TABLE.with_borrow_mut(|table| {
        let hash = (Arc::as_ptr(entry).addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let slot = table.claim(hash).filter(|_| entry.response.header_bytes() <= MAX_HEADER_BYTES);
        match slot {
            Some(Some(ready)) if ready.entry.as_ptr() == Arc::as_ptr(entry) && ready.age == age => {
                ready.headers.clone()
            }
            Some(slot) => {
                let headers = complete(entry.response.detached_headers());
                slot.insert(Prepared { entry: Arc::downgrade(entry), age, headers }).headers.clone()
            }
            None => complete(entry.response.headers()),
        }
    })
}
