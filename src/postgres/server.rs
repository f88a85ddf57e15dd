//! The server's identity, and the settings that decide whether seawall may stream from it.

use sqlx::{AssertSqlSafe, Connection, FromRow, PgConnection};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::connect::APPLICATION_NAME;
use super::{Database, Problem, bounded};

/// The system id, database, timeline and time of the last statistics reset, which a crash changes.
/// Positions in the WAL can be compared only within one history. A standby has none.
pub const HISTORY: &str = "case when not pg_is_in_recovery() then concat_ws(' ',
    (select system_identifier from pg_control_system()),
    (select oid from pg_database where datname = current_database()),
    left(pg_walfile_name(pg_current_wal_lsn()), 8),
    (select extract(epoch from stats_reset) from pg_stat_archiver)) end";

/// What stands for a value of [`HISTORY`] in a plan.
pub fn hash_history(history: Option<&str>) -> u64 {
    xxh3_64(history.unwrap_or_default().as_bytes())
}

#[derive(Clone, Debug, FromRow)]
pub struct Server {
    pub version: i32,
    /// The role, quoted for SQL.
    pub role: String,
    /// Whether `max_slot_wal_keep_size` is set, without which a durable slot could fill the disk.
    pub wal_is_capped: bool,
    history: Option<String>,
    started: String,
    wal_level: String,
    synchronous_standbys: String,
    max_senders: i64,
    senders: i64,
    max_slots: i64,
    slots: i64,
}

impl Server {
    pub async fn inspect(connection: &mut PgConnection) -> Result<Self, Problem> {
        let query = sqlx::query_as(AssertSqlSafe(format!(
            "select current_setting('server_version_num')::int as version,
                    quote_ident(current_user) as role,
                    current_setting('max_slot_wal_keep_size') <> '-1' as wal_is_capped,
                    {HISTORY} as history,
                    extract(epoch from pg_postmaster_start_time())::text as started,
                    current_setting('wal_level') as wal_level,
                    current_setting('synchronous_standby_names') as synchronous_standbys,
                    current_setting('max_wal_senders')::int8 as max_senders,
                    (select count(*) from pg_stat_get_wal_senders()) as senders,
                    current_setting('max_replication_slots')::int8 as max_slots,
                    (select count(*) from pg_replication_slots) as slots"
        )));
        bounded(query.fetch_one(connection)).await
    }

    /// Whichever server the address leads to now.
    pub async fn at(database: &Database) -> Result<Self, Problem> {
        let mut connection = database.connect().await?;
        let server = Self::inspect(&mut connection).await;
        // Postgres may log a connection that ends without a goodbye.
        let _ = bounded(connection.close()).await;
        server
    }

    pub fn history(&self) -> u64 {
        hash_history(self.history.as_deref())
    }

    /// Names this database for as long as its server runs. A copy of a server's files has the same history, and
    /// nothing in it tells a copy that was started from the original that was restarted.
    pub fn identity(&self) -> u64 {
        xxh3_64_with_seed(self.started.as_bytes(), self.history())
    }

    pub fn has_synchronous_standbys(&self) -> bool {
        !self.synchronous_standbys.is_empty()
    }

    pub fn is_primary(&self) -> bool {
        self.history.is_some()
    }

    /// Whether streaming is possible and harmless. Settings can change, so heartbeats ask again.
    pub fn streamable(&self) -> Result<(), Problem> {
        let names_us = |name: &str| name == "*" || name.eq_ignore_ascii_case(APPLICATION_NAME);
        if self.version < 140_000 {
            Err(Problem::TooOld(self.version / 10_000))
        } else if !self.is_primary() {
            Err(Problem::Standby)
        } else if self.wal_level != "logical" {
            Err(Problem::WalLevel(self.wal_level.clone()))
        } else if self.synchronous_standbys.split([',', ' ', '(', ')', '"']).any(names_us) {
            Err(Problem::WouldBeSynchronous(self.synchronous_standbys.clone()))
        } else {
            Ok(())
        }
    }

    /// Whether a walsender, and a slot if a new one is needed, can be taken with one of each to spare.
    pub fn has_room(&self, new_slot: bool) -> Result<(), Problem> {
        let room = |setting, limit, used| {
            if used + 1 < limit { Ok(()) } else { Err(Problem::NoRoom { setting, limit, used }) }
        };
        room("max_wal_senders", self.max_senders, self.senders)?;
        if new_slot { room("max_replication_slots", self.max_slots, self.slots) } else { Ok(()) }
    }
}
