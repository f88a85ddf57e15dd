//! A TOML document with `${NAME}` filled in, whose values remember where they were written.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{Problem, is_variable_name};
use super::route::Policy;
use super::section::Section;

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone)]
pub struct Node {
    pub span: Range<usize>,
    pub value: Value,
    /// The environment variables that went into the value.
    variables: Vec<String>,
}

#[derive(Clone)]
pub enum Value {
    /// Numbers and booleans are kept as text, so that `workers = "${CORES}"` reads like `workers = 4`.
    Scalar(String),
    List(Vec<Node>),
    Table(Vec<Entry>),
}

#[derive(Clone)]
pub struct Entry {
    pub key: String,
    pub key_span: Range<usize>,
    pub node: Node,
    /// It was copied from `[defaults]`.
    pub is_inherited: bool,
}

impl Node {
    pub fn parse(text: &str, environment: Environment) -> Result<Self, Problem> {
        Self::convert(&Spanned::new(0..0, DeValue::Table(top_table(text)?)), environment)
    }

    /// One section, less the keys in `skipped`. The variables that the rest of the file reads need not be set.
    pub fn parse_section(
        text: &str,
        name: &str,
        skipped: &[&str],
        environment: Environment,
    ) -> Result<Self, Problem> {
        let Some(mut section) = top_table(text)?.remove(name) else { return Self::literal("{}") };
        if let DeValue::Table(table) = section.get_mut() {
            skipped.iter().for_each(|key| drop(table.remove(*key)));
        }
        Self::convert(&section, environment)
    }

    /// A single value, such as a setting's default.
    pub fn literal(text: &str) -> Result<Self, Problem> {
        Self::convert(&DeValue::parse(text).map_err(|error| Problem::syntax(text, &error))?, &|_| None)
    }

    fn convert(source: &Spanned<DeValue>, environment: Environment) -> Result<Self, Problem> {
        let (span, mut variables) = (source.span(), Vec::new());
        let value = match source.get_ref() {
            DeValue::String(text) => Value::Scalar(expand(text, environment, &span, &mut variables)?),
            DeValue::Integer(number) => Value::Scalar(number.to_string()),
            DeValue::Float(number) => Value::Scalar(number.to_string()),
            DeValue::Boolean(flag) => Value::Scalar(flag.to_string()),
            DeValue::Datetime(moment) => Value::Scalar(moment.to_string()),
            DeValue::Array(items) => Value::List(
                items.iter().map(|item| Self::convert(item, environment)).collect::<Result<_, _>>()?,
            ),
            DeValue::Table(table) => {
                let mut entries = Vec::new();
                for (key, value) in table {
                    let node = Self::convert(value, environment)?;
                    entries.push(Entry {
                        key: key.get_ref().to_string(),
                        key_span: key.span(),
                        node,
                        is_inherited: false,
                    });
                }
                entries.sort_by_key(|entry| entry.key_span.start);
                Value::Table(entries)
            }
        };
        Ok(Self { span, value, variables })
    }

    /// Copies into each `[[route]]` the `[defaults]` that it does not set itself.
    pub fn with_route_defaults(mut self) -> Self {
        let mut defaults = self.get("defaults").map_or_default(Node::entries).to_vec();
        let inherited = Policy::names();
        defaults.retain(|default| inherited.contains(&default.key.as_str()));
        if let Value::Table(entries) = &mut self.value
            && let Some(entry) = entries.iter_mut().find(|entry| entry.key == "route")
            && let Value::List(routes) = &mut entry.node.value
        {
            for route in routes {
                if let Value::Table(own) = &mut route.value {
                    let unset = |default: &&Entry| own.iter().all(|entry| entry.key != default.key);
                    let missing: Vec<_> = defaults.iter().filter(unset).cloned().collect();
                    own.extend(missing.into_iter().map(|entry| Entry { is_inherited: true, ..entry }));
                }
            }
        }
        self
    }

    pub fn entries(&self) -> &[Entry] {
        match &self.value {
            Value::Table(entries) => entries,
            _ => &[],
        }
    }

    /// The items of a list. A lone value counts as a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().iter().find(|entry| entry.key == key).map(|entry| &entry.node)
    }

    /// The value of `key` if it is written, else this table: the best place to point at.
    pub fn at(&self, key: &str) -> &Node {
        self.get(key).unwrap_or(self)
    }

    pub fn text(&self) -> Result<&str, Problem> {
        match &self.value {
            Value::Scalar(text) => Ok(text),
            Value::List(_) => Err(self.problem("expected one value, not a list")),
            Value::Table(_) => Err(self.problem("expected one value, not a table")),
        }
    }

    pub fn problem(&self, message: impl Into<String>) -> Problem {
        let mut message = message.into();
        if !self.variables.is_empty() {
            message += &format!(" (from the environment variable {})", self.variables.join(" and "));
        }
        Problem::new(self.span.clone(), message)
    }
}

fn top_table(text: &str) -> Result<DeTable<'_>, Problem> {
    Ok(DeTable::parse(text).map_err(|error| Problem::syntax(text, &error))?.into_inner())
}

/// Replaces `${NAME}` and `${NAME:-fallback}`. `$${` is a literal `${`. The names that had a value go in `used`.
fn expand(
    text: &str,
    environment: Environment,
    span: &Range<usize>,
    used: &mut Vec<String>,
) -> Result<String, Problem> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let malformed = || {
            Problem::new(span.clone(), "`${` does not begin the name of an environment variable")
                .fix("write ${NAME} or ${NAME:-fallback}, or $${ for a literal ${")
        };
        let (inside, after) = after.split_once('}').ok_or_else(malformed)?;
        let (name, fallback) = inside.split_once(":-").map_or((inside, None), |(a, b)| (a, Some(b)));
        if !is_variable_name(name) {
            return Err(malformed());
        }
        match (environment(name).filter(|value| !value.is_empty() || fallback.is_none()), fallback) {
            (Some(value), _) => {
                expanded.push_str(&value);
                used.push(name.to_owned());
            }
            (None, Some(fallback)) => expanded.push_str(fallback),
            (None, None) => {
                return Err(Problem::new(
                    span.clone(),
                    format!("the environment variable {name} is not set"),
                )
                .fix(format!("export {name}, or give a fallback: ${{{name}:-value}}")));
            }
        }
        rest = after;
    }
    Ok(expanded + rest)
}
