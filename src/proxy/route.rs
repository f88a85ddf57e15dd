//! What the proxy keeps for each route while it runs.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::Core;
use super::audit::Audit;
use super::guard::GuardState;
use super::sharing::Sharing;
use super::splits::Splits;
use super::tally::Tally;
use crate::cache::{ShapeId, Tag};
use crate::config::Route;
use crate::feed::{Want, Watch};
use crate::origin::Lane;

pub struct RouteState {
    pub tag: Tag,
    pub lane: Arc<Lane>,
    /// The coverage of `depends_on`, in its order. `None` if only time expires the route.
    pub watch: Option<Arc<Watch>>,
    pub guard: Option<GuardState>,
    pub sharing: Sharing,
    pub splits: Splits,
    pub tally: Tally,
    pub audit: Audit,
    /// Fills for which a dependency had to be widened to its whole table.
    pub widened: AtomicU64,
}

impl RouteState {
    pub fn new(route: &Route, core: &Core) -> Self {
        let shapes: Vec<_> =
            route.depends_on.iter().map(|dependency| ShapeId::of(&dependency.shape)).collect();
        Self {
            tag: Tag::route(route.path.as_str()),
            lane: core.admission.lane(route.path.as_str()),
            watch: core
                .feed
                .as_ref()
                .filter(|_| route.cache && !shapes.is_empty())
                .map(|feed| feed.watch(shapes)),
            guard: route.guard.as_ref().map(|guard| GuardState::new(ShapeId::of(&guard.shape))),
            sharing: Sharing::default(),
            splits: Splits::default(),
            tally: Tally::default(),
            audit: Audit::default(),
            widened: AtomicU64::new(0),
        }
    }

    /// Why the origin has been seen to read the guard's key in its own way.
    pub fn misread(&self) -> Option<&String> {
        self.guard.as_ref()?.misread.get()
    }

    /// What costs the route hits, each with what mends it.
    pub fn advice(&self, route: &Route) -> Vec<String> {
        let guard =
            self.guard.as_ref().filter(|guard| guard.misread.get().is_none()).and_then(GuardState::note);
        let splits = self.splits.advice(Some(route), &route.policy);
        splits.into_iter().chain(self.audit.note()).chain(guard).chain(route.volatility.advice()).collect()
    }
}

/// The shapes that the feed must follow for a route.
pub fn wants(route: &Route) -> impl Iterator<Item = Want> {
    let odds = (1.0 / route.guard_false_positives).ceil() as u32;
    let plain =
        route.depends_on.iter().map(|dependency| Want { shape: dependency.shape.clone(), guard: None });
    let guarded = route.guard.iter().map(move |guard| Want { shape: guard.shape.clone(), guard: Some(odds) });
    plain.chain(guarded).filter(|_| route.cache)
}
