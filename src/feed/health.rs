//! Reasons to end a session whose connections all still work.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sqlx::PgConnection;

use super::Sink;
use super::confirmation::Confirmation;
use super::pipeline::{Ended, Pipeline};
use super::slot::SlotState;
use crate::postgres::{FAILOVER_CHECK, Problem, Server};

/// A barrier older than this means that starting afresh is quicker than catching up.
const MAX_LAG: Duration = Duration::from_secs(60);
/// A stream that sends nothing for this long, although it has been given something to send, is dead.
const MAX_SILENCE: Duration = Duration::from_secs(15);

impl<S: Sink> Pipeline<'_, S> {
    /// An old primary that is left running keeps its connections, and passes every heartbeat on them. Only a new
    /// connection shows where the address leads now.
    ///
    /// Failing to connect says nothing, since the server may just be full. It can also take seconds, which is why
    /// this is no part of a heartbeat.
    pub async fn watch_for_failover(&self, database: u64) -> Ended {
        let settings = self.feed.settings();
        loop {
            tokio::time::sleep(FAILOVER_CHECK).await;
            if Server::at(&settings.database).await.is_ok_and(|server| server.identity() != database) {
                return Err(Problem::Stream("postgres.url now leads to another server".into()));
            }
            // An old primary has no commits, so nothing else would ask the standbys.
            if let Some(replicas) = &settings.replicas
                && let Err(promoted @ Problem::Promoted(_)) = replicas.slowest(self.history).await
            {
                return Err(promoted);
            }
        }
    }

    /// It also says how far the slot may be confirmed.
    pub async fn check_health(
        &self,
        sql: &mut PgConnection,
        confirmation: &mut Confirmation,
    ) -> Result<(), Problem> {
        let (settings, acknowledged) = (self.feed.settings(), self.sink.acknowledged());
        let server = Server::inspect(sql).await?;
        server.streamable()?;
        if server.history() != self.history {
            return Err(Problem::Stream("the server's history has changed".into()));
        }
        if self.durable && !server.wal_is_capped {
            return Err(Problem::Stream(
                "max_slot_wal_keep_size is no longer set, so the slot must be a temporary one".into(),
            ));
        }
        if let Some(position) = confirmation.advance(sql, &server, acknowledged).await? {
            self.confirmed.fetch_max(position, Relaxed);
        }
        let retained = SlotState::read(sql, &self.slot).await?.map_or(0, |slot| slot.retained());
        self.feed.report(|state| state.retained_wal = Some(retained));
        let backlog = self.backlog.lock();
        let lag = backlog.barriers.front().map_or(Duration::ZERO, |barrier| barrier.sampled.elapsed());
        if retained > settings.max_retained_wal {
            Err(Problem::Behind(format!("it holds {} of WAL", bytesize::ByteSize(retained))))
        } else if lag > MAX_LAG || lag.min(backlog.last_event.elapsed()) > MAX_SILENCE && backlog.is_waiting()
        {
            Err(Problem::Behind(format!("by {} s", lag.as_secs())))
        } else {
            Ok(())
        }
    }
}
