//! Whether each route's tables exist, can be published, and can be followed as sharply as the route asks.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use sqlx::{Connection, PgConnection};

use super::lists;
use super::report::{Level, Report};
use crate::config::{Config, Route, Shape, TableName};
use crate::postgres::{
    Catalog, Problem, PublicationState, Relation, Schema, Server, Table, bounded, open_keys,
};
use crate::sql::Description;

pub async fn check(
    config: &Config,
    sql: &mut PgConnection,
    server: &Server,
    report: &mut Report,
) -> Result<(), Problem> {
    let errors_before = report.count(Level::Error);
    // Each shape, and the first route that needs it.
    let mut shapes = BTreeMap::new();
    for route in &config.routes {
        let inferred = check_statement(route, sql, report).await?;
        for shape in route.dependencies().map(|dependency| dependency.shape.clone()).chain(inferred) {
            shapes.entry(shape).or_insert(route);
        }
    }
    let names: Vec<_> =
        shapes.keys().map(|shape| &shape.table).collect::<BTreeSet<_>>().into_iter().collect();
    let catalog = Catalog::new(server.version, &config.name);
    let tables: BTreeMap<_, _> = names.iter().copied().zip(catalog.tables(sql, &names).await?).collect();

    let mut coarse: BTreeMap<&TableName, Vec<&Shape>> = BTreeMap::new();
    let mut sound = BTreeMap::new();
    for (shape, route) in &shapes {
        let table = &*tables[&shape.table].having(&shape.columns);
        let columns = match catalog.columns(sql, &shape.table, table, &shape.columns).await? {
            Ok(columns) => columns,
            Err(problem) => {
                report.add(Level::Error, format!("route {}: {problem}", route.path));
                continue;
            }
        };
        let is_exact = columns.is_empty() || !table.key_types(&columns).is_empty();
        let reason = if table.is_view() {
            "it is a view: name its base tables instead"
        } else {
            "seawall cannot compare values of that column"
        };
        let obstacle = catalog.obstacle(table);
        if obstacle.is_none() {
            sound.insert(&shape.table, table.clone());
            if let count @ 2.. = table.roots().count() {
                report.add(
                    Level::Note,
                    format!(
                        "{} names {count} tables in different schemas, and all are followed",
                        shape.table
                    ),
                );
            }
        }
        if let Some(obstacle) = obstacle {
            report.add(Level::Error, obstacle);
        } else if !is_exact {
            report.add(
                Level::Warning,
                format!("any change to {} drops all that depends on {shape}, because {reason}", shape.table),
            );
        } else if table.leaves().any(|leaf| lacks_old_values(leaf, shape)) {
            coarse.entry(&shape.table).or_default().push(shape);
        }
        if config.routes.iter().flat_map(|route| &route.guard).any(|guard| guard.shape == *shape) {
            match is_exact {
                true => check_scan(shape, table, sql, server, report).await?,
                false => report.add(Level::Error, format!("{shape} cannot have a guard, because {reason}")),
            }
        }
    }
    try_publishing(&catalog, &sound, sql, report).await?;

    let schema = Schema::read(sql).await?;
    let outline = |table: &Table| schema.table(table.roots().next()?.oid);
    let outlines: HashMap<_, _> =
        tables.iter().filter_map(|(name, table)| Some((*name, outline(table)?))).collect();
    config.routes.iter().for_each(|route| lists::check(route, &outlines, report));
    if report.count(Level::Error) == errors_before {
        report.add(
            Level::Ok,
            format!(
                "routes: {}; tables that they depend on, all of which can be followed: {}",
                config.routes.len(),
                tables.len()
            ),
        );
    }
    advise_on_identity(&coarse, &tables, report);
    Ok(())
}

