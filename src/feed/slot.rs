//! Taking the replication slot and starting the stream.

use std::time::Duration;

use sqlx::{FromRow, PgConnection};
use xxhash_rust::xxh3::xxh3_64;

use super::Settings;
use crate::postgres::{Database, Lsn, Problem, Replication, Server, bounded};

/// Creating a slot waits for open write transactions, so it may take far longer than any other statement.
const CREATION_LIMIT: Duration = Duration::from_secs(130);

/// The name of a lone instance's temporary slot.
pub fn lone_slot(name: &str) -> String {
    format!("{name}_{:012x}", fastrand::u64(..1 << 48))
}

/// The name of the slot that a fleet shares. Slot names are global to a server, so it includes the database.
pub fn fleet_slot(name: &str, database: &Database) -> String {
    format!("{name}_fleet_{:08x}", xxh3_64(database.name().as_bytes()) as u32)
}

/// The slots that instances with this name are streaming from, in a fleet or alone.
pub async fn slots_in_use(sql: &mut PgConnection, name: &str) -> Result<Vec<String>, Problem> {
    let query = sqlx::query_scalar(
        "select slot_name::text from pg_replication_slots
         where active and database = current_database()
           and slot_name ~ ('^' || $1 || '_(fleet_[0-9a-f]{8}|[0-9a-f]{12})$')",
    );
    bounded(query.bind(name).fetch_all(sql)).await
}

/// The slots of fleets of any name, other than `own`, that nobody streams from, with the bytes of WAL that each keeps.
pub async fn abandoned_slots(
    sql: &mut PgConnection,
    own: Option<&str>,
) -> Result<Vec<(String, i64)>, Problem> {
    let query = sqlx::query_as(
        "select slot_name::text, coalesce(pg_current_wal_lsn() - restart_lsn, 0)::int8 from pg_replication_slots
         where not active and database = current_database() and slot_name ~ '_fleet_[0-9a-f]{8}$'
           and slot_name is distinct from $1::name
         order by 1",
    );
    bounded(query.bind(own).fetch_all(sql)).await
}

/// Says whether the slot was there.
pub async fn drop_slot(sql: &mut PgConnection, slot: &str, dry_run: bool) -> Result<bool, Problem> {
    let query = sqlx::query(
        "select case when not $2 then pg_drop_replication_slot(slot_name)::text end
         from pg_replication_slots where slot_name = $1::name and database = current_database()",
    );
    Ok(bounded(query.bind(slot).bind(dry_run).fetch_optional(sql)).await?.is_some())
}

#[derive(Debug, FromRow)]
pub struct SlotState {
    /// The walsender that has it.
    pub holder: Option<i32>,
    /// Absent while the slot is being created, and once Postgres has given up its WAL.
    pub confirmed: Option<i64>,
    retained_bytes: Option<i64>,
}

impl SlotState {
    pub async fn read(sql: &mut PgConnection, slot: &str) -> Result<Option<Self>, Problem> {
        let query = sqlx::query_as(
            "select active_pid as holder,
                    case when wal_status <> 'lost' then (confirmed_flush_lsn - '0/0')::int8 end as confirmed,
                    (pg_current_wal_lsn() - restart_lsn)::int8 as retained_bytes
             from pg_replication_slots where slot_name = $1::name",
        );
        bounded(query.bind(slot).fetch_optional(sql)).await
    }

    /// The holder, once it has finished creating the slot.
    pub fn streamer(&self) -> Option<i32> {
        self.confirmed.and(self.holder)
    }

    /// The bytes of WAL that Postgres keeps for it.
    pub fn retained(&self) -> u64 {
        self.retained_bytes.unwrap_or(0).max(0) as u64
    }

    /// Asking to start before the confirmed position silently skips ahead, so this must be checked.
    fn reaches_back_to(&self, position: Option<Lsn>) -> bool {
        self.confirmed.zip(position).is_some_and(|(confirmed, position)| confirmed as Lsn <= position)
    }
}

/// A running stream. Dropping it lets the slot go.
pub struct Stream {
    pub replication: Replication,
    pub slot: String,
    pub walsender: i32,
    pub start: Lsn,
    /// Whether it will send every commit after the position that was asked for.
    pub resumed: bool,
    pub durable: bool,
}

impl Stream {
    pub async fn open(
        settings: &Settings,
        slot: &str,
        sql: &mut PgConnection,
        server: &Server,
        resume_from: Option<Lsn>,
    ) -> Result<Self, Problem> {
        let existing = SlotState::read(sql, slot).await?;
        if existing.as_ref().is_some_and(|state| state.holder.is_some()) {
            return Err(Problem::SlotTaken);
        }
        server.has_room(existing.is_none())?;
        let durable = settings.shared && slot == settings.slot && server.wal_is_capped;
        let is_of_use = |state: &SlotState| {
            state.reaches_back_to(resume_from) && state.retained() <= settings.max_retained_wal
        };
        let keep = durable && existing.as_ref().is_some_and(is_of_use);
        let start = async {
            let mut replication = settings.database.replicate(slot, &settings.name).await?;
            if existing.is_some() && !keep {
                bounded(replication.command(&format!("DROP_REPLICATION_SLOT {slot}"))).await?;
            }
            if !keep {
                let kind = if durable { "" } else { "TEMPORARY" };
                let command =
                    format!("CREATE_REPLICATION_SLOT {slot} {kind} LOGICAL pgoutput NOEXPORT_SNAPSHOT");
                let creation = tokio::time::timeout(CREATION_LIMIT, replication.command(&command));
                creation.await.map_err(|_| Problem::OpenTransaction)??;
            }
            match bounded(replication.start("proto_version '1', messages 'true'")).await {
                Err(problem) if problem.code() != Some(Problem::IN_USE) => Err(problem.in_stream()),
                started => started.map(|()| replication),
            }
        };
        let replication = start.await.map_err(|problem: Problem| match problem.code() {
            Some(Problem::NO_PRIVILEGE) => Problem::NoReplicationRight(server.role.clone()),
            Some(Problem::IN_USE | Problem::DUPLICATE) => Problem::SlotTaken,
            Some(Problem::LOCK_TIMEOUT) => Problem::OpenTransaction,
            _ => problem,
        })?;

        // Only now that the slot is ours can nobody else move it.
        let held = SlotState::read(sql, slot).await?;
        let Some(state @ SlotState { holder: Some(walsender), confirmed: Some(confirmed), .. }) = held else {
            return Err(Problem::Stream("the slot is not on the server that answers queries".into()));
        };
        Ok(Self {
            replication,
            slot: slot.into(),
            walsender,
            start: confirmed as Lsn,
            resumed: keep && state.reaches_back_to(resume_from),
            durable,
        })
    }
}
