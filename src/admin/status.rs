//! `GET /status`: the instance's health and figures.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::Serialize;

use super::health::{Health, State};
use crate::clock::Moment;
use crate::config::Route;
use crate::feed::Feed;
use crate::fleet::FleetStatus;
use crate::guard::GuardStatus;
use crate::instance::Instance;
use crate::origin;
use crate::proxy::{Findings, RouteState, Tally};
use crate::reload::ReloadStatus;

/// Stands for a route where there is none.
const OFF_ROUTE: &str = "*";

#[derive(Serialize)]
pub struct Status {
    pub state: State,
    pub reason: Option<String>,
    pub version: &'static str,
    pub uptime_s: u64,
    /// Those that serve connections and fills.
    pub tasks: usize,
    pub reload: ReloadStatus,
    pub feed: Option<FeedStatus>,
    pub fleet: Option<FleetStatus>,
    pub cache: CacheStatus,
    pub origin: origin::Stats,
    pub guards: Vec<GuardStatus>,
    pub routes: Vec<RouteStatus>,
    /// Requests on no route, by reason.
    pub off_route: BTreeMap<&'static str, u64>,
    pub off_route_advice: Vec<String>,
    pub shadow: Option<crate::shadow::Report>,
}

#[derive(Serialize)]
pub struct FeedStatus {
    pub slot: String,
    /// This and `retained_wal_bytes` are known only to the instance that holds the slot.
    pub durable_slot: Option<bool>,
    pub retained_wal_bytes: Option<u64>,
    pub max_retained_wal_bytes: u64,
    /// The age of the last heartbeat: everything committed before then has been applied.
    pub confirmed_ms_ago: Option<u64>,
    pub invalidations: u64,
    pub second_deletes: SecondDeletes,
}

#[derive(Serialize)]
pub struct SecondDeletes {
    pub depth: usize,
    pub oldest_ms: u64,
}

#[derive(Serialize)]
pub struct CacheStatus {
    pub entries: u64,
    pub bytes: u64,
    pub limit_bytes: u64,
    pub tags: usize,
}

#[derive(Serialize)]
pub struct RouteStatus {
    pub path: String,
    /// Why its entries last only `max_staleness`, or its guard lets everything through.
    pub problem: Option<String>,
    /// What costs it hits, each with what mends it.
    pub advice: Vec<String>,
    /// By reason.
    pub requests: BTreeMap<&'static str, u64>,
    pub widened: u64,
    pub audit: Findings,
}

impl Status {
    pub fn of(instance: &Instance) -> Self {
        let (proxy, core) = (instance.proxy.load(), &instance.core);
        let fleet = core.fleet.as_ref().map(|fleet| fleet.status());
        let routes = || proxy.config.routes.iter().zip(&proxy.routes);
        let health = Health::of(instance, &proxy, fleet.as_ref());

        let mut origin = core.admission.stats();
        let paths: BTreeSet<_> = routes().map(|(route, _)| route.path.as_str()).chain([OFF_ROUTE]).collect();
        // A route that a reload has dropped leaves its breaker behind.
        origin.breakers.retain(|path, _| paths.contains(path.as_str()));
        let (entries, bytes) = core.memory.usage();
        let route_status = |((route, state), problem): ((&Route, &Arc<RouteState>), _)| RouteStatus {
            path: route.path.to_string(),
            problem,
            advice: state.advice(route),
            requests: by_reason(&state.tally),
            widened: state.widened.load(Ordering::Relaxed),
            audit: state.audit.findings(),
        };
        Self {
            state: health.state,
            reason: health.reason,
            version: env!("CARGO_PKG_VERSION"),
            tasks: tokio::runtime::Handle::current().metrics().num_alive_tasks(),
            uptime_s: instance.started.elapsed().as_secs(),
            reload: instance.reloader.status(),
            feed: core.feed.as_deref().map(feed_status),
            cache: CacheStatus {
                entries,
                bytes,
                limit_bytes: proxy.config.cache.memory,
                tags: core.tokens.count(),
            },
            origin,
            guards: core.guards.all().iter().map(|guard| guard.status()).collect(),
            routes: routes().zip(health.routes).map(route_status).collect(),
            off_route: by_reason(&core.traffic.off_route),
            off_route_advice: proxy.off_route_splits.advice(None, &proxy.config.defaults),
            shadow: core.shadow.as_ref().map(|survey| survey.report()),
            fleet,
        }
    }

    /// By path, since routes that differ only in `query` share one, and then by reason.
    pub fn requests(&self) -> BTreeMap<&str, BTreeMap<&'static str, u64>> {
        let mut requests = BTreeMap::from([(OFF_ROUTE, self.off_route.clone())]);
        for route in &self.routes {
            let sums = requests.entry(&route.path).or_default();
            route.requests.iter().for_each(|(reason, count)| *sums.entry(reason).or_default() += count);
        }
        requests
    }

    pub fn by_path(&self, count: impl Fn(&RouteStatus) -> u64) -> BTreeMap<&str, u64> {
        let mut sums = BTreeMap::new();
        self.routes.iter().for_each(|route| *sums.entry(route.path.as_str()).or_default() += count(route));
        sums
    }
}

fn by_reason(tally: &Tally) -> BTreeMap<&'static str, u64> {
    tally.totals().map(|(reason, count)| (reason.name(), count)).collect()
}

fn feed_status(feed: &Feed) -> FeedStatus {
    let (report, heartbeat) = (feed.report(|report| report.clone()), feed.barriers.progress.heartbeat.get());
    let millis_ago = |moment: Moment| moment.elapsed().as_millis() as u64;
    FeedStatus {
        slot: report.slot.clone().unwrap_or_else(|| feed.settings().slot.clone()),
        durable_slot: report.durable_slot,
        retained_wal_bytes: report.retained_wal,
        max_retained_wal_bytes: feed.settings().max_retained_wal,
        confirmed_ms_ago: (heartbeat > Moment::LONG_AGO).then(|| millis_ago(heartbeat)),
        invalidations: report.invalidations,
        second_deletes: SecondDeletes {
            depth: report.second_deletes,
            oldest_ms: report.oldest_second_delete.map_or(0, millis_ago),
        },
    }
}
