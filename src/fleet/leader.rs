//! The instance that holds the slot. It applies each batch to itself at once, and records it in Redis for the rest.

use std::collections::BTreeMap;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::chain::{Chain, Message, Record};
use super::inbox::Inbox;
use super::link::Link;
use super::recorder::Recorder;
use super::{CONTROL_TIMEOUT, Fleet};
use crate::cache::ShapeId;
use crate::feed::{Ask, Batch, Resume, Session, Sink, Want};
use crate::postgres::{Lsn, Problem};

/// Why an instance stopped leading.
#[derive(Debug, thiserror::Error)]
pub enum Deposed {
    #[error(transparent)]
    Postgres(#[from] Problem),
    #[error("Redis has lost changes, or another instance has taken over")]
    ChainBroken,
    #[error("Redis is back after changes went unrecorded")]
    RedisBack,
    #[error("shutting down")]
    Shutdown,
}

struct Leader<'a> {
    recorder: &'a Recorder<'a>,
    inbox: &'a Inbox<'a>,
}

/// `chain` is what Redis held before the slot was taken, or `None` if Redis could not be used.
pub async fn lead(
    fleet: &Fleet,
    session: Session,
    chain: Option<Chain>,
    own_asks: &mut mpsc::Receiver<Ask>,
    shutdown: &CancellationToken,
) -> Deposed {
    let (post, messages) = mpsc::channel(8192);
    let link = Link::new(&fleet.address).listening(fleet.keys.channel("leader"), move |bytes| {
        let _ = postcard::from_bytes::<Message>(&bytes).map(|message| post.try_send(message));
    });
    let Resume { plan, position } = session.resumed();
    let after = chain.as_ref().and_then(|chain| chain.head);
    if after.is_none() || fleet.standing.lock().head != after {
        fleet.start_epoch(after, plan.clone());
    }
    let recorder = Recorder::new(fleet, &link, chain.is_some());
    let inbox = Inbox::new(fleet, &recorder, &plan);
    let leader = Leader { recorder: &recorder, inbox: &inbox };
    leader.emit(Batch { plan: Some(plan), position, settled: position, ..Batch::default() });

    let (asks, mut all_asks) = mpsc::channel(8192);
    let recording = recorder.record(after);
    tokio::pin!(recording);
    let ended = tokio::select! {
        problem = session.run(&fleet.feed, &leader, &mut all_asks) => problem.into(),
        ended = &mut recording => ended,
        () = inbox.listen(&link, messages, own_asks, asks) => Deposed::Shutdown,
        () = fleet.guards.build_forever(&fleet.feed, |guard| inbox.offer(guard)) => Deposed::Shutdown,
        () = shutdown.cancelled() => Deposed::Shutdown,
    };
    // The slot is free by now. Recording the rest lets this instance and the next leader keep their caches.
    if matches!(ended, Deposed::Shutdown | Deposed::Postgres(_)) {
        recorder.notice(Record { farewell: true, ..Record::default() });
        let _ = tokio::time::timeout(CONTROL_TIMEOUT, recording).await;
    }
    if !recorder.has_recorded_all() {
        recorder.give_up_queue();
    }
    ended
}

impl Sink for Leader<'_> {
    fn emit(&self, batch: Batch) {
        self.recorder.apply_and_queue(batch);
    }

    fn acknowledged(&self) -> Lsn {
        self.recorder.acknowledged()
    }

    fn wants(&self) -> BTreeMap<ShapeId, Want> {
        self.inbox.wants()
    }
}
