//! What the other instances ask of the leader: barriers, shapes to follow, and filters.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::chain::{Message, Record};
use super::link::Link;
use super::recorder::Recorder;
use super::{Fleet, WANTS_INTERVAL, filters};
use crate::cache::ShapeId;
use crate::clock::{AtomicMoment, Moment};
use crate::feed::{Ask, Plan, Want, merge_wants};
use crate::guard::Guard;

/// How often a filter is uploaded at most, however many ask for it.
const OFFER_INTERVAL: Duration = Duration::from_secs(2);

pub struct Inbox<'a> {
    fleet: &'a Fleet,
    recorder: &'a Recorder<'a>,
    /// What other instances want followed, and when they last said so.
    wanted: Mutex<HashMap<Want, Moment>>,
    offered: Mutex<HashMap<ShapeId, Moment>>,
}

impl<'a> Inbox<'a> {
    /// What the last leader followed counts as wanted, until the others have had time to say.
    pub fn new(fleet: &'a Fleet, recorder: &'a Recorder<'a>, inherited: &Plan) -> Self {
        let wanted = inherited.shapes.values().map(|followed| (followed.want.clone(), Moment::now()));
        Self { fleet, recorder, wanted: Mutex::new(wanted.collect()), offered: Mutex::default() }
    }

    pub fn wants(&self) -> BTreeMap<ShapeId, Want> {
        let mut wanted = self.wanted.lock();
        wanted.retain(|_, said| said.elapsed() < 12 * WANTS_INTERVAL);
        merge_wants(self.fleet.feed.wants().into_values().chain(wanted.keys().cloned()))
    }

    /// Puts a guard's filter in Redis. The offer takes the place in the stream that the copy was made at.
    pub fn offer(&self, guard: &Arc<Guard>) {
        if let Some(offer) = filters::upload(self.fleet, guard) {
            self.offered.lock().insert(guard.id, Moment::now());
            self.recorder.notice(Record { offer: Some(offer), ..Record::default() });
        }
    }

    /// `messages` come from the subscription on `link`.
    pub async fn listen(
        &self,
        link: &Link,
        mut messages: mpsc::Receiver<Message>,
        own: &mut mpsc::Receiver<Ask>,
        asks: mpsc::Sender<Ask>,
    ) {
        let heard = AtomicMoment::new(Moment::now());
        let mut check = tokio::time::interval(WANTS_INTERVAL);
        loop {
            let message = tokio::select! {
                Some(ask) = own.recv() => Message::Ask(ask),
                Some(message) = messages.recv() => {
                    heard.set(Moment::now());
                    message
                }
                _ = check.tick() => {
                    // This instance publishes its wants too, so silence means that the subscription is dead.
                    if heard.claim(Moment::now(), 3 * WANTS_INTERVAL) {
                        link.reset();
                    }
                    continue;
                }
            };
            match message {
                Message::Ask(ask) => drop(asks.try_send(ask)),
                Message::Wants(wants) => {
                    self.wanted.lock().extend(wants.into_iter().map(|want| (want, Moment::now())))
                }
                Message::NeedFilter { shape, held } => {
                    let due =
                        self.offered.lock().get(&shape).is_none_or(|last| last.elapsed() > OFFER_INTERVAL);
                    let guard = self.fleet.guards.get(shape).filter(|guard| due && guard.build() != held);
                    guard.inspect(|guard| self.offer(guard));
                }
            }
        }
    }
}
