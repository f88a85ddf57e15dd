//! Which of the views that origin routes depend on change with no row changing.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use sqlx::{Connection, PgConnection};

use super::describe::STATEMENT_TIMEOUT;
use super::give_way::Tries;
use super::volatility;
use crate::cache::ShapeId;
use crate::config::{Route, TableName, Volatility};
use crate::feed::Feed;
use crate::postgres::{Problem, bounded};

const VIEWS: &str = "
    select wanted.place
    from unnest($1::text[], $2::text[]) with ordinality wanted(schema, name, place)
    join pg_class c on c.relname = wanted.name::name and c.relkind = 'v'
    join pg_namespace n on n.oid = c.relnamespace
    where coalesce(n.nspname = wanted.schema::name, pg_table_is_visible(c.oid))";

#[derive(Default)]
pub struct Views {
    /// The plan's fingerprint of each table or view when it was last looked at.
    seen: Mutex<HashMap<TableName, u64>>,
    /// For each view, why it is volatile.
    causes: Mutex<HashMap<TableName, Option<String>>>,
    problem: Mutex<Option<Problem>>,
}

impl Views {
    /// Looks at the names that are new in the feed's plan or have changed there, and for a review at all views.
    pub async fn refresh(&self, feed: &Feed, routes: &[Route], is_review: bool) {
        let problem = self.try_refresh(feed, routes, is_review).await.err();
        if std::mem::replace(&mut *self.problem.lock(), problem.clone()) != problem
            && let Some(problem) = problem
        {
            tracing::warn!("cannot tell whether the routes' views read the clock: {problem}");
        }
    }

    async fn try_refresh(&self, feed: &Feed, routes: &[Route], is_review: bool) -> Result<(), Problem> {
        let plan = feed.plan();
        let due: BTreeMap<_, _> = (routes.iter().filter(|route| is_concerned(route)))
            .flat_map(|route| &route.depends_on)
            .filter_map(|it| Some((&it.shape.table, plan.shapes.get(&ShapeId::of(&it.shape))?.fingerprint)))
            .filter(|(name, fingerprint)| {
                self.seen.lock().get(name) != Some(fingerprint)
                    || is_review && self.causes.lock().contains_key(name)
            })
            .collect();
        if due.is_empty() {
            return Ok(());
        }
        let mut sql = feed.settings().database.connect().await?;
        let read = self.read(&mut sql, &due.keys().copied().collect::<Vec<_>>()).await;
        let _ = bounded(sql.close()).await;
        read?;
        self.seen.lock().extend(due.into_iter().map(|(name, fingerprint)| (name.clone(), fingerprint)));
        Ok(())
    }

    pub async fn read(&self, sql: &mut PgConnection, names: &[&TableName]) -> Result<(), Problem> {
        let (schemas, bare): (Vec<_>, Vec<_>) =
            names.iter().map(|name| (name.schema.as_deref(), name.name.as_str())).unzip();
        let views: Vec<i64> =
            bounded(sqlx::query_scalar(VIEWS).bind(schemas).bind(bare).fetch_all(&mut *sql)).await?;
        for (place, &name) in (1..).zip(names) {
            if views.contains(&place) {
                let cause = cause(sql, name).await?;
                self.causes.lock().insert(name.clone(), cause);
            } else {
                self.causes.lock().remove(name);
            }
        }
        Ok(())
    }

    /// As far as its views have been read.
    pub fn volatility(&self, route: &Route) -> Volatility {
        let causes = self.causes.lock();
        let cause =
            route.depends_on.iter().find_map(|dependency| causes.get(&dependency.shape.table)?.clone());
        Volatility { cause, parameters: Vec::new() }
    }
}

fn is_concerned(route: &Route) -> bool {
    route.sql.is_none() && route.cache && !route.has_own_ttl
}

/// Reading a view's definition locks its tables.
async fn cause(sql: &mut PgConnection, view: &TableName) -> Result<Option<String>, Problem> {
    let mut tries = Tries::within(STATEMENT_TIMEOUT);
    loop {
        let read = bounded(async {
            let mut sql = sql.begin_with(tries.begin(&[])).await?;
            let cause = volatility::of_view(&mut sql, view).await?;
            sql.rollback().await.map(|()| cause)
        });
        match read.await {
            Err(problem) if tries.again_after(&problem).await => {}
            outcome => return outcome,
        }
    }
}
