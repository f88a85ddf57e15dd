//! What Postgres makes of a route's statement: the types of its parameters, and the tables that it reads.

use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, FromRow, PgConnection};

use super::give_way::{self, Tries};
use super::{as_json_rows, volatility};
use crate::config::{Dependency, Route, Shape, Statement, TableName, Volatility};
use crate::postgres::{Problem, bounded};

/// Only waiting for a lock can take this long.
pub const STATEMENT_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    /// As SQL, one for each parameter.
    pub types: Vec<String>,
    /// The tables and views that the statement reads and `depends_on` does not cover.
    pub undeclared: Vec<TableName>,
    /// The user's functions that it, its views or its tables' policies call. Postgres cannot say what they read.
    pub functions: Vec<String>,
    /// The tables and views that it reads and the role may name in `LOCK TABLE`, quoted for SQL.
    pub lockable: Vec<String>,
    pub volatility: Volatility,
}

#[derive(FromRow)]
struct Read {
    schema: Option<String>,
    name: String,
}

/// Preparing a statement locks each relation that it names, those behind its views and those in its tables'
/// policies, and runs nothing. A plan would not do: it leaves out whatever one set of parameters prunes.
const READS: &str = "
    with recursive declared(oid) as (
        select c.oid
        from unnest($1::text[], $2::text[]) wanted(schema, name)
        join pg_class c on c.relname = wanted.name::name
        join pg_namespace n on n.oid = c.relnamespace
        where coalesce(n.nspname = wanted.schema::name, pg_table_is_visible(c.oid))
      union
        select below.oid
        from declared, lateral (
            select inhrelid from pg_inherits where inhparent = declared.oid
          union all
            select d.refobjid
            from pg_rewrite r join pg_depend d on d.classid = 'pg_rewrite'::regclass and d.objid = r.oid
            where r.ev_class = declared.oid and d.refclassid = 'pg_class'::regclass
              and (select relkind from pg_class where oid = r.ev_class) = 'v'
        ) below(oid)
    )
    select distinct case when not pg_table_is_visible(c.oid)
            or exists (select from pg_class o where o.relname = c.relname and o.oid <> c.oid and o.oid > 16383)
        then n.nspname::text end as schema, c.relname::text as name
    from pg_locks l
    join pg_class c on c.oid = l.relation
    join pg_namespace n on n.oid = c.relnamespace
    where l.pid = pg_backend_pid() and c.oid > 16383 and c.relkind::text = any($3) and c.oid not in (select oid from declared)
    order by 1, 2";

const FUNCTIONS: &str = "
    with locked as (select relation from pg_locks where pid = pg_backend_pid()),
    caller(class, oid) as (
        select 'pg_rewrite'::regclass, oid from pg_rewrite where ev_class in (table locked) and ev_type = '1'
      union all
        select 'pg_policy'::regclass, oid from pg_policy
        where polrelid in (table locked) and polcmd in ('r', '*') and row_security_active(polrelid)
    ),
    called as (
        select refobjid from pg_depend join caller on (classid, objid) = (class, oid)
        where refclassid = 'pg_proc'::regclass
    )
    select distinct p.proname::text
    from pg_proc p join pg_language l on l.oid = p.prolang
    where p.oid > 16383 and (p.proname::text = any($1) or p.oid in (table called))
      and p.provolatile <> 'i' and l.lanname not in ('c', 'internal')
    order by 1";

/// Locking a view locks all partitions of the tables behind it, so views are left out if there are any.
const LOCKABLE: &str = "
    with locked as (
        select oid, relkind, relnamespace, relhassubclass from pg_class
        where oid > 16383 and oid in (select relation from pg_locks where pid = pg_backend_pid())
    )
    select oid::regclass::text, relkind = 'v' from locked
    where (relkind in ('r', 'p') or relkind = 'v' and not exists (select from locked where relhassubclass))
      and has_table_privilege(oid, 'select') and has_schema_privilege(relnamespace, 'usage')";

async fn lockable(sql: &mut PgConnection) -> Result<Vec<String>, sqlx::Error> {
    let relations: Vec<(String, bool)> = sqlx::query_as(LOCKABLE).fetch_all(&mut *sql).await?;
    let all: Vec<_> = relations.iter().map(|(name, _)| name.clone()).collect();
    if relations.iter().any(|(_, is_view)| *is_view) {
        // A view's owner may have the right to only some columns of a table, which is too little to lock it.
        let mut trial = sql.begin().await?;
        let locked = sqlx::raw_sql(AssertSqlSafe(give_way::lock(&all))).execute(&mut *trial).await;
        trial.rollback().await?;
        if locked.is_err() {
            return Ok(relations.into_iter().filter(|(_, is_view)| !is_view).map(|(name, _)| name).collect());
        }
    }
    Ok(all)
}

