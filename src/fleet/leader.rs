//! The instance that holds the slot. It applies each batch to itself at once, and records it in Redis for the rest.

use std::collections::BTreeMap;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::chain::{Message, Record};
use super::election::Mandate;
use super::inbox::Inbox;
use super::link::Link;
use super::recorder::Recorder;
use super::{CONTROL_TIMEOUT, Fleet, eviction};
use crate::cache::{ShapeId, Tag};
use crate::feed::{Ask, Batch, Resume, Sink, Want};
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

pub async fn lead(
    fleet: &Fleet,
    Mandate { session, chain, signature, displaces }: Mandate,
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
    if chain.is_some() {
        fleet.source.trust(signature);
        fleet.store.enter(signature.scope);
    }
    let recorder = Recorder::new(fleet, &link, chain.is_some());
    let inbox = Inbox::new(fleet, &recorder, &plan);
    let leader = Leader { recorder: &recorder, inbox: &inbox };
    // The other database's entries are of no use now, and any of ours have missed the purges since they were stored.
    let tags = Vec::from_iter(displaces.then(Tag::everything));
    leader.emit(Batch { tags, plan: Some(plan), position, settled: position, ..Batch::default() });

    let (asks, mut all_asks) = mpsc::channel(8192);
    let recording = recorder.record(after, &signature);
    tokio::pin!(recording);
    let ended = tokio::select! {
        problem = session.run(&fleet.feed, &leader, &mut all_asks) => problem.into(),
        ended = &mut recording => ended,
        () = inbox.listen(&link, messages, own_asks, asks) => Deposed::Shutdown,
        () = fleet.guards.build_forever(&fleet.feed, |guard| inbox.offer(guard)) => Deposed::Shutdown,
        never = eviction::announce_when_cut_off(fleet, signature.walsender) => never,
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
