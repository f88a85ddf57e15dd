//! Many instances as one cache, through Redis.
//!
//! Whoever holds the replication slot leads, and records each batch in a chain that the others follow. They connect to
//! Postgres only briefly, to vet a leader or to stand for election, unless they have replicas to poll. The [`Store`] is
//! the tier of entries that they all share.

mod chain;
mod election;
mod filters;
mod follower;
#[cfg(test)]
mod fuzz;
mod gate;
mod inbox;
mod keys;
mod leader;
mod link;
mod lock;
mod packed;
mod queue;
mod recorder;
mod remove;
mod source;
mod store;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

pub use gate::Gate;
pub use keys::Keys;
pub use link::{Address, Connection, within};
pub use lock::{Attempt, Claim};
pub use remove::remove_keys;
pub use store::{Found, Store};

use self::chain::{Head, KEEPALIVE, Message};
use self::leader::Deposed;
use self::link::Link;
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
    queued: usize,
    append_failures: u64,
}

#[derive(Serialize)]
pub struct FleetStatus {
    /// `leader` or `follower`.
    pub role: &'static str,
    pub leader_heard: bool,
    /// Why requests are doing without Redis.
    pub redis_problem: Option<String>,
    pub redis_failures: u64,
    pub retry_queue: QueueStatus,
}

#[derive(Serialize)]
pub struct QueueStatus {
    pub depth: usize,
    pub oldest_ms: u64,
    pub failures: u64,
}

pub struct Fleet {
    pub store: Arc<Store>,
    pub keys: Keys,
    feed: Arc<Feed>,
    guards: Arc<Guards>,
    address: Arc<Address>,
    control: Link,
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
            // A leader that is there gets a moment to make itself heard.
            heard: AtomicMoment::new(Moment::now() - KEEPALIVE),
            report: Mutex::default(),
            keys,
            feed,
            guards,
            address,
            standing,
        })
    }

    /// Follows, and leads whenever the slot falls free, until `shutdown`.
    pub async fn run(&self, mut asks: mpsc::Receiver<Ask>, shutdown: &CancellationToken) {
        let roles = async {
            let (mut dead_end, mut led_since, mut backoff) = (None, None, RETURN);
            loop {
                // It follows during the pause, since another instance may do better.
                let campaign = async {
                    if let Some(began) = led_since {
                        backoff.pause_after(began).await;
                    }
                    election::campaign(self, dead_end.take()).await
                };
                let (session, chain) = tokio::select! {
                    won = campaign => won,
                    () = follower::follow(self, &mut asks) => return,
                    () = shutdown.cancelled() => return,
                };
                led_since = Some(Moment::now());
                tracing::info!("this instance leads the fleet");
                self.report(|report| report.leading = true);
                let ended = leader::lead(self, session, chain, &mut asks, shutdown).await;
                self.report(|report| report.leading = false);
                *self.bookmark.lock() = None;
                if matches!(&ended, Deposed::Postgres(problem) if problem.rules_out_resuming()) {
                    dead_end = Some(Plan::clone(&self.feed.plan()));
                }
                match ended {
                    Deposed::Shutdown => return,
                    ended => self.feed.failed(&ended),
                }
            }
        };
        tokio::select! {
            () = roles => {}
            () = self.announce_needs() => {}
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

    /// A message that is lost goes unanswered, which its sender is ready for.
    async fn publish(&self, message: &Message) {
        let mut publish = redis::cmd("PUBLISH");
        publish.arg(self.keys.channel("leader")).arg(chain::encode(message));
        let _ =
            self.control.run(CONTROL_TIMEOUT, async |mut redis| publish.exec_async(&mut redis).await).await;
    }

    async fn redis_is_writable(&self, link: &Link) -> bool {
        link.probe(&self.keys.control("probe"), CONTROL_TIMEOUT).await.is_ok()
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

    /// Waits until Redis has all that this instance has applied so far. False if there is no such prospect.
    pub async fn recorded(&self) -> bool {
        let now = Moment::now();
        while self.standing.lock().unrecorded_since <= now {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.standing.lock().head.is_some()
    }

    pub fn status(&self) -> FleetStatus {
        let report = self.report(|report| report.clone());
        let (redis_problem, redis_failures) = self.store.gate.health();
        let oldest_ms = self.standing.lock().unrecorded_since.elapsed().as_millis() as u64;
        FleetStatus {
            role: if report.leading { "leader" } else { "follower" },
            leader_heard: report.leading || self.heard.get().elapsed() < Duration::from_secs(1),
            redis_problem,
            redis_failures,
            retry_queue: QueueStatus { depth: report.queued, oldest_ms, failures: report.append_failures },
        }
    }
}
