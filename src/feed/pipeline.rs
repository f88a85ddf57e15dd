//! The stages of a running session. They share one task and one backlog, and the first to fail ends them all.
//!
//! ```text
//! WAL ──▶ read ──────────────▶ backlog ──▶ settle (wait until visible) ──▶ sink
//! asks ─┬▶ heartbeat (catalog) ─▶ ▲ ▲
//!       └────────▶ sample (WAL's end) ┘
//! ```
//!
//! A guard's ask goes from `sample` through `heartbeat` if a followed table may have changed. `read` is in `reader.rs`, and
//! `heartbeat` in `schema_changes.rs`. One more stage, in `health.rs`, watches for a failover.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::PgConnection;
use tokio::sync::{Notify, mpsc};

use super::backlog::{Backlog, Barrier};
use super::late_deletes::LateDeletes;
use super::schema_changes::SchemaChecks;
use super::second_deletes::SecondDeletes;
use super::slot::Stream;
use super::visibility::wait_until_visible;
use super::{Ask, Feed, Scope, Sink};
use crate::clock::{Moment, Pace};
use crate::postgres::{GlanceQuery, Lsn, Problem, Replicas, Standby, Tripwire, bounded};

/// Between snapshots and samples of the WAL's end, taken together. With messages and heartbeats, it keeps a session
/// under 1,000 statements a second, whatever the rate of requests and writes.
pub const STATEMENT_INTERVAL: Duration = Duration::from_micros(1_200);
/// Each message uses up a transaction id.
const MESSAGE_INTERVAL: Duration = Duration::from_millis(20);
const BURST: u32 = 20;

/// How long a barrier that somebody waits for is given to pass by itself.
const NUDGE_AFTER: Duration = Duration::from_millis(1);
/// How long standbys may take over a commit before the report says so.
const SLOW_REPLAY: Duration = Duration::from_secs(2);

pub struct Pipeline<'a, S> {
    pub feed: &'a Feed,
    pub sink: &'a S,
    pub history: u64,
    pub slot: String,
    pub durable: bool,
    pub backlog: Mutex<Backlog>,
    pub news: Notify,
    /// How far the slot may be confirmed.
    pub confirmed: AtomicU64,
    pub pace: Pace,
    pub checks: SchemaChecks,
}

pub type Ended = Result<!, Problem>;

impl<'a, S: Sink> Pipeline<'a, S> {
    pub fn new(
        feed: &'a Feed,
        sink: &'a S,
        stream: &Stream,
        history: u64,
        glance_query: Arc<GlanceQuery>,
    ) -> Self {
        Self {
            feed,
            sink,
            history,
            slot: stream.slot.clone(),
            durable: stream.durable,
            backlog: Mutex::new(Backlog::new(stream.start)),
            news: Notify::new(),
            confirmed: AtomicU64::new(0),
            pace: Pace::new(STATEMENT_INTERVAL, BURST),
            checks: SchemaChecks::new(glance_query),
        }
    }

    /// Hands the backlog on once its commits are visible, and again for the second delete and for late ones.
    pub async fn settle(&self, sql: &mut PgConnection) -> Ended {
        let settings = self.feed.settings();
        let mut again = SecondDeletes::new(settings.second_delete, self.backlog.lock().position);
        let mut late = LateDeletes::new(settings.second_delete, self.backlog.lock().position);
        // A list of replicas says which standbys the origin reads, so no others are looked for.
        if settings.replicas.is_some() {
            late.next_look = Moment::NEVER;
        }
        self.look_at_standbys(sql, &mut late).await?;
        loop {
            while !self.backlog.lock().has_news() && Moment::now() < again.next_due() && !late.has_due() {
                tokio::select! {
                    () = self.news.notified() => {}
                    () = again.next_due().reached() => {}
                    () = late.next_look.reached() => self.look_at_standbys(sql, &mut late).await?,
                }
            }
            if !self.backlog.lock().changes.xids.is_empty() {
                self.pace.step().await;
            }
            let mut draft = self.backlog.lock().take();
            wait_until_visible(sql, draft.xids, &self.pace).await?;
            if let Some(replicas) = settings.replicas.as_ref().filter(|_| draft.replay_to > 0) {
                self.wait_for(replicas, draft.replay_to).await?;
            }
            late.note(&draft.batch, draft.replay_to, &self.feed.plan(), Moment::now());
            again.pass(&mut draft.batch, Moment::now());
            draft.batch.tags.extend(draft.purge.into_iter().chain(late.take_due()));
            self.sink.emit(draft.batch);
            self.feed.report(|state| (state.second_deletes, state.oldest_second_delete) = again.depth());
            self.look_at_standbys(sql, &mut late).await?;
        }
    }

