//! An instance that does not hold the slot. It reads the chain, and sends its asks to the leader through Redis.

use std::time::Duration;

use redis::RedisResult;
use tokio::sync::mpsc;

use super::chain::{self, Item, KEEPALIVE, Message};
use super::link::Link;
use super::{CONTROL_TIMEOUT, Fleet, filters};
use crate::clock::Moment;
use crate::feed::Ask;

const RETRY: Duration = Duration::from_millis(100);
/// How long connections are believed while no ask is answered through them.
const DOUBT: Duration = Duration::from_secs(1);

pub async fn follow(fleet: &Fleet, asks: &mut mpsc::Receiver<Ask>) {
    let link = Link::new(&fleet.address);
    let forward = async {
        while let Some(ask) = asks.recv().await {
            if !fleet.publish(&Message::Ask(ask)).await {
                // The server may have been demoted, and would go on delivering records as a replica.
                link.reset();
            }
        }
    };
    let read = async {
        loop {
            // Each way out of `read_on` leads to a fresh look at the head.
            match read_on(fleet, &link).await {
                Ok(true) => {}
                Ok(false) if fleet.heard.get().elapsed() <= 3 * KEEPALIVE => {}
                _ => tokio::time::sleep(RETRY).await,
            }
        }
    };
    let confirm = async {
        loop {
            fleet.source.until_disproved().await;
            fleet.store.leave();
            // The next record will not follow on, so the leader is vetted anew.
            fleet.standing.lock().head = None;
        }
    };
    tokio::join!(forward, read, confirm, reconnect_while_unanswered(fleet, &link));
}

/// The leader may be on another server by now, although these connections work and even deliver records.
async fn reconnect_while_unanswered(fleet: &Fleet, link: &Link) {
    let mut doubted = Moment::now();
    loop {
        let due = doubted.max(fleet.feed.barriers.progress.barrier.get()) + DOUBT;
        if due <= Moment::now() {
            doubted = Moment::now();
            link.reset();
            fleet.control.reset();
        }
        due.reached().await;
    }
}

/// Applies records until the chain breaks, falls silent, or passes to a new leader. Says whether it was the last.
async fn read_on(fleet: &Fleet, link: &Link) -> RedisResult<bool> {
    let chain = link.run(CONTROL_TIMEOUT, |redis| chain::read_head(redis, &fleet.keys)).await?;
    let (Ok(Some(leader)), Some((head_id, resume))) = (fleet.source.vet(&chain).await, chain.state) else {
        tokio::time::sleep(RETRY).await;
        return Ok(false);
    };
    fleet.store.enter(leader.scope);
    let own = fleet.standing.lock().head;
    // If Redis has moved on, the records in between may still be there.
    let bookmark = fleet.bookmark.lock().take().filter(|_| own.is_some() && own != chain.head);
    let mut catching_up = bookmark.is_some();
    if own != chain.head && !catching_up {
        if own.is_some() {
            tracing::warn!("this instance has missed changes, and starts a new epoch");
        }
        fleet.start_epoch(chain.head, resume.plan);
    }
    let is_vetted = |term| term == leader.term || own.is_some_and(|own| own.term == term);
    let mut id = bookmark.unwrap_or(head_id);
    loop {
        *fleet.bookmark.lock() = Some(id.clone());
        let read = |redis| chain::read_after(redis, &fleet.keys, &id, 2 * KEEPALIVE);
        let items = link.run(2 * KEEPALIVE + CONTROL_TIMEOUT, read).await?;
        if items.is_empty() {
            // A head that differs from ours with no record to show for it means that Redis went back.
            fleet.bookmark.lock().take_if(|_| catching_up);
            return Ok(false);
        }
        for item in items {
            if item.head.is_some_and(|head| !is_vetted(head.term)) {
                // Only the latest leader can be vetted. If this one is not it, the records go unread.
                let is_latest = fleet.standing.lock().head.is_some_and(|head| head.term == leader.term);
                *fleet.bookmark.lock() = is_latest.then_some(id);
                return Ok(true);
            }
            (id, catching_up) = (item.id.clone(), false);
            if !apply(fleet, item) {
                *fleet.bookmark.lock() = None;
                return Ok(false);
            }
        }
    }
}

/// False if the record does not follow the last one applied.
fn apply(fleet: &Fleet, item: Item) -> bool {
    let Some(record) = item.record else { return false };
    {
        // The head moves first: a fill that notes its tokens after this batch must demand it of Redis too.
        let mut standing = fleet.standing.lock();
        if item.after.is_none() || item.after != standing.head {
            return false;
        }
        standing.head = item.head;
    }
    fleet.feed.apply(&record.batch);
    fleet.heard.set(if record.farewell { Moment::LONG_AGO } else { Moment::now() });
    if let Some(offer) = record.offer {
        filters::download(fleet, offer);
    }
    true
}
