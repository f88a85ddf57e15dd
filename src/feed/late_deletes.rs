//! Tags that are deleted again when a standby that is not in `postgres.replicas` has replayed their change.
//!
//! ```text
//! primary   commit
//! feed         deletes ......... second delete ........................ late delete
//! origin             reads the OLD row .......... reads the OLD row
//! standby                                                     replays
//! ```
//!
//! The origin may never read from such a standby, so nothing waits for it, and one that keeps up costs no delete.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use super::{Batch, Plan};
use crate::cache::{ShapeId, Tag};
use crate::clock::Moment;
use crate::postgres::{Lsn, Problem, Standby};

/// Between looks at the standbys, while changes wait for them and while none does.
const BUSY: Duration = Duration::from_millis(50);
const IDLE: Duration = Duration::from_secs(1);
/// Between prompts for a report, and how long after the last change they go on.
const PROMPT: Duration = Duration::from_millis(250);
const PROMPT_FOR: Duration = Duration::from_secs(30);
const FAR_BEHIND: Duration = Duration::from_secs(5);
/// Past this, the changes that wait are merged into one of everything.
const MAX_TAGS: usize = 200_000;
/// How many seconds after a change it is deleted again, when the standbys' positions cannot be seen.
const BLIND_REPEATS: [u64; 8] = [1, 2, 3, 4, 8, 16, 32, 64];

struct Change {
    position: Lsn,
    noted: Moment,
    /// Its second delete comes after this.
    repeated_after: Moment,
    /// `None` stands for all that is followed.
    tags: Option<Vec<Tag>>,
}

pub struct LateDeletes {
    second_delete: Duration,
    /// In the order of the WAL.
    waiting: VecDeque<Change>,
    waiting_tags: usize,
    /// Of the last change.
    position: Lsn,
    /// `None` before the first look.
    standbys: Option<Vec<Standby>>,
    looked: Moment,
    prompted: Moment,
    /// When the standbys are to be listed and [`LateDeletes::see`] called.
    pub next_look: Moment,
    due: HashSet<Tag>,
}

impl LateDeletes {
    pub fn new(second_delete: Duration, position: Lsn) -> Self {
        let (waiting, waiting_tags, standbys, looked, prompted, next_look, due) = Default::default();
        Self { second_delete, waiting, waiting_tags, position, standbys, looked, prompted, next_look, due }
    }

    /// Notes a batch whose commits end at `position`, before its second delete is scheduled. `plan` is the one before it.
    pub fn note(&mut self, batch: &Batch, position: Lsn, plan: &Plan, now: Moment) {
        self.position = self.position.max(position);
        if self.standbys().is_empty() {
            return;
        }
        if !batch.tags.is_empty() {
            self.wait(Some(batch.tags.clone()), now, now + self.second_delete);
            self.next_look = self.next_look.min(now + BUSY);
        }
        // What was committed before a shape's coverage began has had no delete at all.
        let begun = batch.plan.iter().flat_map(|plan| &plan.shapes).filter(|(id, shape)| {
            shape.generation.is_ok()
                && plan.shapes.get(id).is_none_or(|before| before.generation != shape.generation)
        });
        let tags: Vec<_> = begun.flat_map(|(&id, _)| all_of(id)).collect();
        if !tags.is_empty() {
            self.wait(Some(tags), now, Moment::LONG_AGO);
            self.next_look = now;
        }
        if self.waiting_tags > MAX_TAGS {
            self.waiting.retain(|change| change.tags.is_none());
            self.waiting_tags = 0;
            self.wait(None, now, Moment::LONG_AGO);
        }
    }

