//! Running a route's statement for a request, and turning its rows or its failure into a response.

use std::borrow::Cow;

use futures_util::TryStreamExt;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row};
use tokio::time::timeout;

use super::give_way::{Tries, gave_way};
use super::{CONNECTION_WAIT, Description, FROZEN, SqlRoutes, as_json_rows};
use crate::config::{Returns, Route, Source, Statement};
use crate::http::{Body, problem};
use crate::postgres::Problem;
use crate::route::{Match, Router};

/// An answer is held whole, so that an error halfway is a clean 500.
const MAX_ANSWER: usize = 32 << 20;

enum Failure {
    /// The client's mistake, in words that are safe to show it.
    BadRequest(String),
    SeveralRows,
    TooLarge,
    Postgres(Problem),
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        Self::Postgres(error.into())
    }
}

/// Every value travels as text, and Postgres reads it as the type that the statement needs.
fn with_types(statement: &Statement, types: &[String]) -> String {
    let typed = |index: usize| format!("(${}::text::{})", index + 1, types[index]);
    let rows = as_json_rows(&statement.text_with(typed));
    // This makes Postgres read every value, so that a bad one is refused even when no row is compared with it.
    match (0..types.len()).map(typed).collect::<Vec<_>>().join(", ") {
        all if all.is_empty() => rows,
        all => format!("{rows} where num_nulls({all}) >= 0"),
    }
}

impl SqlRoutes {
    /// Answers a GET as an origin would. A failure is a 5xx that shows nothing of the database.
    pub async fn answer(
        &self,
        router: &Router,
        found: Match,
        statement: &Statement,
        request: &Parts,
    ) -> Response<Body> {
        let route = router.route(found);
        let (status, cause) = match self.run(router, found, statement, request).await {
            Ok(Some(json)) => {
                let mut response = Response::new(Body::Full(json.into_boxed_slice().into()));
                response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
                return response;
            }
            Ok(None) => {
                let mut response = problem::response(StatusCode::NOT_FOUND, "There is no such row.");
                // Unlike seawall's other errors, this one is to be cached.
                response.headers_mut().remove(CACHE_CONTROL);
                return response;
            }
            Err(Failure::BadRequest(detail)) => return problem::response(StatusCode::BAD_REQUEST, &detail),
            Err(Failure::SeveralRows) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "it gave several rows, and `returns` is \"one\"".into())
            }
            Err(Failure::TooLarge) => (
                StatusCode::INTERNAL_SERVER_ERROR,
                format!("it gave more than {} MiB; give it a limit", MAX_ANSWER >> 20),
            ),
            Err(Failure::Postgres(problem)) => (status_of(&problem), problem.to_string()),
        };
        tracing::warn!(route = %route.path, "the statement failed: {}", cause.escape_debug());
        problem::response(status, "The route's statement failed.")
    }

    async fn run(
        &self,
        router: &Router,
        found: Match,
        statement: &Statement,
        request: &Parts,
    ) -> Result<Option<Vec<u8>>, Failure> {
        let route = router.route(found);
        let bind =
            |source| router.bound_value(found, source, request).map_err(|why| bad_request(source, &why));
        let values = statement.parameters.iter().map(bind).collect::<Result<Vec<_>, _>>()?;
        let turn =
            timeout(CONNECTION_WAIT, self.turns.clone().acquire_owned()).await.ok().and_then(Result::ok);
        let mut lease = self.lease(turn, route.statement_timeout).await.map_err(Failure::Postgres)?;
        let outcome = self.query(lease.connection(), route, statement, &values);
        let outcome = timeout(route.statement_timeout + FROZEN, outcome).await;
        let outcome = outcome.unwrap_or(Err(Failure::Postgres(Problem::Timeout)));
        // The rest is still on its way, and the pool would read it all.
        if let Err(Failure::TooLarge) = outcome {
            lease.abandon();
        }
        outcome
    }

    async fn query(
        &self,
        sql: &mut PgConnection,
        route: &Route,
        statement: &Statement,
        values: &[Option<Cow<'_, str>>],
    ) -> Result<Option<Vec<u8>>, Failure> {
        let tries = &mut Tries::within(route.statement_timeout);
        let mut known = self.descriptions.get(&route.fingerprint).map(|known| known.clone());
        let mut may_be_outdated = known.is_some();
        let (description, problem) = loop {
            let description = match known.take() {
                Some(description) => description,
                None => self.describe(sql, route, statement, tries).await.map_err(Failure::Postgres)?,
            };
            let problem = match rows(sql, route, statement, &description, values, tries).await {
                Err(Failure::Postgres(problem)) => problem,
                outcome => return outcome,
            };
            // A migration may have changed a column's type, or renamed a table behind a view.
            let is_misfit = problem.code().is_some_and(|code| code.starts_with("42") || code == "3F000");
            if is_misfit {
                self.descriptions.remove(&route.fingerprint);
            }
            if tries.again_after(&problem).await {
                (known, may_be_outdated) = (Some(description), true);
            } else if !(is_misfit && std::mem::take(&mut may_be_outdated)) {
                break (description, problem);
            }
        };
        match problem.code().unwrap_or_default() {
            "2201W" | "2201X" => return Err(Failure::BadRequest("A limit or offset is negative.".into())),
            "2201B" | "22025" if !values.is_empty() => {
                return Err(Failure::BadRequest("A pattern to search for is not valid.".into()));
            }
            // Postgres does not say which value it could not read, so each is tried alone.
            code if is_bad_value(code) => {
                for ((source, value), type_name) in
                    statement.parameters.iter().zip(values).zip(&description.types)
                {
                    let cast = sqlx::query(AssertSqlSafe(format!("select $1::text::{type_name} is null")));
                    let refusal =
                        cast.bind(value.as_deref()).execute(&mut *sql).await.err().map(Problem::from);
                    if refusal.is_some_and(|refusal| refusal.code().is_some_and(is_bad_value)) {
                        return Err(bad_request(source, &"has the wrong type"));
                    }
                }
            }
            _ => {}
        }
        Err(Failure::Postgres(problem))
    }
}

