//! The physical standbys that are connected to the primary, as it sees them.

use sqlx::{FromRow, PgConnection};
use wildmatch::WildMatch;

use super::{Lsn, Problem, bounded};

/// A logical consumer has a database, and a backup or a WAL archiver replays nothing. A role without
/// `pg_read_all_stats` is shown no state or position, and can tell those two only by their usual names.
///
/// Reading the activity copies every session's, which `offset` spares a server that has only logical consumers.
const STANDBYS: &str = "
    select sender.pid, coalesce(activity.application_name, '') as name, (replay_lsn - '0/0')::int8 as replayed
    from (
        select pid, state, replay_lsn from pg_stat_get_wal_senders() sender
        where (state is null or replay_lsn is not null)
          and not exists (select from pg_replication_slots where active_pid = sender.pid and slot_type = 'logical')
        offset 0
    ) sender, pg_stat_get_activity(sender.pid) activity
    where activity.datid is null and (sender.state is not null or activity.application_name
        not in ('pg_basebackup', 'pg_receivewal', 'barman_receive_wal', 'barman_streaming_backup'))
    order by 2, 1";

#[derive(Clone, Debug, FromRow)]
pub struct Standby {
    /// Of its walsender, so it changes when the standby connects again.
    pub pid: i32,
    /// Its `application_name`.
    pub name: String,
    pub replayed: Option<i64>,
}

impl Standby {
    /// All but those whose names match a pattern in `ignored`.
    pub async fn list(sql: &mut PgConnection, ignored: &[String]) -> Result<Vec<Self>, Problem> {
        let mut standbys: Vec<Self> = bounded(sqlx::query_as(STANDBYS).fetch_all(sql)).await?;
        standbys
            .retain(|standby| !ignored.iter().any(|pattern| WildMatch::new(pattern).matches(&standby.name)));
        Ok(standbys)
    }

    /// A standby reports its position when it receives WAL or has replayed all that it has, and otherwise every 10 s.
    /// This sends it a little, which is no commit and so is not held back by `recovery_min_apply_delay`.
    pub async fn prompt_all(sql: &mut PgConnection) -> Result<(), Problem> {
        bounded(sqlx::query("select pg_logical_emit_message(false, 'seawall', '')").execute(sql))
            .await
            .map(drop)
    }

    /// `None` if the role may not see it.
    pub fn replayed(&self) -> Option<Lsn> {
        self.replayed.map(|position| position as Lsn)
    }
}
