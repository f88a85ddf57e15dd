//! What the catalog says about the tables that routes name.

use sqlx::{AssertSqlSafe, PgConnection};

use super::{Column, KeyType, Problem, Publication, Relation, Table, bounded};
use crate::config::{TableName, quote_identifier};

const ROOTS: &str = include_str!("roots.sql");
const RELATIONS: &str = include_str!("relations.sql");
/// Postgres 14 cannot publish by schema, and lacks the catalog for it.
const NO_SCHEMAS: &str = "(select 0::oid as oid, 0::oid as pnpubid, 0::oid as pnnspid where false)";

/// Tables whose rows an extension keeps under other names: what they are, its catalog, and how to get their oids.
const ELSEWHERE: [(&str, &str, &str); 2] = [
    ("table that Citus distributes", "pg_dist_partition", "logicalrelid::oid::int8"),
    (
        "TimescaleDB hypertable",
        "_timescaledb_catalog.hypertable",
        "(select oid::int8 from pg_class where relname = table_name and relnamespace = to_regnamespace(quote_ident(schema_name)))",
    ),
];

/// Reads the catalog of one server, as one publication sees it.
#[derive(Clone)]
pub struct Catalog {
    pub(super) version: i32,
    pub(super) publication: String,
}

impl Catalog {
    pub fn new(version: i32, publication: &str) -> Self {
        Self { version, publication: publication.into() }
    }

    pub fn publication(&self) -> Publication<'_> {
        Publication::new(self)
    }

    /// Looks all names up at once.
    pub async fn tables(&self, sql: &mut PgConnection, names: &[&TableName]) -> Result<Vec<Table>, Problem> {
        let mut tables = vec![Table::default(); names.len()];
        // Each statement stays well inside its timeout.
        for (names, tables) in std::iter::zip(names.chunks(1_000), tables.chunks_mut(1_000)) {
            let (schemas, names) = split(names);
            let query = sqlx::query_as::<_, Relation>(self.adapted(&RELATIONS.replace("ROOTS", ROOTS)));
            for relation in
                bounded(query.bind(schemas).bind(names).bind(&self.publication).fetch_all(&mut *sql)).await?
            {
                tables[relation.root as usize - 1].relations.push(relation);
            }
        }
        let catalogs = sqlx::query_scalar::<_, String>(
            "select name from unnest($1::text[]) name, parse_ident(name) parts
             where exists (select from pg_class c where relname = parts[cardinality(parts)]::name
                           and (cardinality(parts) = 1 and pg_table_is_visible(c.oid) or relnamespace = to_regnamespace(parts[1])))",
        );
        let present = bounded(catalogs.bind(ELSEWHERE.map(|(_, name, _)| name)).fetch_all(&mut *sql)).await?;
        for (kind, catalog, oid) in
            ELSEWHERE.iter().filter(|(_, name, _)| present.iter().any(|it| it == name))
        {
            let query = AssertSqlSafe(format!("select coalesce({oid}, 0) from {catalog} order by 1"));
            let oids: Vec<i64> = bounded(sqlx::query_scalar(query).fetch_all(&mut *sql)).await?;
            let relations = tables.iter_mut().flat_map(|table| &mut table.relations);
            for relation in relations.filter(|relation| oids.binary_search(&relation.oid.into()).is_ok()) {
                relation.elsewhere = Some(kind);
            }
        }
        Ok(tables)
    }

    /// The oids of [`Table::roots`] for each name, in order.
    pub(super) async fn roots(
        sql: &mut PgConnection,
        names: &[&TableName],
    ) -> Result<Vec<Vec<u32>>, Problem> {
        let (mut roots, (schemas, names)) = (vec![vec![]; names.len()], split(names));
        let query = AssertSqlSafe(format!("select root, oid::int8 from ({ROOTS}) roots order by 2"));
        for (root, oid) in
            bounded(sqlx::query_as::<_, (i32, i64)>(query).bind(schemas).bind(names).fetch_all(sql)).await?
        {
            roots[root as usize - 1].push(oid as u32);
        }
        Ok(roots)
    }

    /// On a server that can lose track of newly published tables, a number that changes when any is published.
    ///
    /// Before the minor versions of May 2025, decoding a transaction that wrote to a table both before and after it
    /// was published leaves the walsender believing that it is not, for as long as the stream lasts.
    pub async fn publication_stamp(&self, sql: &mut PgConnection) -> Result<Option<i64>, Problem> {
        if !matches!(self.version, ..140_018 | 150_000..150_013 | 160_000..160_009 | 170_000..170_005) {
            return Ok(None);
        }
        let query = sqlx::query_scalar(self.adapted(
            "select coalesce(sum(member::int8), 0)::int8
             from (select oid, prpubid from pg_publication_rel
                   union all select s.oid, s.pnpubid from pg_publication_namespace s) members(member, owner)
             join pg_publication p on p.oid = owner and p.pubname = $1::name",
        ));
        bounded(query.bind(&self.publication).fetch_one(sql)).await.map(Some)
    }

    fn adapted(&self, query: &str) -> AssertSqlSafe<String> {
        AssertSqlSafe(match self.version {
            ..150_000 => query.replace("pg_publication_namespace", NO_SCHEMAS),
            _ => query.into(),
        })
    }

    /// The named columns of a table, in the order given. The inner error names what does not exist.
    pub async fn columns(
        &self,
        sql: &mut PgConnection,
        name: &TableName,
        table: &Table,
        wanted: &[String],
    ) -> Result<Result<Vec<Column>, Problem>, Problem> {
        let roots: Vec<i64> = table.roots().map(|root| root.oid.into()).collect();
        if roots.is_empty() {
            let all =
                "select oid::regclass::text from pg_class where relkind in ('r', 'p', 'v') and oid > 16383";
            let names: Vec<String> = bounded(sqlx::query_scalar(all).fetch_all(sql)).await?;
            let nearest = nearest(&name.name, names.iter());
            return Ok(Err(Problem::UnknownTable { table: name.to_string(), nearest }));
        }
        let all = if wanted.is_empty() { vec![] } else { columns_of(sql, &roots).await? };
        let find = |column: &String| {
            let mut named = all.iter().filter(|known| known.name == *column);
            let first = named.next().ok_or_else(|| Problem::UnknownColumn {
                table: name.to_string(),
                column: column.clone(),
                nearest: nearest(column, all.iter().map(|known| &known.name)),
            })?;
            // Namesakes may give it different types.
            Ok(Column {
                key_type: first.key_type.filter(|_| named.all(|other| other == first)),
                ..first.clone()
            })
        };
        Ok(wanted.iter().map(find).collect())
    }

    /// Why a relation's changes could not be had, or not without harm to the application.
    pub fn obstacle(&self, table: &Table) -> Option<Problem> {
        let problem = table.relations.iter().find_map(|relation| {
            let (table, publication) = (relation.name.clone(), quote_identifier(&self.publication));
            Some(match relation.kind.as_str() {
                _ if let Some(kind) = relation.elsewhere => Problem::Unpublishable { table, kind },
                "f" => Problem::Unpublishable { table, kind: "foreign table" },
                "v" | "m" | "p" => return None,
                _ if relation.oid < 16_384 => Problem::Unpublishable { table, kind: "system table" },
                _ if !relation.logged => Problem::Unlogged(table),
                _ if relation.is_harmed() => Problem::Harmed { table, publication },
                _ if relation.filtered => Problem::Filtered { table, publication },
                _ if relation.published => return None,
                _ => relation.lack_of_identity()?,
            })
        });
        problem.map(|problem| table.with_choices(problem))
    }
}

