//! Shadow mode: the origin answers everything, while the cache goes through the motions and is never served from.

use std::sync::Arc;

use super::fetch::{Fetched, Fill};
use super::lookup::Lookup;
use super::{Proxy, Reason, Reply, Visit};
use crate::http::Body;
use crate::origin::Class;
use crate::route::Standing;

impl Proxy {
    pub(super) async fn shadow(self: &Arc<Self>, visit: &mut Visit, body: Body, has_body: bool) -> Reply {
        let Some(survey) = &self.core.shadow else { return self.pass(visit, body, Reason::Shadow).await };
        let mut key = vec![];
        let bypass = self.key(visit, has_body, &mut key);
        let Some((route, _)) = self.route(visit) else {
            if bypass.is_none() {
                survey.unrouted(visit.request.uri.path());
            }
            return self.pass(visit, body, Reason::Shadow).await;
        };
        let would = |reason: Reason| survey.would(route, reason.name(), reason.is_hit());
        // A request with credentials is looked at all the same, to see whether they make any difference.
        if bypass.is_some_and(|reason| reason != Reason::Credentials) || visit.wants_a_part() {
            bypass.map(would);
            return self.pass(visit, body, Reason::Shadow).await;
        }

        let (base, demand) = (key.len(), self.bounded_demand(visit));
        let lookup = self.lookup(visit, &mut key, &demand, visit.began);
        let missing = self.missing(visit, &key);
        let is_refused = missing.as_ref().is_some_and(|missing| self.would_refuse(visit, missing));
        let fill = Fill {
            base,
            sample: missing.clone(),
            ..Fill::new(visit, key.into(), Reason::Shadow, demand, Class::Pass)
        };
        let (entry, own_headers, storable) = match self.try_fetch(visit, &fill, self.fence(visit)).await {
            Ok(Fetched::Whole { entry, own_headers, reason }) => (entry, own_headers, reason),
            Ok(Fetched::Unshared(reply)) => {
                would(bypass.unwrap_or(reply.reason));
                return reply;
            }
            Ok(Fetched::Discarded(..)) => return self.pass(visit, body, Reason::Shadow).await,
            Ok(Fetched::Failed(error)) => return Reply::failure(&error),
            Err(error) => return Reply::failure(&error),
        };
        let reply = Reply::from_own_fill(visit, &entry, own_headers, Reason::Shadow);
        if storable != Reason::Shadow {
            would(storable);
            return reply;
        }

        let outcome = match &lookup {
            Lookup::Hit(_, reason) => *reason,
            Lookup::Miss(..) if is_refused => Reason::Guard,
            Lookup::Miss(_, reason) => bypass.unwrap_or(*reason),
        };
        would(outcome);
        let parts = self.router.key_parts(visit.route, &visit.request, visit.client.tls);
        survey.key(route, &parts, &entry, matches!(outcome, Reason::Cold | Reason::Credentials));
        if let Lookup::Hit(cached, _) = lookup {
            self.audit(visit, &fill.key, cached, Some(entry.clone()));
        }
        if outcome != Reason::Memory && visit.standing != Standing::Bypass {
            self.keep(&fill, &entry);
        }
        if let Some(missing) = missing {
            self.check_reading(visit, missing, &reply);
        }
        reply
    }
}
