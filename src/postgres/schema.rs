//! The keys and foreign keys of a whole database, for advice on a config.

use serde::Deserialize;
use sqlx::PgConnection;
use sqlx::types::Json;

use super::{Problem, bounded};
use crate::config::TableName;

/// Partitions are folded into their root, foreign keys included.
const SCHEMA: &str = "
    with named(oid, columns) as (
        select attrelid, jsonb_object_agg(attnum, attname) from pg_attribute
        where attnum > 0 and not attisdropped and attrelid > 16383 group by 1
    ), keys(oid, is_primary, columns) as (
        select indrelid, indisprimary,
            array(select columns ->> n::text from unnest((indkey::int2[])[0:indnkeyatts - 1]) n)
        from pg_index join named on oid = indrelid
        where indisunique and indisvalid and indpred is null and indexprs is null
    ), links(oid, link) as (
        select distinct coalesce(pg_partition_root(conrelid)::oid, conrelid), jsonb_build_object(
            'table', coalesce(pg_partition_root(confrelid)::oid, confrelid)::int8,
            'columns', array(select here.columns ->> n::text from unnest(conkey) n),
            'to', array(select there.columns ->> n::text from unnest(confkey) n))
        from pg_constraint join named here on here.oid = conrelid join named there on there.oid = confrelid
        where contype = 'f'
    )
    select jsonb_build_object(
        'oid', c.oid::int8,
        'name', jsonb_build_object('name', c.relname, 'schema', case when not pg_table_is_visible(c.oid) or exists (
            select from pg_class o where o.relname = c.relname and o.oid <> c.oid and o.oid > 16383) then nspname end),
        'is_view', c.relkind = 'v',
        'columns', array(select value from jsonb_each_text(named.columns) order by key::int),
        'holds_lists', exists (select from pg_attribute where attrelid = c.oid and not attisdropped
            and atttypid = any('{int2[],int4[],int8[],uuid[],json,jsonb}'::regtype[])),
        'keys', coalesce(keys.all, '[]'),
        'references', coalesce(links.all, '[]'))
    from pg_class c
    join pg_namespace n on n.oid = c.relnamespace
    join named on named.oid = c.oid
    left join (select oid, jsonb_agg(columns order by not is_primary, columns) as all from keys group by 1) keys on keys.oid = c.oid
    left join (select oid, jsonb_agg(link order by link) as all from links group by 1) links on links.oid = c.oid
    where c.relkind in ('r', 'p', 'v') and not c.relispartition and c.relpersistence <> 't'
      and not exists (select from pg_depend where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e')
    order by not pg_table_is_visible(c.oid), nspname, c.relname";

pub struct Schema {
    pub tables: Vec<Outline>,
}

/// A table or view.
#[derive(Debug, Deserialize)]
pub struct Outline {
    pub oid: u32,
    /// With its schema only if the search path does not find it, or it has a namesake.
    pub name: TableName,
    pub is_view: bool,
    pub columns: Vec<String>,
    /// Whether a column could hold the ids of several rows: an array of ids, or JSON.
    pub holds_lists: bool,
    /// The unique keys, the primary one first.
    pub keys: Vec<Vec<String>>,
    pub references: Vec<Reference>,
}

/// A foreign key.
#[derive(Debug, Deserialize)]
pub struct Reference {
    pub columns: Vec<String>,
    pub table: u32,
    pub to: Vec<String>,
}

impl Schema {
    pub async fn read(sql: &mut PgConnection) -> Result<Self, Problem> {
        let rows: Vec<Json<Outline>> = bounded(sqlx::query_scalar(SCHEMA).fetch_all(sql)).await?;
        Ok(Self { tables: rows.into_iter().map(|row| row.0).collect() })
    }

    pub fn table(&self, oid: u32) -> Option<&Outline> {
        self.tables.iter().find(|table| table.oid == oid)
    }
}

impl Outline {
    /// Whether these columns pick at most one row.
    pub fn is_unique(&self, columns: &[String]) -> bool {
        self.keys.iter().any(|key| key.iter().all(|column| columns.contains(column)))
    }

    pub fn refers_to(&self, other: &Self) -> bool {
        self.references.iter().any(|reference| reference.table == other.oid)
    }
}
