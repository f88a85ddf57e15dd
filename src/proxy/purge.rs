//! Purging by hand: from what a person names to the tags that stand for it.

use std::collections::BTreeSet;
use std::time::Duration;

use percent_encoding::{CONTROLS, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::{Core, Proxy};
use crate::cache::Tag;
use crate::config::{Dependency, Source, TableName};
use crate::feed::Scope;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purge {
    Url(String),
    Route(String),
    /// Such as `products.id = 7`.
    Row(String),
    Table(String),
    SurrogateKey(String),
    All(bool),
}

#[derive(Debug, thiserror::Error)]
pub enum PurgeError {
    #[error("{0}")]
    Invalid(String),
    #[error(
        "it is purged from this instance's memory, but the fleet's leader did not confirm, so Redis and other \
         instances may still have it. Try again once /status is live"
    )]
    Unconfirmed,
}

impl Core {
    /// Invalidates tags here at once. In a fleet, the result completes when the leader has done so too.
    pub fn purge_soon(&self, tags: Vec<Tag>) -> Option<tokio::sync::oneshot::Receiver<()>> {
        self.tokens.invalidate(&tags);
        Some(self.feed.as_ref().filter(|_| self.fleet.is_some())?.barriers.ask(Scope::Rows, tags))
    }
}

impl Proxy {
    /// Purges every instance, and says what was purged.
    pub async fn purge(&self, purge: &Purge) -> Result<String, PurgeError> {
        let (tags, what) = self.tags_of(purge).map_err(PurgeError::Invalid)?;
        let (Some(answered), Some(fleet)) = (self.core.purge_soon(tags), &self.core.fleet) else {
            return Ok(what);
        };
        let everywhere = async { answered.await.is_ok() && fleet.recorded().await };
        if tokio::time::timeout(PATIENCE, everywhere).await.unwrap_or(false) {
            Ok(what)
        } else {
            Err(PurgeError::Unconfirmed)
        }
    }

    fn tags_of(&self, purge: &Purge) -> Result<(Vec<Tag>, String), String> {
        Ok(match purge {
            Purge::All(true) => (vec![Tag::everything()], "everything".into()),
            Purge::All(false) => return Err("`all` must be true".into()),
            Purge::SurrogateKey(keys) => {
                if keys.split_whitespace().any(|key| wildcard_in(key).is_some()) {
                    return Err(
                        "a Surrogate-Key cannot be purged by a wildcard: name each key, or purge a route"
                            .into(),
                    );
                }
                let tags: Vec<_> =
                    [Tag::any_surrogate()].into_iter().chain(Tag::surrogates(keys.as_bytes())).collect();
                if tags.len() == 1 {
                    return Err("the Surrogate-Key is empty".into());
                }
                (tags, format!("responses with Surrogate-Key {keys}"))
            }
            Purge::Url(url) => self.url_tags(url)?,
            Purge::Route(path) => {
                let paths = || self.config.routes.iter().map(|route| route.path.as_str());
                if !paths().any(|known| known == path) {
                    return Err(format!(
                        "there is no route {path}. There are: {}",
                        paths().take(50).collect::<Vec<_>>().join(", ")
                    ));
                }
                (vec![Tag::route(path)], format!("route {path}"))
            }
            Purge::Table(name) => {
                let table: TableName = name.parse()?;
                (self.row_tags(&table, &[])?, format!("all that depends on {table}"))
            }
            Purge::Row(text) => {
                let row: Dependency = text.parse()?;
                let literal = |(column, source): (&String, &Source)| match source {
                    Source::Literal(value) => Some((column.clone(), value.clone())),
                    _ => None,
                };
                let values: Option<Vec<_>> =
                    row.shape.columns.iter().zip(&row.sources).map(literal).collect();
                let mut values = values
                    .filter(|values| !values.is_empty())
                    .ok_or("name a row by its values, as in products.id = 7")?;
                let (table, named) = (&row.shape.table, values.len());
                values.retain(|(_, value)| !value.contains(['*', '%']));
                let what = if values.len() == named {
                    format!("all that depends on {row}")
                } else {
                    format!("all that depends on {table}, whatever its value where the purge has a wildcard")
                };
                (self.row_tags(table, &values)?, what)
            }
        })
    }

