//! `GET /metrics`: the status, for Prometheus. Every label's values come from the config or from an enum.

use std::fmt::{Debug, Formatter, Result};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use strum::VariantArray;

use super::health::State;
use super::status::{FeedStatus, RouteStatus, Status};
use crate::fleet::FleetStatus;
use crate::instance::Instance;
use crate::origin::{BreakerState, GateStats};
use crate::proxy::Reason;

pub const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn render(instance: &Instance) -> String {
    let mut registry = Registry::with_prefix("seawall");
    let misses = instance.core.traffic.counts.miss_seconds.clone();
    registry.register("miss_duration_seconds", "Time to the headers of responses that were not hits", misses);
    registry.register_collector(Box::new(Scrape(Status::of(instance))));
    let mut page = String::new();
    text::encode(&mut page, &registry).expect("a string takes any text");
    page
}

struct Scrape(Status);

impl Debug for Scrape {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> Result {
        let (status, page) = (&self.0, &mut Page(encoder));
        instance(page, status)?;
        routes(page, status)?;
        origin(page, status)?;
        status.feed.iter().try_for_each(|status| feed(page, status))?;
        status.fleet.iter().try_for_each(|status| fleet(page, status))
    }
}

fn instance(page: &mut Page, status: &Status) -> Result {
    page.gauges("build_info", "The release that is running.", [([("version", status.version)], 1.0)])?;
    page.gauge("uptime_seconds", "Time since the start.", status.uptime_s as f64)?;
    let states =
        State::VARIANTS.iter().map(|&state| ([("state", state.into())], flag(state == status.state)));
    page.gauges("state", "1 for the state that the instance is in.", states)?;
    page.counter("reloads", "Reloads of the config that succeeded.", status.reload.succeeded)?;
    page.gauge("reload_refused", "1 if the last reload was refused.", flag(status.reload.refusal.is_some()))?;
    page.gauge("cache_entries", "Responses in memory.", status.cache.entries as f64)?;
    page.gauge("cache_bytes", "Their size.", status.cache.bytes as f64)?;
    page.gauge("cache_limit_bytes", "The most that they may take.", status.cache.limit_bytes as f64)
}

fn routes(page: &mut Page, status: &Status) -> Result {
    let requests = status.requests();
    let samples = requests.iter().flat_map(|(&route, counts)| {
        Reason::VARIANTS.iter().filter_map(move |reason| {
            let outcome = if reason.is_hit() { "hit" } else { "miss" };
            Some((
                [("route", route), ("outcome", outcome), ("reason", reason.name())],
                *counts.get(reason.name())?,
            ))
        })
    });
    page.counters("requests", "Requests answered. The route * stands for requests on no route.", samples)?;
    let by_route = |count: fn(&RouteStatus) -> u64| {
        status.by_path(count).into_iter().map(|(route, count)| ([("route", route)], count))
    };
    let problems =
        by_route(|route| route.problem.is_some().into()).map(|(route, count)| (route, flag(count > 0)));
    page.gauges("route_degraded", "1 if the feed does not cover the route, or its guard is off.", problems)?;
    page.counters("widened", "Fills that had to depend on a whole table.", by_route(|route| route.widened))?;
    page.counters("audit_checks", "Hits compared with the origin.", by_route(|route| route.audit.checked))?;
    page.counters(
        "audit_mismatches",
        "Those that differed from it.",
        by_route(|route| route.audit.mismatches),
    )?;
    let guards = || status.guards.iter().map(|guard| ([("key", guard.key.as_str())], guard));
    page.gauges("guard_ready", "1 if its filter is built.", guards().map(|(key, it)| (key, flag(it.ready))))?;
    page.gauges("guard_keys", "Keys in a guard's filter.", guards().map(|(key, it)| (key, it.keys as f64)))?;
    page.gauges("guard_bytes", "The filter's size.", guards().map(|(key, it)| (key, it.bytes as f64)))
}

