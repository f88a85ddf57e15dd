//! The barrier, as requests see it: "has this instance applied everything committed before now?"

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use super::{Ask, Scope};
use crate::cache::{Progress, Tag};
use crate::clock::{AtomicMoment, Moment};

/// How long a request waits for a barrier before it does without.
const PATIENCE: Duration = Duration::from_millis(100);
/// Unanswered asks that are remembered.
const MAX_OPEN: usize = 512;
/// Tags of written URLs that may wait for the next ask.
const MAX_PURGE: usize = 4096;

struct Open {
    id: u64,
    asked: Moment,
    scope: Scope,
    done: Option<oneshot::Sender<()>>,
}

pub struct Barriers {
    pub progress: Progress,
    outbox: mpsc::Sender<Ask>,
    open: Mutex<VecDeque<Open>>,
    purge: Mutex<Vec<Tag>>,
    for_rows: Waiters,
    for_guards: Waiters,
    outcome: Notify,
}

/// The requests that wait for barriers of one scope.
#[derive(Default)]
struct Waiters {
    /// The latest moment for which one of them wants a barrier.
    wanted: AtomicMoment,
    demand: Notify,
    /// Set while barriers take too long, so that a broken feed costs requests nothing.
    stalled: AtomicBool,
}

impl Barriers {
    pub fn new(outbox: mpsc::Sender<Ask>) -> Self {
        Self {
            progress: Progress::default(),
            outbox,
            open: Mutex::default(),
            purge: Mutex::default(),
            for_rows: Waiters::default(),
            for_guards: Waiters::default(),
            outcome: Notify::new(),
        }
    }

    /// Waits until all changes to rows that were committed before `moment` are applied, and says whether it came to that.
    pub async fn wait(&self, moment: Moment) -> bool {
        self.wait_for(&self.for_rows, &self.progress.barrier, moment).await
    }

    /// The same, with schema changes to guarded tables.
    pub async fn wait_for_guards(&self, moment: Moment) -> bool {
        self.wait_for(&self.for_guards, &self.progress.guards, moment).await
    }

    async fn wait_for(&self, waiters: &Waiters, passed: &AtomicMoment, moment: Moment) -> bool {
        waiters.wanted.advance(moment);
        waiters.demand.notify_one();
        loop {
            let outcome = self.outcome.notified();
            if passed.get() >= moment {
                return true;
            }
            if waiters.stalled.load(Ordering::SeqCst) {
                return false;
            }
            outcome.await;
        }
    }

    /// Waits until schema changes committed before `moment` are applied too, and says whether it came to that.
    pub async fn wait_for_heartbeat(&self, moment: Moment, patience: Duration) -> bool {
        let passed = async {
            loop {
                let outcome = self.outcome.notified();
                if self.progress.heartbeat.get() >= moment {
                    return;
                }
                outcome.await;
            }
        };
        tokio::time::timeout(patience, passed).await.is_ok()
    }

    /// Has the next barrier invalidate these tags on every instance, if it gets through.
    pub fn purge_in_passing(&self, tags: &[Tag]) {
        let mut purge = self.purge.lock();
        if purge.len() < MAX_PURGE {
            purge.extend(tags);
        }
    }

    /// Sends an ask of its own. The receiver completes when it is answered, and fails if it is forgotten.
    pub fn ask(&self, scope: Scope, purge: Vec<Tag>) -> oneshot::Receiver<()> {
        let (id, (done, answered)) = (fastrand::u64(..), oneshot::channel());
        let mut open = self.open.lock();
        if open.len() == MAX_OPEN {
            open.pop_front();
        }
        open.push_back(Open { id, asked: Moment::now(), scope, done: Some(done) });
        // The queue is full only while no feed is running, and then the ask could not be answered anyway.
        let _ = self.outbox.try_send(Ask { id, scope, purge });
        answered
    }

    /// Call it only after the batch that carries `answers` has been applied.
    pub fn answered(&self, answers: &[u64]) {
        if answers.is_empty() {
            return;
        }
        self.open.lock().retain_mut(|open| {
            if !answers.contains(&open.id) {
                return true;
            }
            self.progress.barrier.advance(open.asked);
            if open.scope != Scope::Rows {
                self.progress.guards.advance(open.asked);
            }
            if open.scope == Scope::Heartbeat {
                self.progress.heartbeat.advance(open.asked);
            }
            if open.asked.elapsed() < PATIENCE {
                let waiters = if open.scope == Scope::Guards { &self.for_guards } else { &self.for_rows };
                waiters.stalled.store(false, Ordering::SeqCst);
            }
            open.done.take().map(|done| done.send(()));
            false
        });
        self.outcome.notify_waiters();
    }

    /// Starts barriers for the requests that wait, for as long as it is polled.
    pub async fn serve(&self) {
        tokio::join!(
            self.serve_scope(Scope::Rows, &self.for_rows, &self.progress.barrier),
            self.serve_scope(Scope::Guards, &self.for_guards, &self.progress.guards),
        );
    }

    /// Starts one barrier at a time for all who wait. The one timer here stands in for a timer per request.
    async fn serve_scope(&self, scope: Scope, waiters: &Waiters, passed: &AtomicMoment) {
        loop {
            waiters.demand.notified().await;
            let purge = if scope == Scope::Rows { std::mem::take(&mut *self.purge.lock()) } else { vec![] };
            if waiters.wanted.get() <= passed.get() && purge.is_empty() {
                continue;
            }
            if !matches!(tokio::time::timeout(PATIENCE, self.ask(scope, purge)).await, Ok(Ok(()))) {
                waiters.stalled.store(true, Ordering::SeqCst);
                self.outcome.notify_waiters();
            }
        }
    }
}
