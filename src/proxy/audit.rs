//! Comparing what the cache holds with what the origin says to a real client now. That finds dependencies that a route
//! lacks, and pages that depend on who asks.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::fetch::{Fetched, Fill};
use super::{Proxy, Reason, Visit};
use crate::cache::{Basis, Entry, Stored, Tag};
use crate::feed::Scope;
use crate::http::encoding;
use crate::origin::{self, Class};

/// Audits under way on one route. More are skipped, so auditing cannot swamp the origin.
const AT_ONCE: usize = 16;
const BARRIER_PATIENCE: Duration = Duration::from_secs(2);
/// With this many pages that depend on who asks, all of the route's are taken to.
const PERSONAL_PAGES: usize = 3;

/// How a response differs if it has the same status and may not be shared. That says nothing of its rows.
const UNSHAREABLE: &str = "headers";

pub struct Audit {
    findings: Mutex<Findings>,
    /// The pages that depend on who asks, each by its URL's tag and its path.
    personal: ArcSwap<Vec<(Tag, String)>>,
    running: Arc<Semaphore>,
}

#[derive(Clone, Default, Serialize)]
pub struct Findings {
    pub checked: u64,
    pub mismatches: u64,
    /// Differences that a write during the comparison may explain.
    pub set_aside: u64,
    pub last: Option<Mismatch>,
}

#[derive(Clone, Serialize)]
pub struct Mismatch {
    /// Without the query, which may hold a secret.
    pub path: String,
    /// Of the first difference, or `status`, or `body` if it is not JSON.
    pub json_path: String,
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            findings: Mutex::default(),
            personal: ArcSwap::default(),
            running: Arc::new(Semaphore::new(AT_ONCE)),
        }
    }
}

impl Audit {
    pub fn findings(&self) -> Findings {
        self.findings.lock().clone()
    }

    pub fn note(&self) -> Option<String> {
        let personal = self.personal.load();
        let paths: Vec<_> = personal.iter().map(|(_, path)| path).collect();
        let what = if paths.len() < PERSONAL_PAGES { "They are" } else { "The whole route is" };
        (!paths.is_empty()).then(|| {
            format!(
                "These pages depend on who asks: {paths:?}. {what} no longer shared. If a header such as User-Agent \
                 decides, add it to key_headers; otherwise set cache = false."
            )
        })
    }
}

impl Proxy {
    /// Whether an audit has found that this page, or its whole route, depends on who asks.
    #[inline]
    pub(super) fn is_personal(&self, visit: &Visit) -> bool {
        let Some(pages) = self.route(visit).map(|(_, state)| state.audit.personal.load()) else {
            return false;
        };
        pages.len() >= PERSONAL_PAGES
            || pages.iter().any(|(tag, _)| *tag == self.url_tag(visit.route, &visit.request.uri))
    }

    /// Fetches a sample of hits again, behind the client's back.
    #[inline]
    pub(super) fn sample_hit(self: &Arc<Self>, visit: &Visit, key: &[u8], entry: &Arc<Entry>) {
        if self
            .route(visit)
            .is_some_and(|(route, _)| route.policy.audit > 0.0 && fastrand::f64() < route.policy.audit)
        {
            self.audit(visit, key, entry.clone(), None);
        }
    }

    /// Compares `cached` with `fresh`, which is fetched if it is not given.
    #[cold]
    pub(super) fn audit(
        self: &Arc<Self>,
        visit: &Visit,
        key: &[u8],
        cached: Arc<Entry>,
        fresh: Option<Arc<Entry>>,
    ) {
        let Some((route, state)) = self.route(visit) else { return };
        if fresh.as_ref().is_some_and(|fresh| self.difference(&cached.response, &fresh.response).is_none()) {
            state.audit.findings.lock().checked += 1;
            return;
        }
        let Ok(permit) = state.audit.running.clone().try_acquire_owned() else { return };
        let (proxy, visit, state, pattern) =
            (self.clone(), visit.clone(), state.clone(), route.path.to_string());
        let fill = Fill::new(&visit, key.into(), Reason::Expired, self.demand(&visit), Class::Refresh);
        tokio::spawn(async move {
            let _permit = permit;
            let difference = match fresh {
                Some(fresh) => proxy.difference(&cached.response, &fresh.response),
                None => {
                    let Some(difference) = proxy.ask_again(&visit, &fill, &cached, true).await else {
                        return;
                    };
                    // If nobody in particular still gets the cached response, no row has made the difference.
                    if difference.is_some()
                        && proxy.fills_as_nobody(&visit)
                        && proxy.ask_again(&visit, &fill, &cached, false).await == Some(None)
                        && cached.fence.is_intact()
                    {
                        return proxy.end_sharing(&visit);
                    }
                    difference.filter(|difference| difference != UNSHAREABLE)
                }
            };
            let unexplained = difference.is_some() && proxy.stayed_valid(&cached).await;
            let findings = &mut *state.audit.findings.lock();
            findings.checked += 1;
            let Some(json_path) = difference else { return };
            if !unexplained {
                findings.set_aside += 1;
                return;
            }
            let path = visit.request.uri.path().to_owned();
            if findings.mismatches == 0 || findings.mismatches.is_power_of_two() {
                tracing::warn!(
                    route = pattern,
                    ?path,
                    ?json_path,
                    "a cached response is wrong: depends_on may lack a table"
                );
            }
            findings.mismatches += 1;
            findings.last = Some(Mismatch { path, json_path });
            proxy.core.purge_soon(vec![proxy.url_tag(visit.route, &visit.request.uri)]);
        });
    }

