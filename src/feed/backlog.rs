//! What a session has received and not yet handed on, and the barriers that wait for it.

use std::collections::VecDeque;

use super::changes::{Changes, Decoder};
use super::{Ask, Batch, Plan};
use crate::cache::Tag;
use crate::clock::Moment;
use crate::postgres::Lsn;

/// Asks that share one reading of the WAL's end.
pub struct Barrier {
    pub asks: Vec<Ask>,
    pub target: Lsn,
    pub sampled: Moment,
    /// When to write a message if the stream has not reached the target by itself. `None` once one is written.
    pub nudge_at: Option<Moment>,
}

pub struct Backlog {
    pub decoder: Decoder,
    pub changes: Changes,
    pub plan: Option<Plan>,
    /// The stream has delivered every commit up to here.
    pub position: Lsn,
    /// Replicas must have replayed this far before `changes` and `plan` are applied.
    pub replay_to: Lsn,
    pub last_event: Moment,
    pub barriers: VecDeque<Barrier>,
}

/// A batch that may be applied once its commits are visible.
pub struct Draft {
    pub batch: Batch,
    pub xids: Vec<u32>,
    pub replay_to: Lsn,
    pub purge: Vec<Tag>,
}

impl Backlog {
    pub fn new(position: Lsn) -> Self {
        Self {
            decoder: Decoder::new(),
            changes: Changes::default(),
            plan: None,
            position,
            replay_to: 0,
            last_event: Moment::now(),
            barriers: VecDeque::new(),
        }
    }

    /// Barriers pass in order, so one that is added late waits for those that were sampled after it.
    pub fn add(&mut self, mut barrier: Barrier) {
        barrier.target = barrier.target.max(self.barriers.back().map_or(0, |last| last.target));
        self.barriers.push_back(barrier);
    }

    pub fn has_news(&self) -> bool {
        !self.changes.tags.is_empty()
            || self.plan.is_some()
            || self.barriers.front().is_some_and(|barrier| barrier.target <= self.position)
    }

    /// Whether a barrier waits for the stream.
    pub fn is_waiting(&self) -> bool {
        self.barriers.front().is_some_and(|barrier| barrier.target > self.position)
    }

    pub fn take(&mut self) -> Draft {
        let Changes { tags, keys, xids } = std::mem::take(&mut self.changes);
        let (position, plan) = (self.position, self.plan.take());
        let passed = self.barriers.partition_point(|barrier| barrier.target <= position);
        let (mut answers, mut purge) = (vec![], vec![]);
        for ask in self.barriers.drain(..passed).flat_map(|barrier| barrier.asks) {
            answers.push(ask.id);
            purge.extend(ask.purge);
        }
        let replay_to = if tags.is_empty() && plan.is_none() { 0 } else { self.replay_to };
        let batch =
            Batch { tags: tags.into_iter().collect(), keys, plan, answers, position, ..Batch::default() };
        Draft { batch, xids, replay_to, purge }
    }

    /// When the earliest barrier that the stream has yet to reach wants a message written.
    pub fn next_nudge(&self) -> Moment {
        let behind = self.barriers.iter().filter(|barrier| barrier.target > self.position);
        behind.filter_map(|barrier| barrier.nudge_at).min().unwrap_or(Moment::NEVER)
    }
}
