//! The `sql` of a route, with its `{parameters}` turned into bound ones.

use std::str::FromStr;

use super::source::Source;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Statement {
    /// One statement, without comments or a final semicolon.
    tokens: Vec<Token>,
    /// The source of `$1`, `$2` and so on.
    pub parameters: Vec<Source>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Sql(String),
    Parameter(usize),
}

impl Statement {
    /// The SQL, with `$1`, `$2` and so on.
    pub fn text(&self) -> String {
        self.text_with(|index| format!("${}", index + 1))
    }

    /// The SQL, with each parameter as `write` spells it, given its index.
    pub fn text_with(&self, write: impl Fn(usize) -> String) -> String {
        let spelt = self.tokens.iter().map(|token| match token {
            Token::Sql(text) => text.clone(),
            Token::Parameter(index) => write(*index),
        });
        spelt.collect::<String>().trim().to_owned()
    }

    /// The words before an opening parenthesis, among which are the functions that the statement calls.
    pub fn called_names(&self) -> Vec<String> {
        let words: Vec<_> = (self.tokens.iter())
            .filter_map(|token| match token {
                Token::Sql(text) if !text.trim().is_empty() => Some(text.as_str()),
                _ => None,
            })
            .collect();
        let name = |word: &str| {
            if word.starts_with('"') { word.trim_matches('"').to_owned() } else { word.to_lowercase() }
        };
        words.windows(2).filter(|pair| pair[1] == "(").map(|pair| name(pair[0])).collect()
    }
}

impl FromStr for Statement {
    type Err = String;

    fn from_str(sql: &str) -> Result<Self, String> {
        let (mut tokens, mut parameters) = (Vec::new(), Vec::new());
        let sql = sql.replace("\r\n", "\n");
        let mut rest = sql.as_str();
        let mut ended = false;
        while let Some(first) = rest.chars().next() {
            let (token, after) =
                rest.split_at(token_length(rest).ok_or("a quote or comment is never closed")?);
            if token.starts_with("--") || token.starts_with("/*") {
                tokens.push(Token::Sql(" ".to_owned()));
            } else if first == ';' {
                ended = true;
            } else if ended && !first.is_whitespace() {
                return Err("a SQL route runs one statement".to_owned());
            } else if first == '$' && token.len() == 1 {
                return Err("write parameters by name, such as {id} or {?page}, not as $1".to_owned());
            } else if first == '{' {
                let source = bindable(Source::take(&mut rest)?)?;
                let index = parameters.iter().position(|known| *known == source).unwrap_or(parameters.len());
                if index == parameters.len() {
                    parameters.push(source);
                }
                // `limit$1` would be a name, and `$1` before a `0` another parameter.
                let space = |needed: bool| needed.then(|| Token::Sql(" ".to_owned()));
                let joins = |c| in_word(c) || c == '$';
                tokens
                    .extend(space(matches!(tokens.last(), Some(Token::Sql(last)) if last.ends_with(joins))));
                tokens.push(Token::Parameter(index));
                tokens.extend(space(rest.starts_with(joins)));
                continue;
            } else {
                tokens.push(Token::Sql(token.to_owned()));
            }
            rest = after;
        }
        let statement = Self { tokens, parameters };
        if statement.text().is_empty() { Err("the statement is empty".to_owned()) } else { Ok(statement) }
    }
}

fn bindable(source: Source) -> Result<Source, String> {
    match source {
        Source::Jwt(_) => Err(format!("seawall does not verify tokens, so anyone could choose {source}")),
        Source::Response(_) => {
            Err(format!("{source} is read from the response, which the statement has yet to make"))
        }
        source => Ok(source),
    }
}

fn in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Splits any SQL into strings, quoted names, comments, words and single characters, up to a quote that is never closed.
pub fn sql_tokens(mut sql: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let token;
        (token, sql) = sql.split_at(token_length(sql)?);
        Some(token)
    })
}

/// The length of the string, quoted name, comment, word or single character that `sql` begins with.
fn token_length(sql: &str) -> Option<usize> {
    let bytes = sql.as_bytes();
    match bytes {
        [b'-', b'-', ..] => Some(sql.find(['\n', '\r']).unwrap_or(sql.len())),
        [b'/', b'*', ..] => {
            let (mut depth, mut at) = (1, 2);
            while depth > 0 {
                (depth, at) = match bytes.get(at..at + 2)? {
                    b"/*" => (depth + 1, at + 2),
                    b"*/" => (depth - 1, at + 2),
                    _ => (depth, at + 1),
                };
            }
            Some(at)
        }
        [b'e' | b'E', b'\'', ..] => {
            let mut at = 2;
            loop {
                match bytes.get(at..)? {
                    [b'\\', ..] | [b'\'', b'\'', ..] => at += 2,
                    [b'\'', ..] => return Some(at + 1),
                    _ => at += 1,
                }
            }
        }
        [quote @ (b'\'' | b'"'), ..] => sql[1..].find(char::from(*quote)).map(|end| end + 2),
        [b'$', ..] => match sql[1..].split_once('$') {
            Some((tag, body)) if tag.chars().all(in_word) => {
                let delimiter = &sql[..tag.len() + 2];
                body.find(delimiter).map(|end| end + 2 * delimiter.len())
            }
            _ => Some(1),
        },
        _ if sql.starts_with(in_word) => Some(sql.find(|c| !in_word(c) && c != '$').unwrap_or(sql.len())),
        _ => sql.chars().next().map(char::len_utf8),
    }
}