fn origin(page: &mut Page, status: &Status) -> Result {
    let gates =
        [([("class", "fill")], status.origin.fills), ([("class", "pass")], status.origin.passthrough)];
    let level = |read: fn(GateStats) -> usize| gates.map(|(class, gate)| (class, read(gate) as f64));
    page.counters(
        "origin_requests",
        "Requests to the origin.",
        gates.map(|(class, it)| (class, it.admitted)),
    )?;
    page.counters(
        "origin_shed",
        "Requests that found no room.",
        gates.map(|(class, it)| (class, it.refused)),
    )?;
    page.gauges("origin_in_flight", "Requests that the origin is working on.", level(|gate| gate.in_flight))?;
    page.gauges("origin_limit", "The most that it may have.", level(|gate| gate.limit))?;
    page.gauges("origin_queued", "Requests that wait their turn.", level(|gate| gate.queued))?;
    let breakers = (status.origin.breakers.iter())
        .map(|(route, state)| ([("route", route.as_str())], flag(*state == BreakerState::Open)));
    page.gauges("origin_circuit_open", "1 while the route's circuit breaker is open.", breakers)
}

fn feed(page: &mut Page, feed: &FeedStatus) -> Result {
    let lag = feed.confirmed_ms_ago.map(|millis| ([], seconds(millis)));
    page.gauges("feed_lag_seconds", "Everything committed longer ago than this has been applied.", lag)?;
    let retained = feed.retained_wal_bytes.map(|bytes| ([], bytes as f64));
    page.gauges("retained_wal_bytes", "WAL that the slot holds back. Only its holder reports it.", retained)?;
    page.gauge("retained_wal_limit_bytes", "The most that it may.", feed.max_retained_wal_bytes as f64)?;
    page.counter("invalidations", "Tags invalidated.", feed.invalidations)?;
    page.gauge(
        "second_deletes_queued",
        "Batches that await their second delete.",
        feed.second_deletes.depth as f64,
    )
}

fn fleet(page: &mut Page, fleet: &FleetStatus) -> Result {
    let queue = &fleet.retry_queue;
    page.gauge("leader", "1 on the instance that holds the slot.", flag(fleet.role == "leader"))?;
    page.gauge("redis_up", "1 while requests can use Redis.", flag(fleet.redis_problem.is_none()))?;
    page.counter("redis_failures", "Commands that failed or timed out.", fleet.redis_failures)?;
    page.gauge(
        "retry_queue_batches",
        "Batches of invalidations that Redis has yet to take.",
        queue.depth as f64,
    )?;
    page.gauge("retry_queue_age_seconds", "The age of the oldest.", seconds(queue.oldest_ms))?;
    page.counter("retry_queue_failures", "Attempts to record a batch that failed.", queue.failures)
}

fn flag(is_set: bool) -> f64 {
    is_set.into()
}

fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}

struct Page<'a>(DescriptorEncoder<'a>);

type Labels<'a, const N: usize> = [(&'static str, &'a str); N];

impl Page<'_> {
    fn gauge(&mut self, name: &str, help: &str, value: f64) -> Result {
        self.gauges(name, help, [([], value)])
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) -> Result {
        self.counters(name, help, [([], value)])
    }

    fn gauges<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a, N>, f64)>,
    ) -> Result {
        let samples = samples.into_iter().map(|(labels, value)| (labels, ConstGauge::new(value)));
        self.family(name, help, MetricType::Gauge, samples)
    }

    fn counters<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a, N>, u64)>,
    ) -> Result {
        let samples = samples.into_iter().map(|(labels, value)| (labels, ConstCounter::new(value)));
        self.family(name, help, MetricType::Counter, samples)
    }

    fn family<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        mut samples: impl Iterator<Item = (Labels<'a, N>, impl EncodeMetric)>,
    ) -> Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        if N == 0 {
            return samples.next().map_or(Ok(()), |(_, metric)| metric.encode(family));
        }
        samples.try_for_each(|(labels, metric)| metric.encode(family.encode_family(&labels)?))
    }
}
