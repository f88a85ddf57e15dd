//! A circuit breaker: stops sending to a backend that only fails, probes it, and lets traffic back gradually.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

/// It opens after this many failures with no success between them,
pub const FAILURES_TO_OPEN: u32 = 20;
/// spread over this many targets: one URL that always fails says nothing about the others.
const TARGETS_TO_OPEN: usize = 5;
const TARGETS_REMEMBERED: usize = 64;
/// Doubles with each probe that is still unanswered, so that a backend that hangs collects few.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// The requests allowed at once after a good probe. Each success allows one more, which doubles them every round trip.
const FIRST_ALLOWANCE: u32 = 8;
const FULL_ALLOWANCE: u32 = 128;
/// A quiet route would take long to earn the full allowance, and then refuse its first burst.
const RECOVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum State {
    #[default]
    Closed,
    Recovering,
    Open,
}

#[derive(Default)]
pub struct Breaker {
    /// False while it is closed and the last outcome was a success. Healthy traffic only reads this.
    troubled: AtomicBool,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    phase: Phase,
    failures: u32,
    /// The targets of those failures.
    suspects: VecDeque<u64>,
    /// Requests let through while not closed, and still under way.
    trials: u32,
}

#[derive(Default)]
enum Phase {
    #[default]
    Closed,
    /// Suspects take turns apart from other targets, or a popular broken URL would use up every probe.
    Open {
        probed_suspect: Instant,
        probed_other: Instant,
    },
    Recovering {
        allowance: u32,
        since: Instant,
    },
}

/// How a request got through. A `Trial` must be followed by [`Breaker::end_trial`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Normal,
    Trial,
}

impl Breaker {
    pub fn enter(&self, target: u64) -> Option<Entry> {
        if !self.troubled.load(Relaxed) {
            return Some(Entry::Normal);
        }
        let mut inner = self.inner.lock();
        inner.settle();
        let (trials, is_suspect) = (inner.trials, inner.suspects.contains(&target));
        match &mut inner.phase {
            Phase::Closed => return Some(Entry::Normal),
            Phase::Open { probed_suspect, probed_other } => {
                let probed = if is_suspect { probed_suspect } else { probed_other };
                if probed.elapsed() < PROBE_INTERVAL * (1 << trials.min(4)) {
                    return None;
                }
                *probed = Instant::now();
            }
            Phase::Recovering { allowance, .. } if trials >= *allowance => return None,
            Phase::Recovering { .. } => {}
        }
        inner.trials += 1;
        Some(Entry::Trial)
    }

    pub fn end_trial(&self) {
        self.inner.lock().trials -= 1;
    }

    /// True if this ends an outage.
    pub fn succeeded(&self) -> bool {
        if !self.troubled.load(Relaxed) {
            return false;
        }
        let mut inner = self.inner.lock();
        let (was_open, hung) = (matches!(inner.phase, Phase::Open { .. }), inner.trials.saturating_sub(1));
        inner.failures = 0;
        inner.suspects.clear();
        match &mut inner.phase {
            Phase::Closed => self.troubled.store(false, Relaxed),
            Phase::Open { .. } => {
                inner.phase = Phase::Recovering { allowance: FIRST_ALLOWANCE + hung, since: Instant::now() };
            }
            Phase::Recovering { allowance, .. } => *allowance += 1,
        }
        was_open
    }

    /// True if this opens the breaker.
    pub fn failed(&self, target: u64) -> bool {
        let mut inner = self.inner.lock();
        self.troubled.store(true, Relaxed);
        inner.failures = inner.failures.saturating_add(1);
        if !inner.suspects.contains(&target) {
            if inner.suspects.len() == TARGETS_REMEMBERED {
                inner.suspects.pop_front();
            }
            inner.suspects.push_back(target);
        }
        let opens = inner.suspects.len() >= TARGETS_TO_OPEN
            && match inner.phase {
                Phase::Closed => inner.failures >= FAILURES_TO_OPEN,
                Phase::Recovering { .. } => true,
                Phase::Open { .. } => false,
            };
        if opens {
            let now = Instant::now();
            inner.phase = Phase::Open { probed_suspect: now, probed_other: now };
        }
        opens
    }

    pub fn state(&self) -> State {
        let mut inner = self.inner.lock();
        inner.settle();
        match inner.phase {
            Phase::Closed => State::Closed,
            Phase::Open { .. } => State::Open,
            Phase::Recovering { .. } => State::Recovering,
        }
    }
}

impl Inner {
    fn settle(&mut self) {
        if let Phase::Recovering { allowance, since } = self.phase
            && (allowance >= FULL_ALLOWANCE || since.elapsed() >= RECOVERY)
        {
            self.phase = Phase::Closed;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn open() -> Breaker {
        let breaker = Breaker::default();
        let opened = (0..u64::from(FAILURES_TO_OPEN)).filter(|&target| breaker.failed(target)).count();
        assert_eq!((opened, breaker.state()), (1, State::Open));
        breaker
    }

    #[tokio::test(start_paused = true)]
    async fn one_bad_url_or_scattered_failures_leave_it_closed() {
        let breaker = Breaker::default();
        assert!(!(0..1000).any(|_| breaker.failed(7)));
        for target in 0..1000 {
            assert!(!if target % 10 == 0 { breaker.succeeded() } else { breaker.failed(target) });
        }
        assert_eq!(breaker.enter(7), Some(Entry::Normal));
    }

    #[tokio::test(start_paused = true)]
    async fn a_popular_bad_url_cannot_take_every_probe() {
        let breaker = open();
        assert_eq!((breaker.enter(0), breaker.enter(99)), (None, None));
        advance(PROBE_INTERVAL).await;
        assert_eq!(breaker.enter(0), Some(Entry::Trial));
        breaker.failed(0);
        breaker.end_trial();
        assert_eq!((breaker.enter(0), breaker.enter(99)), (None, Some(Entry::Trial)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_backend_that_hangs_collects_few_probes() {
        let breaker = open();
        let mut probes = 0;
        for target in 100..400 {
            advance(Duration::from_millis(100)).await;
            probes += breaker.enter(target).into_iter().count();
        }
        assert_eq!(probes, 6);
    }

    #[tokio::test(start_paused = true)]
    async fn traffic_returns_by_doubling() {
        let breaker = open();
        assert!(breaker.succeeded());
        let mut rounds = Vec::new();
        while breaker.state() == State::Recovering {
            let admitted = std::iter::from_fn(|| breaker.enter(1)).count();
            for _ in 0..admitted {
                breaker.succeeded();
                breaker.end_trial();
            }
            rounds.push(admitted);
        }
        assert_eq!(rounds, [8, 16, 32, 64]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_relapse_reopens_it_sooner() {
        let breaker = open();
        breaker.succeeded();
        assert_eq!((0..).position(|target| breaker.failed(target)), Some(TARGETS_TO_OPEN - 1));
    }
}
