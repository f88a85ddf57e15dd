//! Reads a table's keys in short transactions, by ranges of pages.
//!
//! Page ranges need no index and read the table in order. A row that moves while the scan runs may be missed, but
//! moving it takes a write, and the feed reports the key of every row written.

use std::time::Duration;

use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, PgConnection, Postgres, Row};

use super::{Filter, Preparation};
use crate::cache::ShapeId;
use crate::clock::{Backoff, Moment};
use crate::config::quote_identifier;
use crate::feed::Settings;
use crate::postgres::{Catalog, KeyType, Problem, Server, bounded, open_keys};

/// Pages in one statement: 2 MiB, and at most 75,000 rows.
const PAGES: i64 = 256;
/// Pages read to estimate the number of rows.
const SAMPLE: f64 = 2_000.0;
const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));
/// How long one statement is tried for. Other guards wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ScanError {
    #[error(transparent)]
    Postgres(#[from] Problem),
    #[error("the filter could not be built: {0}")]
    Filter(String),
    #[error("the guard was replaced, or lost keys, during the scan")]
    Outdated,
}

pub struct Scan<'a> {
    preparation: &'a Preparation,
    began: Moment,
    /// The time spent waiting to try a statement again.
    paused: Duration,
}

impl<'a> Scan<'a> {
    pub fn new(preparation: &'a Preparation) -> Self {
        Self { preparation, began: Moment::now(), paused: Duration::ZERO }
    }

    pub fn busy(&self) -> Duration {
        self.began.elapsed().saturating_sub(self.paused)
    }

    /// `at_least` is the number of keys that an earlier scan found.
    pub async fn run(&mut self, settings: &Settings, at_least: u64) -> Result<Filter, ScanError> {
        let shape = &self.preparation.guard.shape;
        let sql = &mut settings.database.connect().await?;
        let server = Server::inspect(sql).await?;
        let table =
            Catalog::new(server.version, &settings.name).tables(sql, &[&shape.table]).await?.remove(0);
        let table = table.having(&shape.columns);
        let (mut expected, mut pages) = (0, vec![]);
        for root in table.roots() {
            self.patiently(sql, async |sql| open_keys(sql, root, &shape.columns, &server.role).await).await?;
            let leaves: Vec<i64> = table.leaves_of(root).map(|leaf| leaf.oid.into()).collect();
            let (sizes, rows) = self.measure(sql, &root.name, &leaves).await?;
            expected += rows;
            pages.push(sizes);
        }
        let mut filter = Filter::new(at_least.max(expected), self.preparation.guard.odds)
            .map_err(|cause| ScanError::Filter(cause.into()))?;
        bounded(sqlx::raw_sql("set enable_seqscan = off").execute(&mut *sql)).await?;
        for (root, pages) in table.roots().zip(pages) {
            filter = self.read_keys(sql, &root.name, &pages, filter).await?;
        }
        Ok(filter)
    }

    /// The pages of each of a table's leaves, and about how many rows it has.
    async fn measure(
        &mut self,
        sql: &mut PgConnection,
        table: &str,
        leaves: &[i64],
    ) -> Result<(Vec<i64>, u64), ScanError> {
        let sizes = "select array(select coalesce(pg_relation_size(leaf::oid), 0) / current_setting('block_size')::int8
                                  from unnest($1::int8[]) leaf)";
        let (sizes, _) = self.fetch(sql, || sqlx::query(sizes).bind(leaves)).await?;
        let pages: Vec<i64> = sizes.try_get(0).map_err(Problem::from)?;
        let share = (SAMPLE / pages.iter().sum::<i64>().max(1) as f64).min(1.0);
        let count = format!("select count(*) from {table} tablesample system ({})", share * 100.0);
        let (count, _) = self.fetch(sql, || sqlx::query(AssertSqlSafe(count.as_str()))).await?;
        let sampled: i64 = count.try_get(0).map_err(Problem::from)?;
        Ok((pages, (sampled as f64 / share) as u64))
    }

    async fn read_keys(
        &mut self,
        sql: &mut PgConnection,
        table: &str,
        pages: &[i64],
        mut filter: Filter,
    ) -> Result<Filter, ScanError> {
        let (guard, longest) = (&self.preparation.guard, pages.iter().copied().max().unwrap_or(0));
        let columns =
            guard.shape.columns.iter().map(|column| format!("array_agg({}::text)", quote_identifier(column)));
        let columns = columns.collect::<Vec<_>>().join(", ");
        let chunk = format!("select {columns} from {table} where ctid >= $1::tid and ctid < $2::tid");
        let mut first = 0;
        while first < longest {
            // A range applies to every partition that is long enough to have it.
            let step = (PAGES / pages.iter().filter(|&&length| length > first).count() as i64).max(1);
            let (from, to) = (format!("({first},0)"), format!("({},0)", first + step));
            let (row, took) =
                self.fetch(sql, || sqlx::query(AssertSqlSafe(chunk.as_str())).bind(&from).bind(&to)).await?;
            // Postgres rests for as long as it worked.
            let rested = Moment::now() + took;
            let (id, types) = (guard.id, guard.types.clone());
            let hashing = tokio::task::spawn_blocking(move || insert_all(filter, id, &types, &row));
            filter = hashing
                .await
                .map_err(|cause| ScanError::Filter(cause.to_string()))?
                .map_err(Problem::from)?;
            rested.reached().await;
            first += step;
        }
        Ok(filter)
    }

    async fn fetch<'q>(
        &mut self,
        sql: &mut PgConnection,
        query: impl Fn() -> Query<'q, Postgres, PgArguments>,
    ) -> Result<(PgRow, Duration), ScanError> {
        self.patiently(sql, async |sql| bounded(query().fetch_one(sql)).await).await
    }

    /// Returns a step's result and how long it took. A lock or a slow moment does not cost all that has been read.
    async fn patiently<T>(
        &mut self,
        sql: &mut PgConnection,
        step: impl AsyncFn(&mut PgConnection) -> Result<T, Problem>,
    ) -> Result<(T, Duration), ScanError> {
        let (deadline, mut retry) = (Moment::now() + PATIENCE, RETRY);
        while self.preparation.is_current() {
            let began = Moment::now();
            let result = step(sql).await;
            let (ended, took) = (Moment::now(), began.elapsed());
            let code = result.as_ref().err().and_then(Problem::code);
            if !matches!(code, Some(Problem::LOCK_TIMEOUT | Problem::CANCELLED)) || ended > deadline {
                return Ok((result?, took));
            }
            tokio::join!(retry.pause(), (ended + took).reached());
            self.paused += ended.elapsed();
        }
        Err(ScanError::Outdated)
    }
}

fn insert_all(mut filter: Filter, shape: ShapeId, types: &[KeyType], row: &PgRow) -> sqlx::Result<Filter> {
    let column = |index| Ok(row.try_get::<Option<Vec<Option<String>>>, _>(index)?.unwrap_or_default());
    let columns = (0..types.len()).map(column).collect::<sqlx::Result<Vec<_>>>()?;
    for index in 0..columns[0].len() {
        // A NULL cuts the values short, so the row gets no tag: no request can ask for it.
        if let Some(key) = shape.value(types, columns.iter().map_while(|column| column[index].as_ref())) {
            filter.insert(key);
        }
    }
    Ok(filter)
}
