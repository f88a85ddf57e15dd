//! Writes a first config from a database's keys and, if there is one, the API's OpenAPI document.

#[cfg(test)]
mod fuzz;
mod guess;
mod names;
pub mod openapi;

use std::collections::HashMap;

use serde_json::Value;

use crate::config::{OriginUrl, PathTemplate};
use crate::postgres::{Catalog, Database, Outline, Problem, Schema, Server};
use guess::Guess;
use openapi::Endpoint;

const PREAMBLE: &str = "\
# Written by `seawall init`. Every route and dependency below is a guess, made wide on purpose.
#
# 1. Mend the paths, and delete the routes that you do not want cached.
# 2. Add each table that a route reads and lacks, and delete the rest. One too many only costs hits.
# 3. `seawall check` tries this file against your servers.
# 4. `seawall run --shadow` compares what would be cached with the origin, and names a forgotten dependency.

listen = \"127.0.0.1:8080\"
";

const OPTIONS: &str = "\
# Instances that share a Redis share their cache and one replication slot.
# [redis]
# url = \"redis://127.0.0.1:6379\"

[defaults]
ttl = \"5m\"              # a change drops a response at once; this bounds the harm of a forgotten dependency
credentials = \"bypass\"  # requests with a session cookie, token or API key go to the origin
";

/// Tables in which frameworks keep their own books.
const BOOKKEEPING: &str = "django_migrations django_session django_content_type django_admin_log schema_migrations \
    ar_internal_metadata _sqlx_migrations _prisma_migrations alembic_version flyway_schema_history knex_migrations \
    knex_migrations_lock databasechangelog databasechangeloglock __EFMigrationsHistory SequelizeMeta";

pub struct Wishes {
    pub origin: OriginUrl,
    /// As it is to be written, so with no password.
    pub postgres_url: String,
    /// From an OpenAPI document. Without one, each table gets a list and a detail route.
    pub endpoints: Option<Vec<Endpoint>>,
    /// Put before every path.
    pub prefix: String,
    pub trailing_slash: bool,
}

pub struct Draft {
    pub text: String,
    pub cached: usize,
    pub uncached: usize,
}

pub async fn draft(database: &Database, wishes: Wishes) -> Result<Draft, Problem> {
    let mut sql = database.connect().await?;
    let catalog = Catalog::new(Server::inspect(&mut sql).await?.version, "seawall");
    let schema = Schema::read(&mut sql).await?;
    let is_users = |table: &&Outline| !BOOKKEEPING.split_whitespace().any(|name| name == table.name.name);
    let tables: Vec<_> = schema.tables.iter().filter(is_users).collect();
    let found = catalog.tables(&mut sql, &tables.iter().map(|table| &table.name).collect::<Vec<_>>()).await?;
    let obstacles: HashMap<_, _> = tables
        .iter()
        .zip(&found)
        .filter_map(|(table, found)| Some((table.oid, catalog.obstacle(found)?)))
        .collect();

    let (origin, postgres) = (string(&wishes.origin.to_string()), string(&wishes.postgres_url));
    let text = format!("{PREAMBLE}\n[origin]\nurl = {origin}\n\n[postgres]\nurl = {postgres}\n\n{OPTIONS}");
    let mut draft = Draft { text, cached: 0, uncached: 0 };
    let (named, mut taken) = (names::Tables::new(&tables), matchit::Router::new());
    for mut endpoint in wishes.endpoints.unwrap_or_else(|| conventional(&tables)) {
        let slash = if wishes.trailing_slash && !endpoint.path.ends_with('/') { "/" } else { "" };
        endpoint.path = format!("{}{}{slash}", wishes.prefix, endpoint.path);
        match endpoint.path.parse::<PathTemplate>() {
            Ok(path) if taken.insert(path.outline(), ()).is_ok() => {
                draft.route(&path, guess::dependencies(&endpoint, &path, &named), &obstacles);
            }
            Ok(_) => draft.skip(&endpoint.path, "it overlaps an earlier route"),
            Err(reason) => draft.skip(&endpoint.path, &reason),
        }
    }
    Ok(draft)
}

fn conventional(tables: &[&Outline]) -> Vec<Endpoint> {
    let endpoint = |path| Endpoint { path, query: Vec::new(), fields: [].into() };
    let slug = |name: &str| name.replace(|c: char| !c.is_alphanumeric() && c != '_', "-");
    let mut endpoints = Vec::new();
    for table in tables.iter().filter(|table| !table.is_view && !guess::is_link(table)) {
        let list = format!("/{}", slug(&table.name.name));
        let key = match (names::column_called("id", table), table.keys.first()) {
            (Some(_), _) => Some("/{id}".to_owned()),
            (None, key) => key.map(|key| key.iter().map(|column| format!("/{{{}}}", slug(column))).collect()),
        };
        let detail = key.map(|key| endpoint(format!("{list}{key}")));
        endpoints.extend([endpoint(list)].into_iter().chain(detail));
    }
    endpoints
}

impl Draft {
    fn line(&mut self, line: &str) {
        // A name from the database or the document must not end a comment and begin a setting.
        self.text.extend(line.chars().map(|c| if c.is_control() { ' ' } else { c }).chain(['\n']));
    }

    fn skip(&mut self, path: &str, reason: &str) {
        self.line("");
        self.line(&format!("# No route for {path}: {reason}."));
    }

    fn route(&mut self, path: &PathTemplate, guesses: Option<Vec<Guess>>, obstacles: &HashMap<u32, Problem>) {
        self.line("");
        self.line("[[route]]");
        self.line(&format!("path = {}", string(path.as_str())));
        let Some(guesses) = guesses else {
            return self
                .uncached("no table has this name. To cache it, list its tables in depends_on instead");
        };
        // Caching it without one of its dependencies would be the narrower guess.
        let obstacle = guesses.iter().find_map(|guess| obstacles.get(&guess.table.oid));
        match obstacle {
            Some(obstacle) => {
                self.uncached(&format!("it may read a table that cannot be followed. {obstacle}"))
            }
            None => self.cached += 1,
        }
        let off = if obstacle.is_some() { "# " } else { "" };
        let entries: Vec<_> =
            guesses.iter().map(|guess| string(&guess.dependency.to_string()) + ",").collect();
        let width = entries.iter().map(String::len).max().unwrap_or(0);
        self.line(&format!("{off}depends_on = ["));
        for (entry, guess) in entries.iter().zip(&guesses) {
            self.line(&format!("{off}  {entry:width$}  # guess: {}", guess.reason));
        }
        self.line(&format!("{off}]"));
        if let Some(Guess { table, dependency, .. }) = guesses.first()
            && table.is_unique(&dependency.shape.columns)
        {
            self.line(&format!(
                "# guard = {}  # answers 404 for missing rows by itself",
                string(&dependency.to_string())
            ));
        }
    }

    fn uncached(&mut self, reason: &str) {
        self.line(&format!("cache = false  # guess: {reason}"));
        self.uncached += 1;
    }
}

/// A TOML string on one line, which JSON's are. Only the database's URL is meant to read the environment.
fn string(text: &str) -> String {
    Value::from(if text == "${DATABASE_URL}" { text.to_owned() } else { text.replace("${", "$${") })
        .to_string()
}
