//! The stage that reads the stream, and tells Postgres how far it may let the WAL go.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;

use super::Sink;
use super::pipeline::{Ended, Pipeline};
use super::slot::Stream;
use crate::clock::Moment;
use crate::postgres::{Event, Problem, Replication};

/// How long rows are left to gather during a large transaction.
const BULK_PAUSE: Duration = Duration::from_micros(150);
const STATUS_INTERVAL: Duration = Duration::from_millis(250);

/// Keeps Postgres from ending a stream that is not being read yet. It confirms nothing.
pub async fn hold(replication: &mut Replication) -> Ended {
    loop {
        tokio::time::sleep(STATUS_INTERVAL).await;
        replication.confirm(0).await?;
    }
}

impl<S: Sink> Pipeline<'_, S> {
    /// Decodes the stream into the backlog.
    pub async fn read(&self, stream: &mut Stream) -> Ended {
        let replication = &mut stream.replication;
        let mut status_due = Moment::now();
        loop {
            while let Some(event) = replication.buffered()? {
                if let Event::KeepAlive { wants_status: true, .. } = event {
                    status_due = Moment::LONG_AGO;
                }
                self.take_in(event)?;
            }
            if status_due <= Moment::now() {
                replication.confirm(self.confirmed.load(Relaxed)).await?;
                status_due = Moment::now() + STATUS_INTERVAL;
            }
            // The other stages share this task, and must have their turn even if the socket is never empty.
            tokio::task::yield_now().await;
            self.wait_for_more(replication, status_due).await?;
        }
    }

    async fn wait_for_more(&self, replication: &mut Replication, until: Moment) -> Result<(), Problem> {
        if let Some(filled) = replication.fill().now_or_never() {
            return filled;
        }
        // Postgres sends each row by itself, and waking this thread for each would halve its speed. Only a thread that
        // is not watching the socket is not woken, and this one is the feed's own.
        if self.backlog.lock().decoder.is_in_bulk() {
            std::thread::sleep(BULK_PAUSE);
        }
        tokio::select! {
            biased;
            filled = replication.fill() => filled,
            () = until.reached() => Ok(()),
        }
    }

    fn take_in(&self, event: Event) -> Result<(), Problem> {
        let backlog = &mut *self.backlog.lock();
        let before = backlog.position;
        match event {
            Event::Begin { xid, commit } => {
                backlog.decoder.begin(xid);
                // Replay positions are record ends, so one past the commit record's start means all of it.
                backlog.replay_to = backlog.replay_to.max(commit + 1);
            }
            Event::Data(data) => {
                backlog.decoder.decode(data, &mut backlog.changes)?;
                // A transaction is handed on at its commit, unless it is so big that it is better sent in parts.
                if !backlog.decoder.is_at_checkpoint() {
                    return Ok(());
                }
            }
            Event::Commit { end } => {
                backlog.decoder.commit();
                backlog.position = backlog.position.max(end);
            }
            Event::KeepAlive { sent, .. } => backlog.position = backlog.position.max(sent),
            Event::Message => {}
        }
        if backlog.position > before {
            self.checks.wal_moved.notify_one();
        }
        backlog.last_event = Moment::now();
        if backlog.has_news() {
            self.news.notify_one();
        }
        Ok(())
    }
}
