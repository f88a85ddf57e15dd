//! Waits until commits can be seen by whoever fills the cache.
//!
//! Postgres streams a commit before other sessions see it, for as long as a synchronous standby stalls:
//!
//! ```text
//! writer   commit record flushed ............................ visible
//! feed                  invalidates
//! fill                              notes tags, reads the OLD row, stores it for good
//! ```

use std::time::Duration;

use sqlx::PgConnection;

use crate::clock::{Backoff, Pace};
use crate::postgres::{Problem, bounded};

/// A commit usually shows within a round trip or two, while the shortest sleep takes a millisecond or two.
const QUICK_RETRIES: u64 = 3;
const STALLED: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(20));

/// Which transactions had ended at some instant.
#[derive(Debug)]
pub struct Snapshot {
    xmax: u64,
    running: Vec<u64>,
}

impl Snapshot {
    async fn take(sql: &mut PgConnection) -> Result<Self, Problem> {
        let query = sqlx::query_as::<_, (i64, Vec<i64>)>(
            "select pg_snapshot_xmax(s)::text::int8, array(select pg_snapshot_xip(s)::text::int8)
             from pg_current_snapshot() s",
        );
        let (xmax, running) = bounded(query.fetch_one(sql)).await?;
        Ok(Self { xmax: xmax as u64, running: running.into_iter().map(|xid| xid as u64).collect() })
    }

    /// The stream's ids have 32 bits and wrap, so the one meant is the nearest to `xmax`.
    fn sees(&self, xid: u32) -> bool {
        let offset = xid.wrapping_sub(self.xmax as u32) as i32;
        offset < 0 && !self.running.contains(&self.xmax.wrapping_add_signed(offset.into()))
    }
}

/// The caller has taken a step of `pace` for the first look.
pub async fn wait_until_visible(
    sql: &mut PgConnection,
    mut xids: Vec<u32>,
    pace: &Pace,
) -> Result<(), Problem> {
    let (mut looks, mut backoff) = (0, STALLED);
    while !xids.is_empty() {
        if looks > QUICK_RETRIES {
            backoff.pause().await;
        }
        if looks > 0 {
            pace.step().await;
        }
        let snapshot = Snapshot::take(sql).await?;
        xids.retain(|&xid| !snapshot.sees(xid));
        looks += 1;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_widened_across_a_wraparound() {
        let wrap = 1u64 << 32;
        let snapshot = Snapshot { xmax: wrap + 10, running: vec![wrap - 2, wrap + 5] };
        let seen = [u32::MAX - 2, u32::MAX - 1, 4, 5, 9, 10, 11].map(|xid| snapshot.sees(xid));
        assert_eq!(seen, [true, false, true, false, true, false, false]);
    }
}
