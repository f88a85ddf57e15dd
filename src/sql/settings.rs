//! Gives a session the time zone and date style that psql would have, in place of those that sqlx logs in with.
//!
//! A value given at the login hides all others, even from `RESET`, so each is looked up where it is kept.

use std::sync::Arc;

use sqlx::PgConnection;
use sqlx::postgres::PgPoolOptions;

/// Each setting, and the variable from which libpq takes it.
const FORCED: [(&str, &str); 2] = [("timezone", "PGTZ"), ("datestyle", "PGDATESTYLE")];

const MAY_READ_FILES: &str = "select has_table_privilege('pg_file_settings', 'select')
    and has_function_privilege('pg_show_all_file_settings()', 'execute')";
const IN_FILES: &str = "select lower(name), setting from pg_file_settings where applied and lower(name) = any($1) order by seqno";
/// initdb gives both time zones the same value.
const LIKELY: &str = "select 'timezone', current_setting('log_timezone')";
/// The role's in this database, or else the role's, the database's or everybody's.
const ALTERED: &str = "
    select distinct on (1) lower(option_name), option_value
    from pg_db_role_setting, pg_options_to_table(setconfig)
    where lower(option_name) = any($1)
      and setrole in (0, (select oid from pg_roles where rolname = session_user))
      and setdatabase in (0, (select oid from pg_database where datname = current_database()))
    order by 1, setrole desc, setdatabase desc";

type Settings = Vec<(String, String)>;

/// `options` are those of the URL and `PGOPTIONS`.
pub fn restore(pool: PgPoolOptions, options: &str) -> PgPoolOptions {
    let variables =
        FORCED.iter().filter_map(|&(name, variable)| Some((name.into(), std::env::var(variable).ok()?)));
    let variables = variables
        .filter(|(_, value): &(String, String)| !value.is_empty() && !value.eq_ignore_ascii_case("default"));
    let given = Arc::new(in_options(options).into_iter().chain(variables).collect::<Settings>());
    pool.after_connect(move |sql, _| {
        let given = given.clone();
        Box::pin(async move { apply(sql, &given).await })
    })
}

/// The server's values go first even if others follow, since a date style such as `DMY` changes only a part.
async fn apply(sql: &mut PgConnection, given: &Settings) -> sqlx::Result<()> {
    let names = FORCED.map(|(name, _)| name);
    let mut settings: Settings = sqlx::query_as(LIKELY).fetch_all(&mut *sql).await?;
    if sqlx::query_scalar(MAY_READ_FILES).fetch_one(&mut *sql).await? {
        settings.extend(sqlx::query_as(IN_FILES).bind(names).fetch_all(&mut *sql).await?);
    }
    let open: Vec<_> =
        names.into_iter().filter(|name| given.iter().all(|(other, _)| other != name)).collect();
    settings.extend(sqlx::query_as(ALTERED).bind(open).fetch_all(&mut *sql).await?);
    let (names, values): (Vec<_>, Vec<_>) = settings.iter().chain(given).cloned().unzip();
    let set = sqlx::query(
        "select set_config(name, value, false) from unnest($1::text[], $2::text[]) s(name, value)",
    );
    set.bind(names).bind(values).execute(sql).await.map(drop)
}

/// Postgres splits them at spaces that no backslash escapes, and takes `-c name=value`, `--name=value` and `-e`.
fn in_options(options: &str) -> Settings {
    let (mut words, mut characters) = (vec![String::new()], options.chars());
    while let Some(character) = characters.next() {
        match (character, words.last_mut()) {
            ('\\', Some(word)) => word.extend(characters.next()),
            (character, Some(word)) if !character.is_ascii_whitespace() => word.push(character),
            _ => words.push(String::new()),
        }
    }
    let setting = |word: &str| {
        let word = if word == "-e" { "datestyle=euro" } else { word };
        let (name, value) =
            word.strip_prefix("-c").or(word.strip_prefix("--")).unwrap_or(word).split_once('=')?;
        let (name, _) = FORCED.iter().find(|(forced, _)| forced.eq_ignore_ascii_case(name))?;
        Some(((*name).to_owned(), value.to_owned()))
    };
    words.iter().filter_map(|word| setting(word)).collect()
}
