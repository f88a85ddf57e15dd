//! Guards: filters of the keys that exist, so that requests for missing rows never reach the origin.

mod filter;
mod refusal;
mod samples;
mod scan;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::RwLock;
use serde::Serialize;
use tokio::sync::Notify;

pub use filter::Filter;
pub use refusal::Refusal;
pub use samples::{Kind, Names, Sample, Samples};

use self::scan::{Scan, ScanError};
use crate::cache::{ShapeId, Tag};
use crate::clock::Moment;
use crate::config::Shape;
use crate::feed::{Feed, KeyChanges, Observer, Plan, Scope};
use crate::postgres::KeyType;

/// Keys that may arrive while a filter is being built or loaded. With more, it is tried again later.
const MAX_BACKLOG: usize = 4_000_000;
const RETRY: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(500);

/// The guard of one shape, for one stretch of coverage.
pub struct Guard {
    pub id: ShapeId,
    pub shape: Shape,
    generation: u64,
    types: Vec<KeyType>,
    odds: u32,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    /// The filter, and the random name of the scan that it came from.
    filter: Option<(Filter, u64)>,
    /// Keys reported since work on the next filter began, and that work's name.
    backlog: Option<(Vec<Tag>, u64)>,
    trouble: Option<String>,
    retry_at: Moment,
    /// Its stretch of coverage has ended, so it hears of no more keys.
    retired: bool,
}

/// Work on a guard's next filter. Dropping it gives the work up.
pub struct Preparation {
    guard: Arc<Guard>,
    name: u64,
}

impl Preparation {
    /// False once keys have been lost or the guard replaced, when the work is of no use.
    fn is_current(&self) -> bool {
        self.guard.state.read().backlog.as_ref().is_some_and(|(_, name)| *name == self.name)
    }

    /// Waits for a heartbeat that begins now, for as long as the work is current.
    async fn outlasts_a_heartbeat(&self, feed: &Feed) -> bool {
        let now = Moment::now();
        drop(feed.barriers.ask(Scope::Heartbeat, vec![]));
        while self.is_current() {
            if feed.barriers.wait_for_heartbeat(now, POLL).await {
                return self.is_current();
            }
        }
        false
    }

    /// Puts the filter from the scan named `build` in use, unless keys have been lost since the work began.
    pub fn install(self, mut filter: Filter, build: u64) {
        let state = &mut *self.guard.state.write();
        if let Some((backlog, _)) = state.backlog.take_if(|(_, name)| *name == self.name) {
            backlog.into_iter().for_each(|key| filter.insert(key));
            (state.filter, state.trouble) = (Some((filter, build)), None);
        }
    }
}

impl Drop for Preparation {
    fn drop(&mut self) {
        self.guard.state.write().backlog.take_if(|(_, name)| *name == self.name);
    }
}

#[derive(Serialize)]
pub struct GuardStatus {
    pub key: String,
    pub ready: bool,
    pub keys: u64,
    pub bytes: usize,
    pub problem: Option<String>,
}

impl Guard {
    /// The request's key, if the filter is ready and does not have it.
    pub fn missing<V: AsRef<str>>(&self, values: &[V]) -> Option<Tag> {
        self.id.value(&self.types, values).filter(|key| self.lacks(*key))
    }

    /// Whether the row was surely absent at `moment`. The filter lags, so its "no" counts only after a barrier.
    ///
    /// A schema change retires the guard, which then lacks nothing.
    pub async fn confirms_missing(&self, feed: &Feed, key: Tag, moment: Moment) -> bool {
        feed.barriers.wait_for_guards(moment).await && self.lacks(key)
    }

    /// The same, for a caller that no client waits for.
    pub async fn never_had(&self, feed: &Feed, key: Tag, moment: Moment) -> bool {
        self.lacks(key) && feed.barriers.wait_for_heartbeat(moment, RETRY).await && self.lacks(key)
    }

    pub fn lacks(&self, key: Tag) -> bool {
        self.state.read().filter.as_ref().is_some_and(|(filter, _)| filter.lacks(key))
    }

    /// The name of the scan that the current filter came from.
    pub fn build(&self) -> Option<u64> {
        self.state.read().filter.as_ref().map(|(_, build)| *build)
    }

    pub fn export(&self) -> Option<(Vec<u8>, u64)> {
        self.state.read().filter.as_ref().map(|(filter, build)| (filter.encode(), *build))
    }

    pub fn needs_filter(&self) -> bool {
        self.state.read().filter.as_ref().is_none_or(|(filter, _)| filter.is_worn())
    }

    pub fn is_preparing(&self) -> bool {
        self.state.read().backlog.is_some()
    }

    /// Starts keeping the keys that the next filter may miss. `None` if the guard would not hear of them.
    pub fn prepare(self: &Arc<Self>) -> Option<Preparation> {
        let (state, name) = (&mut *self.state.write(), fastrand::u64(..));
        (!state.retired).then(|| {
            state.backlog = Some((vec![], name));
            Preparation { guard: self.clone(), name }
        })
    }

    /// If a scan is due, the number of keys known so far.
    fn scan_due(&self) -> Option<u64> {
        let state = self.state.read();
        let due = match &state.filter {
            None => Some(0),
            Some((filter, _)) => filter.is_worn().then(|| filter.keys.saturating_sub(filter.deleted)),
        };
        due.filter(|_| state.retry_at <= Moment::now())
    }

