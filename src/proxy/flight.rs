//! One fetch per key in this instance. `turn` extends that to the fleet.
//!
//! A flight runs as a task of its own, so it goes on when the client that began it hangs up.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::fetch::{Fetched, Fill};
use super::turn::Turn;
use super::{Proxy, Reason, Visit};
use crate::cache::{Entry, Pilot};
use crate::origin::{self, Class};

const OFF_ROUTE_PATIENCE: Duration = Duration::from_secs(5);

/// What a flight tells all who waited for it.
#[derive(Clone)]
pub struct Landing {
    pub shared: Shared,
    /// An older copy that was found in Redis.
    pub stale: Option<Arc<Entry>>,
}

#[derive(Clone)]
pub enum Shared {
    /// With the tier that it came from.
    Entry(Arc<Entry>, Reason),
    Failed(Arc<origin::Error>),
    /// The response was for one client only, so each must ask for itself.
    Nothing,
    /// The origin was not asked, for a reason that is the pilot's own. Another waiter takes off.
    Untried,
}

impl Proxy {
    /// Waits for the key's flight, starting one if need be. A request that does also gets the origin's answer whole.
    pub(super) async fn join_flight(
        self: &Arc<Self>,
        visit: &Visit,
        fill: &Fill,
    ) -> (Option<Fetched>, Option<Landing>) {
        let (seat, pilot) = self.core.traffic.flights.join(&fill.key);
        let own = match pilot {
            Some(pilot) => self.take_off(pilot, visit, fill.clone()).await.ok(),
            // Off a route the flight may be another client's long poll, which has nothing for this one.
            None if visit.route.is_none() => {
                let unshared = Some(Landing { shared: Shared::Nothing, stale: None });
                return (
                    None,
                    tokio::time::timeout(OFF_ROUTE_PATIENCE, seat.landed()).await.unwrap_or(unshared),
                );
            }
            None => None,
        };
        (own, seat.landed().await)
    }

    /// Starts a flight that nobody waits for, unless one is under way.
    #[cold]
    pub(super) fn refresh(self: &Arc<Self>, visit: &Visit, key: &[u8], stale: Arc<Entry>) {
        let key = key.into();
        if let (_, Some(pilot)) = self.core.traffic.flights.join(&key) {
            let fill = Fill {
                stale: Some(stale),
                ..Fill::new(visit, key, Reason::Expired, self.demand(visit), Class::Refresh)
            };
            drop(self.take_off(pilot, visit, fill));
        }
    }

    fn take_off(
        self: &Arc<Self>,
        pilot: Pilot<Landing>,
        visit: &Visit,
        mut fill: Fill,
    ) -> oneshot::Receiver<Fetched> {
        let (proxy, visit, (own, answer)) = (self.clone(), visit.clone(), oneshot::channel());
        tokio::spawn(async move {
            let (fetched, shared) = proxy.fly(&visit, &mut fill).await;
            if let Some(fetched) = fetched {
                drop(own.send(fetched));
            }
            pilot.land(Landing { shared, stale: fill.stale });
        });
        answer
    }

    /// What the pilot's own client gets, unless it is the same as for those who wait, and what they get.
    async fn fly(&self, visit: &Visit, fill: &mut Fill) -> (Option<Fetched>, Shared) {
        let (fence, claim) = match self.take_turn(visit, fill).await {
            Turn::Found(entry) => return (None, Shared::Entry(entry, Reason::Redis)),
            Turn::Ours(fence, claim) => (fence, claim),
        };
        if fill.class != Class::Refresh
            && let Some(refusal) = self.charge_miss(visit).await
        {
            return (Some(Fetched::Unshared(refusal)), Shared::Untried);
        }
        let fetched = self.fetch(visit, fill, fence).await;
        let shared = for_waiters(visit, fill, &fetched);
        if let Some(claim) = claim.filter(|_| !matches!(shared, Shared::Untried)) {
            claim.finish(reusable(fill, &fetched));
        }
        (Some(fetched), shared)
    }
}

fn for_waiters(visit: &Visit, fill: &Fill, fetched: &Fetched) -> Shared {
    let unshared_status = match fetched {
        // A refresh gives way easily. Whoever has come to wait for it deserves a real try.
        Fetched::Failed(error) if fill.class == Class::Refresh && error.retry_after().is_some() => {
            return Shared::Untried;
        }
        Fetched::Failed(error) => return Shared::Failed(error.clone()),
        Fetched::Discarded(..) => return Shared::Nothing,
        Fetched::Whole { entry, reason: Reason::NoCache, .. } => entry.response.status(),
        Fetched::Whole { entry, .. } => return Shared::Entry(entry.clone(), Reason::Collapsed),
        Fetched::Unshared(reply) => reply.response.status(),
    };
    // They learn of a failure, though not what it said, or each would put the same request to an origin in trouble.
    if visit.route.is_some() && origin::is_failure(unshared_status) {
        Shared::Failed(Arc::new(origin::Error::Status(unshared_status)))
    } else {
        Shared::Nothing
    }
}

fn reusable(fill: &Fill, fetched: &Fetched) -> Option<Arc<Entry>> {
    match fetched {
        Fetched::Whole { entry, reason, .. } if *reason == fill.reason => Some(entry.clone()),
        _ => None,
    }
}
