//! Learning from Postgres which tables SQL routes read, and which routes depend on the clock.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;

use super::Proxy;
use crate::cache::ShapeId;
use crate::clock::Moment;
use crate::config::Route;
use crate::feed::Plan;

/// How soon a schema change in the feed's plan is acted on.
const POLL: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(1);
/// A migration can make a statement read another table, through a policy say.
const REVIEW: Duration = Duration::from_secs(60);

impl Proxy {
    /// Adds to each SQL route the tables that its statement reads, by putting a new proxy in this one's place.
    ///
    /// Postgres may be down at the start. Until it has answered, a route with no `depends_on` is not covered.
    pub async fn follow_statements(current: &ArcSwap<Self>) {
        let Some(feed) = current.load().core.feed.clone() else { return };
        let (mut reviewed, mut plan) = (Moment::now(), feed.plan());
        loop {
            let (proxy, before) = (current.load_full(), std::mem::replace(&mut plan, feed.plan()));
            let is_review = reviewed.elapsed() > REVIEW;
            if is_review {
                reviewed = Moment::now();
            }
            if let Some(routes) = proxy.completed_routes(is_review, &before, &plan).await {
                let mut config = proxy.config.clone();
                config.routes = routes;
                // Nothing is lost if a reload has come between: its routes are looked at next.
                let origin = proxy.origin.clone();
                Self::replace(current, config, origin, |before| Arc::ptr_eq(before, &proxy));
            }
            drop(proxy);
            let retry = Moment::now() + RETRY;
            tokio::time::sleep(POLL).await;
            while Moment::now() < retry && Arc::ptr_eq(&plan, &feed.plan()) {
                tokio::time::sleep(POLL).await;
            }
        }
    }

    /// All the routes, if any has changed.
    async fn completed_routes(&self, is_review: bool, before: &Plan, plan: &Plan) -> Option<Vec<Route>> {
        let (sql, mut routes) = (self.core.sql.as_ref()?, None);
        sql.views.refresh(self.core.feed.as_ref()?, &self.config.routes, is_review).await;
        for (index, route) in self.config.routes.iter().enumerate() {
            let is_altered = route.depends_on.iter().any(|dependency| {
                let [before, now] =
                    [before, plan].map(|plan| plan.shapes.get(&ShapeId::of(&dependency.shape)));
                now.is_some_and(|now| before.is_none_or(|before| before.fingerprint != now.fingerprint))
            });
            if (is_review || is_altered || route.sql.is_none() || sql.lack(route).is_some())
                && let Some(completed) = sql.complete(route).await
            {
                routes.get_or_insert_with(|| self.config.routes.clone())[index] = completed;
            }
        }
        routes
    }
}
