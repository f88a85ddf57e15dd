//! Refusing requests for rows that do not exist, as the origin would, and sampling what the origin says to them.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use http::header::{CONTENT_TYPE, HOST, SET_COOKIE};
use http::{HeaderMap, HeaderValue, StatusCode};
use parking_lot::Mutex;

use super::fetch::Fill;
use super::{Proxy, Reason, Reply, Visit};
use crate::cache::{ShapeId, Tag};
use crate::clock::{AtomicMoment, Moment};
use crate::config::Route;
use crate::guard::{Guard, Names, Refusal, Sample};
use crate::http::buffer::{self, Buffered};
use crate::http::forward::X_FORWARDED_FOR;
use crate::http::{Body, encoding, reply, stored};
use crate::origin::{self, Class};
use crate::route::Standing;

/// How often the origin is asked again for two keys that it answered differently.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
/// The largest body that a guard learns.
const MAX_BODY: usize = 256 << 10;

static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);

/// What a route has learned about its guard.
pub struct GuardState {
    pub shape: ShapeId,
    /// Set once the origin has been seen to read the guard's key in its own way.
    pub misread: OnceLock<String>,
    /// Two missing keys that the origin answers differently, so the table does not say all that it knows of a key.
    disagreement: ArcSwapOption<[Arc<Sample>; 2]>,
    rechecked: AtomicMoment,
    bodies_differ: AtomicBool,
    /// That of the last sample, for `explain`.
    pub host: Mutex<Option<HeaderValue>>,
}

/// A request for a key that the guard's filter does not have.
#[derive(Clone)]
pub struct Missing {
    guard: Arc<Guard>,
    key: Tag,
    names: Names,
    /// The request's other values: of its parameters and unknown headers.
    others: Vec<String>,
}

pub enum Verdict {
    /// The row may exist, or the guard cannot say how the origin would answer.
    Pass,
    Refuse(Reply),
    /// It is missing, and the request goes on to show what the origin says.
    Sample(Missing),
}

impl GuardState {
    pub fn new(shape: ShapeId) -> Self {
        let (misread, disagreement, rechecked, bodies_differ, host) = Default::default();
        Self { shape, misread, disagreement, rechecked, bodies_differ, host }
    }

    /// Why requests for missing rows reach the origin.
    pub fn note(&self) -> Option<String> {
        if let Some([first, second]) = self.disagreement.load().as_deref() {
            let [first, second] = [first, second]
                .map(|it| format!("{} for {:?}", it.answer.status.as_u16(), it.request.uri.path()));
            return Some(format!(
                "The guard lets everything through while the origin answers {first} and {second}, although no row has \
                 either key."
            ));
        }
        self.bodies_differ.load(Relaxed).then(|| {
            "The guard lets requests through because the origin's answers for missing rows differ from one another. \
             Give it one to send: guard_response = { body = '...' }"
                .into()
        })
    }
}

impl Proxy {
    pub(super) async fn guard(self: &Arc<Self>, visit: &Visit, key: &[u8]) -> Verdict {
        let Some((missing, feed)) = self.missing(visit, key).zip(self.core.feed.as_ref()) else {
            return Verdict::Pass;
        };
        self.recheck_disagreement(visit, &missing.guard);
        let samples = &self.core.traffic.samples;
        let kind = samples.judge(missing.names);
        let client = HASHER.hash_one((visit.client.peer, visit.request.headers.get(&X_FORWARDED_FOR)));
        let is_due = samples.is_due(&kind, missing.key, client, visit.began);
        let refusal = kind.refusal().filter(|_| !is_due).and_then(|it| self.refuse(visit, &missing, &it));
        if !(is_due || refusal.is_some())
            || !missing.guard.confirms_missing(feed, missing.key, visit.began).await
        {
            return Verdict::Pass;
        }
        refusal.map_or(Verdict::Sample(missing), Verdict::Refuse)
    }

