//! The standbys that the origin reads from. A commit is visible to the origin only once all have replayed it.

use std::time::Duration;

use sqlx::PgPool;
use tokio::sync::Mutex;

use super::{Database, Lsn, Problem, bounded};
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
    pub fn new(primary: &Database, standbys: &[Database]) -> Self {
        Self {
            primary: primary.on_demand(),
            standbys: standbys.iter().map(Database::on_demand).collect(),
            replayed: AtomicMoment::default(),
            resting_until: AtomicMoment::default(),
            sampling: Mutex::new(Pace::new(POLL, 0)),
        }
    }

    /// Waits until every standby has replayed the WAL up to `position`.
    pub async fn replay(&self, position: Lsn) -> Result<(), Problem> {
        while self.slowest().await? < position {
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
        let mut target = super::insert_position(&self.primary).await?;
        if let Ok(result) = tokio::time::timeout(ASYNCHRONOUS_FLUSH, self.replay(target)).await {
            result?;
        } else {
            // WAL that is still unflushed holds no commit, and may never be sent.
            target = target.min(super::flush_position(&self.primary).await?);
            self.replay(target).await?;
        }
        self.replayed.advance(began);
        Ok(())
    }

    async fn slowest(&self) -> Result<Lsn, Problem> {
        let mut slowest = Lsn::MAX;
        for (index, standby) in self.standbys.iter().enumerate() {
            // A promoted standby is the primary now, and has everything.
            let query = sqlx::query_scalar::<_, i64>(
                "select (pg_last_wal_replay_lsn() - '0/0')::int8 where pg_is_in_recovery()",
            );
            let replayed = bounded(query.fetch_optional(standby)).await;
            let replayed = replayed.map_err(|cause| Problem::Replica(index, Box::new(cause)))?;
            slowest = slowest.min(replayed.map_or(Lsn::MAX, |position| position as Lsn));
        }
        Ok(slowest)
    }
}