    /// Entries are not kept in the order of their URLs, so a wildcard widens to all that it could match.
    fn url_tags(&self, url: &str) -> Result<(Vec<Tag>, String), String> {
        let uri = super::explain::parse_url(url)?;
        let target = self.router.keyed_target(self.router.find(&uri), &uri);
        let parameter_in =
            |path: &str| path.find('{').into_iter().chain(path.find("/:").map(|at| at + 1)).min();
        if wildcard_in(&target).is_none() && parameter_in(uri.path()).is_none() {
            // People type letters that clients send encoded.
            let encoded = utf8_percent_encode(&target, CONTROLS).to_string();
            return Ok((vec![Tag::url(&target), Tag::url(&encoded)], format!("every variant of {target}")));
        }
        let fixed = |path: &str| {
            let end = wildcard_in(path).into_iter().chain(parameter_in(path)).min();
            path[..end.unwrap_or(path.len())].to_owned()
        };
        // A `?` with no query after it stands for a character.
        let has_query = uri.query().is_some_and(|query| query.starts_with(|c| c != '?' && c != '/'));
        let (start, near) = (fixed(uri.path()), self.router.find_loosely(&uri));
        let could_match = |path: &&str| match near.filter(|_| start == uri.path() && has_query) {
            Some(near) => *path == self.router.route(near).path.as_str(),
            None => {
                fixed(path).starts_with(&start) || (path.contains('{') && start.starts_with(&fixed(path)))
            }
        };
        let paths: BTreeSet<_> =
            self.config.routes.iter().map(|route| route.path.as_str()).filter(could_match).collect();
        let tags = paths.iter().map(|path| Tag::route(path)).chain([Tag::off_route()]).collect();
        let routes: String = paths.iter().take(50).map(|path| format!("route {path}, ")).collect();
        let more = if paths.len() > 50 { "more routes, " } else { "" };
        Ok((tags, format!("all that {target} could match: {routes}{more}responses on no route")))
    }

    /// What a change to a row would invalidate, if only these of its values were known.
    fn row_tags(&self, table: &TableName, values: &[(String, String)]) -> Result<Vec<Tag>, String> {
        let plan = self.core.feed.as_ref().map_or_default(|feed| feed.plan());
        let mut tags = vec![];
        for (id, followed) in &plan.shapes {
            let shape = &followed.want.shape;
            let same_schema =
                shape.table.schema.as_ref().zip(table.schema.as_ref()).is_none_or(|(a, b)| a == b);
            let named = shape.table.name == table.name && same_schema;
            if named || followed.relations.contains(&table.name) {
                let given =
                    shape.columns.iter().map_while(|column| values.iter().find(|(name, _)| name == column));
                let exact = id.value(&followed.types, given.map(|(_, value)| value)).filter(|_| named);
                tags.extend([id.any_row(), exact.unwrap_or(id.whole())]);
            }
        }
        if tags.is_empty() { Err(format!("the feed is following no table called {table}")) } else { Ok(tags) }
    }
}

/// Where a text begins to read as a glob, a `LIKE` pattern or a regular expression.
fn wildcard_in(text: &str) -> Option<usize> {
    (0..text.len()).find(|&at| match &text.as_bytes()[at..] {
        [b'%', high, low, ..] => !(high.is_ascii_hexdigit() && low.is_ascii_hexdigit()),
        [b'*' | b'%' | b'\\', ..] | [b'.', b'*' | b'+', ..] | [b'[', _, b'-', ..] | [b'[', b'^', ..] => true,
        [b'?'] | [b'?', b'?' | b'/', ..] => true,
        _ => false,
    })
}
