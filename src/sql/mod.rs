//! SQL routes: one read-only statement stands in for the origin, and Postgres writes the JSON.

mod answer;
mod describe;
mod failover;
mod lease;

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, PgConnection, PgPool};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

pub use describe::Description;

use crate::config::{Postgres, Route, Statement};
use crate::feed::Feed;
use crate::postgres::{Database, Problem};
use lease::Lease;

/// The pool keeps trying a server that refuses connections for this long, while a backup copy waits to be served.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a request waits for one of the pool's connections.
const CONNECTION_WAIT: Duration = Duration::from_secs(5);
/// How long after its timeout a statement is given up on, when Postgres has frozen and cannot cancel it.
const FROZEN: Duration = Duration::from_secs(2);

pub struct SqlRoutes {
    pool: PgPool,
    turns: Arc<Semaphore>,
    /// The types of each route's parameters, by its fingerprint.
    types: DashMap<u64, Arc<[String]>>,
    /// What was wrong with each route when it was last looked at, by its fingerprint.
    verdicts: DashMap<u64, Result<(), String>>,
}

/// Why a SQL route's tables are not known.
pub enum Unknown {
    NotAsked,
    Problem(String),
}

/// As a subquery, a statement can only be a query, and cannot write even in a `with` clause.
fn as_json_rows(statement: &str) -> String {
    format!("select row_to_json(seawall_row.*)::text from ({statement}) seawall_row")
}

/// The second timeout frees the transaction's locks if this process freezes or is cut off, or a migration would wait
/// for them, and the application behind it.
fn begin(statement_timeout: Duration) -> AssertSqlSafe<String> {
    AssertSqlSafe(format!(
        "begin read only; set local row_security = on; set local statement_timeout = {}; \
         set local idle_in_transaction_session_timeout = '5s'",
        statement_timeout.as_millis()
    ))
}

/// The longest that a SQL route takes to answer.
pub fn longest_answer(route: &Route) -> Duration {
    CONNECTION_WAIT + CONNECT_TIMEOUT + route.statement_timeout + FROZEN
}

impl SqlRoutes {
    /// Connects only when a statement is first needed.
    pub fn new(postgres: &Postgres, feed: Arc<Feed>) -> Result<Self, Problem> {
        let options = Database::new(postgres.url.expose())?.options().clone().application_name("seawall sql");
        let pool = failover::follow(PgPoolOptions::new(), feed).max_connections(postgres.sql_connections);
        Ok(Self {
            pool: pool.acquire_timeout(CONNECT_TIMEOUT).connect_lazy_with(options),
            turns: Semaphore::new(postgres.sql_connections as usize).into(),
            types: DashMap::new(),
            verdicts: DashMap::new(),
        })
    }

    /// `None` if the route has no statement, or depends on all that its statement reads.
    pub fn lack(&self, route: &Route) -> Option<Unknown> {
        match route.sql.as_ref().map(|_| self.verdicts.get(&route.fingerprint))?.as_deref() {
            Some(Ok(())) => None,
            Some(Err(why)) => Some(Unknown::Problem(why.clone())),
            None => Some(Unknown::NotAsked),
        }
    }

    /// Asks Postgres what a route's statement reads. Returns the route with those tables, if it lacked any.
    pub async fn complete(&self, route: &Route) -> Option<Route> {
        let statement = route.sql.as_ref()?;
        let described = async {
            let turn = self.turns.clone().acquire_owned().await.ok();
            let mut lease = self.lease(turn, describe::STATEMENT_TIMEOUT).await?;
            self.describe(lease.connection(), route, statement).await
        };
        let complain = |why: String| {
            let why = format!("route {}: {why}", route.path);
            if self.verdicts.insert(route.fingerprint, Err(why.clone())) != Some(Err(why.clone())) {
                tracing::error!("{why}");
            }
        };
        let description = described.await.map_err(|problem| complain(problem.to_string())).ok()?;
        if let Some(mistake) = description.mistake(route) {
            complain(mistake);
            // Without knowing what a function reads, only `max_staleness` makes the route safe.
            if route.infers_dependencies {
                return None;
            }
        }
        let completed = route.depending_also_on(description.dependencies());
        self.verdicts.insert(completed.fingerprint, Ok(()));
        (completed.fingerprint != route.fingerprint).then_some(completed)
    }

    /// A connection for statements with this timeout, if a turn was to be had.
    async fn lease(&self, turn: Option<OwnedSemaphorePermit>, timeout: Duration) -> Result<Lease, Problem> {
        let turn =
            turn.ok_or_else(|| Problem::Unreachable("all of postgres.sql_connections are in use".into()))?;
        Ok(Lease::new(self.pool.acquire().await?, turn, Instant::now() + timeout + FROZEN))
    }

    async fn describe(
        &self,
        sql: &mut PgConnection,
        route: &Route,
        statement: &Statement,
    ) -> Result<Description, Problem> {
        let description = Description::read(sql, route, statement).await?;
        self.types.insert(route.fingerprint, description.types.as_slice().into());
        Ok(description)
    }
}
