//! Which routes last only `max_staleness`, because a statement or view reads the clock or calls a volatile function.

use sqlx::PgConnection;

use super::report::{Level, Report};
use crate::config::{Config, Route, Volatility};
use crate::postgres::Problem;
use crate::sql::Views;

pub async fn check_views(
    config: &Config,
    sql: &mut PgConnection,
    report: &mut Report,
) -> Result<(), Problem> {
    let (routes, views) = (|| config.routes.iter().filter(|route| route.sql.is_none()), Views::default());
    let mut names: Vec<_> = routes().flat_map(|route| &route.depends_on).map(|it| &it.shape.table).collect();
    names.sort();
    names.dedup();
    views.read(sql, &names).await?;
    routes().for_each(|route| report_volatility(route, views.volatility(route), report));
    Ok(())
}

pub fn report_volatility(route: &Route, volatility: Volatility, report: &mut Report) {
    if let Some(advice) = route.with_volatility(volatility).volatility.advice() {
        report.add(Level::Warning, format!("route {}: {advice}", route.path));
    }
}
