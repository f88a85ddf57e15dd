//! Tags that wait to be deleted again, for origins that read from a replica that seawall cannot see.

use std::collections::VecDeque;
use std::time::Duration;

use super::Batch;
use crate::cache::Tag;
use crate::clock::Moment;
use crate::postgres::Lsn;

pub struct SecondDeletes {
    delay: Duration,
    /// When each is due, and the position before the batch that it came from.
    queue: VecDeque<(Moment, Lsn, Vec<Tag>)>,
    position: Lsn,
}

impl SecondDeletes {
    pub fn new(delay: Duration, position: Lsn) -> Self {
        Self { delay, queue: VecDeque::new(), position }
    }

    pub fn next_due(&self) -> Moment {
        self.queue.front().map_or(Moment::NEVER, |(due, ..)| *due)
    }

    /// How many tags wait, and when the oldest had its first delete.
    pub fn depth(&self) -> (usize, Option<Moment>) {
        (
            self.queue.iter().map(|(.., tags)| tags.len()).sum(),
            self.queue.front().map(|(due, ..)| *due - self.delay),
        )
    }

    /// Schedules the batch's own tags, adds those that are due, and sets how far both deletes are done.
    pub fn pass(&mut self, batch: &mut Batch, now: Moment) {
        if !batch.tags.is_empty() && !self.delay.is_zero() {
            self.queue.push_back((now + self.delay, self.position, batch.tags.clone()));
        }
        self.position = batch.position;
        while let Some((.., tags)) = self.queue.pop_front_if(|(due, ..)| *due <= now) {
            batch.tags.extend(tags);
        }
        batch.settled = self.queue.front().map_or(self.position, |(_, before, _)| *before);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_is_settled_only_after_its_second_delete() {
        let at = |millis| Moment::LONG_AGO + Duration::from_millis(millis);
        let mut again = SecondDeletes::new(Duration::from_millis(500), 10);
        let mut pass = |tags: Vec<Tag>, position, now| {
            let mut batch = Batch { tags, position, ..Batch::default() };
            again.pass(&mut batch, at(now));
            (batch.tags, batch.settled)
        };
        assert_eq!(pass(vec![Tag(1)], 20, 0), (vec![Tag(1)], 10));
        assert_eq!(pass(vec![Tag(2)], 30, 100), (vec![Tag(2)], 10));
        assert_eq!(pass(vec![], 40, 500), (vec![Tag(1)], 20));
        assert_eq!(pass(vec![], 50, 600), (vec![Tag(2)], 50));
    }
}
