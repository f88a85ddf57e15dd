//! The feed of an instance that stands alone: one session after another, each on a temporary slot.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::mpsc;

use super::slot::lone_slot;
use super::{Ask, Batch, Feed, Session, Sink, Want};
use crate::cache::ShapeId;
use crate::clock::{Backoff, Moment};
use crate::postgres::Lsn;

const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));

struct Local<'a> {
    feed: &'a Feed,
    settled: AtomicU64,
}

impl Sink for Local<'_> {
    fn emit(&self, batch: Batch) {
        self.feed.apply(&batch);
        self.settled.store(batch.settled, Ordering::Relaxed);
    }

    fn acknowledged(&self) -> Lsn {
        self.settled.load(Ordering::Relaxed)
    }

    fn wants(&self) -> BTreeMap<ShapeId, Want> {
        self.feed.wants()
    }
}

pub async fn run_alone(feed: &Feed, asks: &mut mpsc::Receiver<Ask>) {
    let settings = feed.settings();
    let slot = if settings.shared { lone_slot(&settings.name) } else { settings.slot.clone() };
    let mut retry = RETRY;
    loop {
        let began = Moment::now();
        let problem = match Session::open(feed, &slot, None).await {
            Ok(session) => session.run(feed, &Local { feed, settled: AtomicU64::new(0) }, asks).await,
            Err(problem) => problem,
        };
        feed.failed(&problem);
        retry.pause_after(began).await;
    }
}
