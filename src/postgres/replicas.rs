//! The standbys that the origin reads from. A commit is visible to the origin only once all have replayed it.

use std::time::Duration;

use sqlx::{AssertSqlSafe, PgPool};
use tokio::sync::Mutex;

use super::server::{HISTORY, hash_history};
use super::{Database, FAILOVER_CHECK, Lsn, Problem, bounded};
use crate::clock::{AtomicMoment, Moment, Pace};

const POLL: Duration = Duration::from_millis(4);
/// Postgres flushes an asynchronous commit within three times `wal_writer_delay`, 200 ms by default.
const ASYNCHRONOUS_FLUSH: Duration = Duration::from_millis(600);
/// How long fills stop waiting for standbys after one could not be asked.
const REST: Duration = Duration::from_secs(5);

pub struct Replicas {
    primary: PgPool,
    standbys: Vec<PgPool>,
    /// All standbys have replayed what was committed before this.
    replayed: AtomicMoment,
    resting_until: AtomicMoment,
    sampling: Mutex<Pace>,
}

impl Replicas {
    pub fn new(primary: &Database, standbys: &[Database]) -> Result<Self, Problem> {
        Ok(Self {
            // A connection that was kept could stay on an old primary, whose WAL any standby has long passed.
            primary: primary.on_demand(Some(FAILOVER_CHECK))?,
            standbys: standbys.iter().map(|standby| standby.on_demand(None)).collect::<Result<_, _>>()?,
            replayed: AtomicMoment::default(),
            resting_until: AtomicMoment::default(),
            sampling: Mutex::new(Pace::new(POLL, 0)),
        })
    }

    /// Waits until every standby has replayed the WAL up to `position`.
    pub async fn replay(&self, history: u64, position: Lsn) -> Result<(), Problem> {
        while self.slowest(history).await? < position {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// Waits, without the feed's help, until the standbys hold all that was committed before `needed`, and
    /// returns the moment that they are known to reflect. All who wait share one sample.
    pub async fn catch_up(&self, needed: Moment) -> Option<Moment> {
        loop {
            let replayed = self.replayed.get();
            if replayed >= needed {
                return Some(replayed);
            }
            let pace = self.sampling.lock().await;
            if Moment::now() < self.resting_until.get() {
                return None;
            }
            if self.replayed.get() < needed {
                pace.step().await;
                if let Err(problem) = self.sample().await {
                    tracing::warn!("cannot tell how far the replicas have replayed: {problem}");
                    self.resting_until.set(Moment::now() + REST);
                }
            }
        }
    }

    async fn sample(&self) -> Result<(), Problem> {
        let began = Moment::now();
        let (mut target, history) =
            position_and_history(&self.primary, "pg_current_wal_insert_lsn()").await?;
        let history = history.ok_or(Problem::Standby)?;
        if let Ok(result) = tokio::time::timeout(ASYNCHRONOUS_FLUSH, self.replay(history, target)).await {
            result?;
        } else {
            // WAL that is still unflushed holds no commit, and may never be sent.
            target = target.min(super::flush_position(&self.primary).await?);
            self.replay(history, target).await?;
        }
        self.replayed.advance(began);
        Ok(())
    }

    /// How far all standbys have replayed the WAL of the primary that has this history.
    pub async fn slowest(&self, history: u64) -> Result<Lsn, Problem> {
        let mut slowest = Lsn::MAX;
        for (index, standby) in self.standbys.iter().enumerate() {
            let found = position_and_history(standby, "pg_last_wal_replay_lsn()").await;
            match found.map_err(|cause| Problem::Replica(index, Box::new(cause)))? {
                (replayed, None) => slowest = slowest.min(replayed),
                // It has become that primary, and so has everything.
                (_, Some(own)) if own == history => {}
                (_, Some(_)) => return Err(Problem::Promoted(index)),
            }
        }
        Ok(slowest)
    }
}

/// A standby has no history.
async fn position_and_history(server: &PgPool, position: &str) -> Result<(Lsn, Option<u64>), Problem> {
    let query = AssertSqlSafe(format!("select coalesce({position} - '0/0', 0)::int8, {HISTORY}"));
    let (position, history): (i64, Option<String>) = bounded(sqlx::query_as(query).fetch_one(server)).await?;
    Ok((position as Lsn, history.map(|history| hash_history(Some(&history)))))
}
