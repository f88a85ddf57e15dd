//! What a piece of SQL mentions that could make its result change with no row changing.

use crate::config::{TableName, sql_tokens};

const CLOCK_KEYWORDS: [&str; 5] =
    ["current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"];
/// Postgres reads these by the clock when they are given as a date or time.
const MOMENTS: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];
const TIME_TYPES: [&str; 8] =
    ["date", "time", "timetz", "timestamp", "timestamptz", "daterange", "tsrange", "tstzrange"];

#[derive(Debug, Default)]
pub struct Mentions {
    /// Such as `current_date`.
    pub keyword: Option<String>,
    /// A string that begins as `'today'` does, whatever its type.
    pub moment: Option<String>,
    /// Whether text may be cast to a date or time here.
    pub has_time_type: bool,
    /// What may be a function, and its number of arguments. `None` is for `row.function`.
    pub calls: Vec<(TableName, Option<i32>)>,
    /// What may be a table or view.
    pub names: Vec<TableName>,
}

impl Mentions {
    pub fn of(sql: &str) -> Self {
        let is_filler =
            |token: &str| token.trim().is_empty() || token.starts_with("--") || token.starts_with("/*");
        let tokens: Vec<_> = sql_tokens(sql).filter(|token| !is_filler(token)).collect();
        let mut found = Self::default();
        for (at, &token) in tokens.iter().enumerate() {
            if is_string(token)
                && words(&token[token.find(['\'', '$']).unwrap_or(0)..]).next().is_some_and(is_moment)
            {
                found.moment.get_or_insert_with(|| token.to_owned());
            }
            let Some(name) = identifier(token) else { continue };
            let before = |steps| at.checked_sub(steps).map_or("", |at| tokens[at]);
            let is_label = before(1) == "." || before(1).eq_ignore_ascii_case("as");
            if !is_label && !token.starts_with('"') && CLOCK_KEYWORDS.contains(&name.as_str()) {
                found.keyword.get_or_insert_with(|| name.clone());
            }
            found.has_time_type |= TIME_TYPES.contains(&name.as_str());
            let name = TableName { schema: identifier(before(2)).filter(|_| before(1) == "."), name };
            if tokens.get(at + 1) == Some(&"(") {
                found.calls.push((name, Some(count_arguments(&tokens[at + 2..]))));
                continue;
            }
            if before(1) == "." {
                found.calls.push((TableName { schema: None, name: name.name.clone() }, None));
            }
            found.names.push(name);
        }
        found
    }
}

/// Whether Postgres would look at the clock to read this as a date or time, or as a range or array of them.
pub fn names_a_moment(value: &str) -> bool {
    words(value).any(is_moment)
}

/// The strings in a function's body, which it may run as SQL.
pub fn executed_strings(body: &str) -> impl Iterator<Item = String> {
    let executes = sql_tokens(body).any(|token| token.eq_ignore_ascii_case("execute"));
    let strings = sql_tokens(body).filter(move |token| executes && is_string(token));
    strings.map(|string| match string.strip_prefix('$').and_then(|rest| rest.split_once('$')) {
        Some((tag, rest)) => rest[..rest.len() - tag.len() - 2].to_owned(),
        None => string.trim_start_matches(['e', 'E']).trim_matches('\'').to_owned(),
    })
}

/// For each string that names a moment: the string, and the SQL with a word in its place that is no date.
pub fn with_each_moment_spoilt(sql: &str) -> Vec<(String, String)> {
    let tokens: Vec<_> = sql_tokens(sql).collect();
    let moments = tokens.iter().enumerate().filter(|(_, token)| is_string(token) && names_a_moment(token));
    let spoil =
        |token: &str| MOMENTS.iter().fold(token.to_lowercase(), |text, moment| text.replace(moment, "never"));
    moments
        .map(|(at, &token)| {
            (token.to_owned(), tokens[..at].concat() + &spoil(token) + &tokens[at + 1..].concat())
        })
        .collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty())
}

fn is_moment(word: &str) -> bool {
    MOMENTS.iter().any(|moment| word.eq_ignore_ascii_case(moment))
}

fn is_string(token: &str) -> bool {
    token.len() > 1 && (token.ends_with('\'') || token.starts_with('$'))
}

fn identifier(token: &str) -> Option<String> {
    match token.chars().next()? {
        '"' => Some(token.trim_matches('"').to_owned()),
        first if (first.is_alphabetic() || first == '_') && !is_string(token) => {
            Some(token.to_ascii_lowercase())
        }
        _ => None,
    }
}

/// `tokens` follow an opening parenthesis.
fn count_arguments(tokens: &[&str]) -> i32 {
    let (mut depth, mut count) = (0, i32::from(tokens.first() != Some(&")")));
    for &token in tokens {
        match token {
            "(" | "[" => depth += 1,
            ")" | "]" if depth == 0 => break,
            ")" | "]" => depth -= 1,
            "," if depth == 0 => count += 1,
            _ => {}
        }
    }
    count
}
