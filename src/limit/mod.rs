//! Rate limits: across the fleet while Redis answers, and for each instance otherwise.

mod allowance;
mod client;
mod ledger;

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use http::request::Parts;
use http::{Response, StatusCode};
use ipnet::IpNet;
use redis::Script;
use smallvec::SmallVec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::clock::Moment;
use crate::config::{Algorithm, Config, Counted, RateLimit};
use crate::fleet::Fleet;
use crate::http::{Body, cors, problem};
use crate::route::{Match, Router};
use client::Client;
use ledger::Ledger;

/// In Redis a limit's clients are spread over this many pairs of hashes, which bounds what a flood can store.
const BUCKETS: u64 = 1024;
const PER_GENERATION: usize = 100;
/// Preflights have an allowance of their own, this many times the limit. A browser that is over the limit can then
/// still send the request that gets the 429, which it can read. A refused preflight is only a network error to it.
const PREFLIGHTS: u32 = 10;

static TAKE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("take.lua")));

struct Rule {
    /// The same on every instance that has this limit in this place.
    id: u64,
    limit: RateLimit,
}

pub struct Limiter {
    /// Each route's, and then that of the whole API. Each is a pair: for requests, and for preflights.
    rules: Vec<Option<[Rule; 2]>>,
    counts_requests: bool,
    counts_misses: bool,
    trusted_proxies: Vec<IpNet>,
    ledger: Arc<Ledger>,
    fleet: Option<Arc<Fleet>>,
}

/// The limits that one request counts against, and as whom.
pub struct Charges {
    limits: SmallVec<(usize, Client), 2>,
    is_preflight: bool,
}

/// A limit is used up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limited {
    pub retry_after: Duration,
}

impl Limited {
    pub fn response(self) -> Response<Body> {
        problem::retry_after(StatusCode::TOO_MANY_REQUESTS, "The rate limit is used up.", self.retry_after)
    }
}

impl Rule {
    fn pair(place: &str, limit: Option<&RateLimit>) -> Option<[Self; 2]> {
        let (limit, mut preflights) = (limit?.clone(), limit?.clone());
        preflights.limit.requests = limit.limit.requests.saturating_mul(PREFLIGHTS);
        Some(
            [limit, preflights]
                .map(|limit| Self { id: xxh3_64(format!("{place} {limit:?}").as_bytes()), limit }),
        )
    }
}

impl Limiter {
    /// Limits that `before` had unchanged go on from where they were.
    pub fn new(config: &Config, fleet: Option<Arc<Fleet>>, before: Option<&Self>) -> Self {
        let rules: Vec<_> = (config.routes.iter())
            .map(|route| Rule::pair(&format!("{} {:?}", route.path, route.query), route.rate_limit.as_ref()))
            .chain([Rule::pair("", config.rate_limit.as_ref())])
            .collect();
        let counts = |counted| rules.iter().flatten().any(|[rule, _]| rule.limit.count == counted);
        Self {
            counts_requests: counts(Counted::Requests),
            counts_misses: counts(Counted::Misses),
            trusted_proxies: config.trusted_proxies.clone(),
            ledger: before.map_or_else(|| Arc::new(Ledger::new()), |before| before.ledger.clone()),
            rules,
            fleet,
        }
    }

    /// The limits that count this kind of event for this request. `None`, at no cost, if there are none.
    ///
    /// Ask with `Requests` as a request arrives, and with `Misses` before it causes a trip to the origin.
    #[inline]
    pub fn charges(
        &self,
        counted: Counted,
        router: &Router,
        found: Option<Match>,
        request: &Parts,
        peer: Option<IpAddr>,
    ) -> Option<Charges> {
        let any = if counted == Counted::Requests { self.counts_requests } else { self.counts_misses };
        if !any {
            return None;
        }
        let route = found.or_else(|| router.find_loosely(&request.uri)).map(|found| found.index);
        let charge = |index: usize| {
            let [rule, _] = self.rules[index].as_ref().filter(|[rule, _]| rule.limit.count == counted)?;
            Some((index, Client::of(&rule.limit.by, &request.headers, peer, &self.trusted_proxies)))
        };
        // The narrower limit goes first, so that a client it refuses keeps its allowance for the rest of the API.
        let limits: SmallVec<_, _> =
            route.into_iter().chain([self.rules.len() - 1]).filter_map(charge).collect();
        (!limits.is_empty()).then(|| Charges { limits, is_preflight: cors::is_preflight(request) })
    }

    pub async fn take(&self, charges: Charges) -> Result<(), Limited> {
        for (index, client) in charges.limits {
            if let Some(pair) = &self.rules[index] {
                let rule = &pair[usize::from(charges.is_preflight)];
                self.take_one(rule, client).await.map_err(|retry_after| Limited { retry_after })?;
            }
        }
        Ok(())
    }

    async fn take_one(&self, rule: &Rule, client: Client) -> Result<(), Duration> {
        let (key, RateLimit { limit: rate, algorithm, .. }) = ((rule.id, client), &rule.limit);
        let take_here =
            || self.ledger.with(key, *algorithm, |account| account.allowance.take(*rate, Moment::now()));
        let Some(fleet) = &self.fleet else { return take_here() };

        let refused_for =
            self.ledger.with(key, *algorithm, |account| account.refused_until).since(Moment::now());
        if !refused_for.is_zero() {
            return Err(refused_for);
        }
        let asked = Moment::now();
        match Box::pin(take_in_redis(fleet, rule, client)).await {
            None => take_here(),
            Some(Duration::ZERO) => {
                // Counted here too, so that losing Redis does not hand every client a fresh allowance.
                let _ = take_here();
                Ok(())
            }
            Some(wait) => {
                self.ledger.with(key, *algorithm, |account| account.refused_until = asked + wait);
                Err(wait)
            }
        }
    }
}

/// How long the client must wait, or `None` if Redis does not say.
async fn take_in_redis(fleet: &Fleet, rule: &Rule, client: Client) -> Option<Duration> {
    let bucket = xxh3_64_with_seed(&client.0, rule.id) % BUCKETS;
    let young = fleet.keys.hashed("limit", [rule.id.to_le_bytes(), bucket.to_le_bytes()].as_flattened());
    let RateLimit { limit: rate, algorithm, .. } = &rule.limit;
    let mut take = TAKE.key(&young);
    take.key(young + ":old").arg(&client.0).arg(if *algorithm == Algorithm::Gcra {
        "gcra"
    } else {
        "window"
    });
    take.arg(rate.requests).arg(rate.period.as_micros() as u64).arg(allowance::SLICES).arg(PER_GENERATION);
    let wait = fleet.store.gate.quickly(async |mut redis| take.invoke_async(&mut redis).await);
    wait.await.map(Duration::from_micros)
}
