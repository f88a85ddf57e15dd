//! Monotonic time as a plain number, so that it can be compared, stored in an atomic and passed to pure rules.

use std::ops::{Add, Sub};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The process starts a century into the scale, which leaves room for entries older than it.
const START_NANOS: u64 = 100 * 365 * 86_400 * 1_000_000_000;
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A point in this process's monotonic time. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

impl Moment {
    pub const LONG_AGO: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    pub fn now() -> Self {
        Self(START_NANOS) + START.elapsed()
    }

    /// The time from `earlier` to this moment, or zero if it is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    pub fn elapsed(self) -> Duration {
        Self::now().since(self)
    }

    /// Sleeps until this moment, and not at all if it has passed: a timer would round up to a millisecond.
    pub async fn reached(self) {
        let left = self.since(Self::now());
        if !left.is_zero() {
            tokio::time::sleep(left).await;
        }
    }
}

fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

impl Add<Duration> for Moment {
    type Output = Self;
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

/// A shared [`Moment`]. Whoever reads a value also sees all that was done before it was written.
#[derive(Debug, Default)]
pub struct AtomicMoment(AtomicU64);

impl AtomicMoment {
    pub const fn new(moment: Moment) -> Self {
        Self(AtomicU64::new(moment.0))
    }

    pub fn get(&self) -> Moment {
        Moment(self.0.load(Ordering::SeqCst))
    }

    pub fn set(&self, moment: Moment) {
        self.0.store(moment.0, Ordering::SeqCst);
    }

    /// Moves forward to `moment`, never back. Returns the value before.
    pub fn advance(&self, moment: Moment) -> Moment {
        Moment(self.0.fetch_max(moment.0, Ordering::SeqCst))
    }

    /// Lets one caller through per `interval`.
    pub fn claim(&self, now: Moment, interval: Duration) -> bool {
        let last = self.get();
        now >= last + interval && self.advance(now) == last
    }
}

/// Spaces out a repeated step, without delaying a short burst of them. Those who share it go in the order they came.
pub struct Pace {
    interval: Duration,
    burst: Duration,
    next: Mutex<Moment>,
}

impl Pace {
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self { interval, burst: interval * burst, next: Mutex::new(Moment::LONG_AGO) }
    }

    /// When the next step may be taken.
    pub fn next(&self) -> Moment {
        *self.next.lock()
    }

    pub async fn step(&self) {
        self.book(Moment::now()).reached().await;
    }

    /// A turn is booked before it is waited for, so that nobody can take it meanwhile.
    fn book(&self, now: Moment) -> Moment {
        let next = &mut *self.next.lock();
        let turn = (*next).max(now - self.burst);
        *next = turn + self.interval;
        turn
    }
}

/// The pauses between tries, each twice the last.
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    /// Whether there has been no pause since the last success.
    pub fn is_fresh(&self) -> bool {
        self.next == self.first
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.next).await;
        self.next = self.longest.min(self.next * 2);
    }

    /// For work that only ever ends by failing. It counts as a success if it outlasted the longest pause.
    pub async fn pause_after(&mut self, began: Moment) {
        if began.elapsed() > self.longest {
            self.reset();
        }
        self.pause().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pace_lets_a_burst_through_and_then_hands_out_turns_in_order() {
        let (pace, now) = (Pace::new(Duration::from_millis(10), 2), Moment::now());
        let waits = [(); 6].map(|()| pace.book(now).since(now).as_millis());
        assert_eq!(waits, [0, 0, 0, 10, 20, 30]);
    }
}