    /// Does nothing until a look is due.
    async fn look_at_standbys(&self, sql: &mut PgConnection, late: &mut LateDeletes) -> Result<(), Problem> {
        if Moment::now() < late.next_look {
            return Ok(());
        }
        self.pace.step().await;
        let (before, standbys) =
            (late.problem(), Standby::list(sql, &self.feed.settings().ignore_standbys).await?);
        late.see(standbys, &self.feed.plan(), Moment::now());
        if let Some(problem) = late.problem().filter(|problem| Some(problem) != before.as_ref()) {
            tracing::warn!("{problem}");
        }
        let behind = |problem: Option<Problem>| problem.filter(|it| matches!(it, Problem::StandbyBehind(_)));
        if behind(late.problem()) != behind(before) {
            self.feed.report(|state| state.trouble = behind(late.problem()).map(|it| it.to_string()));
        }
        if late.take_prompt(Moment::now()) {
            Standby::prompt_all(sql).await?;
        }
        Ok(())
    }

    /// A standby that is paused or far behind holds up every barrier, which the report must explain.
    async fn wait_for(&self, replicas: &Replicas, position: Lsn) -> Result<(), Problem> {
        let mut replay = std::pin::pin!(replicas.replay(self.history, position));
        if let Ok(result) = tokio::time::timeout(SLOW_REPLAY, &mut replay).await {
            return result;
        }
        self.feed.report(|state| state.trouble = Some(Problem::ReplicaBehind.to_string()));
        replay.await.inspect(|()| self.feed.report(|state| state.trouble = None))
    }

    /// Turns asks into barriers, and writes a message when the stream does not reach one by itself.
    pub async fn sample(&self, sql: &mut PgConnection, mut queue: mpsc::Receiver<Ask>) -> Ended {
        let (messages, mut tripwire) = (Pace::new(MESSAGE_INTERVAL, 1), Tripwire::default());
        loop {
            let nudge_at = self.backlog.lock().next_nudge().max(messages.next());
            tokio::select! {
                biased;
                () = nudge_at.reached() => {
                    if self.backlog.lock().next_nudge() <= Moment::now() {
                        messages.step().await;
                        let nudge = sqlx::query("select pg_logical_emit_message(true, 'seawall', '')");
                        bounded(nudge.execute(&mut *sql)).await?;
                        self.backlog.lock().barriers.iter_mut().for_each(|barrier| barrier.nudge_at = None);
                    }
                }
                Some(first) = queue.recv() => {
                    self.pace.step().await;
                    let asks: Vec<_> = std::iter::once(first).chain(std::iter::from_fn(|| queue.try_recv().ok())).collect();
                    self.sample_once(sql, &mut tripwire, asks).await?;
                }
                // A barrier that the survey adds may want a message.
                () = self.checks.barrier_added.notified() => {}
            }
        }
    }

    async fn sample_once(
        &self,
        sql: &mut PgConnection,
        tripwire: &mut Tripwire,
        mut asks: Vec<Ask>,
    ) -> Result<(), Problem> {
        let glance = tripwire.glance(sql, &self.checks.glance_query()).await?;
        let (target, sampled) = (glance.insert_position as Lsn, Moment::now());
        let barrier = |asks: Vec<Ask>| {
            // Heartbeats give the WAL writer time to flush, so that an idle database is not written to.
            let patient = asks.iter().all(|ask| ask.scope == Scope::Heartbeat);
            let nudge_at = Some(sampled + if patient { self.feed.heartbeat_interval() } else { NUDGE_AFTER });
            Barrier { asks, target, sampled, nudge_at }
        };
        self.checks.hold_back(&mut asks, glance.marks, barrier);
        if !asks.is_empty() {
            self.backlog.lock().add(barrier(asks));
            self.news.notify_one();
        }
        Ok(())
    }
}
