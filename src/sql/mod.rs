//! SQL routes: one read-only statement stands in for the origin, and Postgres writes the JSON.

mod answer;
mod describe;
mod failover;
mod give_way;
mod lease;
mod mentions;
mod settings;
mod views;
mod volatility;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use sqlx::postgres::PgPoolOptions;
use sqlx::{PgConnection, PgPool};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

pub use describe::Description;
pub use mentions::names_a_moment;
pub use views::Views;

use crate::config::{Postgres, Route, Statement};
use crate::feed::Feed;
use crate::postgres::{Database, Problem};
use give_way::Tries;
use lease::Lease;
use watchdog::Watchdog;

const APPLICATION_NAME: &str = "seawall sql";
/// The pool keeps trying a server that is full or starting for this long, while a backup copy waits to be served.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a request waits for one of the pool's connections.
const CONNECTION_WAIT: Duration = Duration::from_secs(5);
/// How long after its timeout a statement is given up on, when Postgres has frozen and cannot cancel it.
const FROZEN: Duration = Duration::from_secs(2);

pub struct SqlRoutes {
    pub views: Views,
    pool: PgPool,
    turns: Arc<Semaphore>,
    watchdog: Arc<Watchdog>,
    /// By the route's fingerprint.
    descriptions: DashMap<u64, Arc<Description>>,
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

/// The longest that a SQL route takes to answer.
pub fn longest_answer(route: &Route) -> Duration {
    CONNECTION_WAIT + CONNECT_TIMEOUT + route.statement_timeout + FROZEN
}

impl SqlRoutes {
    /// Connects only when a statement is first needed.
    pub fn new(postgres: &Postgres, feed: Arc<Feed>) -> Result<Self, Problem> {
        let watchdog = Arc::new(Watchdog::default());
        tokio::spawn(watchdog.clone().run(feed.clone()));
        let pool = failover::follow(PgPoolOptions::new(), feed).max_connections(postgres.sql_connections);
        Ok(Self {
            views: Views::default(),
            pool: Database::new(postgres.url.expose())?
                .pool(pool.acquire_timeout(CONNECT_TIMEOUT), &settings::parameters())?,
            turns: Semaphore::new(postgres.sql_connections as usize).into(),
            watchdog,
            descriptions: DashMap::new(),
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

    /// Asks Postgres what a route's statement reads. Returns the route with those tables and its volatility, if that
    /// changes it. An origin route gets the volatility of its views.
    pub async fn complete(&self, route: &Route) -> Option<Route> {
        let Some(statement) = &route.sql else {
            let volatility = self.views.volatility(route);
            return (volatility != route.volatility && route.cache && !route.has_own_ttl)
                .then(|| route.with_volatility(volatility));
        };
        let described = async {
            let turn = self.turns.clone().acquire_owned().await.ok();
            let mut lease = self.lease(turn, describe::STATEMENT_TIMEOUT).await?;
            self.describe(
                lease.connection(),
                route,
                statement,
                &mut Tries::within(describe::STATEMENT_TIMEOUT),
            )
            .await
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
        let completed = route
            .depending_also_on(description.dependencies())
            .with_volatility(description.volatility.clone());
        self.verdicts.insert(completed.fingerprint, Ok(()));
        (completed.fingerprint != route.fingerprint).then_some(completed)
    }

    /// A connection for statements with this timeout, if a turn was to be had.
    async fn lease(&self, turn: Option<OwnedSemaphorePermit>, timeout: Duration) -> Result<Lease, Problem> {
        let turn =
            turn.ok_or_else(|| Problem::Unreachable("all of postgres.sql_connections are in use".into()))?;
        Ok(Lease::new(
            self.pool.acquire().await?,
            turn,
            self.watchdog.watch(),
            Instant::now() + timeout + FROZEN,
        ))
    }

    async fn describe(
        &self,
        sql: &mut PgConnection,
        route: &Route,
        statement: &Statement,
        tries: &mut Tries,
    ) -> Result<Arc<Description>, Problem> {
        let description = Arc::new(Description::read_with(sql, route, statement, tries).await?);
        self.descriptions.insert(route.fingerprint, description.clone());
        Ok(description)
    }
}
