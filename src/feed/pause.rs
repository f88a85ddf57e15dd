//! Keeping the slot and the publication out of the way of a migration, a restore or an upgrade.
//!
//! A pause is a session with a certain name, in any database of the server, so it ends when its process does. While there
//! is one no feed starts, and a feed that is running ends when it sees the publication suspended.

use std::time::Duration;

use sqlx::{Connection, PgConnection};
use xxhash_rust::xxh3::xxh3_64;

use super::{Settings, drop_slot, fleet_slot, slots_in_use};
use crate::clock::Moment;
use crate::config::TableName;
use crate::postgres::{Catalog, Problem, PublicationState, Server, Table, bounded};

const POLL: Duration = Duration::from_millis(100);
/// How long instances get to let go, and a table's lock is tried for.
const PATIENCE: Duration = Duration::from_secs(30);

/// Any role can name its session, so only one that could do as much harm in other ways counts. After a restart, a pause
/// needs a moment to connect again.
const OBSTACLES: &str = "
    select exists (
            select from pg_stat_activity join pg_roles r on r.oid = usesysid
            where application_name = $1
              and (rolsuper or rolreplication or rolcreaterole or pg_has_role(r.oid, current_user, 'member')))
        or $2 and now() < pg_postmaster_start_time() + '2 s',
        exists (select from pg_stat_activity where application_name = 'pg_restore' and datname = current_database())";

fn session_name(settings: &Settings) -> String {
    format!("seawall pause {:016x}", xxh3_64(fleet_slot(&settings.name, &settings.database).as_bytes()))
}

/// Makes the publication ready for a feed to start, unless it is meant to stay out of the way.
pub(super) async fn ready_publication(
    sql: &mut PgConnection,
    settings: &Settings,
    catalog: &Catalog,
    tables: impl Iterator<Item = &TableName>,
) -> Result<(), Problem> {
    let publication = catalog.publication();
    let state = publication.state(sql).await?;
    let query =
        sqlx::query_as(OBSTACLES).bind(session_name(settings)).bind(state == PublicationState::Suspended);
    match (bounded(query.fetch_one(&mut *sql)).await?, state) {
        ((true, _), _) => Err(Problem::Paused),
        ((_, true), PublicationState::Missing) => Err(Problem::Restoring),
        (_, PublicationState::Missing) => publication.create(sql, tables.collect()).await,
        (_, PublicationState::Suspended) => publication.resume(sql).await,
        (_, PublicationState::Whole) => Ok(()),
    }
}

pub struct Pause<'a> {
    settings: &'a Settings,
    session: PgConnection,
    /// The tables that were taken out of the publication.
    members: Vec<TableName>,
}

impl<'a> Pause<'a> {
    /// Nothing is out of the way until [`Pause::clear`].
    pub async fn announce(settings: &'a Settings) -> Result<Self, Problem> {
        Ok(Self { settings, session: Self::connect(settings).await?, members: vec![] })
    }

    /// A session in the database itself would keep it from being dropped.
    async fn connect(settings: &Settings) -> Result<PgConnection, Problem> {
        let mut session = match settings.database.beside("postgres")?.connect().await {
            Ok(session) => session,
            Err(_) => settings.database.connect().await?,
        };
        let naming =
            sqlx::query("select set_config('application_name', $1, false)").bind(session_name(settings));
        bounded(naming.execute(&mut session)).await.map(|_| session)
    }

    /// Empties the publication and drops the slot. The publication stays, since `pg_restore --clean` expects to drop it.
    pub async fn clear(&mut self) -> Result<(), Problem> {
        let (settings, deadline) = (self.settings, Moment::now() + PATIENCE);
        let sql = &mut settings.database.connect().await?;
        let catalog = Catalog::new(Server::inspect(sql).await?.version, &settings.name);
        let (publication, mut quiet_looks) = (catalog.publication(), 0);
        // An instance that was just starting may not have seen the pause.
        while quiet_looks < 3 {
            if publication.state(sql).await? == PublicationState::Whole {
                publication.suspend(sql).await?;
            }
            let slots = slots_in_use(sql, &settings.name).await?;
            if !slots.is_empty() && Moment::now() > deadline {
                return Err(Problem::Stream(format!(
                    "an instance still holds the slot {}",
                    slots.join(", ")
                )));
            }
            quiet_looks = if slots.is_empty() { quiet_looks + 1 } else { 0 };
            tokio::time::sleep(POLL).await;
        }
        // Autovacuum gives way to whoever has waited for `deadlock_timeout`. This lock holds up no read or write.
        bounded(sqlx::raw_sql("set lock_timeout = '3s'").execute(&mut *sql)).await?;
        for member in publication.members(sql, &[]).await? {
            let (table, deadline) = (member.to_string(), Moment::now() + PATIENCE);
            while let Err(refusal) = publication.remove(sql, &table).await {
                if refusal.code() != Some(Problem::LOCK_TIMEOUT) || Moment::now() > deadline {
                    return Err(refusal);
                }
            }
            self.members.push(member);
        }
        drop_slot(sql, &fleet_slot(&settings.name, &settings.database), false).await.map(drop)
    }

    /// Keeps the pause up across restarts of the server, for as long as it is polled.
    pub async fn hold(&mut self) -> ! {
        loop {
            tokio::time::sleep(POLL).await;
            if bounded(self.session.ping()).await.is_err()
                && let Ok(session) = Self::connect(self.settings).await
            {
                self.session = session;
            }
        }
    }

    /// Puts back the tables that can safely be, since the instances' role may not have the right to.
    pub async fn end(self) -> Result<(), Problem> {
        let sql = &mut self.settings.database.connect().await?;
        let catalog = Catalog::new(Server::inspect(sql).await?.version, &self.settings.name);
        let publication = catalog.publication();
        let state = publication.state(sql).await?;
        if state == PublicationState::Missing {
            return Ok(());
        }
        let tables = catalog.tables(sql, &self.members.iter().collect::<Vec<_>>()).await?;
        let mut outcome = Ok(());
        for root in tables.iter().filter(|table| catalog.obstacle(table).is_none()).flat_map(Table::roots) {
            if !root.published {
                outcome = outcome.and(publication.add(sql, root).await);
            }
        }
        if state == PublicationState::Suspended {
            publication.resume(sql).await?;
        }
        outcome
    }
}