    /// `key` is the request's key in the cache.
    pub(super) fn missing(&self, visit: &Visit, key: &[u8]) -> Option<Missing> {
        let (route, state) = self.guarded(visit).filter(|_| visit.standing == Standing::Anonymous)?;
        let guard = self.core.guards.get(state.shape).filter(|_| state.misread.get().is_none())?;
        let (found, dependency) = visit.route.zip(route.guard.as_ref())?;
        let missing = guard.missing(&self.router.values(found, dependency, &visit.request)?)?;
        let mut family = HASHER.build_hasher();
        (state.shape, route.guard_response.status, route.guard_response.body.is_some()).hash(&mut family);
        let others = self.router.hash_without_values(found, dependency, &visit.request, key, &mut family);
        let family = family.finish();
        let names = Names {
            kind: HASHER.hash_one((family, &others)),
            family: (!others.is_empty()).then_some(family),
        };
        Some(Missing { guard, key: missing, names, others })
    }

    /// Whether the guard would answer, if no sample were due.
    pub(super) fn would_refuse(&self, visit: &Visit, missing: &Missing) -> bool {
        let refusal = self.core.traffic.samples.judge(missing.names).refusal();
        refusal.and_then(|refusal| self.refuse(visit, missing, &refusal)).is_some()
    }

    fn guarded(&self, visit: &Visit) -> Option<(&Route, &GuardState)> {
        self.route(visit).and_then(|(route, state)| Some((route, state.guard.as_ref()?)))
    }

    fn refuse(&self, visit: &Visit, missing: &Missing, refusal: &Refusal) -> Option<Reply> {
        let (route, _) = self.guarded(visit).filter(|(_, state)| state.disagreement.load().is_none())?;
        let (own, mut headers) = (&route.guard_response, refusal.headers.clone());
        let body = match &own.body {
            Some(body) => {
                headers.insert(CONTENT_TYPE, own.content_type.clone());
                body.clone().into()
            }
            None => refusal.body(|| self.echoes(visit, missing))?,
        };
        let status =
            own.status.and_then(|status| StatusCode::from_u16(status).ok()).unwrap_or(refusal.status);
        let response = reply::from_stored(&visit.request.method, &HeaderMap::new(), status, headers, body);
        Some(Reply::new(response, Reason::Guard))
    }

    /// The texts of a request that the origin's answer may repeat.
    fn echoes(&self, visit: &Visit, missing: &Missing) -> Vec<String> {
        let values = visit
            .route
            .zip(self.route(visit))
            .and_then(|(found, (route, _))| self.router.values(found, route.guard.as_ref()?, &visit.request));
        let path = visit.request.uri.path().to_owned();
        let values = values.into_iter().flatten().map(String::from);
        std::iter::once(path).chain(values).chain(missing.others.clone()).collect()
    }

