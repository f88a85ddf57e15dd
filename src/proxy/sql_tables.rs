//! Learning from Postgres which tables SQL routes read.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;

use super::Proxy;
use crate::clock::Moment;
use crate::config::Route;

const RETRY: Duration = Duration::from_secs(1);
/// A migration can make a statement read another table, through a policy say.
const REVIEW: Duration = Duration::from_secs(60);

impl Proxy {
    /// Adds to each SQL route the tables that its statement reads, by putting a new proxy in this one's place.
    ///
    /// Postgres may be down at the start. Until it has answered, a route with no `depends_on` is not covered.
    pub async fn follow_statements(current: &ArcSwap<Self>) {
        let mut reviewed = Moment::now();
        loop {
            let proxy = current.load_full();
            let is_review = reviewed.elapsed() > REVIEW;
            if is_review {
                reviewed = Moment::now();
            }
            if let Some(routes) = proxy.completed_routes(is_review).await {
                let mut config = proxy.config.clone();
                config.routes = routes;
                // Nothing is lost if a reload has come between: its routes are looked at next.
                let origin = proxy.origin.clone();
                Self::replace(current, config, origin, |before| Arc::ptr_eq(before, &proxy));
            }
            drop(proxy);
            tokio::time::sleep(RETRY).await;
        }
    }

    /// All the routes, if any has changed.
    async fn completed_routes(&self, is_review: bool) -> Option<Vec<Route>> {
        let (sql, mut routes) = (self.core.sql.as_ref()?, None);
        for (index, route) in self.config.routes.iter().enumerate() {
            if (is_review || sql.lack(route).is_some())
                && let Some(completed) = sql.complete(route).await
            {
                routes.get_or_insert_with(|| self.config.routes.clone())[index] = completed;
            }
        }
        routes
    }
}
