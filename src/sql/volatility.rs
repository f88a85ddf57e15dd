//! Finds what makes a result change with no row changing: the clock, or a volatile function.
//!
//! Postgres calls `now()` and `to_char()` alike stable, and does not record which built-in functions a view calls. So the
//! text of the statement is read, and then that of each view, policy and function that it leads to.

use std::collections::{HashSet, VecDeque};

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::as_json_rows;
use super::mentions::{self, Mentions};
use crate::config::{Statement, TableName, Volatility};

/// The definitions of the named views and of those behind them, and the policies that apply on the way. Behind a view,
/// those are its owner's. $3 says where the names come from, and $4 whether it is this role that reads them.
const DEFINITIONS: &str = "
    with recursive reached(oid, reader) as (
        select c.oid, (select oid from pg_roles where rolname = current_user and $4)
        from unnest($1::text[], $2::text[]) wanted(schema, name)
        join pg_class c on c.relname = wanted.name::name and c.oid > 16383
        join pg_namespace n on n.oid = c.relnamespace
        where coalesce(n.nspname = wanted.schema::name, $3 = 'function' or pg_table_is_visible(c.oid))
          and ($3 <> 'statement' or c.oid in (select relation from pg_locks where pid = pg_backend_pid()))
      union
        select d.refobjid, case when (
            select option_value::bool from pg_options_to_table(c.reloptions) where option_name = 'security_invoker'
        ) then (select oid from pg_roles where rolname = current_user and $4) else c.relowner end
        from reached
        join pg_class c on c.oid = reached.oid and c.relkind = 'v'
        join pg_rewrite r on r.ev_class = c.oid and r.ev_type = '1'
        join pg_depend d on d.classid = 'pg_rewrite'::regclass and d.objid = r.oid
        where d.refclassid = 'pg_class'::regclass and d.refobjid <> c.oid
    )
    select 'view ' || oid::regclass, pg_get_viewdef(oid), true
    from pg_class where relkind = 'v' and oid in (select oid from reached)
  union
    select format('policy %I on %s', p.polname, c.oid::regclass), pg_get_expr(p.polqual, c.oid), false
    from reached
    join pg_class c on c.oid = reached.oid and c.relrowsecurity
    join pg_roles reader on reader.oid = reached.reader and not reader.rolsuper and not reader.rolbypassrls
    join pg_policy p on p.polrelid = c.oid and p.polcmd in ('r', '*') and p.polqual is not null
    where (c.relforcerowsecurity or not pg_has_role(reader.oid, c.relowner, 'usage'))
      and exists (
        select from unnest(p.polroles) role where case role when 0 then true else pg_has_role(reader.oid, role, 'usage') end
      )
    order by 1";

/// The functions that fit the calls, or stand behind an operator of the user's own in the text $5. Types are not known,
/// so all with that number of arguments count.
const FUNCTIONS: &str = "
    with called(oid, arguments) as (
        select p.oid, wanted.arguments
        from unnest($1::text[], $2::text[], $3::int[]) wanted(schema, name, arguments)
        join pg_proc p on p.proname = wanted.name::name
        join pg_namespace n on n.oid = p.pronamespace
        where coalesce(n.nspname = wanted.schema::name, $4 = 'function' or pg_function_is_visible(p.oid))
          and coalesce(
            arguments >= p.pronargs - p.pronargdefaults and (arguments <= p.pronargs or p.provariadic <> 0),
            p.pronargs = 1 and exists (select from pg_type where oid = p.proargtypes[0] and typtype = 'c'))
      union
        select oprcode::oid, null from pg_operator
        where oid > 16383 and strpos($5, oprname::text) > 0
          and oprname not in (select oprname from pg_operator where oid < 16384)
    )
    select p.proname::text,
        case when p.oid > 16383 then p.provolatile = 'v' else false end,
        p.oid < 16384 and (p.provolatile = 'v' or p.proname = 'age' and p.pronargs = 1
            or p.proname in ('now', 'statement_timestamp', 'transaction_timestamp')),
        case when p.oid > 16383 then concat_ws(' ',
            case when arguments < p.pronargs then pg_get_expr(p.proargdefaults, 0) end,
            case when l.lanname in ('sql', 'plpgsql') then coalesce(pg_get_function_sqlbody(p.oid), p.prosrc) end) end
    from called join pg_proc p using (oid) join pg_language l on l.oid = p.prolang
    order by 1, 4";