    /// Learns from the origin's answer for a missing key, and gives its body back.
    pub(super) async fn sample(
        &self,
        visit: &Visit,
        missing: &Missing,
        head: &http::response::Parts,
        is_private: bool,
        mut body: Body,
    ) -> Result<Body, origin::Error> {
        let Some((route, state)) = self.guarded(visit) else { return Ok(body) };
        let status = head.status;
        let is_refusal = matches!(status, StatusCode::NOT_FOUND | StatusCode::GONE)
            || route.guard_response.status == Some(status.as_u16());
        if !is_refusal && origin::says_nothing(status) {
            return Ok(body);
        }
        let mut decoded = None;
        if is_refusal {
            let limits = buffer::Limits {
                max_bytes: MAX_BODY,
                max_unsized: MAX_BODY,
                ..self.buffer_limits(None, false)
            };
            body = match buffer::read(body, limits, &self.core.traffic.read_ahead).await? {
                Buffered::Whole(whole) => {
                    decoded = encoding::decode(&head.headers, &whole, MAX_BODY);
                    whole.into()
                }
                Buffered::Stream(body, _) => body,
                Buffered::NoRoom(_) => return Err(origin::Error::Saturated),
            };
        }
        let headers = stored::headers(&head.headers, std::time::SystemTime::now());
        let is_shared = |name, value| name != SET_COOKIE && !self.router.is_token(visit.route, name, value);
        let headers = headers.iter().filter(|(name, value)| is_shared(*name, *value));
        let headers = headers.map(|(name, value)| (name.clone(), stored::detached_value(value))).collect();
        let answer = Refusal::new(status, headers, decoded, self.echoes(visit, missing));
        let sample = Sample {
            key: missing.key,
            request: self.as_keyed(visit).request,
            answer,
            is_refusal,
            is_private,
        };

        *state.host.lock() = visit.request.headers.get(HOST).cloned();
        let samples = &self.core.traffic.samples;
        let disagreement = samples.add(missing.names, sample, route.guard_response.body.is_some());
        if disagreement.is_some() && state.disagreement.load().is_none() {
            state.disagreement.store(disagreement.map(Arc::new));
            tracing::warn!(route = %route.path, "{}", state.note().unwrap_or_default());
        }
        let kind = samples.judge(missing.names);
        if kind.bodies_differ() || kind.refusal().is_some() {
            state.bodies_differ.store(kind.bodies_differ(), Relaxed);
        }
        Ok(body)
    }

    /// Ends a disagreement once the origin answers both keys alike, as it does after a deploy, or a row has one of them.
    fn recheck_disagreement(self: &Arc<Self>, visit: &Visit, guard: &Arc<Guard>) {
        let Some((_, state)) = self.guarded(visit) else { return };
        let Some(samples) =
            state.disagreement.load_full().filter(|_| state.rechecked.claim(visit.began, RECHECK_INTERVAL))
        else {
            return;
        };
        let (proxy, visit, guard) = (self.clone(), visit.clone(), guard.clone());
        tokio::spawn(async move {
            let status = async |sample: &Sample| {
                let visit = Visit { request: sample.request.clone(), ..visit.clone() };
                let fill = Fill::new(&visit, [].into(), Reason::Guard, proxy.demand(&visit), Class::Pass);
                let exchange = proxy.exchange(&visit, &fill, None).await.ok()?;
                Some(exchange.head.status).filter(|status| !origin::says_nothing(*status))
            };
            let [first, second] = &*samples;
            let is_over = !samples.iter().all(|sample| guard.lacks(sample.key))
                || status(first)
                    .await
                    .zip(status(second).await)
                    .is_some_and(|(first, second)| first == second);
            if let Some((_, state)) = proxy.guarded(&visit).filter(|_| is_over) {
                state.disagreement.store(None);
            }
        });
    }

    /// Switches the route's guard off for good if the origin has a resource for a key that no row has.
    pub(super) fn check_reading(&self, visit: &Visit, missing: Missing, reply: &Reply) {
        let Some((route, state)) = self.route(visit) else { return };
        let status = reply.response.status();
        // A stored copy may be from before the row went.
        if !status.is_success()
            || route.guard_response.status == Some(status.as_u16())
            || reply.reason.is_hit()
        {
            return;
        }
        let why = format!(
            "the origin answered {} for {:?}, although no row has that {}. The guard is off, and the dependencies \
             on its key cover their whole tables. Give the route a `params` pattern that picks out the key",
            status.as_u16(),
            visit.request.uri.path(),
            missing.guard.shape,
        );
        let (core, state, path) = (self.core.clone(), state.clone(), route.path.as_str().to_owned());
        let answered = Moment::now();
        // The row may have come since the verdict. Finding out takes a heartbeat, which the client need not wait for.
        tokio::spawn(async move {
            let Some((feed, guarded)) = core.feed.as_ref().zip(state.guard.as_ref()) else { return };
            if missing.guard.never_had(feed, missing.key, answered).await
                && guarded.misread.set(why.clone()).is_ok()
            {
                tracing::error!(route = path, "{why}");
                core.purge_soon(vec![state.tag]);
            }
        });
    }
}
