//! The stage that looks for schema changes, which Postgres does not stream.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::backlog::Barrier;
use super::confirmation::Confirmation;
use super::pipeline::{Ended, Pipeline, STATEMENT_INTERVAL};
use super::survey::Survey;
use super::{Ask, Scope, Sink};
use crate::clock::{Moment, Pace};
use crate::postgres::{self, GlanceQuery, Marks, Problem};

/// After the WAL has moved. The stream can tell of a commit before other sessions see it.
const GLANCES: [Duration; 2] = [Duration::from_millis(3), Duration::from_millis(27)];

/// Those that find a change are costly, and a table may be truncated many times a second. Heartbeats go on meanwhile.
const CHANGE_INTERVAL: Duration = Duration::from_secs(1);
const CHANGE_BURST: u32 = 10;

#[derive(PartialEq)]
pub enum Depth {
    Glance,
    Thorough,
    First,
}

pub struct SchemaChecks {
    state: Mutex<State>,
    due: Notify,
    pub barrier_added: Notify,
    pub wal_moved: Notify,
}

struct State {
    glance_query: Arc<GlanceQuery>,
    /// A refresh changes rows through the catalog, so then every barrier must look there.
    has_materialized_view: bool,
    /// A change has been found since the last glance that the WAL prompted.
    has_changed: bool,
    waiting: Vec<Barrier>,
    /// What the sampler saw with the last of them.
    wanted: Marks,
    /// The last look came after the sampler saw these.
    checked: Marks,
}

impl SchemaChecks {
    pub fn new(glance_query: Arc<GlanceQuery>) -> Self {
        let (waiting, wanted, checked, due, barrier_added, wal_moved) = Default::default();
        let state = Mutex::new(State {
            glance_query,
            has_materialized_view: false,
            has_changed: false,
            waiting,
            wanted,
            checked,
        });
        Self { state, due, barrier_added, wal_moved }
    }

    pub fn glance_query(&self) -> Arc<GlanceQuery> {
        self.state.lock().glance_query.clone()
    }

    /// Takes out the asks that must wait for a look at the catalog.
    pub fn hold_back(&self, asks: &mut Vec<Ask>, marks: Marks, barrier: impl Fn(Vec<Ask>) -> Barrier) {
        let state = &mut *self.state.lock();
        let needs_look = |ask: &mut Ask| {
            ask.scope == Scope::Guards || (ask.scope == Scope::Rows && state.has_materialized_view)
        };
        if marks != state.checked && asks.iter_mut().any(needs_look) {
            let held = asks.extract_if(.., needs_look).collect();
            state.waiting.push(barrier(held));
            state.wanted = marks;
            self.due.notify_one();
        }
    }
}

impl<S: Sink> Pipeline<'_, S> {
    /// Surveys the catalog before it passes heartbeats on to be sampled. In between, it glances at it.
    pub async fn heartbeat(
        &self,
        survey: &mut Survey,
        mut queue: mpsc::Receiver<Ask>,
        samples: &mpsc::Sender<Ask>,
    ) -> Ended {
        let (mut checked, mut next, mut confirmation) =
            (Moment::now(), Moment::LONG_AGO, Confirmation::default());
        loop {
            let mut asks = vec![];
            let due = async {
                next.reached().await;
                queue.recv_many(&mut asks, usize::MAX).await
            };
            tokio::select! {
                biased;
                _ = due => {}
                () = self.checks.due.notified() => {
                    self.glance(survey).await?;
                    continue;
                }
            }
            let began = Moment::now();
            self.survey(survey, Depth::Thorough).await?;
            asks.into_iter().for_each(|ask| drop(samples.try_send(ask)));
            if checked.elapsed() >= Duration::from_millis(500) {
                checked = began;
                self.check_health(&mut survey.sql, &mut confirmation).await?;
            }
            // However many instances ask, the catalog is read a few times per interval, and Postgres rests for as
            // long as it worked.
            next = began + (self.feed.heartbeat_interval() / 4).max(2 * began.elapsed());
        }
    }

    /// A table that has lost its key cannot wait for the next heartbeat.
    pub async fn glance_when_the_wal_moves(&self) -> Ended {
        let changes = Pace::new(CHANGE_INTERVAL, CHANGE_BURST);
        loop {
            self.checks.wal_moved.notified().await;
            for pause in GLANCES {
                tokio::time::sleep(pause).await;
                if std::mem::take(&mut self.checks.state.lock().has_changed) {
                    changes.step().await;
                }
                self.checks.due.notify_one();
            }
        }
    }

    /// Lets the barriers that were held back go on, behind the new plan if there is one.
    async fn glance(&self, survey: &mut Survey) -> Result<(), Problem> {
        let (barriers, marks) = {
            let state = &mut *self.checks.state.lock();
            (std::mem::take(&mut state.waiting), state.wanted.clone())
        };
        if !barriers.is_empty() {
            self.pace.step().await;
        }
        let began = Moment::now();
        self.survey(survey, Depth::Glance).await?;
        self.checks.state.lock().checked = marks;
        if !barriers.is_empty() {
            barriers.into_iter().for_each(|barrier| self.backlog.lock().add(barrier));
            self.news.notify_one();
            self.checks.barrier_added.notify_one();
        }
        if began.elapsed() > STATEMENT_INTERVAL {
            tokio::time::sleep(began.elapsed().min(self.feed.heartbeat_interval() / 4)).await;
        }
        Ok(())
    }

    /// Puts what has changed in the catalog into the backlog.
    pub async fn survey(&self, survey: &mut Survey, depth: Depth) -> Result<(), Problem> {
        let changed = survey.look((depth != Depth::Glance).then(|| self.sink.wants())).await?;
        self.checks.state.lock().glance_query = survey.glance_query();
        if changed.is_some() {
            let state = &mut *self.checks.state.lock();
            (state.has_materialized_view, state.has_changed) = (survey.has_materialized_view(), true);
            self.backlog.lock().decoder.rules = survey.rules();
        } else if depth == Depth::Glance {
            return Ok(());
        }
        let moved = survey.start_coverage(self.feed.settings().second_delete).await?;
        if moved || changed.is_some() || depth == Depth::First {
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
