//! Which routes the feed covers just now.

use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Plan;
use crate::cache::{Basis, Coverage, ShapeId};
use crate::clock::Moment;

/// The coverage of a list of shapes.
pub struct Watch {
    shapes: Vec<ShapeId>,
    current: ArcSwap<Basis>,
}

impl Watch {
    /// What a fill that begins now rests on.
    pub fn basis(&self) -> Basis {
        Basis::clone(&self.current.load())
    }

    pub fn shapes(&self) -> &[ShapeId] {
        &self.shapes
    }

    /// Says whether a new stretch of coverage began.
    fn update(&self, plan: &Plan, heartbeat: Moment) -> bool {
        let generation = self.shapes.iter().try_fold(0, |seed, id| {
            let generation = plan.shapes.get(id)?.generation.as_ref().ok()?;
            Some(xxh3_64_with_seed(&generation.to_le_bytes(), seed))
        });
        if self.basis().generation() == generation {
            return false;
        }
        let types = || self.shapes.iter().map(|id| plan.shapes[id].types.clone()).collect();
        let covered =
            |generation| Basis::Covered(Arc::new(Coverage::begin(generation, types(), Moment::now())));
        self.current.swap(Arc::new(generation.map_or_else(Basis::uncovered, covered))).end(heartbeat);
        generation.is_some()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // Nobody would end it later, and its entries may outlive their route.
        self.basis().end(Moment::LONG_AGO);
    }
}

#[derive(Default)]
pub struct Watches {
    pub plan: Arc<Plan>,
    all: Vec<Weak<Watch>>,
}

impl Watches {
    /// Routes with the same shapes share a watch, so a route keeps its coverage across a reload.
    pub fn watch(&mut self, shapes: Vec<ShapeId>) -> Arc<Watch> {
        self.all.iter().filter_map(Weak::upgrade).find(|watch| watch.shapes == shapes).unwrap_or_else(|| {
            let watch = Arc::new(Watch { shapes, current: ArcSwap::from_pointee(Basis::uncovered()) });
            watch.update(&self.plan, Moment::LONG_AGO);
            self.all.push(Arc::downgrade(&watch));
            watch
        })
    }

    /// Says whether any coverage began. `heartbeat` is the last that has passed.
    pub fn adopt(&mut self, plan: Plan, heartbeat: Moment) -> bool {
        self.plan = Arc::new(plan);
        let mut began = false;
        self.all.retain(|watch| {
            watch.upgrade().inspect(|watch| began |= watch.update(&self.plan, heartbeat)).is_some()
        });
        began
    }
}
