//! Many instances as one cache, through Redis.
//!
//! Whoever holds the replication slot leads, and records each batch in a chain that the others follow. They connect to
//! Postgres only briefly, to vet a leader or to stand for election, unless they have replicas to poll. The [`Store`] is
//! the tier of entries that they all share. An instance that finds the Redis or the slot in the hands of another
//! deployment stays out.

mod budget;
mod chain;
mod election;
mod eviction;
mod filters;
mod follower;
#[cfg(test)]
mod fuzz;
mod gate;
mod inbox;
mod index;
mod inspection;
mod keys;
mod leader;
mod link;
mod lock;
mod outside;
mod packed;
mod place;
mod queue;
mod recorder;
mod remove;
mod source;
mod status;
mod store;
mod sweep;
mod trial;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

pub use budget::{Budget, NO_ROOM, Space};
pub use gate::Gate;
pub use inspection::{Inspection, inspect};
pub use keys::Keys;
pub use link::{Address, Connection, within};
pub use lock::{Attempt, Claim};
pub use outside::Obstacle;
pub use remove::remove_keys;
pub use status::{FleetStatus, QueueStatus};
pub use store::{Found, Store};

use self::chain::{Chain, Head, KEEPALIVE, Message};
use self::leader::Deposed;
use self::link::Link;
use self::source::Source;
use crate::clock::{AtomicMoment, Backoff, Moment};
use crate::config;
use crate::feed::{Ask, Feed, Plan};
use crate::guard::Guards;

/// For the commands that keep the fleet together, which no request waits for directly.
const CONTROL_TIMEOUT: Duration = Duration::from_secs(1);
/// How often each instance reminds the leader of the shapes that it needs.
const WANTS_INTERVAL: Duration = Duration::from_secs(5);
/// Before an instance that has led stands again.
const RETURN: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));

/// How this instance's tokens relate to those in Redis.
#[derive(Clone, Copy)]
struct Standing {
    /// The last record that is known to be in Redis and to have been applied here.
    head: Option<Head>,
    /// On the leader, when it applied the oldest batch that Redis has yet to take.
    unrecorded_since: Moment,
}

impl Default for Standing {
    fn default() -> Self {
        Self { head: None, unrecorded_since: Moment::NEVER }
    }
}

#[derive(Clone, Default)]
struct Report {
    leading: bool,
    obstacle: Option<Obstacle>,
    queued: usize,
    append_failures: u64,
}

pub struct Fleet {
    pub store: Arc<Store>,
    pub keys: Keys,
    feed: Arc<Feed>,
    guards: Arc<Guards>,
    address: Arc<Address>,
    control: Link,
    source: Source,
    standing: Arc<Mutex<Standing>>,
    /// The stream's id of the last record applied.
    bookmark: Mutex<Option<String>>,
    /// When a leader was last heard from.
    heard: AtomicMoment,
    report: Mutex<Report>,
}

impl Fleet {
    pub fn new(
        name: &str,
        redis: &config::Redis,
        feed: Arc<Feed>,
        guards: Arc<Guards>,
    ) -> anyhow::Result<Self> {
        let address = Arc::new(Address::new(redis)?);
        let (keys, standing) = (Keys::new(name, address.database()), Arc::default());
        Ok(Self {
            store: Arc::new(Store::new(redis, &address, keys.clone(), feed.clone(), Arc::clone(&standing))),
            control: Link::new(&address),
            bookmark: Mutex::default(),
            source: Source::new(feed.settings().database.clone(), feed.settings().slot.clone()),
            heard: AtomicMoment::default(),
            report: Mutex::default(),
            keys,
            feed,
            guards,
            address,
            standing,
        })
    }

    /// Keeps the connections that requests use up, and Redis within its budget. Run it on the runtime that serves them.
    pub async fn tend_store(&self) {
        let probe = self.keys.control("probe");
        tokio::join!(
            self.store.gate.probe_forever(&probe),
            upkeep::keep_budget(self),
            sweep::sweep_forever(self)
        );
    }

    /// Takes part in the fleet, or stays out while it must, until `shutdown`.
    pub async fn run(&self, mut asks: mpsc::Receiver<Ask>, shutdown: &CancellationToken) {
        loop {
            // These futures are too large to move about on a thread's stack.
            let obstacle = tokio::select! {
                obstacle = Box::pin(self.take_part(&mut asks, shutdown)) => obstacle,
                why = Box::pin(trial::until_refused(self)) => Some(Obstacle::Refused(why)),
                () = self.announce_needs() => None,
            };
            let Some(obstacle) = obstacle else { return };
            let stay_out = Box::pin(outside::stay_out(self, obstacle, &mut asks));
            if shutdown.run_until_cancelled(stay_out).await.is_none() {
                return;
            }
        }
    }

