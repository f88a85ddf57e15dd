//! The stage that reads the stream.

use std::time::Duration;

use pgwire_replication::{ReplicationClient, ReplicationEvent};

use super::Sink;
use super::pipeline::{Ended, Pipeline};
use super::slot::Stream;
use crate::clock::Moment;
use crate::postgres::Problem;

/// How long rows are left to gather during a large transaction.
const BULK_PAUSE: Duration = Duration::from_micros(150);

impl<S: Sink> Pipeline<'_, S> {
    async fn next_event(&self, client: &mut ReplicationClient) -> Result<ReplicationEvent, Problem> {
        loop {
            let is_bulk = self.backlog.lock().decoder.is_in_bulk();
            let idle = async {
                // Postgres sends each row by itself, and waking this thread for each would halve its speed. Only a
                // thread that is not watching the socket is not woken, and this one is the feed's own.
                if is_bulk {
                    // The connection's task may have more already.
                    tokio::task::yield_now().await;
                    std::thread::sleep(BULK_PAUSE);
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            };
            tokio::select! {
                biased;
                event = client.recv() => {
                    let event = event.map_err(|error| Problem::from(error).in_stream())?;
                    return event.ok_or_else(|| Problem::Stream("Postgres closed it".into()));
                }
                // An idle stream must still hear of second deletes that have since been done.
                () = idle => client.update_applied_lsn(self.sink.acknowledged().into()),
            }
        }
    }

    /// Decodes the stream into the backlog.
    pub async fn read(&self, stream: &mut Stream) -> Ended {
        loop {
            let event = self.next_event(&mut stream.replication.0).await?;
            let backlog = &mut *self.backlog.lock();
            let is_commit = matches!(event, ReplicationEvent::Commit { .. });
            match event {
                ReplicationEvent::Begin { xid, final_lsn, .. } => {
                    backlog.decoder.begin(xid);
                    // Replay positions are record ends, so one past the commit record's start means all of it.
                    backlog.replay_to = backlog.replay_to.max(final_lsn.as_u64() + 1);
                }
                ReplicationEvent::XLogData { data, .. } => {
                    backlog.decoder.decode(data, &mut backlog.changes)?;
                    // A transaction is handed on at its commit, unless it is so big that it is better sent in parts.
                    if !backlog.decoder.is_at_checkpoint() {
                        continue;
                    }
                }
                ReplicationEvent::Commit { end_lsn: reached, .. }
                | ReplicationEvent::KeepAlive { wal_end: reached, .. } => {
                    if is_commit {
                        backlog.decoder.commit();
                    }
                    backlog.position = backlog.position.max(reached.as_u64());
                    stream.replication.0.update_applied_lsn(self.sink.acknowledged().into());
                }
                ReplicationEvent::Message { .. } | ReplicationEvent::StoppedAt { .. } => {}
            }
            backlog.last_event = Moment::now();
            if backlog.has_news() {
                self.news.notify_one();
            }
        }
    }
}
