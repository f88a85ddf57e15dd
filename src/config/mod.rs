//! The configuration file, read into plain values that need no further checking.
//!
//! `settings` and `route` define every setting once. `kinds` says how each sort of value is read, and `error`
//! how a mistake is shown.

mod address;
mod conninfo;
mod dependency;
mod document;
mod error;
#[cfg(test)]
mod fuzz;
mod kinds;
mod paths;
mod pattern;
mod rate_limit;
mod route;
mod secret;
mod section;
mod settings;
mod source;
mod statement;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use address::{Listen, OriginUrl};
pub use conninfo::Conninfo;
pub use dependency::{Dependency, Shape, TableName, quote_identifier};
pub use error::ConfigError;
pub use paths::{PathTemplate, Paths};
pub use pattern::Pattern;
pub use rate_limit::{Algorithm, Counted, LimitBy, Rate, RateLimit};
pub use route::{Consistency, Credentials, GuardResponse, Policy, Returns, Route, Volatility};
pub use secret::Secret;
pub use settings::{Admin, Cache, Config, Limits, Origin, Postgres, Redis, Tls, Topology, reference};
pub use source::{ResponsePath, Source};
pub use statement::{Statement, sql_tokens};

use document::Node;
use error::Problem;
use section::{Section, refuse_unknown};

impl Config {
    /// Reads a file. The relative paths in it are taken from the file's folder.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let (name, text) = read_file(path)?;
        let mut config = Self::parse(&name, &text)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let files = (config.tls.iter_mut().flat_map(|tls| [&mut tls.cert, &mut tls.key]))
            .chain(config.origin.iter_mut().flat_map(|origin| &mut origin.ca_file))
            .chain(config.redis.iter_mut().flat_map(|redis| &mut redis.ca_file));
        for file in files {
            *file = folder.join(&*file);
        }
        Ok(config)
    }

    /// Reads a file's text. `name` is what errors call it.
    pub fn parse(name: &str, text: &str) -> Result<Self, ConfigError> {
        Self::parse_with(name, text, &variable)
    }

    /// Like [`Config::parse`], with `${NAME}` looked up in `environment`.
    pub fn parse_with(
        name: &str,
        text: &str,
        environment: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        reporting(name, text, |text| Self::read(&Node::parse(text, environment)?.with_route_defaults()))
    }
}

impl Admin {
    /// Reads only a file's `[admin]`, for a command that calls the instance. `token` stands in for the file's.
    pub fn load(path: &Path, token: Option<Secret>) -> Result<Self, ConfigError> {
        let (name, text) = read_file(path)?;
        reporting(&name, &text, |text| {
            let table =
                Node::parse_section(text, "admin", token.as_ref().map(|_| "token").as_slice(), &variable)?;
            refuse_unknown(&table, &Self::names())?;
            let admin = Self::fields(&table)?;
            Ok(Self { token: token.or(admin.token), ..admin })
        })
    }
}

/// A file's name and text.
fn read_file(path: &Path) -> Result<(String, String), ConfigError> {
    let name = path.display().to_string();
    let text = std::fs::read_to_string(path).map_err(|cause| ConfigError::unreadable(&name, &cause))?;
    Ok((name, text))
}

fn reporting<T>(
    name: &str,
    text: &str,
    read: impl FnOnce(&str) -> Result<T, Problem>,
) -> Result<T, ConfigError> {
    let text = text.trim_start_matches('\u{feff}');
    read(text).map_err(|problem| ConfigError::new(name, text, problem))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}
