//! The one rule that decides whether a stored response is recent enough for a request.
//!
//! An entry that has not been invalidated is known good as of the start of the last completed barrier, if the
//! feed has covered it since its fill began, and otherwise as of the start of its fill. A gap in the feed starts a
//! new epoch, in which older entries serve only as backups.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::{AtomicMoment, Moment};
use crate::postgres::KeyType;

/// One unbroken stretch of time in which the feed reports every change to a route's tables, or is not following them.
#[derive(Debug)]
pub struct Coverage {
    /// The same on all instances that see this stretch.
    pub generation: u64,
    /// The column types of each of the route's dependencies; empty where rows cannot be told apart.
    pub types: Vec<Vec<KeyType>>,
    /// [`Moment::NEVER`] once the stretch has ended.
    since: AtomicMoment,
    /// Once it has ended, the last heartbeat in it.
    last_heartbeat: AtomicMoment,
}

impl Coverage {
    pub fn begin(generation: u64, types: Vec<Vec<KeyType>>, now: Moment) -> Self {
        Self { generation, types, since: AtomicMoment::new(now), last_heartbeat: AtomicMoment::default() }
    }

    /// Whether a barrier that began at `barrier` speaks for this stretch.
    pub fn includes(&self, barrier: Moment) -> bool {
        barrier >= self.since.get()
    }
}

/// What an entry's freshness rests on, apart from its lifetime.
#[derive(Clone, Debug)]
pub enum Basis {
    /// It depends on no table.
    TimeOnly,
    /// It depends on tables that the feed was not following when the fill began.
    Uncovered(Arc<Coverage>),
    Covered(Arc<Coverage>),
}

impl Basis {
    pub fn uncovered() -> Self {
        Self::Uncovered(Arc::new(Coverage::begin(0, vec![], Moment::LONG_AGO)))
    }

    /// For an entry from another epoch.
    pub fn lapsed() -> Self {
        Self::Uncovered(Arc::new(Coverage::begin(0, vec![], Moment::NEVER)))
    }

    pub fn generation(&self) -> Option<u64> {
        match self {
            Self::Covered(coverage) => Some(coverage.generation),
            Self::TimeOnly | Self::Uncovered(_) => None,
        }
    }

    /// Ends the stretch, for every entry that rests on it. `heartbeat` is the last that has passed.
    pub fn end(&self, heartbeat: Moment) {
        let Some(stretch) = self.stretch() else { return };
        if stretch.includes(heartbeat) {
            stretch.last_heartbeat.set(heartbeat);
        }
        stretch.since.set(Moment::NEVER);
    }

    /// The last moment at which the feed vouched for the entries that rest on this.
    pub fn confirmed_at(&self, progress: &Progress) -> Moment {
        let heartbeat = progress.heartbeat.get();
        match self {
            Self::Covered(stretch) if stretch.includes(heartbeat) => heartbeat,
            Self::Covered(stretch) => stretch.last_heartbeat.get(),
            Self::TimeOnly | Self::Uncovered(_) => Moment::LONG_AGO,
        }
    }

    pub fn has_lapsed(&self) -> bool {
        self.stretch().is_some_and(|stretch| stretch.since.get() == Moment::NEVER)
    }

    fn stretch(&self) -> Option<&Coverage> {
        match self {
            Self::TimeOnly => None,
            Self::Covered(stretch) | Self::Uncovered(stretch) => Some(stretch),
        }
    }
}

/// How far this instance has confirmed that it is caught up.
#[derive(Debug, Default)]
pub struct Progress {
    /// Every row change committed before this has been applied.
    pub barrier: AtomicMoment,
    /// Every schema change committed before this has been applied too.
    pub heartbeat: AtomicMoment,
    /// Every schema change to a guarded table committed before this has been applied too.
    pub guards: AtomicMoment,
    /// When the origin answered the latest write that this instance has passed on to its client.
    pub own_write: AtomicMoment,
}

/// What one request must reflect, and what was confirmed when it looked.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// Row changes committed before this must show.
    pub rows: Moment,
    /// Schema changes committed before this must show.
    schema: Moment,
    barrier: Moment,
    heartbeat: Moment,
    /// Invalidations up to this moment count against an entry. Later ones came too late to matter.
    looked: Moment,
}

