//! Takes a table out of the publication when it loses its replica identity, since Postgres then refuses its updates.

use sqlx::PgConnection;

use crate::postgres::{CatalogCache, Problem, Table, bounded};

const WRITES_ARE_BLOCKED: &str = "
    select exists (
        select from pg_locks
        where granted and relation = $1::int8::oid and mode ~ '^(Share|ShareRowExclusive|Exclusive|AccessExclusive)Lock$'
          and database = (select oid from pg_database where datname = current_database()))";

#[derive(Default)]
pub struct Harm {
    /// A table was left in because a lock keeps the application's writes out as well.
    is_waiting: bool,
}

impl Harm {
    /// Says whether it took a table out. It is an error if it had to suspend the whole publication.
    pub async fn end(
        &mut self,
        sql: &mut PgConnection,
        cache: &CatalogCache,
        has_news: bool,
    ) -> Result<bool, Problem> {
        if !(std::mem::take(&mut self.is_waiting) || has_news) {
            return Ok(false);
        }
        let (publication, mut has_withdrawn) = (cache.catalog.publication(), false);
        for leaf in cache.tables().flat_map(Table::leaves).filter(|leaf| leaf.is_harmed()) {
            let is_blocked = async |sql: &mut PgConnection| -> Result<bool, Problem> {
                bounded(sqlx::query_scalar(WRITES_ARE_BLOCKED).bind(i64::from(leaf.oid)).fetch_one(sql)).await
            };
            if is_blocked(sql).await? {
                self.is_waiting = true;
                continue;
            }
            match publication.remove(sql, &leaf.name).await {
                Ok(()) => {
                    tracing::warn!(
                        "{} has no usable replica identity, and was taken out of the publication",
                        leaf.name
                    );
                    has_withdrawn = true;
                }
                Err(refusal) if refusal.code() != Some(Problem::LOCK_TIMEOUT) => {
                    tracing::error!(
                        "cannot take {} out of the publication, so its updates fail: {refusal}",
                        leaf.name
                    );
                }
                Err(_) if is_blocked(sql).await? => self.is_waiting = true,
                // A vacuum or a concurrent index build is in the way, and may be for long.
                Err(_) => {
                    publication.suspend(sql).await?;
                    return Err(Problem::Suspended(leaf.name.clone()));
                }
            }
        }
        Ok(has_withdrawn)
    }
}