    /// Follows, and leads whenever the slot falls free, until `shutdown` or an obstacle.
    async fn take_part(
        &self,
        asks: &mut mpsc::Receiver<Ask>,
        shutdown: &CancellationToken,
    ) -> Option<Obstacle> {
        // A leader that is there gets a moment to make itself heard.
        self.heard.set(Moment::now() - KEEPALIVE);
        let (mut dead_end, mut led_since, mut backoff) = (None, None, RETURN);
        loop {
            // It follows during the pause, since another instance may do better.
            let campaign = async {
                if let Some(began) = led_since {
                    backoff.pause_after(began).await;
                }
                Box::pin(election::campaign(self, dead_end.take())).await
            };
            let mandate = tokio::select! {
                outcome = campaign => match outcome {
                    Ok(mandate) => mandate,
                    Err(obstacle) => return Some(obstacle),
                },
                () = Box::pin(follower::follow(self, asks)) => return None,
                () = shutdown.cancelled() => return None,
            };
            led_since = Some(Moment::now());
            tracing::info!("this instance leads the fleet");
            self.report(|report| report.leading = true);
            let ended = Box::pin(leader::lead(self, mandate, asks, shutdown)).await;
            self.report(|report| report.leading = false);
            *self.bookmark.lock() = None;
            if matches!(&ended, Deposed::Postgres(problem) if problem.rules_out_resuming()) {
                dead_end = Some(Plan::clone(&self.feed.plan()));
            }
            match ended {
                Deposed::Shutdown => return None,
                ended => self.feed.failed(&ended),
            }
        }
    }

    /// Tells the leader which shapes and filters this instance needs: often while it lacks any, then now and then.
    async fn announce_needs(&self) {
        let (wants_said, filters_said) = (AtomicMoment::default(), AtomicMoment::default());
        loop {
            let (wants, plan, now) = (self.feed.wants(), self.feed.plan(), Moment::now());
            let followed = wants
                .iter()
                .all(|(id, want)| plan.shapes.get(id).is_some_and(|f| f.want.guard >= want.guard));
            if wants_said.claim(now, WANTS_INTERVAL) || !followed {
                self.publish(&Message::Wants(wants.into_values().collect())).await;
            }
            for guard in
                self.guards.all().iter().filter(|guard| guard.needs_filter() && !guard.is_preparing())
            {
                if filters_said.get() == now || filters_said.claim(now, 3 * KEEPALIVE) {
                    self.publish(&Message::NeedFilter { shape: guard.id, held: guard.build() }).await;
                }
            }
            tokio::time::sleep(KEEPALIVE).await;
        }
    }

    /// False if Redis failed. A message that is lost goes unanswered, which its sender is ready for.
    async fn publish(&self, message: &Message) -> bool {
        let Some(head) = self.standing.lock().head else { return true };
        let publish = |redis| chain::publish(redis, &self.keys, head.term, message);
        self.control.run(CONTROL_TIMEOUT, publish).await.is_ok()
    }

    /// The chain, if a leader could add to it through `link`.
    async fn writable_chain(&self, link: &Link) -> Option<Chain> {
        link.probe(&self.keys.control("probe"), CONTROL_TIMEOUT).await.ok()?;
        link.run(CONTROL_TIMEOUT, |redis| chain::read_head(redis, &self.keys)).await.ok()
    }

    /// Takes up the chain at `head` after batches were missed.
    ///
    /// A request reads its epoch and the head at different times, so Redis is not believed in between. With the old
    /// epoch and the new head, it would believe a token that a rewind has brought back. With the new epoch and the old
    /// head, it would believe a Redis that lacks the batches that were missed.
    fn start_epoch(&self, head: Option<Head>, plan: Plan) {
        self.standing.lock().head = None;
        self.feed.resume_after_gap(plan);
        self.standing.lock().head = head;
    }

    fn report<T>(&self, access: impl FnOnce(&mut Report) -> T) -> T {
        access(&mut self.report.lock())
    }

    /// Waits until all that this instance has applied so far is on its way to every other. False if there is no such prospect.
    pub async fn recorded(&self) -> bool {
        if self.report(|report| report.obstacle == Some(Obstacle::OtherDatabase)) {
            return outside::is_only_instance(self).await == Ok(true);
        }
        let now = Moment::now();
        while self.standing.lock().unrecorded_since <= now {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.standing.lock().head.is_some()
    }
}
