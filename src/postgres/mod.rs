//! What seawall knows about Postgres: how to connect, what its catalog says, and what is safe to publish.

mod catalog;
mod catalog_cache;
mod connect;
mod key_access;
mod key_type;
mod problem;
mod publication;
mod replicas;
mod schema;
mod server;
mod standbys;
mod table;
mod tripwire;

use std::time::Duration;

use sqlx::PgExecutor;

pub use catalog::Catalog;
pub use catalog_cache::CatalogCache;
pub use connect::{Address, Database, Event, Host, Replication, bounded};
pub use key_access::open_keys;
pub use key_type::KeyType;
pub use problem::Problem;
pub use publication::{Publication, PublicationState};
pub use replicas::Replicas;
pub use schema::{Outline, Reference, Schema};
pub use server::Server;
pub use standbys::Standby;
pub use table::{Column, Relation, Table};
pub use tripwire::{GlanceQuery, Marks, Tripwire};

/// How often a new connection is made to see whether the primary's address has moved.
pub const FAILOVER_CHECK: Duration = Duration::from_secs(2);

/// A position in the write-ahead log.
pub type Lsn = u64;

/// The end of all WAL written so far. The flush position will not do for a barrier: it misses asynchronous commits.
pub async fn insert_position(sql: impl PgExecutor<'_>) -> Result<Lsn, Problem> {
    position(sql, "select (pg_current_wal_insert_lsn() - '0/0')::int8").await
}

/// The end of the WAL that standbys can be sent.
pub async fn flush_position(sql: impl PgExecutor<'_>) -> Result<Lsn, Problem> {
    position(sql, "select (pg_current_wal_flush_lsn() - '0/0')::int8").await
}

async fn position(sql: impl PgExecutor<'_>, query: &'static str) -> Result<Lsn, Problem> {
    Ok(bounded(sqlx::query_scalar::<_, i64>(query).fetch_one(sql)).await? as Lsn)
}
