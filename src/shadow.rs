//! What shadow mode learns: how a config would do, and what would make it do better.

use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;

use moka::sync::Cache;
use parking_lot::Mutex;
use serde::Serialize;

use crate::cache::Entry;
use crate::clock::Moment;
use crate::config::Route;
use crate::route::{KeyPart, PartKind};

/// Names and paths that are counted, each. Clients choose them, so the least seen make way for new ones.
const MAX_NAMES: usize = 500;
const MAX_NAME_LENGTH: usize = 200;
/// The parts of one request that are tried without.
const MAX_PARTS: usize = 24;
const REMEMBERED_KEYS: u64 = 200_000;
const SHOWN: usize = 20;

pub struct Survey {
    routes: Mutex<BTreeMap<String, Counts>>,
    unrouted: Mutex<Busiest<()>>,
    /// By the hash of a key with one part or none left out: the hash of its response, and until when that is fresh.
    responses: Cache<u64, (u64, Moment)>,
    hasher: foldhash::fast::RandomState,
}

#[derive(Default)]
struct Counts {
    would: BTreeMap<&'static str, u64>,
    hits: u64,
    /// By setting and name: the misses that would have been hits, and how many of those had another body.
    ignoring: Busiest<u64>,
}

#[derive(Default)]
struct Busiest<T>(HashMap<String, (u64, T)>);

#[derive(Serialize)]
pub struct Report {
    pub routes: Vec<RouteReport>,
    /// GET paths that match no route, busiest first, with their ids taken out.
    pub unrouted: Vec<(String, u64)>,
}

#[derive(Serialize)]
pub struct RouteReport {
    pub path: String,
    pub hit_rate: f64,
    /// What would have happened, by reason.
    pub would: BTreeMap<&'static str, u64>,
    pub gains: Vec<Gain>,
}

#[derive(Serialize)]
pub struct Gain {
    /// Such as `ignore_headers: x-client-build`.
    pub setting: String,
    /// What it would add to the route's hit rate.
    pub hit_rate: f64,
    /// The share of those hits in which the origin's answer differed. Unless it is zero, the part matters.
    pub differing: f64,
}

impl<T: Default> Busiest<T> {
    fn count(&mut self, name: String) -> &mut T {
        if self.0.len() >= MAX_NAMES && !self.0.contains_key(&name) {
            let mut counts: Vec<u64> = self.0.values().map(|(count, _)| *count).collect();
            let median = *counts.select_nth_unstable(MAX_NAMES / 2).1;
            self.0.retain(|_, (count, _)| *count > median);
        }
        let (count, value) = self.0.entry(name.chars().take(MAX_NAME_LENGTH).collect()).or_default();
        *count += 1;
        value
    }

    fn top(&self) -> Vec<(&String, &(u64, T))> {
        let mut all: Vec<_> = self.0.iter().collect();
        all.sort_by_key(|(name, (count, _))| (std::cmp::Reverse(*count), *name));
        all.truncate(SHOWN);
        all
    }
}

impl Default for Survey {
    fn default() -> Self {
        let responses = Cache::builder()
            .max_capacity(REMEMBERED_KEYS)
            .eviction_policy(moka::policy::EvictionPolicy::lru());
        Self {
            routes: Mutex::default(),
            unrouted: Mutex::default(),
            responses: responses.build(),
            hasher: Default::default(),
        }
    }
}

impl Survey {
    pub fn unrouted(&self, path: &str) {
        let is_id = |segment: &str| {
            let digits = segment.bytes().filter(u8::is_ascii_digit).count();
            digits > 0 && (digits == segment.len() || segment.len() >= 8)
        };
        let segments: Vec<_> =
            path.split('/').map(|segment| if is_id(segment) { "{id}" } else { segment }).collect();
        self.unrouted.lock().count(segments.join("/"));
    }

    pub fn would(&self, route: &Route, outcome: &'static str, is_hit: bool) {
        let mut routes = self.routes.lock();
        let counts = routes.entry(route.path.to_string()).or_default();
        *counts.would.entry(outcome).or_default() += 1;
        counts.hits += u64::from(is_hit);
    }

    /// Remembers a key's response. If the key was new, asks for each part whether it would have been without it.
    pub fn key(&self, route: &Route, parts: &[KeyPart], entry: &Entry, was_new: bool) {
        let hash_without = |left_out: Option<&KeyPart>| {
            let kept: Vec<_> = parts.iter().filter(|part| Some(*part) != left_out).collect();
            self.hasher.hash_one((route.fingerprint, kept))
        };
        let response = (self.hasher.hash_one(entry.response.body()), entry.life.grace_until);
        for (part, setting) in parts.iter().filter_map(|part| Some((part, setting(part)?))).take(MAX_PARTS) {
            let key = hash_without(Some(part));
            if let Some((body, _)) =
                self.responses.get(&key).filter(|(_, until)| was_new && Moment::now() < *until)
            {
                let mut routes = self.routes.lock();
                *routes.entry(route.path.to_string()).or_default().ignoring.count(setting) +=
                    u64::from(body != response.0);
            }
            self.responses.insert(key, response);
        }
        self.responses.insert(hash_without(None), response);
    }

    pub fn report(&self) -> Report {
        let share = |part: u64, whole: u64| (1000.0 * part as f64 / whole.max(1) as f64).round() / 1000.0;
        let route = |(path, counts): (&String, &Counts)| {
            let total = counts.would.values().sum();
            let gains = counts.ignoring.top().into_iter().map(|(setting, (hits, differing))| Gain {
                setting: setting.clone(),
                hit_rate: share(*hits, total),
                differing: share(*differing, *hits),
            });
            RouteReport {
                path: path.clone(),
                hit_rate: share(counts.hits, total),
                would: counts.would.clone(),
                gains: gains.collect(),
            }
        };
        Report {
            routes: self.routes.lock().iter().map(route).collect(),
            unrouted: self
                .unrouted
                .lock()
                .top()
                .into_iter()
                .map(|(path, (count, ()))| (path.clone(), *count))
                .collect(),
        }
    }
}

/// The setting that would leave a part out of the key.
fn setting(part: &KeyPart) -> Option<String> {
    let list = match part.kind {
        PartKind::Header => "ignore_headers",
        PartKind::Cookie => "ignore_cookies",
        PartKind::Query => "ignore_query",
        PartKind::Credential => return Some("credentials: public".into()),
        PartKind::Scheme | PartKind::Host | PartKind::Path | PartKind::Encoding => return None,
    };
    Some(format!("{list}: {}", part.name))
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for route in &self.routes {
            let reasons: Vec<_> =
                route.would.iter().map(|(reason, count)| format!("{reason} {count}")).collect();
            writeln!(f, "{} would hit {:.1}%: {}", route.path, 100.0 * route.hit_rate, reasons.join(", "))?;
            for Gain { setting, hit_rate, differing } in &route.gains {
                let (gain, differing) = (100.0 * hit_rate, 100.0 * differing);
                writeln!(
                    f,
                    "  {setting:?} would add {gain:.1}%, and the answer differed in {differing:.1}% of those"
                )?;
            }
        }
        self.unrouted
            .iter()
            .try_for_each(|(path, count)| writeln!(f, "{path:?} has no route: {count} requests"))
    }
}
