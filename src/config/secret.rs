//! Settings that hold passwords, and print without them.

use std::fmt;

use url::Url;

use super::conninfo::{Conninfo, ConninfoError};
use super::document::Node;
use super::error::Problem;
use super::kinds::Kind;

/// A URL or token. `Debug` and `Display` show a URL without its password or query, and nothing of a token.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// False only for a Postgres connection string that is known to hold none.
    pub fn has_password(&self) -> bool {
        Conninfo::parse(&self.0).ok().is_none_or(|info| info.has_secret())
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Ok(info) = Conninfo::parse(&self.0) {
            return info.fmt(f);
        }
        match Url::parse(&self.0) {
            Ok(url) if url.scheme().starts_with("postgres") => f.write_str("***"),
            Ok(url) if self.0.contains("://") && !has_stray_at(&url) => {
                // Redis clients take a lone user name for the password.
                let user = if url.password().is_some() { url.username() } else { "" };
                let password = if url.password().is_some() { ":***" } else { "" };
                let at = if user.is_empty() && password.is_empty() { "" } else { "@" };
                let place = &url[url::Position::BeforeHost..url::Position::AfterPath];
                write!(f, "{}://{user}{password}{at}{place}", url.scheme())
            }
            _ => f.write_str("***"),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

/// In `redis://app:12/34@db` the parser finds the host `app`, and the password in its port and path.
fn has_stray_at(url: &Url) -> bool {
    let in_name = |pair: &str| pair.split('=').next().is_some_and(|name| name.contains('@'));
    url.path().contains('@')
        || url.fragment().is_some_and(|f| f.contains('@'))
        || url.query().is_some_and(in_name)
}

/// A URL with one of these schemes. Its errors never repeat it.
pub struct SecretUrl(&'static str, &'static [&'static str]);

pub const REDIS_URL: SecretUrl = SecretUrl(
    "a redis://, rediss://, valkey://, valkeys:// or unix:// URL",
    &["redis", "rediss", "valkey", "valkeys", "unix", "redis+unix", "valkey+unix"],
);

impl Kind for SecretUrl {
    type Value = Secret;

    fn read(&self, node: &Node) -> Result<Secret, Problem> {
        match Url::parse(url_text(node)?) {
            Ok(url) if !self.1.contains(&url.scheme()) => {
                Err(without_driver(node.problem(format!("this is not {}", self.0)), url.scheme(), self.1))
            }
            Ok(url) if has_stray_at(&url) => {
                Err(node.problem("this URL has an @ after its host").fix(ENCODE))
            }
            Ok(url) => Ok(Secret::new(url)),
            Err(url::ParseError::RelativeUrlWithoutBase) => {
                Err(node.problem(format!("this is not {}", self.0)))
            }
            Err(cause) => Err(node.problem(format!("this URL cannot be read: {cause}")).fix(ENCODE)),
        }
        .map_err(Problem::hiding_value)
    }

    fn accepts(&self) -> String {
        self.0.to_owned()
    }
}

/// Either form of a libpq connection string. Its errors never repeat it.
pub struct PostgresUrl;

impl Kind for PostgresUrl {
    type Value = Secret;

    fn read(&self, node: &Node) -> Result<Secret, Problem> {
        let text = url_text(node)?;
        let Err(error) = Conninfo::parse(text) else { return Ok(Secret::new(text)) };
        let problem = node.problem(error.to_string()).hiding_value();
        Err(match (error, text.split_once("://")) {
            (ConninfoError::NeitherForm, Some((scheme, _))) => {
                without_driver(problem, scheme, &["postgres", "postgresql"])
            }
            (ConninfoError::StrayAt | ConninfoError::Port, Some(_)) => problem.fix(ENCODE),
            (ConninfoError::Pair(_), _) => {
                problem.fix("put single quotes around a value that has a space in it")
            }
            _ => problem,
        })
    }

    fn accepts(&self) -> String {
        "a postgres:// URL, or libpq's keyword=value pairs".to_owned()
    }
}

const ENCODE: &str = "in a password, write / as %2F, ? as %3F, # as %23 and @ as %40";

fn url_text(node: &Node) -> Result<&str, Problem> {
    match node.text()?.trim() {
        "" => Err(node.problem("this URL is empty")),
        text if text.starts_with(['"', '\'']) => Err(node
            .problem("this URL has quotes around it")
            .fix("remove them: `docker run --env-file`, for one, keeps quotes as part of the value")),
        text => Ok(text),
    }
    .map_err(Problem::hiding_value)
}

/// Adds the cure for a scheme such as `postgresql+psycopg`.
fn without_driver(problem: Problem, scheme: &str, known: &[&str]) -> Problem {
    match scheme.split_once('+').filter(|(scheme, _)| known.contains(scheme)) {
        Some((scheme, _)) => problem.fix(format!("leave out the driver, and begin with {scheme}://")),
        None => problem,
    }
}

pub struct Token;

impl Kind for Token {
    type Value = Secret;

    fn read(&self, node: &Node) -> Result<Secret, Problem> {
        let text = node.text()?.trim();
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(node.problem("the token is empty or cannot be sent in a header").hiding_value());
        }
        Ok(Secret::new(text))
    }

    fn accepts(&self) -> String {
        "ASCII text without spaces".to_owned()
    }
}