    /// Takes in the standbys as they were just before `now`.
    pub fn see(&mut self, standbys: Vec<Standby>, plan: &Plan, now: Moment) {
        let is_first = self.standbys.is_none();
        let before = self.standbys.replace(standbys.clone()).unwrap_or_else(|| standbys.clone());
        let before: HashMap<_, _> = before.iter().map(|standby| (standby.pid, standby.replayed())).collect();
        // Nothing tells which changes a standby lacked before it was first seen, or while it was cut off.
        if is_first && !self.is_blind() || standbys.iter().any(|standby| !before.contains_key(&standby.pid)) {
            self.wait(None, now, Moment::LONG_AGO);
        }
        let mut due: Vec<&Change> = vec![];
        let done = if self.is_blind() {
            let times = BLIND_REPEATS.map(Duration::from_secs);
            let older_than = |age, at| self.waiting.partition_point(|change| change.noted + age <= at);
            for age in times {
                due.extend(self.waiting.range(older_than(age, self.looked)..older_than(age, now)));
            }
            older_than(times[times.len() - 1], now)
        } else {
            let up_to = |position: Lsn| self.waiting.partition_point(|change| change.position <= position);
            // Each counts by itself, or one that is delayed on purpose would add its delay to the others'.
            for standby in &standbys {
                let [from, to] = [before.get(&standby.pid).copied().flatten(), standby.replayed()]
                    .map(|at| up_to(at.unwrap_or(0)));
                due.extend(
                    self.waiting.range(from.min(to)..to).filter(|change| change.repeated_after <= now),
                );
            }
            up_to(standbys.iter().filter_map(Standby::replayed).min().unwrap_or(Lsn::MAX))
        };
        for change in due {
            match &change.tags {
                Some(tags) => self.due.extend(tags),
                None => self.due.extend(plan.shapes.keys().copied().flat_map(all_of)),
            }
        }
        self.waiting_tags -=
            self.waiting.drain(..done).filter_map(|change| change.tags).map(|tags| tags.len()).sum::<usize>();
        (self.looked, self.next_look) = (now, now + if self.waiting.is_empty() { IDLE } else { BUSY });
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn take_due(&mut self) -> HashSet<Tag> {
        std::mem::take(&mut self.due)
    }

    /// Whether it is time for [`Standby::prompt_all`].
    pub fn take_prompt(&mut self, now: Moment) -> bool {
        let ends = self.waiting.front().zip(self.waiting.back());
        let is_wanted =
            ends.is_some_and(|(first, last)| first.noted + PROMPT <= now && now < last.noted + PROMPT_FOR);
        let is_time = is_wanted && !self.is_blind() && self.prompted + PROMPT <= now;
        if is_time {
            self.prompted = now;
        }
        is_time
    }

    pub fn problem(&self) -> Option<Problem> {
        if self.is_blind() {
            return Some(Problem::StandbysUnseen);
        }
        let oldest = self.waiting.front().filter(|change| change.noted + FAR_BEHIND <= self.looked)?;
        let slow = self.standbys().iter().find(|standby| standby.replayed() < Some(oldest.position))?;
        Some(Problem::StandbyBehind(slow.name.clone()))
    }

    fn wait(&mut self, tags: Option<Vec<Tag>>, noted: Moment, repeated_after: Moment) {
        self.waiting_tags += tags.as_ref().map_or(0, Vec::len);
        self.waiting.push_back(Change { position: self.position, noted, repeated_after, tags });
    }

    fn standbys(&self) -> &[Standby] {
        self.standbys.as_deref().unwrap_or_default()
    }

    fn is_blind(&self) -> bool {
        self.standbys().iter().any(|standby| standby.replayed().is_none())
    }
}

fn all_of(shape: ShapeId) -> [Tag; 2] {
    [shape.whole(), shape.any_row()]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Dependency;
    use crate::feed::{Followed, Want};

    fn at(millis: u64) -> Moment {
        Moment::LONG_AGO + Duration::from_millis(millis)
    }

    fn look(late: &mut LateDeletes, plan: &Plan, replayed: i64, millis: u64) -> HashSet<Tag> {
        late.see(vec![Standby { pid: 1, name: "one".into(), replayed: Some(replayed) }], plan, at(millis));
        late.take_due()
    }

    fn change(tags: std::ops::Range<u64>) -> Batch {
        Batch { tags: tags.map(Tag).collect(), ..Batch::default() }
    }

    #[test]
    fn only_a_replay_after_the_second_delete_costs_a_third() {
        let (mut late, plan) = (LateDeletes::new(Duration::from_millis(500), 10), Plan::default());
        look(&mut late, &plan, 10, 0);
        late.note(&change(1..2), 20, &plan, at(0));
        late.note(&change(2..3), 30, &plan, at(0));
        assert_eq!(look(&mut late, &plan, 20, 499), [].into());
        assert_eq!(look(&mut late, &plan, 29, 600), [].into());
        assert_eq!(look(&mut late, &plan, 30, 700), [Tag(2)].into());
        assert_eq!(late.next_look, at(700) + IDLE);
    }

    #[test]
    fn too_many_changes_become_one_of_everything() {
        let shape = "items".parse::<Dependency>().unwrap().shape;
        let (id, want) = (ShapeId::of(&shape), Want { shape, guard: None });
        let followed = Followed { want, fingerprint: 0, relations: vec![], types: vec![], generation: Ok(1) };
        let (mut late, plan) =
            (LateDeletes::new(Duration::ZERO, 10), Plan { history: 0, shapes: [(id, followed)].into() });
        assert_eq!(look(&mut late, &plan, 10, 0), [].into());
        for position in [20, 30] {
            late.note(&change(0..MAX_TAGS as u64 + 1), position, &plan, at(0));
        }
        assert_eq!(late.waiting_tags, 0);
        for position in [20, 30] {
            assert_eq!(look(&mut late, &plan, position, 100), all_of(id).into());
        }
    }
}
