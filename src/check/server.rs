//! Whether the server can be followed at all. Rights are judged by trying them.

use sqlx::PgConnection;

use super::provider::{self, Provider};
use super::report::{Level, Report};
use super::{statements, tables};
use crate::config::{Config, Postgres};
use crate::feed::{SlotState, abandoned_slots, fleet_slot};
use crate::postgres::{Database, Problem, Server, Standby, bounded};

pub async fn check(config: &Config, postgres: &Postgres) -> Report {
    let mut report = Report::default();
    if let Err(problem) = inspect(config, postgres, &mut report).await {
        report.add(Level::Error, format!("{}: {problem}", postgres.url));
    }
    report
}

async fn inspect(config: &Config, postgres: &Postgres, report: &mut Report) -> Result<(), Problem> {
    let database = Database::new(postgres.url.expose())?;
    if let Some(hint) = database.hosts().iter().find_map(|host| provider::hint(&host.name)) {
        report.add(Level::Error, hint);
    }
    let sql = &mut database.connect().await?;
    let server = Server::inspect(sql).await?;
    let provider = Provider::detect(sql).await?;
    report.add(Level::Ok, format!("Postgres {} answers at {}", server.version / 10_000, postgres.url));

    let slot = fleet_slot(&config.name, &database);
    let fleet = if config.redis.is_some() { SlotState::read(sql, &slot).await? } else { None };
    let streamable = server.streamable();
    let attempts = [
        streamable.clone(),
        // A running fleet already has its slot and its walsender.
        if fleet.as_ref().is_some_and(|slot| slot.holder.is_some()) {
            Ok(())
        } else {
            server.has_room(fleet.is_none())
        },
        try_streaming(&database, &server, &slot, &config.name).await,
    ];
    for problem in attempts.iter().filter_map(|attempt| attempt.as_ref().err()) {
        report.add(Level::Error, provider.explain(problem));
    }
    if attempts.iter().all(Result::is_ok) {
        report.add(Level::Ok, format!("role {} can stream changes", server.role));
    }
    if matches!(streamable, Err(Problem::TooOld(_) | Problem::Standby)) {
        return Ok(());
    }
    check_messages(sql, &server, report).await?;
    describe_slot(config, &server, provider, report);
    for (other, bytes) in abandoned_slots(sql, config.redis.as_ref().map(|_| slot.as_str())).await? {
        let size = bytesize::ByteSize(bytes.max(0) as u64);
        report.add(
            Level::Warning,
            format!(
                "the slot {other} holds {size} of WAL for a fleet that is not running, and this config will not use \
                 it.\nUnless that fleet is coming back, run: SELECT pg_drop_replication_slot('{other}');"
            ),
        );
    }
    for (index, url) in postgres.replicas.iter().enumerate() {
        match is_standby_of(url.expose(), sql).await {
            Ok(true) => report.add(Level::Ok, format!("{url} is a standby of it")),
            Ok(false) => report.add(
                Level::Error,
                format!("{url} is not a physical standby of postgres.url. Take it out of postgres.replicas"),
            ),
            Err(problem) => report.add(Level::Error, Problem::Replica(index, problem.into())),
        }
    }
    if postgres.replicas.is_empty() {
        describe_standbys(&Standby::list(sql, &postgres.ignore_standbys).await?, &server, report);
    }
    tables::check(config, sql, &server, report).await?;
    statements::check_views(config, sql, report).await
}

/// Opens a replication connection, and makes no slot.
async fn try_streaming(database: &Database, server: &Server, slot: &str, name: &str) -> Result<(), Problem> {
    database.replicate(slot, name).await.map(drop).map_err(|problem| match problem.code() {
        Some(Problem::NO_PRIVILEGE) => Problem::NoReplicationRight(server.role.clone()),
        _ => problem,
    })
}

/// Barriers need this function. Calling it would write to the WAL, so this one right is looked up.
async fn check_messages(sql: &mut PgConnection, server: &Server, report: &mut Report) -> Result<(), Problem> {
    let denied = sqlx::query_scalar::<_, String>(
        "select oid::regprocedure::text from pg_proc
         where proname = 'pg_logical_emit_message' and proargtypes[2] = 'text'::regtype
           and not has_function_privilege(oid, 'execute')",
    );
    if let Some(function) = bounded(denied.fetch_optional(sql)).await? {
        let role = &server.role;
        report.add(
            Level::Error,
            format!(
                "role {role} may not write barriers. Run: GRANT EXECUTE ON FUNCTION {function} TO {role};"
            ),
        );
    }
    Ok(())
}

fn describe_slot(config: &Config, server: &Server, provider: Provider, report: &mut Report) {
    match (config.redis.is_some(), server.wal_is_capped) {
        (false, _) => report
            .add(Level::Ok, "the slot will be temporary, as there is no Redis: it goes when seawall stops"),
        (true, true) => report.add(
            Level::Ok,
            "the slot will be durable, and max_slot_wal_keep_size bounds the WAL that it retains",
        ),
        (true, false) => {
            let fix = provider
                .set("max_slot_wal_keep_size", if provider == Provider::Rds { "10240" } else { "10GB" });
            let text = "the slot will be temporary, because nothing would bound a durable one's WAL. Each change of \
                        leader will empty the cache";
            report.add(Level::Warning, format!("{text}.\n{fix}"));
        }
    }
}

fn describe_standbys(standbys: &[Standby], server: &Server, report: &mut Report) {
    for standby in standbys {
        let (name, role) = (&standby.name, &server.role);
        match standby.replayed() {
            Some(_) => report.add(Level::Ok, format!("a change is invalidated again when standby {name:?} replays it late")),
            None => report.add(
                Level::Warning,
                format!(
                    "{}.\nThis also shows the role other sessions' statements: GRANT pg_read_all_stats TO {role};",
                    Problem::StandbysUnseen
                ),
            ),
        }
    }
}

async fn is_standby_of(url: &str, primary: &mut PgConnection) -> Result<bool, Problem> {
    let identity = async |sql: &mut PgConnection| {
        let query = sqlx::query_as("select system_identifier, pg_is_in_recovery() from pg_control_system()");
        bounded::<(i64, bool), _>(query.fetch_one(sql)).await
    };
    let standby = identity(&mut Database::new(url)?.connect().await?).await?;
    Ok(standby == (identity(primary).await?.0, true))
}
