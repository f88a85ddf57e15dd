//! The feed: follows the WAL, and keeps an instance's tokens, coverage and barriers in step with it.
//!
//! A [`Session`] turns the WAL into [`Batch`]es. [`Feed::apply`] takes them, whether they come from this
//! instance's own session or, in a fleet, from the leader's.

mod alone;
mod backlog;
mod barrier;
mod batch;
mod changes;
mod confirmation;
mod harm;
mod health;
mod late_deletes;
mod pause;
mod pipeline;
mod reader;
mod schema_changes;
mod second_deletes;
mod session;
mod slot;
mod survey;
mod visibility;
mod watch;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

pub use alone::run_alone;
pub use barrier::Barriers;
pub use batch::{Ask, Batch, Followed, KeyChanges, Plan, Scope, Want, merge_wants};
pub use pause::Pause;
pub use session::{Resume, Session, Sink};
pub use slot::{SlotState, abandoned_slots, drop_slot, fleet_slot, slots_in_use};
pub use watch::Watch;

use crate::cache::{ShapeId, Tokens};
use crate::clock::Moment;
use crate::config::{self, Config};
use crate::postgres::{Database, Problem, Replicas};

/// Heartbeats per `max_staleness`, so that a few can be late or lost.
const HEARTBEATS: u32 = 5;
const SLOWEST_HEARTBEAT: Duration = Duration::from_millis(200);

pub struct Settings {
    pub database: Database,
    pub replicas: Option<Replicas>,
    pub ignore_standbys: Vec<String>,
    /// Of the publication.
    pub name: String,
    pub slot: String,
    /// Whether other instances take turns with the slot.
    pub shared: bool,
    pub second_delete: Duration,
    pub max_retained_wal: u64,
}

impl Settings {
    pub fn new(config: &Config, postgres: &config::Postgres) -> Result<Self, Problem> {
        let database = Database::new(postgres.url.expose())?;
        let standbys = postgres.replicas.iter().map(|url| Database::new(url.expose()));
        let standbys = standbys.collect::<Result<Vec<_>, _>>()?;
        let (name, shared) = (config.name.clone(), config.redis.is_some());
        Ok(Self {
            replicas: (!standbys.is_empty()).then(|| Replicas::new(&database, &standbys)).transpose()?,
            ignore_standbys: postgres.ignore_standbys.clone(),
            slot: if shared { fleet_slot(&name, &database) } else { slot::lone_slot(&name) },
            second_delete: config.cache.second_delete,
            max_retained_wal: postgres.max_retained_wal,
            database,
            name,
            shared,
        })
    }
}

/// Hears of each batch before any barrier that it answers is released.
pub trait Observer: Send + Sync {
    fn plan(&self, plan: &Plan);
    fn keys(&self, shape: ShapeId, keys: &KeyChanges);
}

/// How this instance's own session is doing, if it has one.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Why the last session ended or could not start.
    pub trouble: Option<String>,
    pub slot: Option<String>,
    pub durable_slot: Option<bool>,
    pub retained_wal: Option<u64>,
    pub second_deletes: usize,
    pub oldest_second_delete: Option<Moment>,
    pub invalidations: u64,
}

pub struct Feed {
    pub barriers: Barriers,
    settings: Settings,
    tokens: Arc<Tokens>,
    watches: Mutex<watch::Watches>,
    needs: Mutex<(BTreeMap<ShapeId, Want>, Duration)>,
    observer: OnceLock<Arc<dyn Observer>>,
    beat_now: Notify,
    report: Mutex<Report>,
}

impl Feed {
    /// The receiver gets this instance's asks, which somebody must carry to a session.
    pub fn new(settings: Settings, tokens: Arc<Tokens>) -> (Self, mpsc::Receiver<Ask>) {
        let (outbox, asks) = mpsc::channel(256);
        let feed = Self {
            barriers: Barriers::new(outbox),
            settings,
            tokens,
            watches: Mutex::default(),
            needs: Mutex::new((BTreeMap::new(), SLOWEST_HEARTBEAT)),
            observer: OnceLock::new(),
            beat_now: Notify::new(),
            report: Mutex::default(),
        };
        (feed, asks)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn tokens(&self) -> &Arc<Tokens> {
        &self.tokens
    }

    pub fn observe(&self, observer: Arc<dyn Observer>) {
        self.observer.get_or_init(|| observer);
    }

    /// Says which shapes this instance's routes need, and the least `max_staleness` among them.
    pub fn need(&self, wants: impl IntoIterator<Item = Want>, max_staleness: Duration) {
        *self.needs.lock() = (merge_wants(wants), SLOWEST_HEARTBEAT.min(max_staleness / HEARTBEATS));
        self.beat_now.notify_one();
    }

    pub fn wants(&self) -> BTreeMap<ShapeId, Want> {
        self.needs.lock().0.clone()
    }

    pub fn heartbeat_interval(&self) -> Duration {
        self.needs.lock().1
    }

    pub fn watch(&self, shapes: Vec<ShapeId>) -> Arc<Watch> {
        self.watches.lock().watch(shapes)
    }

    pub fn plan(&self) -> Arc<Plan> {
        self.watches.lock().plan.clone()
    }

    /// The order matters: whoever sees a barrier pass must find all else already done.
    pub fn apply(&self, batch: &Batch) {
        self.tokens.invalidate(&batch.tags);
        if let Some(plan) = &batch.plan {
            self.adopt(plan.clone());
        }
        if let Some(observer) = self.observer.get() {
            batch.keys.iter().for_each(|(shape, keys)| observer.keys(*shape, keys));
        }
        self.barriers.answered(&batch.answers);
        self.report(|report| report.invalidations += batch.tags.len() as u64);
    }

    /// Starts a new epoch after batches were missed: what is in memory serves only as a backup from now on.
    pub fn resume_after_gap(&self, plan: Plan) {
        self.adopt(Plan::default());
        self.adopt(plan);
    }

    fn adopt(&self, plan: Plan) {
        if let Some(observer) = self.observer.get() {
            observer.plan(&plan);
        }
        if self.watches.lock().adopt(plan, self.barriers.progress.heartbeat.get()) {
            self.beat_now.notify_one();
        }
    }

    /// Keeps asks flowing, for as long as it is polled.
    pub async fn ask_forever(&self) {
        let heartbeats = async {
            loop {
                drop(self.barriers.ask(Scope::Heartbeat, vec![]));
                let _ = tokio::time::timeout(self.heartbeat_interval(), self.beat_now.notified()).await;
            }
        };
        tokio::join!(heartbeats, self.barriers.serve());
    }

    pub fn report<T>(&self, access: impl FnOnce(&mut Report) -> T) -> T {
        access(&mut self.report.lock())
    }

    /// Records why there is no session, and logs it unless it is the same as last time.
    pub fn failed(&self, problem: &dyn std::fmt::Display) {
        let trouble = Some(problem.to_string());
        let earlier = self.report(|report| {
            let invalidations = report.invalidations;
            std::mem::replace(report, Report { trouble: trouble.clone(), invalidations, ..Report::default() })
                .trouble
        });
        if earlier != trouble {
            tracing::error!("the feed is down: {problem}");
        }
    }
}
