//! The stages of a running session. They share one task and one backlog, and the first to fail ends them all.
//!
//! ```text
//! WAL ──▶ read ──────────────▶ backlog ──▶ settle (wait until visible) ──▶ sink
//! asks ─┬▶ heartbeat (catalog) ─▶ ▲ ▲
//!       └────────▶ sample (WAL's end) ┘
//! ```
//!
//! A guard's ask goes from `sample` through `heartbeat` if anything has been committed since the guarded tables were last
//! looked up. `read` is in `reader.rs`. One more stage, in `health.rs`, watches for a failover.

use std::time::Duration;

use parking_lot::Mutex;
use sqlx::PgConnection;
use tokio::sync::{Notify, mpsc};

use super::backlog::{Backlog, Barrier};
use super::late_deletes::LateDeletes;
use super::second_deletes::SecondDeletes;
use super::slot::Stream;
use super::survey::Survey;
use super::visibility::wait_until_visible;
use super::{Ask, Feed, Scope, Sink};
use crate::clock::{Moment, Pace};
use crate::postgres::{self, Lsn, Problem, Replicas, Standby, bounded};

/// Between snapshots and samples of the WAL's end, taken together. With messages and heartbeats, it keeps a session
/// under 1,000 statements a second, whatever the rate of requests and writes.
const STATEMENT_INTERVAL: Duration = Duration::from_micros(1_200);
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
    pace: Pace,
    guard_checks: Mutex<GuardChecks>,
    guard_check_due: Notify,
    barrier_added: Notify,
}

/// Guards' barriers that wait for their tables to be looked up.
#[derive(Default)]
struct GuardChecks {
    waiting: Vec<Barrier>,
    /// The snapshot in which the last of them was sampled.
    wanted: String,
    /// The last look came after this snapshot. While Postgres gives the same one, nothing has been committed.
    checked: String,
}

pub type Ended = Result<!, Problem>;

impl<'a, S: Sink> Pipeline<'a, S> {
    pub fn new(feed: &'a Feed, sink: &'a S, stream: &Stream, history: u64) -> Self {
        let backlog = Mutex::new(Backlog::new(stream.start));
        let pace = Pace::new(STATEMENT_INTERVAL, BURST);
        let (news, guard_checks, guard_check_due, barrier_added) = Default::default();
        Self {
            feed,
            sink,
            history,
            slot: stream.slot.clone(),
            durable: stream.durable,
            backlog,
            news,
            pace,
            guard_checks,
            guard_check_due,
            barrier_added,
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
        let messages = Pace::new(MESSAGE_INTERVAL, 1);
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
                    self.sample_once(sql, asks).await?;
                }
                // A barrier that the survey adds may want a message.
                () = self.barrier_added.notified() => {}
            }
        }
    }

    async fn sample_once(&self, sql: &mut PgConnection, mut asks: Vec<Ask>) -> Result<(), Problem> {
        let (target, snapshot) = postgres::insert_position_and_snapshot(sql).await?;
        let sampled = Moment::now();
        let barrier = |asks: Vec<Ask>| {
            // Heartbeats give the WAL writer time to flush, so that an idle database is not written to.
            let patient = asks.iter().all(|ask| ask.scope == Scope::Heartbeat);
            let nudge_at = Some(sampled + if patient { self.feed.heartbeat_interval() } else { NUDGE_AFTER });
            Barrier { asks, target, sampled, nudge_at }
        };
        let checks = &mut *self.guard_checks.lock();
        let unchecked: Vec<_> =
            asks.extract_if(.., |ask| ask.scope == Scope::Guards && snapshot != checks.checked).collect();
        if !unchecked.is_empty() {
            checks.waiting.push(barrier(unchecked));
            checks.wanted = snapshot;
            self.guard_check_due.notify_one();
        }
        if !asks.is_empty() {
            self.backlog.lock().add(barrier(asks));
            self.news.notify_one();
        }
        Ok(())
    }

    /// Surveys the catalog before it passes heartbeats on to be sampled. In between, it looks up guarded tables.
    pub async fn heartbeat(
        &self,
        survey: &mut Survey,
        mut queue: mpsc::Receiver<Ask>,
        samples: &mpsc::Sender<Ask>,
    ) -> Ended {
        let (mut checked, mut next) = (Moment::now(), Moment::LONG_AGO);
        loop {
            let mut asks = vec![];
            let due = async {
                next.reached().await;
                queue.recv_many(&mut asks, usize::MAX).await
            };
            tokio::select! {
                biased;
                _ = due => {}
                () = self.guard_check_due.notified() => {
                    self.check_guarded_tables(survey).await?;
                    continue;
                }
            }
            let began = Moment::now();
            self.survey(survey, false).await?;
            asks.into_iter().for_each(|ask| drop(samples.try_send(ask)));
            if checked.elapsed() >= Duration::from_millis(500) {
                checked = began;
                self.check_health(&mut survey.sql).await?;
            }
            // However many instances ask, the catalog is read a few times per interval, and Postgres rests for as
            // long as it worked.
            next = began + (self.feed.heartbeat_interval() / 4).max(2 * began.elapsed());
        }
    }

    /// Lets guards' barriers go on, behind the new plan if one of their tables has changed.
    async fn check_guarded_tables(&self, survey: &mut Survey) -> Result<(), Problem> {
        self.pace.step().await;
        let (barriers, snapshot) = {
            let checks = &mut *self.guard_checks.lock();
            (std::mem::take(&mut checks.waiting), checks.wanted.clone())
        };
        let began = Moment::now();
        if survey.has_changed_under_a_guard().await? {
            self.survey(survey, false).await?;
        }
        self.guard_checks.lock().checked = snapshot;
        barriers.into_iter().for_each(|barrier| self.backlog.lock().add(barrier));
        self.news.notify_one();
        self.barrier_added.notify_one();
        // With many partitions this takes a while, and Postgres then rests for as long as it worked.
        if began.elapsed() > STATEMENT_INTERVAL {
            tokio::time::sleep(began.elapsed()).await;
        }
        Ok(())
    }

    /// Puts what has changed in the catalog into the backlog.
    pub async fn survey(&self, survey: &mut Survey, first: bool) -> Result<(), Problem> {
        let changed = survey.look(&self.sink.wants()).await?;
        if changed.is_some() {
            self.backlog.lock().decoder.rules = survey.rules();
        }
        let moved = survey.start_coverage(self.feed.settings().second_delete).await?;
        if moved || changed.is_some() || first {
            let flushed = postgres::flush_position(&mut survey.sql).await?;
            let backlog = &mut *self.backlog.lock();
            changed.into_iter().flatten().for_each(|shape| backlog.changes.invalidate_all(shape));
            backlog.replay_to = backlog.replay_to.max(flushed);
            backlog.plan = Some(survey.plan());
            self.news.notify_one();
        }
        Ok(())
    }
}
