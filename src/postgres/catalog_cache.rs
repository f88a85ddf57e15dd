//! What the catalog says about some names, kept up to date by reading only what may have changed.
//!
//! Each sign of a change is taken before the rows are read, so a change during the read shows the next time.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use sqlx::{AssertSqlSafe, PgConnection, Row};

use super::tripwire::{self, GlanceQuery, Marks, Tripwire};
use super::{Catalog, Problem, Table, bounded};
use crate::clock::Moment;
use crate::config::TableName;

/// Names share a tripwire until it has this many relations.
const GROUP: usize = 16;
/// A table that is renamed or moved to a followed name trips nothing, so names are looked up again in turn.
const LOOKUP_INTERVAL: Duration = Duration::from_millis(500);
const LOOKUP_INTERVAL_PER_TABLE: Duration = Duration::from_millis(4);

pub struct CatalogCache {
    pub catalog: Catalog,
    tables: BTreeMap<TableName, Table>,
    unread: BTreeSet<TableName>,
    groups: Vec<Group>,
    glance_query: Arc<GlanceQuery>,
    tripwire: Tripwire,
    marks: Option<Marks>,
    /// Of the functions and enums that tables use, with the snapshot in which it was taken.
    objects: (String, String),
    /// When names may next be looked up, and the snapshot in which they last were.
    lookup: (Moment, String),
}

#[derive(Default)]
struct Group {
    names: Vec<TableName>,
    /// Those on its tripwire, once it has one.
    relations: Option<Vec<u32>>,
    analysed: String,
}

impl CatalogCache {
    pub fn new(catalog: Catalog) -> Self {
        let glance_query = Arc::new(GlanceQuery::new(std::iter::empty(), &catalog.publication));
        let (tables, unread, groups, tripwire, marks, objects) = Default::default();
        let lookup = (Moment::LONG_AGO, String::new());
        Self { catalog, tables, unread, groups, glance_query, tripwire, marks, objects, lookup }
    }

