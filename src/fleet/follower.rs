//! An instance that does not hold the slot. It reads the chain, and sends its asks to the leader through Redis.

use std::time::Duration;

use redis::RedisResult;
use tokio::sync::mpsc;

use super::chain::{self, Item, KEEPALIVE, Message};
use super::link::Link;
use super::source::Source;
use super::{CONTROL_TIMEOUT, Fleet, filters};
use crate::clock::Moment;
use crate::feed::Ask;

const RETRY: Duration = Duration::from_millis(100);
/// How long a silent connection is believed. The leader may be on another server by now.
const DOUBT: Duration = Duration::from_secs(1);

pub async fn follow(fleet: &Fleet, asks: &mut mpsc::Receiver<Ask>) {
    let source = Source::default();
    let forward = async {
        while let Some(ask) = asks.recv().await {
            fleet.publish(&Message::Ask(ask)).await;
        }
    };
    let read = async {
        let link = Link::new(&fleet.address);
        let mut doubted = Moment::now();
        loop {
            // Each way out of `read_on` leads to a fresh look at the head.
            if read_on(fleet, &link, &source).await.is_err() || fleet.heard.get().elapsed() > 3 * KEEPALIVE {
                tokio::time::sleep(RETRY).await;
            }
            if doubted.max(fleet.heard.get()).elapsed() > DOUBT {
                doubted = Moment::now();
                link.reset();
                fleet.control.reset();
            }
        }
    };
    tokio::join!(forward, read, source.check_forever(fleet));
}

/// Applies records until the chain breaks or falls silent.
async fn read_on(fleet: &Fleet, link: &Link, source: &Source) -> RedisResult<()> {
    let chain = link.run(CONTROL_TIMEOUT, |redis| chain::read_head(redis, &fleet.keys)).await?;
    let Some((head_id, resume)) = chain.state else {
        tokio::time::sleep(RETRY).await;
        return Ok(());
    };
    let own = fleet.standing.lock().head;
    // If Redis has moved on, the records in between may still be there.
    let bookmark = fleet.bookmark.lock().take().filter(|_| own.is_some() && own != chain.head);
    let mut catching_up = bookmark.is_some();
    if own != chain.head && !catching_up {
        if own.is_some() {
            tracing::warn!("this instance has missed changes, and starts a new epoch");
        }
        fleet.start_epoch(chain.head, source.vet(resume.plan));
    }
    let mut id = bookmark.unwrap_or(head_id);
    loop {
        *fleet.bookmark.lock() = Some(id.clone());
        let read = |redis| chain::read_after(redis, &fleet.keys, &id, 2 * KEEPALIVE);
        let items = link.run(2 * KEEPALIVE + CONTROL_TIMEOUT, read).await?;
        let Some(last) = items.last() else {
            // A head that differs from ours with no record to show for it means that Redis went back.
            fleet.bookmark.lock().take_if(|_| catching_up);
            return Ok(());
        };
        (id, catching_up) = (last.id.clone(), false);
        if !items.into_iter().all(|item| apply(fleet, source, item)) {
            *fleet.bookmark.lock() = None;
            return Ok(());
        }
    }
}

/// False if the record does not follow the last one applied.
fn apply(fleet: &Fleet, source: &Source, item: Item) -> bool {
    let Some(mut record) = item.record else { return false };
    {
        // The head moves first: a fill that notes its tokens after this batch must demand it of Redis too.
        let mut standing = fleet.standing.lock();
        if item.after.is_none() || item.after != standing.head {
            return false;
        }
        standing.head = item.head;
    }
    record.batch.plan = record.batch.plan.map(|plan| source.vet(plan));
    fleet.feed.apply(&record.batch);
    fleet.heard.set(if record.farewell { Moment::LONG_AGO } else { Moment::now() });
    if let Some(offer) = record.offer {
        filters::download(fleet, offer);
    }
    true
}
