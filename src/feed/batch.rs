//! What the feed says to an instance, and what an instance asks of the feed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cache::{ShapeId, Tag};
use crate::config::Shape;
use crate::postgres::{KeyType, Lsn};

/// A shape that some route needs followed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Want {
    pub shape: Shape,
    /// For a guarded shape, the guard's false positives are one in this many.
    pub guard: Option<u32>,
}

/// One want per shape, with the most exact guard that anyone asked for.
pub fn merge_wants(wants: impl IntoIterator<Item = Want>) -> BTreeMap<ShapeId, Want> {
    let mut merged = BTreeMap::new();
    for want in wants {
        let guard = want.guard;
        let known = merged.entry(ShapeId::of(&want.shape)).or_insert(want);
        known.guard = known.guard.max(guard);
    }
    merged
}

/// The shapes that the feed follows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The server's history, within which positions can be compared.
    pub history: u64,
    pub shapes: BTreeMap<ShapeId, Followed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Followed {
    pub want: Want,
    /// Of the table's catalog rows.
    pub fingerprint: u64,
    /// The unqualified names of the tables and partitions that hold its rows.
    pub relations: Vec<String>,
    /// The column types; empty if rows cannot be told apart.
    pub types: Vec<KeyType>,
    /// The random name of the stretch in which no change has been missed, or why there is none.
    pub generation: Result<u64, String>,
}

/// A request for a barrier. The feed answers by putting `id` in a batch once all that was committed before
/// the request is in that batch or an earlier one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub id: u64,
    pub scope: Scope,
    /// Tags to invalidate everywhere before answering.
    pub purge: Vec<Tag>,
}

/// Which schema changes a barrier covers, beside all changes to rows. Postgres streams none, so they are looked up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    Rows,
    /// All of them. Nobody is waiting for it.
    Heartbeat,
    /// Those to guarded tables, which can bring in rows that the stream does not show: a new partition, say.
    Guards,
}

/// What guards need to know of changed rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyChanges {
    /// The value tags of rows that now exist.
    pub present: Vec<Tag>,
    pub deleted: u64,
    /// Some keys are missing from `present`, so the filter can no longer be trusted.
    pub lost: bool,
}

/// One step of the feed. All its commits are visible to the origin.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub tags: Vec<Tag>,
    pub keys: BTreeMap<ShapeId, KeyChanges>,
    /// Present if it has changed.
    pub plan: Option<Plan>,
    pub answers: Vec<u64>,
    /// Every commit up to here has had its first delete, in this batch or before.
    pub position: Lsn,
    /// Every commit up to here has had its second delete too.
    pub settled: Lsn,
}

impl Batch {
    /// Takes in the batch that follows it.
    pub fn absorb(&mut self, next: Self) {
        self.tags.extend(next.tags);
        self.answers.extend(next.answers);
        for (shape, next) in next.keys {
            let keys = self.keys.entry(shape).or_default();
            keys.present.extend(next.present);
            keys.deleted += next.deleted;
            keys.lost |= next.lost;
        }
        self.plan = next.plan.or(self.plan.take());
        (self.position, self.settled) = (next.position, next.settled);
    }
}
