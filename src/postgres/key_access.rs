//! Whether the role can read a guard's key in every row, and the least that it must be given if not.

use sqlx::{AssertSqlSafe, PgConnection};

use super::{Problem, Relation, bounded};
use crate::config::quote_identifier;

/// A policy that lets every row through, with none that narrows it again.
const SEES_EVERY_ROW: &str = "
    select not row_security_active($1::int8::oid)
        or coalesce(bool_or(pg_get_expr(polqual, polrelid) = 'true'), false) and bool_and(polpermissive),
        min(polname::text) filter (where not polpermissive)
    from pg_policy
    where polrelid = $1::int8::oid and polcmd in ('r', '*')
      and exists (select from unnest(polroles) role where case role when 0 then true else pg_has_role(role, 'usage') end)";

/// Readies the connection to scan these columns of a table. `role` is quoted for SQL.
pub async fn open_keys(
    sql: &mut PgConnection,
    table: &Relation,
    columns: &[String],
    role: &str,
) -> Result<(), Problem> {
    let (table, oid) = (&table.name, i64::from(table.oid));
    let (sees_all, restriction): (bool, Option<String>) =
        bounded(sqlx::query_as(SEES_EVERY_ROW).bind(oid).fetch_one(&mut *sql)).await?;
    if !sees_all {
        let cure = match restriction {
            Some(policy) => {
                format!("Give seawall a role to which the restrictive policy {policy} does not apply")
            }
            None => format!(
                "This policy shows {role} every row of the columns that it may read, in SQL routes too, so use a role \
                 that is seawall's alone. Run: CREATE POLICY {} ON {table} FOR SELECT TO {role} USING (true);",
                quote_identifier(&format!("{}_guard", role.trim_matches('"')))
            ),
        };
        return Err(Problem::Hidden {
            table: table.clone(),
            cure: format!("row-level security hides some. {cure}"),
        });
    }
    let columns = columns.iter().map(|column| quote_identifier(column)).collect::<Vec<_>>().join(", ");
    let trial = format!("set row_security = on; select ctid, {columns} from {table} limit 0");
    match bounded(sqlx::raw_sql(AssertSqlSafe(trial)).execute(&mut *sql)).await {
        Err(Problem::Refused { code, .. }) if code == Problem::NO_PRIVILEGE => {
            let schema = sqlx::query_scalar(
                "select relnamespace::regnamespace::text from pg_class
                 where oid = $1::int8::oid and not has_schema_privilege(relnamespace, 'usage')",
            );
            let schema: Option<String> = bounded(schema.bind(oid).fetch_optional(sql)).await?;
            let usage = schema.map_or_default(|schema| format!("GRANT USAGE ON SCHEMA {schema} TO {role}; "));
            let cure = format!(
                "{role} may not read it. This shows it no other column. \
                 Run: {usage}GRANT SELECT (ctid, {columns}) ON {table} TO {role};"
            );
            Err(Problem::Hidden { table: table.clone(), cure })
        }
        outcome => outcome.map(drop),
    }
}
