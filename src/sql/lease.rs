//! A connection of the pool, and the turn to use it.

use sqlx::pool::PoolConnection;
use sqlx::{PgConnection, Postgres};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::watchdog::Watched;

/// Once it is dropped, the turn is freed when Postgres has finished with the connection, or else at the deadline.
///
/// A request may be dropped while its statement runs. Closing the connection would not stop the statement, so clients
/// that hang up could have more than `sql_connections` running. Left to itself, the pool would wait for it for ever.
pub struct Lease {
    sql: PoolConnection<Postgres>,
    turn: Option<(OwnedSemaphorePermit, Watched)>,
    deadline: Instant,
}

impl Lease {
    pub fn new(
        sql: PoolConnection<Postgres>,
        turn: OwnedSemaphorePermit,
        watched: Watched,
        deadline: Instant,
    ) -> Self {
        Self { sql, turn: Some((turn, watched)), deadline }
    }

    pub fn connection(&mut self) -> &mut PgConnection {
        &mut self.sql
    }

    /// Drops it without waiting for what Postgres has yet to send.
    pub fn abandon(mut self) {
        self.deadline = Instant::now();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // This is the ping that dropping the connection would spawn. Cutting it short closes the connection.
        let (returned, turn, deadline) = (self.sql.return_to_pool(), self.turn.take(), self.deadline);
        tokio::spawn(async move {
            let _ = timeout_at(deadline, returned).await;
            drop(turn);
        });
    }
}