    /// The name must have been watched, and refreshed since.
    pub fn table(&self, name: &TableName) -> &Table {
        &self.tables[name]
    }

    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.tables.values()
    }

    pub fn glance_query(&self) -> &Arc<GlanceQuery> {
        &self.glance_query
    }

    /// Says which names to keep, and whether any is new.
    pub fn watch(&mut self, names: &BTreeSet<&TableName>) -> bool {
        self.tables.retain(|name, _| names.contains(name));
        self.groups.iter_mut().for_each(|group| group.names.retain(|name| names.contains(name)));
        self.unread =
            names.iter().filter(|name| !self.tables.contains_key(name)).map(|&name| name.clone()).collect();
        !self.unread.is_empty()
    }

    /// Says whether anything has changed. Unless `thorough`, a change to a function or enum may be left for next time.
    pub async fn refresh(&mut self, sql: &mut PgConnection, thorough: bool) -> Result<bool, Problem> {
        let glance = self.tripwire.glance(sql, &self.glance_query).await?;
        let (marks, mut stale) = (&glance.marks, std::mem::take(&mut self.unread));
        let known = self.marks.replace(marks.clone()).unwrap_or_else(|| marks.clone());
        let mut has_changed = marks.publication != known.publication;
        if has_changed {
            stale.extend(self.tables.keys().cloned());
        }
        if marks.analysed != known.analysed {
            stale.extend(self.tripped(sql).await?);
        }
        if marks.newest > known.newest {
            stale.extend(self.with_namesakes_after(sql, known.newest).await?);
        }
        if thorough && glance.snapshot != self.objects.1 {
            stale.extend(self.with_changed_objects(sql, &glance.snapshot).await?);
        }
        if thorough && glance.snapshot != self.lookup.1 && Moment::now() >= self.lookup.0 {
            stale.extend(self.with_other_roots(sql, &glance.snapshot).await?);
        }
        if stale.is_empty() {
            return Ok(has_changed);
        }

        let tables = self.catalog.tables(sql, &stale.iter().collect::<Vec<_>>()).await?;
        let mut new = vec![];
        for (name, table) in std::iter::zip(stale, tables) {
            let known = self.tables.get(&name);
            has_changed |= known != Some(&table);
            new.extend(known.is_none().then(|| name.clone()));
            self.tables.insert(name, table);
        }
        if has_changed {
            self.objects.1.clear();
            self.group(new);
            self.set_tripwires(sql).await?;
        }
        Ok(has_changed)
    }

    async fn tripped(&mut self, sql: &mut PgConnection) -> Result<Vec<TableName>, Problem> {
        let script: String = (0..self.groups.len()).map(|at| format!("execute seawall_{at};")).collect();
        let rows = bounded(sqlx::raw_sql(AssertSqlSafe(script)).fetch_all(sql)).await?;
        let mut names = vec![];
        for (group, row) in std::iter::zip(&mut self.groups, rows) {
            if std::mem::replace(&mut group.analysed, row.try_get(0)?) != group.analysed {
                names.extend_from_slice(&group.names);
            }
        }
        Ok(names)
    }

    async fn with_namesakes_after(
        &self,
        sql: &mut PgConnection,
        oid: i64,
    ) -> Result<Vec<TableName>, Problem> {
        let query = sqlx::query_scalar(
            "select relname::text from pg_class where oid > $1::int8::oid and relpersistence <> 't'",
        );
        let new: HashSet<String> = bounded(query.bind(oid).fetch_all(sql)).await?.into_iter().collect();
        Ok(self.tables.keys().filter(|name| new.contains(&name.name)).cloned().collect())
    }

    async fn with_changed_objects(
        &mut self,
        sql: &mut PgConnection,
        snapshot: &str,
    ) -> Result<Vec<TableName>, Problem> {
        let users =
            || self.tables.iter().filter(|(_, table)| table.relations.iter().any(|it| it.uses_objects));
        let mut stamp = String::new();
        if users().next().is_some() {
            let functions = users().flat_map(|(_, table)| &table.relations).flat_map(|it| &it.functions);
            let functions: BTreeSet<i64> = functions.copied().collect();
            let query = sqlx::query_scalar(
                "select concat_ws(' ', (select sum(xmin::text::int8) from pg_enum), $2::int8,
                    (select sum(xmin::text::int8) from pg_proc where oid = any($1::int8[]::oid[])))",
            );
            let query = query.bind(Vec::from_iter(functions)).bind(users().count() as i64);
            stamp = bounded(query.fetch_one(sql)).await?;
        }
        let names = users().filter(|_| stamp != self.objects.0).map(|(name, _)| name.clone()).collect();
        self.objects = (stamp, snapshot.into());
        Ok(names)
    }

    async fn with_other_roots(
        &mut self,
        sql: &mut PgConnection,
        snapshot: &str,
    ) -> Result<Vec<TableName>, Problem> {
        let roots = Catalog::roots(sql, &self.tables.keys().collect::<Vec<_>>()).await?;
        let count: usize = roots.iter().map(|roots| roots.len().max(1)).sum();
        self.lookup =
            (Moment::now() + LOOKUP_INTERVAL.max(LOOKUP_INTERVAL_PER_TABLE * count as u32), snapshot.into());
        let changed = std::iter::zip(&self.tables, roots)
            .filter(|((_, table), roots)| table.roots().map(|root| &root.oid).ne(roots));
        Ok(changed.map(|((name, _), _)| name.clone()).collect())
    }

    fn group(&mut self, names: Vec<TableName>) {
        let size = |name: &TableName| self.tables[name].relations.len().max(1);
        let mut at = 0;
        for name in names {
            let is_full = |group: &Group| {
                !group.names.is_empty() && group.names.iter().chain([&name]).map(size).sum::<usize>() > GROUP
            };
            at += self.groups[at..].iter().take_while(|group| is_full(group)).count();
            if at == self.groups.len() {
                self.groups.push(Group::default());
            }
            self.groups[at].names.push(name);
        }
    }

    /// A tripwire that is set anew counts as tripped, since its relations were read before it.
    async fn set_tripwires(&mut self, sql: &mut PgConnection) -> Result<(), Problem> {
        let mut script = String::new();
        for (at, group) in self.groups.iter_mut().enumerate() {
            let relations = group.names.iter().flat_map(|name| &self.tables[name].relations);
            let oids = relations.flat_map(|it| it.composites.iter().map(|&oid| oid as u32).chain([it.oid]));
            let oids: Vec<_> = oids.collect();
            if group.relations.as_ref() != Some(&oids) {
                let query = tripwire::select(oids.iter().copied(), "");
                script += &tripwire::prepare(
                    &format!("seawall_{at}"),
                    &query,
                    group.relations.replace(oids).is_some(),
                );
            }
        }
        if !script.is_empty() {
            bounded(sqlx::raw_sql(AssertSqlSafe(script)).execute(sql)).await?;
            let all = self.groups.iter().flat_map(|group| group.relations.iter().flatten().copied());
            self.glance_query = Arc::new(GlanceQuery::new(all, &self.catalog.publication));
        }
        Ok(())
    }
}
