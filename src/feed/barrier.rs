//! The barrier, as requests see it: "has this instance applied everything committed before now?"

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use super::Ask;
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
    heartbeat: bool,
    done: Option<oneshot::Sender<()>>,
}

pub struct Barriers {
    pub progress: Progress,
    outbox: mpsc::Sender<Ask>,
    open: Mutex<VecDeque<Open>>,
    purge: Mutex<Vec<Tag>>,
    /// The latest moment for which somebody wants a barrier.
    wanted: AtomicMoment,
    demand: Notify,
    outcome: Notify,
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
            wanted: AtomicMoment::default(),
            demand: Notify::new(),
            outcome: Notify::new(),
            stalled: AtomicBool::new(false),
        }
    }

    /// Waits until all that was committed before `moment` is applied, and says whether it came to that.
    pub async fn wait(&self, moment: Moment) -> bool {
        self.wanted.advance(moment);
        self.demand.notify_one();
        loop {
            let outcome = self.outcome.notified();
            if self.progress.barrier.get() >= moment {
                return true;
            }
            if self.stalled.load(Ordering::SeqCst) {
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
    pub fn ask(&self, heartbeat: bool, purge: Vec<Tag>) -> oneshot::Receiver<()> {
        let (id, (done, answered)) = (fastrand::u64(..), oneshot::channel());
        let mut open = self.open.lock();
        if open.len() == MAX_OPEN {
            open.pop_front();
        }
        open.push_back(Open { id, asked: Moment::now(), heartbeat, done: Some(done) });
        // The queue is full only while no feed is running, and then the ask could not be answered anyway.
        let _ = self.outbox.try_send(Ask { id, heartbeat, purge });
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
            if open.heartbeat {
                self.progress.heartbeat.advance(open.asked);
            }
            if open.asked.elapsed() < PATIENCE {
                self.stalled.store(false, Ordering::SeqCst);
            }
            open.done.take().map(|done| done.send(()));
            false
        });
        self.outcome.notify_waiters();
    }

    /// Starts one barrier at a time for all who wait. The one timer here stands in for a timer per request.
    pub async fn serve(&self) {
        loop {
            self.demand.notified().await;
            if self.wanted.get() <= self.progress.barrier.get() && self.purge.lock().is_empty() {
                continue;
            }
            let purge = std::mem::take(&mut *self.purge.lock());
            if !matches!(tokio::time::timeout(PATIENCE, self.ask(false, purge)).await, Ok(Ok(()))) {
                self.stalled.store(true, Ordering::SeqCst);
                self.outcome.notify_waiters();
            }
        }
    }
}
