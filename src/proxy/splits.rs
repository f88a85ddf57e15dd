//! Noticing a header that splits a route's keys, such as a request id that seawall has not heard of.
//!
//! When a URL is fetched under a new key, its unknown headers are compared with those of its last such fetch.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::hash::BuildHasher;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Proxy, Visit};
use crate::cache::Entry;
use crate::config::{Policy, Route};
use crate::route::KeyFields;

/// URLs whose last fetch is remembered.
const URLS: usize = 4096;
/// Headers that are watched on one route. Clients choose them, so the least suspect makes way for a new one.
const MAX_HEADERS: usize = 32;
const MAX_NAME_LENGTH: usize = 100;
const RECENT_VALUES: usize = 64;
/// The fetches that a header must have caused before it is named.
const LEAST_FETCHES: u64 = 20;
/// A header with one of these in its name probably chooses the answer, even where two answers happen to be the same.
const CHOOSING_WORDS: &str = "tenant org organization organisation account customer merchant user username workspace \
                              team project site shop store company locale lang language currency country region range \
                              prefer accept";

/// What all routes share.
pub struct LastFetches {
    by_url: Box<[Mutex<Option<Fetch>>]>,
    hasher: foldhash::fast::RandomState,
    /// The headers that the log has named.
    logged: Mutex<HashSet<String>>,
}

/// Hashes of a fetch's URL, its body, and the names and values of its unknown headers.
struct Fetch {
    url: u64,
    body: u64,
    headers: SmallVec<(u64, u64), 4>,
}

/// One route's evidence, by header.
#[derive(Default)]
pub struct Splits(Mutex<BTreeMap<String, Evidence>>);

#[derive(Default)]
struct Evidence {
    /// Those of a URL that was fetched before with another value.
    fetches: u64,
    /// Those of them that brought another body.
    other_bodies: u64,
    /// Those of them whose value had been seen before, as a request's id never is.
    known_values: u64,
    recent_values: VecDeque<u64>,
}

impl Default for LastFetches {
    fn default() -> Self {
        let by_url = (0..URLS).map(|_| Mutex::default()).collect();
        Self { by_url, hasher: Default::default(), logged: Mutex::default() }
    }
}

impl Evidence {
    /// Some bodies differ because rows changed in between.
    fn has_same_bodies(&self) -> bool {
        self.other_bodies <= self.fetches / 10
    }

    fn is_enough(&self) -> bool {
        self.fetches >= LEAST_FETCHES && (self.has_same_bodies() || self.known_values <= self.fetches / 50)
    }

    fn advice(&self, name: &str, route: Option<&Route>, policy: &Policy) -> String {
        let ignored: Vec<_> = policy.ignore_headers.iter().map(String::as_str).chain([name]).collect();
        let place = if route.is_some() { "on the route or in [defaults]" } else { "in [defaults]" };
        let answers = if self.has_same_bodies() {
            "The answers were the same whatever it said. Unless it could ever change one, as a tenant's id can, set"
        } else {
            "It is new on every request. The answers differed too, so only if it has no say in them, set"
        };
        format!(
            "The header {name} splits the keys, and has caused at least {} fetches. {answers} this {place}: \
             ignore_headers = {ignored:?}",
            self.fetches
        )
    }
}

impl Splits {
    pub fn advice(&self, route: Option<&Route>, policy: &Policy) -> Vec<String> {
        let headers = self.0.lock();
        let named = headers.iter().filter(|(_, evidence)| evidence.is_enough());
        named.map(|(name, evidence)| evidence.advice(name, route, policy)).collect()
    }

    /// Counts a fetch that the header caused, and gives the evidence against it.
    fn count<T>(&self, name: &str, value: u64, is_other_body: bool, then: impl FnOnce(&Evidence) -> T) -> T {
        let headers = &mut *self.0.lock();
        if headers.len() == MAX_HEADERS && !headers.contains_key(name) {
            let least =
                headers.iter().min_by_key(|(_, evidence)| evidence.fetches).map(|(name, _)| name.clone());
            headers.remove(&least.unwrap_or_default());
        }
        let evidence = headers.entry(name.into()).or_default();
        evidence.fetches += 1;
        evidence.other_bodies += u64::from(is_other_body);
        evidence.known_values += u64::from(evidence.recent_values.contains(&value));
        evidence.recent_values.truncate(RECENT_VALUES - 1);
        evidence.recent_values.push_front(value);
        then(evidence)
    }
}

impl Proxy {
    /// Takes note of a response that was fetched because nothing was stored under `key`.
    pub(super) fn watch_for_splits(&self, visit: &Visit, key: &[u8], entry: &Entry) {
        let (fields, last) = (KeyFields::of(key), &self.core.traffic.last_fetches);
        let headers =
            fields.headers.iter().filter_map(|(name, value)| Some((str::from_utf8(name).ok()?, *value)));
        let unknown: SmallVec<_, 4> =
            headers.filter(|(name, _)| self.router.is_unknown(visit.route, name)).collect();
        if unknown.is_empty() || !entry.response.status().is_success() {
            return;
        }
        let hashed =
            |&(name, value): &(&str, &[u8])| (last.hasher.hash_one(name), last.hasher.hash_one(value));
        let url = last.hasher.hash_one((fields.start, fields.host, fields.target, fields.credentials));
        let body = last.hasher.hash_one(entry.response.body());
        let fetch = Fetch { url, body, headers: unknown.iter().map(hashed).collect() };
        let before = last.by_url[url as usize % URLS].lock().replace(fetch);
        let Some(before) = before.filter(|before| before.url == url) else { return };

        let (route, splits) = match self.route(visit) {
            Some((route, state)) => (Some(route), &state.splits),
            None => (None, &self.off_route_splits),
        };
        let policy = route.map_or(&self.config.defaults, |route| &route.policy);
        for header @ (name, _) in unknown.iter().filter(|header| !before.headers.contains(&hashed(header))) {
            let chooses = |word: &str| CHOOSING_WORDS.split(' ').any(|known| known == word.trim_suffix("id"));
            if name.len() > MAX_NAME_LENGTH || name.split(['-', '_']).any(chooses) {
                continue;
            }
            let advice = splits.count(name, hashed(header).1, before.body != body, |evidence| {
                let is_news =
                    |logged: &mut HashSet<_>| logged.len() < URLS && logged.insert(name.to_string());
                (evidence.is_enough() && is_news(&mut last.logged.lock()))
                    .then(|| evidence.advice(name, route, policy))
            });
            if let Some(advice) = advice {
                tracing::warn!(route = route.map_or("*", |route| route.path.as_str()), "{advice}");
            }
        }
    }
}
