//! Whether a backend is failing as a whole, and since when. A URL that fails by itself is no outage.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::clock::Moment;

/// An outage takes failures on this many targets, with no success between them.
const TARGETS: usize = 5;
/// Failures that are further apart than this say nothing of one another.
const MEMORY: Duration = Duration::from_secs(30);

pub struct Outage {
    least_failures: usize,
    /// Healthy traffic only reads this.
    is_failing: AtomicBool,
    streak: Mutex<Option<Streak>>,
}

/// The failures since the last success.
struct Streak {
    first: Moment,
    last: Moment,
    failures: usize,
    targets: Vec<u64>,
    /// The last was a failure to connect, which no one URL causes.
    is_unreachable: bool,
}

impl Outage {
    pub fn new(least_failures: usize) -> Self {
        Self { least_failures, is_failing: AtomicBool::new(false), streak: Mutex::default() }
    }

    pub fn succeeded(&self) {
        if self.is_failing.load(Relaxed) {
            let streak = &mut *self.streak.lock();
            *streak = None;
            self.is_failing.store(false, Relaxed);
        }
    }

    pub fn failed(&self, target: u64, is_unreachable: bool, now: Moment) {
        let streak = &mut *self.streak.lock();
        let streak = streak.get_or_insert(Streak {
            first: now,
            last: now,
            failures: 0,
            targets: vec![],
            is_unreachable,
        });
        self.is_failing.store(true, Relaxed);
        // A backend that has come back is judged afresh.
        if streak.is_unreachable || now > streak.last + MEMORY {
            (streak.failures, streak.targets) = (0, vec![]);
        }
        (streak.last, streak.is_unreachable) = (now, is_unreachable);
        streak.failures += 1;
        if streak.targets.len() < TARGETS && !streak.targets.contains(&target) {
            streak.targets.push(target);
        }
    }

    pub fn began(&self) -> Option<Moment> {
        let is_outage = |streak: &&Streak| {
            streak.is_unreachable
                || (streak.targets.len() == TARGETS && streak.failures >= self.least_failures)
        };
        self.streak.lock().as_ref().filter(is_outage).map(|streak| streak.first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_several_urls_in_a_row_or_a_failure_to_connect() {
        let (outage, now) = (Outage::new(1), Moment::now());
        let fail = |targets: &[u64], at| targets.iter().for_each(|&target| outage.failed(target, false, at));
        fail(&[1; 50], now);
        fail(&[2, 3, 4], now);
        assert_eq!(outage.began(), None);
        fail(&[5], now + MEMORY);
        assert_eq!(outage.began(), Some(now));
        fail(&[6], now + 3 * MEMORY);
        assert_eq!(outage.began(), None);

        outage.succeeded();
        (1..9).for_each(|target| outage.failed(target, true, now + 4 * MEMORY));
        assert_eq!(outage.began(), Some(now + 4 * MEMORY));
        fail(&[1], now + 4 * MEMORY);
        assert_eq!(outage.began(), None);
    }
}
