//! Which instance of the fleet fetches a key.

use std::sync::Arc;
use std::time::Duration;

use super::fetch::Fill;
use super::{Proxy, Visit};
use crate::cache::{Entry, Fence, Stage};
use crate::clock::Moment;
use crate::fleet::{Attempt, Claim};
use crate::origin::Class;
use crate::sql;

pub enum Turn {
    /// Another instance has fetched it.
    Found(Arc<Entry>),
    /// With the lock, unless there is no Redis to be had or nothing to be gained by waiting.
    Ours(Fence, Option<Claim>),
}

impl Proxy {
    /// Looks in Redis, then takes the fleet's lock on the key or waits for whoever has it.
    pub(super) async fn take_turn(&self, visit: &Visit, fill: &mut Fill) -> Turn {
        // The flight before may have landed between this request's look in memory and its start.
        let (progress, began) = (self.progress(), Moment::now());
        let waiting = fill.demand.renewed(progress).waiting_from(began);
        let stalest = if fill.class == Class::Refresh { Stage::Fresh } else { Stage::Grace };
        let usable = |entry: &Entry| {
            entry.life.stage(began) <= stalest
                && (entry.meets(&waiting) || entry.meets(&waiting.renewed(progress)))
        };
        if let Some(entry) = self.core.memory.get(&fill.key).filter(|entry| usable(entry)) {
            return Turn::Found(entry);
        }
        // Off a route most responses cannot be stored, and asking Redis about each would only slow them.
        let Some(store) =
            self.core.fleet.as_ref().filter(|_| visit.route.is_some()).map(|fleet| &fleet.store)
        else {
            return Turn::Ours(self.fence(visit), None);
        };
        let patience = self.longest_fetch(visit);
        while began.elapsed() < patience {
            let fence = self.fence(visit);
            let Some(mut found) = store.read(&fill.key, &fence, fill.held_since).await else {
                return Turn::Ours(fence, None);
            };
            match found.entry.take().map(Arc::new) {
                Some(entry) if usable(&entry) => {
                    if entry.fence.is_intact() {
                        self.core.memory.insert(fill.key.clone(), entry.clone());
                    }
                    return Turn::Found(entry);
                }
                Some(entry) if self.is_backup(visit, &entry) => {
                    let is_better = |known: &Arc<Entry>| {
                        known.life.born >= entry.life.born && self.is_backup(visit, known)
                    };
                    fill.stale = fill.stale.take().filter(is_better).or(Some(entry));
                    if fill.class == Class::Fill {
                        fill.class = Class::Refill;
                    }
                }
                _ => {}
            }
            match store.lock(&found, &fence).await {
                Attempt::Won(claim) => return Turn::Ours(fence, Some(claim)),
                Attempt::Alone => return Turn::Ours(fence, None),
                Attempt::LookAgain => fill.held_since = Moment::now(),
            }
        }
        Turn::Ours(self.fence(visit), None)
    }

    /// How long a fetch may take, and so how long it is worth waiting for somebody else's.
    pub(super) fn longest_fetch(&self, visit: &Visit) -> Duration {
        match (self.route(visit), &self.config.origin) {
            (Some((route, _)), _) if route.sql.is_some() => sql::longest_answer(route),
            (_, origin) => {
                origin.as_ref().map_or(Duration::ZERO, |origin| origin.queue_timeout + origin.timeout)
            }
        }
    }
}
