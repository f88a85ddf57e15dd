//! Finding out that none of many relations has changed, without reading their catalog rows.
//!
//! Postgres analyses a prepared statement again after any change to a relation whose oid is a constant in it, and reads
//! the literal `'now'` only while it analyses. So such a statement gives the same time until one of them changes. It
//! takes no lock on them, and is tripped before the changing transaction's COMMIT returns.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, FromRow, PgConnection};

use super::{Problem, bounded};

/// What every look at the whole catalog shows, at the cost of a few pages.
const GLANCE: &str = ",
    (select oid::int8 from pg_class order by oid desc limit 1) as newest,
    coalesce((select concat(oid, ' ', xmin) from pg_publication where pubname = PUBLICATION), '') as publication,
    pg_current_snapshot()::text as snapshot,
    (pg_current_wal_insert_lsn() - '0/0')::int8 as insert_position";

/// The statement of a tripwire over all followed relations, which any connection can prepare.
pub struct GlanceQuery(String);

#[derive(Clone, Default, PartialEq, FromRow)]
pub struct Marks {
    pub analysed: String,
    /// The highest oid of any relation.
    pub newest: i64,
    pub publication: String,
}

#[derive(FromRow)]
pub struct Glance {
    /// While these stay the same, so do the followed relations and the publication.
    #[sqlx(flatten)]
    pub marks: Marks,
    /// Stays the same for as long as no transaction ends that wrote anything.
    pub snapshot: String,
    /// The end of all WAL written so far. The flush position will not do for a barrier: it misses asynchronous commits.
    pub insert_position: i64,
}

/// A [`GlanceQuery`] as it is prepared on one connection.
#[derive(Default)]
pub struct Tripwire(Option<Arc<GlanceQuery>>);

impl GlanceQuery {
    pub fn new(relations: impl Iterator<Item = u32>, publication: &str) -> Self {
        Self(select(
            relations,
            &GLANCE.replace("PUBLICATION", &format!("'{}'", publication.replace('\'', "''"))),
        ))
    }
}

impl Tripwire {
    pub async fn glance(
        &mut self,
        sql: &mut PgConnection,
        query: &Arc<GlanceQuery>,
    ) -> Result<Glance, Problem> {
        if !self.0.as_ref().is_some_and(|set| Arc::ptr_eq(set, query)) {
            let script = prepare("seawall_glance", &query.0, self.0.replace(query.clone()).is_some());
            bounded(sqlx::raw_sql(AssertSqlSafe(script)).execute(&mut *sql)).await?;
        }
        let row = bounded(sqlx::raw_sql("execute seawall_glance").fetch_one(sql)).await?;
        Ok(Glance::from_row(&row)?)
    }
}

/// A query whose first column, `analysed`, changes with these relations. The planner folds their list away.
pub(super) fn select(relations: impl Iterator<Item = u32>, more_columns: &str) -> String {
    let oids = relations.map(|oid| format!("'{oid}'::oid")).collect::<Vec<_>>().join(",");
    format!(
        "select 'now'::timestamptz::text as analysed{more_columns} where true or array[{oids}]::oid[] is null"
    )
}

pub(super) fn prepare(name: &str, query: &str, replace: bool) -> String {
    let deallocate = if replace { format!("deallocate {name};") } else { String::new() };
    format!("{deallocate} prepare {name} as {query};")
}