async fn rows(
    sql: &mut PgConnection,
    route: &Route,
    statement: &Statement,
    description: &Description,
    values: &[Option<Cow<'_, str>>],
    tries: &Tries,
) -> Result<Option<Vec<u8>>, Failure> {
    // Dropping the transaction rolls it back, after the answer has gone.
    let mut sql = sql.begin_with(tries.begin(&description.lockable)).await?;
    let text = with_types(statement, &description.types);
    let text = if route.returns == Returns::One { text + " limit 2" } else { text };
    // A statement that stays prepared keeps the value that `'now'` had when it was parsed.
    let query = sqlx::query(AssertSqlSafe(text)).persistent(description.volatility.cause.is_none());
    let query = values.iter().fold(query, |query, value| query.bind(value.as_deref()));
    let mut rows = query.fetch(&mut *sql);
    let mut json = Vec::new();
    while let Some(row) = rows.try_next().await? {
        let row: &str = row.try_get(0)?;
        match route.returns {
            Returns::One if !json.is_empty() => return Err(Failure::SeveralRows),
            Returns::One => {}
            Returns::Many => json.push(if json.is_empty() { b'[' } else { b',' }),
        }
        if json.len() + row.len() > MAX_ANSWER {
            return Err(Failure::TooLarge);
        }
        json.extend_from_slice(row.as_bytes());
    }
    if route.returns == Returns::Many {
        json.extend_from_slice(if json.is_empty() { b"[]" } else { b"]" });
    }
    Ok(Some(json).filter(|json| !json.is_empty()))
}

/// A data exception, or a domain's constraint.
fn is_bad_value(code: &str) -> bool {
    code.starts_with("22") || matches!(code, "23502" | "23514")
}

fn bad_request(source: &Source, why: &dyn std::fmt::Display) -> Failure {
    Failure::BadRequest(match source {
        Source::Path(name) => format!("The path parameter `{name}` {why}."),
        Source::Query(name) => format!("The query parameter `{name}` {why}."),
        Source::Header(name) => format!("The header `{name}` {why}."),
        _ => format!("The host {why}."),
    })
}

fn status_of(problem: &Problem) -> StatusCode {
    match problem.code() {
        _ if gave_way(problem) => StatusCode::GATEWAY_TIMEOUT,
        None if *problem == Problem::Timeout => StatusCode::GATEWAY_TIMEOUT,
        // Out of connections or memory, or shutting down.
        Some(code) if !code.starts_with("53") && !code.starts_with("57") => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}