    /// Returns how long it kept Postgres busy.
    async fn rebuild(self: &Arc<Self>, feed: &Feed, at_least: u64) -> Duration {
        let Some(preparation) = self.prepare() else { return Duration::ZERO };
        // Without a feed the filter could not be used.
        if !preparation.outlasts_a_heartbeat(feed).await {
            return Duration::ZERO;
        }
        let mut scan = Scan::new(&preparation);
        let (result, busy) = (scan.run(feed.settings(), at_least).await, scan.busy());
        match result {
            // The heartbeat brings in the keys of rows that moved during the scan, and shows up a rewrite of the table.
            Ok(filter) => {
                if preparation.outlasts_a_heartbeat(feed).await {
                    preparation.install(filter, fastrand::u64(..));
                }
            }
            Err(ScanError::Outdated) => {}
            Err(error) => {
                drop(preparation);
                let (state, trouble) = (&mut *self.state.write(), Some(error.to_string()));
                if state.trouble != trouble {
                    tracing::error!("the guard on {} lets everything through: {error}", self.shape);
                }
                (state.trouble, state.retry_at) = (trouble, Moment::now() + RETRY);
            }
        }
        busy
    }

    pub fn status(&self) -> GuardStatus {
        let state = self.state.read();
        let filter = state.filter.as_ref().map(|(filter, _)| filter);
        GuardStatus {
            key: self.shape.to_string(),
            ready: filter.is_some(),
            keys: filter.map_or(0, |filter| filter.keys),
            bytes: filter.map_or(0, Filter::bytes),
            problem: state.trouble.clone(),
        }
    }
}

/// A guard for each guarded shape that the feed covers. Routes on the same key share one.
#[derive(Default)]
pub struct Guards {
    all: ArcSwap<BTreeMap<ShapeId, Arc<Guard>>>,
    changed: Notify,
}

impl Guards {
    pub fn get(&self, shape: ShapeId) -> Option<Arc<Guard>> {
        self.all.load().get(&shape).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Guard>> {
        self.all.load().values().cloned().collect()
    }

    /// Scans for each guard that has no filter or a worn one, one at a time. Only the instance that holds the slot
    /// runs this.
    pub async fn build_forever(&self, feed: &Feed, built: impl Fn(&Arc<Guard>)) {
        loop {
            let mut busy = Duration::ZERO;
            for guard in self.all() {
                if let Some(at_least) = guard.scan_due() {
                    busy += guard.rebuild(feed, at_least).await;
                    built(&guard);
                }
            }
            // However often filters are lost, Postgres spends only a small share of its time on scans.
            tokio::time::sleep(busy * 2).await;
            let _ = tokio::time::timeout(POLL, self.changed.notified()).await;
        }
    }
}

impl Observer for Guards {
    fn plan(&self, plan: &Plan) {
        let old = self.all.load_full();
        let guards = plan.shapes.iter().filter(|(_, followed)| !followed.types.is_empty());
        let guards = guards.filter_map(|(&id, followed)| {
            let (odds, &generation) = (followed.want.guard?, followed.generation.as_ref().ok()?);
            let kept = old.get(&id).filter(|guard| guard.generation == generation).cloned();
            let (shape, types) = (followed.want.shape.clone(), followed.types.clone());
            let new = || Arc::new(Guard { id, shape, generation, types, odds, state: RwLock::default() });
            Some((id, kept.unwrap_or_else(new)))
        });
        let guards: BTreeMap<_, _> = guards.collect();
        // A request, or the round of scans, may still hold an old guard.
        let is_kept = |guard: &Arc<Guard>| guards.get(&guard.id).is_some_and(|new| Arc::ptr_eq(new, guard));
        for guard in old.values().filter(|guard| !is_kept(guard)) {
            *guard.state.write() = State { retired: true, ..State::default() };
        }
        self.all.store(Arc::new(guards));
        self.changed.notify_one();
    }

    fn keys(&self, shape: ShapeId, keys: &KeyChanges) {
        let Some(guard) = self.get(shape) else { return };
        let state = &mut *guard.state.write();
        if keys.lost {
            (state.filter, state.backlog) = (None, None);
        }
        if let Some((filter, _)) = &mut state.filter {
            keys.present.iter().for_each(|key| filter.insert(*key));
            filter.deleted += keys.deleted;
        }
        if let Some((backlog, _)) = &mut state.backlog {
            backlog.extend(&keys.present);
        }
        state.backlog.take_if(|(backlog, _)| backlog.len() > MAX_BACKLOG);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::TableName;
    use crate::feed::{Followed, Want};

    fn cover(guards: &Guards, generation: u64) -> Arc<Guard> {
        let shape = Shape { table: TableName { schema: None, name: "t".into() }, columns: vec!["id".into()] };
        let (id, want) = (ShapeId::of(&shape), Want { shape, guard: Some(100) });
        let (types, generation) = (vec![KeyType::Number], Ok(generation));
        let followed = Followed { want, fingerprint: 0, relations: vec![], types, generation };
        guards.plan(&Plan { history: 0, shapes: [(id, followed)].into() });
        guards.get(id).unwrap()
    }

    #[test]
    fn work_that_is_dropped_leaves_the_guard_free_for_an_offer() {
        let guard = cover(&Guards::default(), 1);
        let preparation = guard.prepare().unwrap();
        assert!(guard.is_preparing());
        drop(preparation);
        assert!(!guard.is_preparing());
    }

    #[test]
    fn a_replaced_guard_gets_no_filter_to_offer() {
        let guards = Guards::default();
        let old = cover(&guards, 1);
        let preparation = old.prepare().unwrap();
        cover(&guards, 2);
        preparation.install(Filter::new(0, 100).unwrap(), 7);
        assert!(old.export().is_none() && old.prepare().is_none());
    }
}