impl Description {
    pub async fn read(sql: &mut PgConnection, route: &Route, statement: &Statement) -> Result<Self, Problem> {
        Self::read_with(sql, route, statement, &mut Tries::within(STATEMENT_TIMEOUT)).await
    }

    pub(super) async fn read_with(
        sql: &mut PgConnection,
        route: &Route,
        statement: &Statement,
        tries: &mut Tries,
    ) -> Result<Self, Problem> {
        loop {
            match Self::try_read(sql, route, statement, tries).await {
                Err(problem) if tries.again_after(&problem).await => {}
                outcome => return outcome,
            }
        }
    }

    async fn try_read(
        sql: &mut PgConnection,
        route: &Route,
        statement: &Statement,
        tries: &Tries,
    ) -> Result<Self, Problem> {
        let (schemas, names): (Vec<_>, Vec<_>) = (route.depends_on.iter())
            .map(|dependency| {
                (dependency.shape.table.schema.as_deref(), dependency.shape.table.name.as_str())
            })
            .unzip();
        // Who lists dependencies need list only tables: a view is covered by its own, and the rest may be left to `ttl`.
        let kinds: &[&str] = match &route.depends_on[..] {
            _ if route.infers_dependencies => &["r", "p", "v", "m", "f"],
            [] => &[],
            _ => &["r", "p"],
        };
        let probe = format!("seawall_{:016x}", fastrand::u64(..));
        let prepare = format!("prepare {probe} as {}", as_json_rows(&statement.text()));
        bounded(async {
            let mut sql = sql.begin_with(tries.begin(&[])).await?;
            sqlx::query(AssertSqlSafe(prepare)).persistent(false).execute(&mut *sql).await?;
            let types = sqlx::query_scalar(
                "select format_type(type, -1)
                 from pg_prepared_statements, unnest(parameter_types) with ordinality as p(type, place)
                 where name = $1 order by place",
            );
            let types: Vec<String> = types.bind(&probe).fetch_all(&mut *sql).await?;
            sqlx::raw_sql(AssertSqlSafe(format!("deallocate {probe}"))).execute(&mut *sql).await?;
            let reads =
                sqlx::query_as(READS).bind(schemas).bind(names).bind(kinds).fetch_all(&mut *sql).await?;
            let undeclared =
                reads.into_iter().map(|Read { schema, name }| TableName { schema, name }).collect();
            let functions =
                sqlx::query_scalar(FUNCTIONS).bind(statement.called_names()).fetch_all(&mut *sql).await?;
            let lockable = lockable(&mut sql).await?;
            let volatility = volatility::of_statement(&mut sql, statement, &types).await?;
            sql.rollback().await?;
            Ok::<_, sqlx::Error>(Self { types, undeclared, functions, lockable, volatility })
        })
        .await
    }

    /// Plans the statement without running it, which is when Postgres checks the role's rights.
    pub async fn try_rights(&self, sql: &mut PgConnection, statement: &Statement) -> Result<(), Problem> {
        let explain = format!(
            "explain {}",
            as_json_rows(
                &statement.text_with(|index| { format!("(select null::{})::{0}", self.types[index]) })
            )
        );
        let mut tries = Tries::within(STATEMENT_TIMEOUT);
        loop {
            let planned = bounded(async {
                let mut sql = sql.begin_with(tries.begin(&self.lockable)).await?;
                sqlx::query(AssertSqlSafe(explain.as_str())).persistent(false).execute(&mut *sql).await?;
                sql.rollback().await
            });
            match planned.await {
                Err(problem) if tries.again_after(&problem).await => {}
                outcome => return outcome,
            }
        }
    }

    /// What the route depends on beside its `depends_on`.
    pub fn dependencies(&self) -> impl Iterator<Item = Dependency> {
        let any_row = |table: &TableName| Shape { table: table.clone(), columns: Vec::new() };
        self.undeclared.iter().map(move |table| Dependency { shape: any_row(table), sources: Vec::new() })
    }

    /// What is wrong with the route's `depends_on`, given this.
    pub fn mistake(&self, route: &Route) -> Option<String> {
        if route.infers_dependencies {
            let function = self.functions.first()?;
            return Some(format!(
                "the statement calls {function}(), and Postgres cannot say which tables a function reads. \
                 List them in depends_on"
            ));
        }
        let names: Vec<_> = self.undeclared.iter().map(ToString::to_string).collect();
        (!names.is_empty()).then(|| {
            format!(
                "the statement reads {}, which depends_on leaves out. Add it, or remove depends_on",
                names.join(" and ")
            )
        })
    }
}
