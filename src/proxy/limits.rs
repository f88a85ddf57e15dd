//! Rate limits in the request path.

use std::sync::Arc;

use super::{Next, Proxy, Reason, Reply, Visit};
use crate::config::Counted;
use crate::limit::Charges;

impl Proxy {
    #[inline]
    pub(super) fn charges(&self, visit: &Visit, counted: Counted) -> Option<Charges> {
        self.limiter.charges(counted, &self.router, visit.route, &visit.request, visit.client.peer)
    }

    pub(super) async fn begin_if_allowed(
        self: &Arc<Self>,
        visit: &mut Visit,
        has_body: bool,
        charges: Charges,
    ) -> Next {
        self.charge(charges).await.map_or_else(|| self.begin(visit, has_body), Next::Reply)
    }

    /// The 429, if a limit is used up.
    async fn charge(&self, charges: Charges) -> Option<Reply> {
        let limited = self.limiter.take(charges).await.err()?;
        Some(Reply::own_error(limited.response(), Reason::Limited))
    }

    /// Counts a trip to the origin that this client is about to cause.
    pub(super) async fn charge_miss(&self, visit: &Visit) -> Option<Reply> {
        self.charge(self.charges(visit, Counted::Misses).filter(|_| self.core.shadow.is_none())?).await
    }
}