impl Progress {
    /// The demand of a request that began at `began`. Take it before reading any token.
    pub fn demand(&self, began: Moment, max_staleness: Duration, strict: bool) -> Demand {
        let schema = began - max_staleness;
        let rows = if strict { began } else { schema.max(self.own_write.get()) };
        let (barrier, heartbeat) = (self.barrier.get(), self.heartbeat.get());
        Demand { rows, schema, barrier, heartbeat, looked: Moment::NEVER - Duration::from_nanos(1) }
    }
}

impl Demand {
    /// The same demand, held against what is confirmed by now.
    pub fn renewed(self, progress: &Progress) -> Self {
        let fresh = progress.demand(Moment::LONG_AGO, Duration::ZERO, true);
        Self { rows: self.rows, schema: self.schema, ..fresh }
    }

    /// For a request that starts to wait at `now`: it can take a result that is overtaken while it waits.
    pub fn waiting_from(self, now: Moment) -> Self {
        Self { looked: now, ..self }
    }

    /// Whether an entry read as of `as_of`, and invalidated at `invalidated`, meets the demand.
    pub fn met_by(&self, basis: &Basis, as_of: Moment, invalidated: Moment) -> bool {
        let known_good = |barrier: Moment| match basis {
            Basis::TimeOnly => Moment::NEVER,
            Basis::Covered(coverage) if coverage.includes(barrier) => barrier.max(as_of),
            _ if basis.has_lapsed() => Moment::LONG_AGO,
            _ => as_of,
        };
        invalidated > self.looked
            && known_good(self.barrier) >= self.rows
            && known_good(self.heartbeat) >= self.schema
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const LIVE: Moment = Moment::NEVER;

    fn at(millis: u64) -> Moment {
        Moment::LONG_AGO + Duration::from_millis(millis)
    }

    fn confirmed(barrier: u64, heartbeat: u64) -> Progress {
        let progress = Progress::default();
        progress.barrier.set(at(barrier));
        progress.heartbeat.set(at(heartbeat));
        progress
    }

    fn covered(since: u64) -> Basis {
        Basis::Covered(Arc::new(Coverage::begin(1, vec![], at(since))))
    }

    #[test]
    fn heartbeats_keep_only_covered_entries_good() {
        let demand = confirmed(9_800, 9_800).demand(at(10_000), SECOND, false);
        let basis = covered(1_000);
        assert!(demand.met_by(&basis, at(2_000), LIVE));
        assert!(!demand.met_by(&basis, at(2_000), at(9_999)));
        assert!(!demand.met_by(&Basis::uncovered(), at(2_000), LIVE));
        assert!(demand.met_by(&Basis::uncovered(), at(9_100), LIVE));
        basis.end(at(9_800));
        assert!(!demand.met_by(&basis, at(9_900), LIVE));
        assert_eq!(basis.confirmed_at(&confirmed(99_000, 99_000)), at(9_800));
    }

    #[test]
    fn barriers_do_not_stand_in_for_heartbeats() {
        let demand = confirmed(9_999, 8_000).demand(at(10_000), SECOND, false);
        assert!(!demand.met_by(&covered(1_000), at(2_000), LIVE));
    }

    #[test]
    fn a_barrier_from_before_a_gap_says_nothing_of_entries_found_after_it() {
        let demand = confirmed(9_800, 9_800).demand(at(10_000), SECOND, false);
        assert!(!demand.met_by(&covered(9_900), Moment::LONG_AGO, LIVE));
    }

    #[test]
    fn own_writes_and_strict_reads_need_a_later_barrier() {
        let (progress, basis) = (confirmed(9_800, 9_800), covered(1_000));
        let met = |strict| progress.demand(at(10_000), SECOND, strict).met_by(&basis, at(2_000), LIVE);
        progress.own_write.set(at(9_900));
        assert_eq!((met(false), met(true)), (false, false));
        progress.barrier.set(at(9_950));
        assert_eq!((met(false), met(true)), (true, false));
        progress.barrier.set(at(10_001));
        assert_eq!((met(false), met(true)), (true, true));
    }

    #[test]
    fn a_waiter_takes_a_result_overtaken_after_it_came_but_not_before() {
        let demand = confirmed(9_800, 9_800).demand(at(10_000), SECOND, false).waiting_from(at(10_000));
        assert!(demand.met_by(&covered(1_000), at(7_000), at(10_500)));
        assert!(!demand.met_by(&covered(1_000), at(9_900), at(9_950)));
    }
}
