//! The leader's way into the chain: each batch waits in a queue until Redis has taken it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::budget::StreamLength;
use super::chain::{self, Head, KEEPALIVE, Record, Signature};
use super::leader::Deposed;
use super::link::Link;
use super::queue::Queue;
use super::{CONTROL_TIMEOUT, Fleet, Standing};
use crate::clock::{Backoff, Moment};
use crate::feed::Batch;
use crate::postgres::Lsn;

/// Past either bound the queue is given up, and the fleet starts a new epoch once Redis is back.
const MAX_QUEUE_AGE: Duration = Duration::from_secs(30);
const MAX_QUEUE_ITEMS: usize = 4_000_000;
const SLOWEST_RETRY: Duration = Duration::from_millis(500);
const RETRY: Backoff = Backoff::new(Duration::from_millis(10), SLOWEST_RETRY);

pub struct Recorder<'a> {
    fleet: &'a Fleet,
    link: &'a Link,
    /// `None` while Redis has missed too much to catch up, and this instance leads only itself.
    queue: Mutex<Option<Queue>>,
    queued: Notify,
    acknowledged: AtomicU64,
}

impl<'a> Recorder<'a> {
    pub fn new(fleet: &'a Fleet, link: &'a Link, has_chain: bool) -> Self {
        let queue = Mutex::new(has_chain.then(Queue::default));
        Self { fleet, link, queue, queued: Notify::new(), acknowledged: AtomicU64::new(0) }
    }

    pub fn apply_and_queue(&self, batch: Batch) {
        // From here until Redis has the batch, a token there may be one that should be gone.
        let now = Moment::now();
        if self.queue.lock().is_some() {
            let unrecorded = &mut self.fleet.standing.lock().unrecorded_since;
            *unrecorded = now.min(*unrecorded);
        }
        self.fleet.feed.apply(&batch);
        match &mut *self.queue.lock() {
            Some(queue) => queue.push(batch, now),
            None => self.acknowledged.store(batch.settled, Ordering::Relaxed),
        }
        self.queued.notify_one();
    }

    /// How far Postgres may let the WAL go.
    pub fn acknowledged(&self) -> Lsn {
        self.acknowledged.load(Ordering::Relaxed)
    }

    pub fn has_recorded_all(&self) -> bool {
        self.queue.lock().as_ref().is_some_and(|queue| queue.front().is_none())
    }

    /// Appends the queue to the chain, in order, retrying for as long as the queue stays within its bounds.
    pub async fn record(&self, mut after: Option<Head>, signature: &Signature) -> Deposed {
        let (fleet, mut retry) = (self.fleet, RETRY);
        let mut head = Head { term: signature.term, count: 0 };
        let mut stream = StreamLength::default();
        while let Some(record) = self.next_record().await {
            let length = |size| stream.after(head.count, size, fleet.store.transit_budget());
            let append = |redis| chain::append(redis, &fleet.keys, after, head, &record, signature, length);
            match self.link.run(CONTROL_TIMEOUT, append).await {
                Ok(false) => return Deposed::ChainBroken,
                Ok(true) => {
                    let oldest = self.queue.lock().as_mut().map_or(Moment::NEVER, |queue| {
                        queue.pop();
                        queue.oldest()
                    });
                    *fleet.standing.lock() = Standing { head: Some(head), unrecorded_since: oldest };
                    self.acknowledged.store(record.batch.settled, Ordering::Relaxed);
                    after = Some(head);
                    retry.reset();
                    head.count += 1;
                    if record.farewell {
                        return Deposed::Shutdown;
                    }
                }
                Err(error) => {
                    fleet.report(|report| report.append_failures += 1);
                    if retry.is_fresh() {
                        tracing::warn!("changes wait in the retry queue: {error}");
                    }
                    retry.pause().await;
                }
            }
        }
        self.give_up_queue();
        while fleet.writable_chain(self.link).await.is_none() {
            tokio::time::sleep(SLOWEST_RETRY).await;
        }
        Deposed::RedisBack
    }

    /// `None` if there is no queue, or it has outgrown its bounds.
    async fn next_record(&self) -> Option<Record> {
        loop {
            {
                let queue = self.queue.lock();
                let queue = queue.as_ref()?;
                let (records, items) = queue.depth();
                self.fleet.report(|report| report.queued = records);
                if items > MAX_QUEUE_ITEMS || queue.oldest().elapsed() > MAX_QUEUE_AGE {
                    tracing::warn!(
                        "the retry queue is too long; the fleet will start afresh when Redis is back"
                    );
                    return None;
                }
                if let Some(record) = queue.front() {
                    return Some(record.clone());
                }
            }
            if tokio::time::timeout(KEEPALIVE, self.queued.notified()).await.is_err() {
                self.notice(Record::default());
            }
        }
    }

    pub fn give_up_queue(&self) {
        *self.fleet.standing.lock() = Standing::default();
        *self.queue.lock() = None;
        self.fleet.report(|report| report.queued = 0);
    }

    pub fn notice(&self, record: Record) {
        if let Some(queue) = &mut *self.queue.lock() {
            queue.push_notice(record, Moment::now());
            self.queued.notify_one();
        }
    }
}
