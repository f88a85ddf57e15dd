//! Whether the leader follows the database that this instance names.
//!
//! Deployments on different databases may share a Redis and leave `name` as it is. One would then follow the other's
//! leader, and never hear of its own changes.

use std::time::Duration;

use parking_lot::Mutex;

use super::Fleet;
use super::chain::KEEPALIVE;
use crate::feed::Plan;
use crate::postgres::Server;

const RECHECK: Duration = Duration::from_secs(5);
const FOREIGN: &str = "the leader in this Redis follows another database than postgres.url names. \
                       Give each deployment a `name` of its own";

/// A history that a leader has announced, and that this instance's database does not have.
#[derive(Default)]
pub struct Source(Mutex<Option<u64>>);

impl Source {
    /// The plan, covering nothing if it is known to be for another database.
    pub fn vet(&self, mut plan: Plan) -> Plan {
        if *self.0.lock() == Some(plan.history) {
            plan.shapes.values_mut().for_each(|followed| followed.generation = Err(FOREIGN.into()));
        }
        plan
    }

    /// Asks Postgres once for each history that a leader announces, and again while they disagree. A leader is
    /// believed until then, so that an instance that cannot reach Postgres still has a cache.
    pub async fn check_forever(&self, fleet: &Fleet) {
        let mut confirmed = None;
        loop {
            let plan = fleet.feed.plan();
            if plan.shapes.is_empty() || confirmed == Some(plan.history) {
                tokio::time::sleep(KEEPALIVE).await;
                continue;
            }
            if let Some(own) = own_history(fleet).await {
                confirmed = Some(own);
                let foreign = Some(plan.history).filter(|history| *history != own);
                if std::mem::replace(&mut *self.0.lock(), foreign) != foreign {
                    // The next record will not follow on, so the plan is read and vetted anew.
                    fleet.standing.lock().head = None;
                }
            }
            if confirmed != Some(plan.history) {
                tokio::time::sleep(RECHECK).await;
            }
        }
    }
}

async fn own_history(fleet: &Fleet) -> Option<u64> {
    let server = Server::at(&fleet.feed.settings().database).await.ok()?;
    server.streamable().ok().map(|()| server.history())
}
