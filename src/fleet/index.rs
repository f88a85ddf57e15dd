//! The index of what seawall has stored in Redis, by which it keeps within its budget.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{RedisResult, Script};
use tokio::sync::SemaphorePermit;

use super::Store;
use super::link::Connection;
use super::lock::{UNCLAIMED_TOKEN, millis};
use crate::cache::Tag;

/// The unit of the index, and what Redis spends on a key and its place there.
const BLOCK: u64 = 128;
const KEY_OVERHEAD: u64 = 256;
/// Together they stand for a sixteenth of the budget.
pub const WRITE_PERMITS: u32 = 1 << 16;

static ACCOUNT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/account.lua")));

/// What a fill has left in Redis.
#[derive(Default)]
pub struct Addition<'a> {
    /// Its key, length and lifetime.
    pub entry: Option<(&'a str, usize, Duration)>,
    pub tags: Vec<Tag>,
}

/// The allocator rounds sizes up by as much as a quarter.
fn cost(length: usize) -> u64 {
    length as u64 * 5 / 4 + KEY_OVERHEAD
}

impl Store {
    /// Room is made only after an entry is written, so a burst of fills must take turns. Keep the permit until the
    /// entry is accounted for. `None` if the budget could never hold it.
    pub(super) async fn permit_to_write(&self, length: usize) -> Option<SemaphorePermit<'_>> {
        let budget = match self.budget() {
            Some(budget) => budget,
            None => (*self.budget.subscribe().wait_for(Option::is_some).await.ok()?)?,
        };
        let permits = u64::from(WRITE_PERMITS);
        let wanted = (cost(length) <= budget.entries)
            .then(|| (cost(length) * 16 * permits).div_ceil(budget.entries))?;
        self.writes.acquire_many(wanted.min(permits) as u32).await.ok()
    }

    /// Counts an addition, and evicts some of what has expired or is over the budget. Returns how many keys that was.
    pub(super) async fn account(&self, addition: Addition<'_>) -> Option<usize> {
        let (keys, budget) = (&self.keys, self.budget()?.entries);
        let (name, length, ttl) = addition.entry.unwrap_or_default();
        let mut call = ACCOUNT.key(keys.control("index"));
        call.key(keys.control("used"))
            .key(addition.tags.iter().map(|tag| keys.token(*tag)).collect::<Vec<_>>());
        call.arg(name).arg(cost(length).div_ceil(BLOCK)).arg(millis(ttl)).arg(budget / BLOCK);
        call.arg(millis(UNCLAIMED_TOKEN));
        let account = async |mut redis: Connection| {
            let (count, doomed): (usize, Vec<String>) = call.invoke_async(&mut redis).await?;
            if !doomed.is_empty() {
                redis::cmd("UNLINK").arg(doomed).exec_async(&mut redis).await?;
            }
            Ok(count)
        };
        self.gate.eventually(account).await
    }

    /// The bytes that the index counts.
    pub(super) async fn held(&self, mut redis: Connection) -> RedisResult<u64> {
        let blocks: Option<u64> =
            redis::cmd("GET").arg(self.keys.control("used")).query_async(&mut redis).await?;
        Ok(blocks.unwrap_or(0).saturating_mul(BLOCK))
    }
}