fn split<'a>(names: &[&'a TableName]) -> (Vec<Option<&'a str>>, Vec<&'a str>) {
    names.iter().map(|name| (name.schema.as_deref(), name.name.as_str())).unzip()
}

async fn columns_of(sql: &mut PgConnection, relations: &[i64]) -> Result<Vec<Column>, Problem> {
    let query = sqlx::query_as::<_, (String, i64, String, bool, bool, bool)>(
        "with recursive typed(relation, attnum, type) as (
             select attrelid, attnum, atttypid from pg_attribute where attrelid = any($1::int8[]::oid[]) and attnum > 0
           union all
             select relation, attnum, typbasetype from typed join pg_type on oid = type where typtype = 'd')
         select distinct a.attname::text, a.atttypid::int8, t.typname::text, t.typtype = 'e',
                coalesce(c.collisdeterministic, true), a.attgenerated <> ''
         from typed
         join pg_type t on t.oid = typed.type and t.typtype <> 'd'
         join pg_attribute a on a.attrelid = typed.relation and a.attnum = typed.attnum
         left join pg_collation c on c.oid = a.attcollation
         order by 1, 2",
    );
    let rows = bounded(query.bind(relations).fetch_all(sql)).await?;
    let column = |(name, type_oid, base, is_enum, deterministic, generated): (_, i64, String, _, _, bool)| {
        // Generated columns are absent from the stream.
        let key_type = KeyType::of(&base, is_enum, deterministic).filter(|_| !generated);
        Column { name, type_oid: type_oid as u32, key_type }
    };
    Ok(rows.into_iter().map(column).collect())
}

fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a String>) -> Option<String> {
    let name = name.to_lowercase();
    let scored = known.map(|known| {
        let bare = known.rsplit('.').next().unwrap_or(known).trim_matches('"').to_lowercase();
        (strsim::jaro_winkler(&name, &bare), known)
    });
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, known)| known.clone())
}
