//! Cancels the statements that hold a lock which another session is waiting for.
//!
//! A migration that waits for a slow statement has the application's own statements queue behind it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::{Connection, PgConnection};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::APPLICATION_NAME;
use crate::clock::{Backoff, Moment};
use crate::feed::Feed;
use crate::postgres::{Problem, bounded};

/// How long a statement runs before it is watched, and the time between looks.
const INTERVAL: Duration = Duration::from_millis(20);
/// How long the connection is kept after the last slow statement.
const LINGER: Duration = Duration::from_secs(60);

/// `pg_blocking_pids` is costly, so it is asked only about those who wait for something that a statement has locked.
const CANCEL: &str = "
    with ours as materialized (
        select pid from pg_stat_activity
        where application_name = $1 and usename = session_user and datname = current_database()
    ),
    locks as materialized (
        select pid, granted, pid in (table ours) as is_ours,
            (locktype, database, relation, virtualxid, classid, objid)::text as object
        from pg_locks
    ),
    waiting as materialized (
        select pid from locks
        where not granted and not is_ours and object in (select object from locks where granted and is_ours)
    )
    select pg_cancel_backend(pid) from ours where pid in (select unnest(pg_blocking_pids(pid)) from waiting)";

#[derive(Default)]
pub struct Watchdog {
    /// When each connection that is in use was taken, oldest first.
    in_use: Mutex<Vec<Moment>>,
    taken: Notify,
}

/// A connection is watched until this is dropped.
pub struct Watched(Arc<Watchdog>, Moment);

impl Drop for Watched {
    fn drop(&mut self) {
        let in_use = &mut *self.0.in_use.lock();
        if let Some(place) = in_use.iter().position(|taken| *taken == self.1) {
            in_use.remove(place);
        }
    }
}

impl Watchdog {
    pub fn watch(self: &Arc<Self>) -> Watched {
        let now = Moment::now();
        self.in_use.lock().push(now);
        self.taken.notify_one();
        Watched(self.clone(), now)
    }

    pub async fn run(self: Arc<Self>, feed: Arc<Feed>) {
        let mut backoff = Backoff::new(INTERVAL, Duration::from_secs(1));
        loop {
            self.slow_statement().await;
            let began = Moment::now();
            if let Err(problem) = self.patrol(&feed).await {
                if backoff.is_fresh() {
                    tracing::warn!("cannot look for sessions that wait for a SQL route: {problem}");
                }
                backoff.pause_after(began).await;
            }
        }
    }

    /// Ends when statements have been quick for a while, or have moved to another server.
    async fn patrol(&self, feed: &Feed) -> Result<(), Problem> {
        let history = feed.plan().history;
        let mut sql = feed.settings().database.connect().await?;
        // Only the role that logged in may cancel its sessions, whichever role they have become.
        bounded(sqlx::raw_sql("set role none").execute(&mut sql)).await?;
        while timeout(LINGER, self.slow_statement()).await.is_ok() && feed.plan().history == history {
            cancel_blockers(&mut sql).await?;
            sleep(INTERVAL).await;
        }
        bounded(sql.close()).await
    }

    async fn slow_statement(&self) {
        loop {
            let oldest = self.in_use.lock().first().copied();
            match oldest {
                Some(taken) if taken.elapsed() >= INTERVAL => return,
                Some(taken) => (taken + INTERVAL).reached().await,
                None => self.taken.notified().await,
            }
        }
    }
}

async fn cancel_blockers(sql: &mut PgConnection) -> Result<(), Problem> {
    bounded(sqlx::query(CANCEL).bind(APPLICATION_NAME).execute(sql)).await.map(drop)
}
