//! Timeouts for every connection from one timer.
//!
//! A connection only sets flags as it works, so a request reads no clock and arms no timer. A periodic sweep
//! turns the flags into times, and orders the connections that are overdue to close.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Interval, MissedTickBehavior};

/// How long a connection gets to say goodbye once it is overdue, and a surplus one to be refused.
const NOTICE: Duration = Duration::from_secs(2);

/// In rising order of force.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Order {
    Continue,
    /// Close once the requests under way are answered.
    Finish,
    HeadTooSlow,
    Abort,
}

/// What a connection shows the sweep. It holds the connection's place, through a tunnel too.
pub struct Activity {
    /// A request came, or the client took some of a response, since the last sweep.
    pub progressed: AtomicBool,
    /// Part of an HTTP/1 request's head has come.
    pub in_head: AtomicBool,
    /// The last head had both `Content-Length` and `Transfer-Encoding`.
    pub ambiguous: AtomicBool,
    /// Past `max_connections`.
    pub is_surplus: bool,
    /// Requests that are waiting for seawall or the origin, and not for the client.
    owed: AtomicUsize,
    order: AtomicU8,
    pub waker: AtomicWaker,
    _place: OwnedSemaphorePermit,
}

impl Activity {
    #[inline]
    pub fn order(&self) -> Order {
        Order::from_repr(self.order.load(Acquire)).unwrap_or(Order::Abort)
    }

    pub fn is_owed(&self) -> bool {
        self.owed.load(Acquire) > 0
    }

    pub fn give(&self, order: Order) {
        self.order.fetch_max(order as u8, Release);
        self.waker.wake();
    }
}

/// Stops the client's clock while one request is waiting on our side.
pub struct Debt {
    activity: Arc<Activity>,
    owed: bool,
}

impl Debt {
    #[inline]
    pub fn new(activity: Arc<Activity>) -> Self {
        Self { activity, owed: false }
    }

    #[inline]
    pub fn set(&mut self, owed: bool) {
        match (std::mem::replace(&mut self.owed, owed), owed) {
            (false, true) => drop(self.activity.owed.fetch_add(1, Relaxed)),
            (true, false) => {
                self.activity.progressed.store(true, Relaxed);
                self.activity.owed.fetch_sub(1, Release);
            }
            _ => {}
        }
    }
}

impl Drop for Debt {
    #[inline]
    fn drop(&mut self) {
        self.set(false);
    }
}

pub struct Watch {
    idle_timeout: Duration,
    header_timeout: Duration,
    connections: Vec<Watched>,
}

struct Watched {
    activity: Weak<Activity>,
    active: Instant,
    head_began: Option<Instant>,
}

impl Watch {
    pub fn new(idle_timeout: Duration, header_timeout: Duration) -> Self {
        Self { idle_timeout, header_timeout, connections: Vec::new() }
    }

    pub fn sweeps(&self) -> Interval {
        let period = self.idle_timeout.min(self.header_timeout) / 4;
        let mut sweeps =
            tokio::time::interval(period.clamp(Duration::from_millis(10), Duration::from_secs(1)));
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        sweeps
    }

    pub fn add(&mut self, place: OwnedSemaphorePermit, is_surplus: bool) -> Arc<Activity> {
        let activity = Arc::new(Activity {
            progressed: false.into(),
            in_head: false.into(),
            ambiguous: false.into(),
            is_surplus,
            owed: 0.into(),
            order: (Order::Continue as u8).into(),
            waker: AtomicWaker::new(),
            _place: place,
        });
        self.connections.push(Watched {
            activity: Arc::downgrade(&activity),
            active: Instant::now(),
            head_began: None,
        });
        activity
    }

    pub fn sweep(&mut self) {
        let now = Instant::now();
        self.connections.retain_mut(|watched| {
            let Some(activity) = watched.activity.upgrade() else { return false };
            let is_owed = activity.is_owed();
            if (activity.progressed.swap(false, Relaxed) || is_owed) && !activity.is_surplus {
                (watched.active, watched.head_began) = (now, None);
            } else if activity.in_head.load(Relaxed) {
                watched.head_began.get_or_insert(now);
            }
            let idle = now - watched.active;
            if idle > if activity.is_surplus { NOTICE } else { self.idle_timeout + NOTICE } {
                activity.give(Order::Abort);
            } else if watched.head_began.is_some_and(|began| now - began > self.header_timeout) {
                activity.give(Order::HeadTooSlow);
            } else if idle > self.idle_timeout {
                activity.give(Order::Finish);
            }
            true
        });
    }

    pub fn drain(&self) {
        self.give_all(Order::Finish);
    }

    pub fn abort(&self) {
        self.give_all(Order::Abort);
    }

    fn give_all(&self, order: Order) {
        let mut all: Vec<_> =
            self.connections.iter().filter_map(|watched| watched.activity.upgrade()).collect();
        // Those with an answer on its way come first.
        all.sort_by_cached_key(|activity| !activity.is_owed());
        all.iter().for_each(|activity| activity.give(order));
    }
}
