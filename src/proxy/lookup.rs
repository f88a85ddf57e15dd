//! Looking in memory, and judging what is there.

use std::sync::Arc;
use std::time::Duration;

use super::fetch::Fill;
use super::{Proxy, Reason, Visit};
use crate::cache::{Demand, Entry, Progress, Stage};
use crate::clock::Moment;
use crate::config::Consistency;
use crate::route::Standing;

const GOOD_BEFORE_OUTAGE: Duration = Duration::from_secs(60);

pub enum Lookup {
    Hit(Arc<Entry>, Reason),
    /// With what is stored for the request, which may yet serve as a backup or be revalidated.
    Miss(Option<Arc<Entry>>, Reason),
}

impl Proxy {
    pub(super) fn progress(&self) -> &Progress {
        self.core.feed.as_ref().map_or(&self.core.traffic.no_progress, |feed| &feed.barriers.progress)
    }

    pub(super) fn is_strict(&self, visit: &Visit) -> bool {
        self.route(visit).is_some_and(|(route, _)| route.policy.consistency == Consistency::Strict)
    }

    pub(super) fn demand(&self, visit: &Visit) -> Demand {
        self.progress().demand(visit.began, self.max_staleness(visit), self.is_strict(visit))
    }

    /// For judging what would happen to a request, with no barrier to wait for.
    pub(super) fn bounded_demand(&self, visit: &Visit) -> Demand {
        self.progress().demand(visit.began, self.max_staleness(visit), false)
    }

    fn max_staleness(&self, visit: &Visit) -> Duration {
        self.route(visit).map_or(Duration::ZERO, |(route, _)| route.policy.max_staleness)
    }

    /// If the entry under `key` is for other values of the headers in its `Vary`, `key` grows to name this
    /// request's variant.
    pub(super) fn lookup(&self, visit: &Visit, key: &mut Vec<u8>, demand: &Demand, now: Moment) -> Lookup {
        // Off a route a client can have a fresh entry replaced, and must then get the new one.
        let good =
            |entry: &Entry| visit.route.is_some() && now < entry.life.fresh_until && entry.meets(demand);
        let Some(entry) = self.core.memory.get_any(key, good) else {
            return Lookup::Miss(None, Reason::Cold);
        };
        let Some(selector) = entry.other_variant(&visit.request.headers) else {
            return judge(visit, entry, demand, now);
        };
        key.extend(selector);
        match self.core.memory.get(key).filter(|entry| entry.other_variant(&visit.request.headers).is_none())
        {
            Some(entry) => judge(visit, entry, demand, now),
            None => Lookup::Miss(None, Reason::Vary),
        }
    }

    /// Whether an entry may stand in for some failures of the origin. [`Proxy::backup`] says for which.
    pub(super) fn is_backup(&self, visit: &Visit, entry: &Entry) -> bool {
        !self.is_strict(visit)
            && !entry.must_revalidate
            && entry.fence.is_intact()
            && entry.life.stage(Moment::now()) <= Stage::Backup
            && entry.other_variant(&visit.request.headers).is_none()
    }

    /// The copy to serve in place of a failure that has this reason.
    ///
    /// If the feed cannot vouch for the copy, its row may have been deleted, and an application often fails on just such
    /// a URL. So it is served only while the origin fails as a whole, and if it was good until shortly before that.
    pub(super) fn backup<'a>(
        &self,
        visit: &Visit,
        fill: &'a Fill,
        failure: Reason,
    ) -> Option<&'a Arc<Entry>> {
        let (entry, progress) =
            (fill.stale.as_ref().filter(|entry| self.is_backup(visit, entry))?, self.progress());
        if entry.meets(&fill.demand.renewed(progress)) {
            return Some(entry);
        }
        let outage = self.route(visit).and_then(|(_, state)| state.lane.outage());
        let began = outage.or((failure == Reason::Saturated).then_some(visit.began))?;
        let good_until = entry.fence.basis.confirmed_at(progress).max(entry.fence.as_of);
        (good_until + GOOD_BEFORE_OUTAGE >= began).then_some(entry)
    }
}

pub fn judge(visit: &Visit, entry: Arc<Entry>, demand: &Demand, now: Moment) -> Lookup {
    if visit.standing == Standing::Bypass && !entry.shareable {
        return Lookup::Miss(None, Reason::Credentials);
    }
    if !entry.meets(demand) {
        let reason = if entry.fence.is_intact() { Reason::Unconfirmed } else { Reason::Changed };
        return Lookup::Miss(Some(entry), reason);
    }
    let (life, stage) = (entry.life, entry.life.stage(now));
    if let Some(asked) = visit.directives() {
        let (age, lifetime) = (now.since(life.born), life.fresh_until.since(life.born));
        if asked.no_store || asked.refuses(age, lifetime) {
            return Lookup::Miss(Some(entry), Reason::Request);
        }
    }
    match stage {
        Stage::Fresh => Lookup::Hit(entry, Reason::Memory),
        Stage::Grace => Lookup::Hit(entry, Reason::Grace),
        Stage::Backup | Stage::Expired => Lookup::Miss(Some(entry), Reason::Expired),
    }
}
