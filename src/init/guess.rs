//! Guesses the dependencies of an endpoint from its path and the foreign keys around its table.
//!
//! A dependency too many costs hit rate and one too few serves stale answers, so every neighbour is listed.

use super::names::{Tables, column_called, words};
use super::openapi::Endpoint;
use crate::config::{Dependency, PathTemplate, Shape, Source};
use crate::postgres::Outline;

pub struct Guess<'a> {
    pub table: &'a Outline,
    pub dependency: Dependency,
    pub reason: String,
}

/// Columns and the values that the request gives them.
type Filter = Vec<(String, Source)>;

struct Guesses<'a, 't> {
    tables: &'t Tables<'a>,
    endpoint: &'t Endpoint,
    made: Vec<Guess<'a>>,
}

/// `None` if the last fixed segment of the path names no table, as in `/products/mine`.
pub fn dependencies<'a>(
    endpoint: &Endpoint,
    path: &PathTemplate,
    tables: &Tables<'a>,
) -> Option<Vec<Guess<'a>>> {
    let mut named = resources(path, tables)?;
    let (table, mut filter) = named.pop()?;
    let mut guesses = Guesses { tables, endpoint, made: Vec::new() };
    for (parent, parent_filter) in &named {
        guesses.add(parent, parent_filter.clone(), "the path names it");
    }
    if let Some((parent, parent_filter)) = named.last() {
        // With another way between the two, such as a link table, the list may not be the foreign key's.
        let linked =
            tables.all.iter().any(|link| is_link(link) && link.refers_to(parent) && link.refers_to(table));
        if filter.is_empty() && !linked && parent.oid != table.oid {
            filter = through(table, parent, parent_filter).unwrap_or_default();
        }
        for link in tables.all.iter().filter(|link| link.refers_to(parent) && link.refers_to(table)) {
            let reason = format!("it links {} to {}", parent.name, table.name);
            guesses.add(link, through(link, parent, parent_filter).unwrap_or_default(), &reason);
        }
    }
    let is_one_row = table.is_unique(&filter.iter().map(|(column, _)| column.clone()).collect::<Vec<_>>());
    let first = guesses.made.len();
    guesses.add(table, filter.clone(), if is_one_row { "the row itself" } else { "the rows themselves" });
    guesses.made.rotate_left(first);
    guesses.add_children(table, &filter);
    guesses.add_parents(table);
    guesses.add_named_in_response();
    Some(guesses.made)
}

/// The tables that a path names, from left to right, each with the parameters that follow it.
fn resources<'a>(path: &PathTemplate, tables: &Tables<'a>) -> Option<Vec<(&'a Outline, Filter)>> {
    let mut named: Vec<(&Outline, Filter)> = Vec::new();
    let mut parameters = path.parameters().iter();
    let mut on_table = false;
    for segment in path.as_str().split('/').filter(|segment| !segment.is_empty()) {
        if !segment.contains('{') {
            let table = tables.called(segment.trim_end_matches(".json"));
            on_table = table.is_some();
            named.extend(table.map(|table| (table, Vec::new())));
        } else if let (Some(parameter), Some((table, filter)), true) =
            (parameters.next(), named.last_mut(), on_table)
            && let Some(column) = column_called(parameter, table)
            && filter.iter().all(|(known, _)| known != column)
        {
            filter.push((column.clone(), Source::Path(parameter.clone())));
        }
    }
    on_table.then_some(named)
}

/// The rows of `child` that refer to the filtered rows of `parent`, if one foreign key says which those are.
fn through(child: &Outline, parent: &Outline, filter: &Filter) -> Option<Filter> {
    let mut references = child.references.iter().filter(|reference| reference.table == parent.oid);
    let reference = references.next().filter(|_| references.next().is_none())?;
    let source_of = |target: &String| {
        filter.iter().find(|(column, _)| column == target).map(|(_, source)| source.clone())
    };
    reference
        .columns
        .iter()
        .zip(&reference.to)
        .map(|(column, target)| Some((column.clone(), source_of(target)?)))
        .collect()
}

/// A table that only joins others: it has a unique key made of two or more foreign keys.
pub fn is_link(table: &Outline) -> bool {
    let is_foreign =
        |column: &String| table.references.iter().any(|reference| reference.columns.contains(column));
    table.references.len() > 1 && table.keys.iter().any(|key| key.len() > 1 && key.iter().all(is_foreign))
}

impl<'a> Guesses<'a, '_> {
    /// Says whether it was new.
    fn add(&mut self, table: &'a Outline, mut filter: Filter, reason: &str) -> bool {
        filter.sort_by(|a, b| a.0.cmp(&b.0));
        let (columns, sources) = filter.into_iter().unzip();
        let dependency = Dependency { shape: Shape { table: table.name.clone(), columns }, sources };
        let covers = |known: &Guess| known.table.oid == table.oid && known.dependency.sources.is_empty();
        if self.made.iter().any(|known| covers(known) || known.dependency == dependency) {
            return false;
        }
        self.made.push(Guess { table, dependency, reason: reason.to_owned() });
        true
    }

    /// Adds a neighbour, noting when the API's own description gives no sign of it.
    fn add_neighbour(&mut self, table: &'a Outline, filter: Filter, reason: &str) -> bool {
        let own = words(&table.name.name);
        let mentions = |name: &String| own.last().is_some_and(|word| words(name).contains(word));
        let Endpoint { path, query, fields } = self.endpoint;
        let unseen = !fields.is_empty() && !fields.iter().chain(query).chain([path]).any(mentions);
        self.add(
            table,
            filter,
            &if unseen { format!("{reason}; no field is named after it") } else { reason.to_owned() },
        )
    }

    fn add_children(&mut self, table: &'a Outline, filter: &Filter) {
        for &child in self.tables.all.iter().filter(|child| child.refers_to(table)) {
            let rows = through(child, table, filter).unwrap_or_default();
            self.add_neighbour(child, rows, &format!("it refers to {}", table.name));
            // An order shows the products of its lines, whatever key the lines have.
            for far in self.tables.all.iter().filter(|far| far.oid != table.oid && child.refers_to(far)) {
                self.add_neighbour(far, Vec::new(), &format!("{} refers to it", child.name));
            }
        }
    }

    /// Serializers nest what a row refers to, and what that refers to in turn.
    fn add_parents(&mut self, table: &'a Outline) {
        let (mut seen, mut next) = (vec![table], 0);
        while let Some(&child) = seen.get(next) {
            for &parent in self.tables.all.iter().filter(|parent| child.refers_to(parent)) {
                self.add_neighbour(parent, Vec::new(), &format!("{} refers to it", child.name));
                if seen.iter().all(|known| known.oid != parent.oid) {
                    seen.push(parent);
                }
            }
            next += 1;
        }
    }

    fn add_named_in_response(&mut self) {
        for name in self.endpoint.fields.iter().chain(&self.endpoint.query) {
            if let Some(table) = self.tables.called(name)
                && self.made.iter().all(|known| known.table.oid != table.oid)
            {
                self.add(table, Vec::new(), &format!("the API has a field or filter `{name}`"));
            }
        }
    }
}