/// Returns the shapes that a SQL route depends on without saying so.
async fn check_statement(
    route: &Route,
    sql: &mut PgConnection,
    report: &mut Report,
) -> Result<Vec<Shape>, Problem> {
    let Some(statement) = &route.sql else { return Ok(Vec::new()) };
    let description = match Description::read(sql, route, statement).await {
        Ok(description) => description,
        Err(Problem::Refused { code, message }) => {
            let hint = match code.as_str() {
                "42P08" | "42P18" => ". Give the parameter a type where it first appears, as in {?id}::int",
                "42601" | "0A000" => ". `sql` must be one query that only reads",
                _ => "",
            };
            report.add(Level::Error, format!("route {}: {message}{hint}", route.path));
            return Ok(Vec::new());
        }
        Err(problem) => return Err(problem),
    };
    if let Some(mistake) = description.mistake(route) {
        report.add(Level::Error, format!("route {}: {mistake}", route.path));
    }
    super::statements::report_volatility(route, description.volatility.clone(), report);
    if let Err(problem) = description.try_rights(sql, statement).await {
        report.add(Level::Error, format!("route {}: {problem}", route.path));
    }
    Ok(description.dependencies().map(|dependency| dependency.shape).collect())
}

async fn check_scan(
    shape: &Shape,
    table: &Table,
    sql: &mut PgConnection,
    server: &Server,
    report: &mut Report,
) -> Result<(), Problem> {
    for root in table.roots() {
        match open_keys(sql, root, &shape.columns, &server.role).await {
            Err(hidden @ Problem::Hidden { .. }) => report.add(Level::Error, table.with_choices(hidden)),
            outcome => outcome?,
        }
    }
    Ok(())
}

/// Does what `seawall run` will do to the publication, in a transaction that is rolled back.
async fn try_publishing(
    catalog: &Catalog,
    tables: &BTreeMap<&TableName, Table>,
    sql: &mut PgConnection,
    report: &mut Report,
) -> Result<(), Problem> {
    let publication = catalog.publication();
    let leaves: BTreeMap<_, _> =
        tables.values().flat_map(|table| table.leaves()).map(|leaf| (&leaf.name, leaf)).collect();
    let mut trial = bounded(sql.begin()).await?;
    let created = match publication.state(&mut trial).await {
        Ok(PublicationState::Missing) => {
            publication.create(&mut trial, tables.keys().copied().collect()).await
        }
        found => found.map(drop),
    };
    if let Err(problem) = created {
        report.add(Level::Error, problem);
        return bounded(trial.rollback()).await;
    }
    for leaf in leaves.values().filter(|leaf| !leaf.published) {
        let mut step = bounded(trial.begin()).await?;
        match publication.add(&mut step, leaf).await {
            Ok(()) => {}
            Err(locked @ Problem::Locked(_)) => report.add(Level::Warning, locked),
            Err(problem) => report.add(Level::Error, problem),
        }
        bounded(step.rollback()).await?;
    }
    bounded(trial.rollback()).await
}

fn lacks_old_values(leaf: &Relation, shape: &Shape) -> bool {
    !leaf.full_identity && shape.columns.iter().any(|column| !leaf.identity.contains(column))
}

fn advise_on_identity(
    coarse: &BTreeMap<&TableName, Vec<&Shape>>,
    tables: &BTreeMap<&TableName, Table>,
    report: &mut Report,
) {
    let mut statements = String::new();
    for (name, shapes) in coarse {
        let listed = shapes.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let leaves = tables[name].leaves().filter(|leaf| leaf.can_have_full_identity());
        for leaf in leaves.filter(|leaf| shapes.iter().any(|shape| lacks_old_values(leaf, shape))) {
            statements += &format!("\n  ALTER TABLE {} REPLICA IDENTITY FULL;  -- {listed}", leaf.name);
        }
    }
    if !statements.is_empty() {
        let advice = "Postgres does not send the old value of some columns, so an UPDATE or DELETE drops every response\n\
                      that depends on the column, whatever its value. These statements make it exact. Each costs a brief\n\
                      exclusive lock now, and the whole old row in the WAL on each UPDATE and DELETE:";
        report.add(Level::Note, format!("{advice}{statements}"));
    }
    for leaf in tables.values().flat_map(Table::leaves).filter(|leaf| !leaf.can_have_full_identity()) {
        let (name, why) = (&leaf.name, "Postgres would refuse its UPDATE and DELETE");
        report.add(
            Level::Note,
            format!(
                "never give {name} FULL identity: it has a generated column that is not published, so {why}"
            ),
        );
    }
}