    /// Fetches a response and says how it differs from `cached`. `None` if the origin gave nothing to compare.
    async fn ask_again(
        &self,
        visit: &Visit,
        fill: &Fill,
        cached: &Entry,
        as_client: bool,
    ) -> Option<Option<String>> {
        let fill = Fill { as_client, ..fill.clone() };
        let (status, reason) = match self.try_fetch(visit, &fill, self.fence(visit)).await.ok()? {
            Fetched::Whole { entry, reason, .. } if reason == fill.reason => {
                return Some(self.difference(&cached.response, &entry.response));
            }
            Fetched::Unshared(reply) => (reply.response.status(), reply.reason),
            _ => return None,
        };
        let is_telling =
            !origin::says_nothing(status) && !matches!(reason, Reason::Stream | Reason::TooLarge);
        is_telling
            .then(|| Some(if status == cached.response.status() { UNSHAREABLE } else { "status" }.into()))
    }

    fn end_sharing(&self, visit: &Visit) {
        let Some((route, state)) = self.route(visit) else { return };
        let page = (self.url_tag(visit.route, &visit.request.uri), visit.request.uri.path().to_owned());
        let is_new = |pages: &Vec<_>| pages.len() < PERSONAL_PAGES && !pages.contains(&page);
        let before = state
            .audit
            .personal
            .rcu(|pages| [&pages[..], is_new(pages).then(|| page.clone()).as_slice()].concat());
        state.audit.findings.lock().checked += 1;
        if is_new(&before) {
            tracing::warn!(route = %route.path, "{}", state.audit.note().unwrap_or_default());
            self.core.purge_soon(vec![if before.len() + 1 < PERSONAL_PAGES { page.0 } else { state.tag }]);
        }
    }

    /// Whether the feed, once it has caught up with now, still knows of nothing that could have changed the entry.
    async fn stayed_valid(&self, entry: &Entry) -> bool {
        let followed = match (&entry.fence.basis, &self.core.feed) {
            // Such a route is meant to lag. Only while a config is being tried is that worth pointing out.
            (Basis::TimeOnly, _) => self.core.shadow.is_some(),
            (Basis::Covered(_), Some(feed)) => {
                matches!(
                    tokio::time::timeout(BARRIER_PATIENCE, feed.barriers.ask(Scope::Heartbeat, vec![])).await,
                    Ok(Ok(()))
                )
            }
            _ => false,
        };
        followed && entry.fence.is_intact() && !entry.fence.basis.has_lapsed()
    }

    fn difference(&self, old: &Stored, new: &Stored) -> Option<String> {
        if old.status() != new.status() {
            return Some("status".into());
        }
        if old.body() == new.body() {
            return None;
        }
        // Compressed bodies can differ in nothing but a timestamp.
        let [old, new] = [old, new]
            .map(|it| encoding::decode(&it.headers(), &it.body(), self.decoded_limit()).unwrap_or(it.body()));
        match (serde_json::from_slice(&old), serde_json::from_slice(&new)) {
            (Ok(old), Ok(new)) => json_difference(&old, &new).map(|path| format!("${path}")),
            _ => (old != new).then(|| "body".into()),
        }
    }
}

/// The path to the first difference, without its `$`.
fn json_difference(old: &Value, new: &Value) -> Option<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.keys().chain(new.keys()).find_map(|name| {
            let rest = old
                .get(name)
                .zip(new.get(name))
                .map_or(Some(String::new()), |(old, new)| json_difference(old, new))?;
            Some(format!(".{name}{rest}"))
        }),
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            let mut items = old.iter().zip(new).enumerate();
            items.find_map(|(index, (old, new))| Some(format!("[{index}]{}", json_difference(old, new)?)))
        }
        _ => (old != new).then(String::new),
    }
}