#[derive(Clone, Copy, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
enum Kind {
    /// It has been prepared in this transaction, so what it reads is locked.
    Statement,
    View,
    Policy,
    /// It may have a search path of its own, and the types of its strings are not known.
    Function,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Text {
    kind: Kind,
    /// What to call it in a message.
    title: String,
    sql: String,
}

#[derive(Default)]
struct Search {
    /// An origin reads as a role that seawall does not know.
    is_own_role: bool,
    unread: VecDeque<Text>,
    seen: HashSet<Text>,
    has_time_type: bool,
}

/// `sql` is in the transaction that has prepared the statement. `types` are those of its parameters.
pub async fn of_statement(
    sql: &mut PgConnection,
    statement: &Statement,
    types: &[String],
) -> sqlx::Result<Volatility> {
    let mut search = Search { is_own_role: true, ..Search::default() };
    search.add(Kind::Statement, "the statement".into(), statement.text());
    let cause = match search.run(sql).await? {
        None => {
            moment_read_as_time(sql, statement).await?.map(|string| format!("the statement uses {string}"))
        }
        cause => cause,
    };
    let may_become_time = |type_name: &str| match type_name {
        "smallint" | "integer" | "bigint" | "numeric" | "boolean" | "uuid" => false,
        "text" | "character varying" | "bpchar" | "citext" | "text[]" => search.has_time_type,
        _ => true,
    };
    let parameters =
        statement.parameters.iter().zip(types).filter(|(_, type_name)| may_become_time(type_name));
    Ok(Volatility { cause, parameters: parameters.map(|(source, _)| source.clone()).collect() })
}

pub async fn of_view(sql: &mut PgConnection, view: &TableName) -> sqlx::Result<Option<String>> {
    let mut search = Search::default();
    search.add_definitions(sql, std::slice::from_ref(view), Kind::View).await?;
    search.run(sql).await
}

impl Search {
    fn add(&mut self, kind: Kind, title: String, sql: String) {
        let text = Text { kind, title, sql };
        if self.seen.insert(text.clone()) {
            self.unread.push_back(text);
        }
    }

    async fn run(&mut self, sql: &mut PgConnection) -> sqlx::Result<Option<String>> {
        let mut moment = None;
        while let Some(text) = self.unread.pop_front() {
            let (found, title) = (Mentions::of(&text.sql), &text.title);
            if let Some(clock) =
                found.keyword.as_ref().or(found.moment.as_ref().filter(|_| text.kind == Kind::Function))
            {
                return Ok(Some(format!("{title} uses {clock}")));
            }
            moment = moment.or(found.moment.as_ref().map(|string| format!("{title} uses {string}")));
            self.has_time_type |= found.has_time_type;
            if let Some(cause) = self.add_functions(sql, &found, &text).await? {
                return Ok(Some(cause));
            }
            // The catalog has already told what is behind a view.
            if text.kind != Kind::View {
                self.add_definitions(sql, &found.names, text.kind).await?;
            }
        }
        Ok(moment.filter(|_| self.has_time_type))
    }

    async fn add_definitions(
        &mut self,
        sql: &mut PgConnection,
        names: &[TableName],
        named_in: Kind,
    ) -> sqlx::Result<()> {
        let (schemas, names): (Vec<_>, Vec<_>) =
            names.iter().map(|name| (name.schema.as_deref(), name.name.as_str())).unzip();
        let query = sqlx::query_as(DEFINITIONS)
            .bind(schemas)
            .bind(names)
            .bind(<&str>::from(named_in))
            .bind(self.is_own_role);
        let definitions: Vec<(String, Option<String>, bool)> = query.fetch_all(sql).await?;
        for (title, definition, is_view) in definitions {
            self.add(if is_view { Kind::View } else { Kind::Policy }, title, definition.unwrap_or_default());
        }
        Ok(())
    }

    /// Returns the cause, if one of the functions is one in itself.
    async fn add_functions(
        &mut self,
        sql: &mut PgConnection,
        found: &Mentions,
        text: &Text,
    ) -> sqlx::Result<Option<String>> {
        let (schemas, names, arguments): (Vec<_>, Vec<_>, Vec<_>) = found
            .calls
            .iter()
            .map(|(name, arguments)| (name.schema.as_deref(), name.name.as_str(), *arguments))
            .collect();
        let query = sqlx::query_as(FUNCTIONS)
            .bind(schemas)
            .bind(names)
            .bind(arguments)
            .bind(<&str>::from(text.kind))
            .bind(&text.sql);
        let functions: Vec<(String, bool, bool, Option<String>)> = query.fetch_all(sql).await?;
        for (name, is_declared_volatile, is_built_in_cause, body) in functions {
            if is_declared_volatile || is_built_in_cause {
                let declared = if is_declared_volatile { ", which is declared volatile" } else { "" };
                return Ok(Some(format!("{} calls {name}(){declared}", text.title)));
            }
            let Some(body) = body else { continue };
            for part in mentions::executed_strings(&body).chain([body.clone()]) {
                self.add(Kind::Function, format!("function {name}()"), part);
            }
        }
        Ok(None)
    }
}

/// Postgres turns `'today'` into a constant as it parses. Only its refusing another word shows that it wanted a date.
async fn moment_read_as_time(sql: &mut PgConnection, statement: &Statement) -> sqlx::Result<Option<String>> {
    for (string, spoilt) in mentions::with_each_moment_spoilt(&statement.text()) {
        let probe = format!("seawall_{:016x}", fastrand::u64(..));
        let mut trial = sql.begin().await?;
        let prepare = format!("prepare {probe} as {}", as_json_rows(&spoilt));
        let outcome = sqlx::query(AssertSqlSafe(prepare)).persistent(false).execute(&mut *trial).await;
        trial.rollback().await?;
        let Err(error) = outcome else {
            sqlx::raw_sql(AssertSqlSafe(format!("deallocate {probe}"))).execute(&mut *sql).await?;
            continue;
        };
        match error.as_database_error().and_then(|error| error.code()).as_deref() {
            Some("22007" | "22008" | "22023") => return Ok(Some(string)),
            // It is an enum's label, say.
            Some(code) if code.starts_with("22") => {}
            _ => return Err(error),
        }
    }
    Ok(None)
}
