//! libpq's parameters from all their sources: the connection string, then its service, then the environment.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use strum::VariantNames;

use super::files;
use crate::config::Conninfo;
use crate::postgres::Problem;

const VARIABLES: [(&str, &str); 28] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("require_auth", "PGREQUIREAUTH"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("options", "PGOPTIONS"),
    ("timezone", "PGTZ"),
    ("gssencmode", "PGGSSENCMODE"),
    ("sslmode", "PGSSLMODE"),
    ("requiressl", "PGREQUIRESSL"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslsni", "PGSSLSNI"),
    ("requirepeer", "PGREQUIREPEER"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
];

/// Each value comes with the variable that gave it, if one did.
pub struct Parameters(BTreeMap<&'static str, (String, Option<&'static str>)>);

impl Parameters {
    pub fn gather(mut values: BTreeMap<&'static str, String>) -> Result<Self, Problem> {
        let service = values.get("service").cloned().or_else(|| std::env::var("PGSERVICE").ok());
        if let Some(service) = service.filter(|name| !name.is_empty()) {
            for (keyword, value) in files::service(&service).map_err(Problem::BadUrl)? {
                values.entry(keyword).or_insert(value);
            }
        }
        let mut all: BTreeMap<_, _> = values.into_iter().map(|(name, value)| (name, (value, None))).collect();
        for (keyword, variable) in VARIABLES {
            if let Ok(value) = std::env::var(variable) {
                all.entry(keyword).or_insert((value, Some(variable)));
            }
        }
        Ok(Self(all))
    }

    /// An empty value asks for the default.
    pub fn text(&self, keyword: &str) -> Option<&str> {
        self.0.get(keyword).map(|(value, _)| value.as_str()).filter(|value| !value.is_empty())
    }

    pub fn list(&self, keyword: &str) -> Vec<&str> {
        self.text(keyword).map_or_default(|list| list.split(',').collect())
    }

    pub fn ports(&self) -> Result<Vec<u16>, Problem> {
        Conninfo::ports(self.text("port").unwrap_or_default())
            .map_err(|_| self.mistake("port", "must be a number from 1 to 65535"))
    }

    /// The file that is named, or else `default` in the home directory.
    pub fn file(&self, keyword: &str, default: &str) -> Option<PathBuf> {
        self.text(keyword).map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(default)))
    }

    /// Negative numbers count as zero. These only tune a connection, so a mistake in one does not prevent it.
    pub fn number(&self, keyword: &str) -> Option<u32> {
        let number = self.text(keyword)?.trim().parse::<i32>();
        let number = number
            .inspect_err(|_| tracing::warn!("Postgres's {keyword} is not a whole number, and is ignored"));
        Some(number.ok()?.max(0).unsigned_abs())
    }

    pub fn choice<T: FromStr + VariantNames>(&self, keyword: &str) -> Result<Option<T>, Problem> {
        let choice = self.text(keyword).map(|text| text.to_ascii_lowercase().parse()).transpose();
        choice.map_err(|_| self.mistake(keyword, &format!("must be one of {}", T::VARIANTS.join(", "))))
    }

    pub fn mistake(&self, keyword: &str, what: &str) -> Problem {
        Problem::BadUrl(match self.0.get(keyword) {
            Some((_, Some(variable))) => format!("{keyword}, which is set by {variable}, {what}"),
            _ => format!("{keyword} {what}"),
        })
    }
}

/// The values of `channel_binding` and `gssencmode`.
#[derive(Clone, Copy, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Wish {
    Disable,
    Prefer,
    Require,
}
