//! The publication. A table leaves it only for the application's sake, since another instance may need it.

use std::collections::BTreeSet;

use sqlx::{AssertSqlSafe, PgConnection};

use super::{Catalog, Problem, Relation, Table, bounded};
use crate::config::{TableName, quote_identifier};

const UNIQUE_VIOLATION: &str = "23505";
const UNDEFINED: &str = "42704";

pub struct Publication<'a> {
    catalog: &'a Catalog,
    /// Quoted for SQL.
    name: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PublicationState {
    Missing,
    /// It publishes nothing, and so makes no statement fail. Only seawall puts it in this state.
    Suspended,
    Whole,
}

impl<'a> Publication<'a> {
    pub(super) fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, name: quote_identifier(&catalog.publication) }
    }

    /// One that would leave some changes out is an error.
    pub async fn state(&self, sql: &mut PgConnection) -> Result<PublicationState, Problem> {
        let query = sqlx::query_as(
            "select pubinsert and pubupdate and pubdelete and pubtruncate and not pubviaroot,
                    pubinsert or pubupdate or pubdelete or pubtruncate
             from pg_publication where pubname = $1::name",
        );
        match bounded(query.bind(&self.catalog.publication).fetch_optional(&mut *sql)).await? {
            None => Ok(PublicationState::Missing),
            Some((true, _)) => Ok(PublicationState::Whole),
            Some((false, false)) => Ok(PublicationState::Suspended),
            Some((false, true)) => Err(self.why_partial(sql).await?),
        }
    }

    /// The advice to publish everything is given only where that is safe.
    async fn why_partial(&self, sql: &mut PgConnection) -> Result<Problem, Problem> {
        let all =
            "select schemaname::text, tablename::text from pg_publication_tables where pubname = $1::name";
        let names = self.names(sqlx::query_as(all).bind(&self.catalog.publication), sql).await?;
        let tables = self.catalog.tables(sql, &names.iter().collect::<Vec<_>>()).await?;
        Ok(match tables.iter().flat_map(Table::leaves).find(|leaf| leaf.lack_of_identity().is_some()) {
            Some(leaf) => {
                Problem::UnfitPublication { publication: self.name.clone(), table: leaf.name.clone() }
            }
            None => Problem::PartialPublication(self.name.clone()),
        })
    }

    /// The tables that it names, other than those in `except`.
    pub async fn members(&self, sql: &mut PgConnection, except: &[i64]) -> Result<Vec<TableName>, Problem> {
        let query = sqlx::query_as(
            "select n.nspname::text, c.relname::text
             from (select prrelid from pg_publication_rel join pg_publication p on p.oid = prpubid
                   where pubname = $1::name and prrelid::int8 not in (select unnest($2::int8[])) offset 0) members
             join pg_class c on c.oid = prrelid join pg_namespace n on n.oid = c.relnamespace",
        );
        self.names(query.bind(&self.catalog.publication).bind(except), sql).await
    }

    async fn names(
        &self,
        query: sqlx::query::QueryAs<
            '_,
            sqlx::Postgres,
            (Option<String>, String),
            sqlx::postgres::PgArguments,
        >,
        sql: &mut PgConnection,
    ) -> Result<Vec<TableName>, Problem> {
        let rows = bounded(query.fetch_all(sql)).await?;
        Ok(rows.into_iter().map(|(schema, name)| TableName { schema, name }).collect())
    }

    /// Creates it empty. `names` only go into the advice for a role that may not.
    pub async fn create(&self, sql: &mut PgConnection, names: BTreeSet<&TableName>) -> Result<(), Problem> {
        // Without this, adding a stored column to a table with FULL identity would make its updates fail.
        let with =
            if self.catalog.version >= 180_000 { " WITH (publish_generated_columns = stored)" } else { "" };
        // Read first, since a refusal ends the transaction of a trial.
        let tables = self.catalog.tables(sql, &Vec::from_iter(names)).await?;
        match run(sql, format!("create publication {}{with}", self.name)).await {
            Err(refusal) if refusal.code() == Some(Problem::NO_PRIVILEGE) => {
                let safe = tables.iter().filter(|table| self.catalog.obstacle(table).is_none());
                let list = Vec::from_iter(safe.flat_map(Table::publishable_names).collect::<BTreeSet<_>>())
                    .join(", ");
                let tables = if list.is_empty() { list } else { format!(" FOR TABLE {list}") };
                Err(Problem::CannotCreatePublication { name: self.name.clone(), clauses: tables + with })
            }
            result => result,
        }
    }

    /// Adds one relation, which [`Catalog::obstacle`] must have passed.
    pub async fn add(&self, sql: &mut PgConnection, leaf: &Relation) -> Result<(), Problem> {
        let (publication, table) = (self.name.clone(), leaf.name.clone());
        let added = run(sql, format!("alter publication {publication} add table only {table}")).await;
        added.map_err(|refusal| match refusal.code() {
            Some(Problem::NO_PRIVILEGE) => Problem::NotPublished { table, publication },
            Some(Problem::LOCK_TIMEOUT) => Problem::Locked(table),
            _ => refusal,
        })
    }

    /// Takes one table out. `table` is quoted for SQL.
    pub async fn remove(&self, sql: &mut PgConnection, table: &str) -> Result<(), Problem> {
        match run(sql, format!("alter publication {} drop table only {table}", self.name)).await {
            Err(refusal) if refusal.code() == Some(UNDEFINED) => Ok(()),
            result => result,
        }
    }

    /// Unlike [`Publication::remove`], it needs no lock on any table, and helps even a transaction that is already open.
    pub async fn suspend(&self, sql: &mut PgConnection) -> Result<(), Problem> {
        run(sql, format!("alter publication {} set (publish = '')", self.name)).await
    }

    /// Ends a suspension, once the tables that it would harm are out.
    pub async fn resume(&self, sql: &mut PgConnection) -> Result<(), Problem> {
        let members = self.members(sql, &[]).await?;
        let tables = self.catalog.tables(sql, &members.iter().collect::<Vec<_>>()).await?;
        for leaf in tables.iter().flat_map(Table::leaves).filter(|leaf| leaf.is_harmed()) {
            self.remove(sql, &leaf.name).await.map_err(|refusal| match refusal.code() {
                Some(Problem::LOCK_TIMEOUT) => Problem::Suspended(leaf.name.clone()),
                Some(Problem::NO_PRIVILEGE) => {
                    Problem::Harmed { table: leaf.name.clone(), publication: self.name.clone() }
                }
                _ => refusal,
            })?;
        }
        let all = "publish = 'insert, update, delete, truncate'";
        match run(sql, format!("alter publication {} set ({all})", self.name)).await {
            Err(refusal) if refusal.code() == Some(Problem::NO_PRIVILEGE) => {
                Err(self.why_partial(sql).await?)
            }
            result => result,
        }
    }
}

/// Runs DDL that another instance may have run at the same time.
async fn run(sql: &mut PgConnection, statement: String) -> Result<(), Problem> {
    match bounded(sqlx::raw_sql(AssertSqlSafe(statement)).execute(sql)).await {
        Err(refusal) if !matches!(refusal.code(), Some(Problem::DUPLICATE | UNIQUE_VIOLATION)) => {
            Err(refusal)
        }
        _ => Ok(()),
    }
}
