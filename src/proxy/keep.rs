//! Turning a response into an entry, and what memory keeps of a trip to the origin.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use bytes::Bytes;

use super::fetch::{Fetched, Fill};
use super::{Proxy, Reason, Visit};
use crate::cache::{Entry, Fence, Life, Stage, Stored, Variant};
use crate::clock::Moment;
use crate::http::policy::Policy;
use crate::http::vary::Vary;
use crate::http::{etag, stored};
use crate::origin::says_nothing;
use crate::route::Standing;

impl Proxy {
    pub(super) fn remember(&self, visit: &Visit, fill: &Fill, fetched: &Fetched) {
        let (memory, unshared) = (&self.core.memory, &self.core.traffic.unshared);
        let mark = unshared.mark(visit, &fill.key);
        if let Some((_, state)) = self.route(visit) {
            state.sharing.count(fetched);
        }
        match fetched {
            Fetched::Discarded(status, reason) => {
                unshared.insert(mark, *reason);
                if !says_nothing(*status) {
                    memory.remove(&fill.key);
                }
            }
            // An error never replaces a good copy.
            Fetched::Failed(_) | Fetched::Whole { reason: Reason::Status, .. } => {}
            Fetched::Unshared(reply) if says_nothing(reply.response.status()) => {}
            Fetched::Unshared(reply) if [fill.reason, reply.reason].contains(&Reason::Request) => {}
            Fetched::Unshared(reply) => {
                // Not renewed, so that a body that is merely slow gets the full patience again.
                if unshared.why(mark).is_none() {
                    unshared.insert(mark, reply.reason);
                }
                // What looks like a stream may be an origin that has stalled, and the copy is the backup for that.
                if fill.stale.is_some()
                    && visit.standing != Standing::Bypass
                    && reply.reason != Reason::Stream
                {
                    memory.remove(&fill.key);
                }
            }
            Fetched::Whole { entry, reason, .. } => {
                if *reason == Reason::NoCache {
                    unshared.insert(mark, *reason)
                } else {
                    unshared.remove(mark)
                }
                if *reason == Reason::Cold {
                    self.watch_for_splits(visit, &fill.key, entry);
                }
                self.keep(fill, entry);
            }
        }
    }

    /// An entry with no `terms` has no life, and serves only those who are already waiting.
    pub(super) fn entry(
        &self,
        visit: &Visit,
        head: &http::response::Parts,
        body: &Bytes,
        terms: Option<Policy>,
        fence: Fence,
    ) -> Entry {
        let (now, route) = (Moment::now(), self.route(visit));
        let mut headers = stored::headers(&head.headers, SystemTime::now());
        // In shadow mode the client gets the origin's own tag.
        if route.is_some() && head.status.is_success() && self.core.shadow.is_none() {
            etag::add_hash(&mut headers, body);
        }
        let mut life = match (route, terms) {
            (Some((route, _)), Some(terms)) => {
                Life::on_route(&terms, &route.policy, head.status, now, fastrand::f64())
            }
            (_, terms) => Life::standard(&terms.unwrap_or_default(), now),
        };
        let terms = terms.unwrap_or_default();
        let per_user = matches!(visit.standing, Standing::PerUser { .. });
        if let Standing::PerUser { expires } = visit.standing {
            life = life
                .per_user(now, expires.map(|at| at.duration_since(SystemTime::now()).unwrap_or_default()));
        }
        let settled = |name: &_| visit.route.is_some_and(|found| self.router.settles(found, name));
        let vary = Vary::of(&headers).unwrap_or_default().without(settled);
        let selector = vary.selector(&visit.request.headers);
        Entry {
            response: Stored::new(head.status, &headers, body),
            variant: Variant::new(vary, selector),
            shareable: terms.shareable,
            from_credentials: visit.standing == Standing::Bypass,
            must_revalidate: terms.must_revalidate || per_user,
            hits: 0.into(),
            life,
            fence,
        }
    }

    /// Stores an entry in memory, unless a change has overtaken it or its URL has too many variants.
    pub(super) fn keep(&self, fill: &Fill, entry: &Arc<Entry>) {
        if !entry.fence.is_intact() {
            return;
        }
        let (memory, base) = (&self.core.memory, &fill.key[..fill.base]);
        let is_new_variant = fill.key.len() > fill.base && fill.stale.is_none();
        if let Some(first) = is_new_variant.then(|| memory.get(base)).flatten()
            && let Some(variant) = &first.variant
            && variant.siblings.fetch_add(1, Ordering::Relaxed) + 1 >= self.config.cache.max_variants
        {
            // The count ends with the first variant's life, or those that came first would shut others out for good.
            if !first.fence.is_intact() || first.life.stage(Moment::now()) > Stage::Grace {
                memory.insert(base.into(), entry.clone());
            }
            return;
        }
        memory.insert(fill.key.clone(), entry.clone());
    }
}
