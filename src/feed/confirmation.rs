//! How far the slot may be confirmed without releasing a commit that waits for a synchronous standby.
//!
//! `synchronous_standby_names` can come to match seawall at any moment, and Postgres then takes whatever it confirms for
//! a standby's word. So it confirms a position only once no commit before it can still be waiting.

use sqlx::PgConnection;

use crate::postgres::{Lsn, Problem, Server, bounded};

#[derive(Default)]
pub struct Confirmation {
    /// A position, and the transactions that were running just after it was reached. Any that waits is among them.
    candidate: Option<(Lsn, Vec<String>)>,
}

impl Confirmation {
    /// Returns a position that has become safe. `server` must have been inspected after `position` was reached.
    pub async fn advance(
        &mut self,
        sql: &mut PgConnection,
        server: &Server,
        position: Lsn,
    ) -> Result<Option<Lsn>, Problem> {
        let mut running: Vec<String> = vec![];
        if server.has_synchronous_standbys() {
            let query = "select backend_xid::text from pg_stat_activity where backend_xid is not null
                         union all select transaction::text from pg_prepared_xacts";
            running = bounded(sqlx::query_scalar(query).fetch_all(sql)).await?;
        }
        if running.is_empty() {
            self.candidate = None;
            return Ok(Some(position));
        }
        let ended = self.candidate.take_if(|(_, earlier)| earlier.iter().all(|xid| !running.contains(xid)));
        self.candidate.get_or_insert((position, running));
        Ok(ended.map(|(position, _)| position))
    }
}
