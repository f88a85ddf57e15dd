//! The two forms of a libpq connection string: a URL, and `keyword=value` pairs.
//!
//! No error repeats any of the text, since a mistake can put a password anywhere in it.

use std::collections::BTreeMap;
use std::fmt;

use percent_encoding::percent_decode_str;

/// libpq's keywords, as of Postgres 18.
const KEYWORDS: &str = "host hostaddr port dbname user password passfile require_auth channel_binding \
    connect_timeout client_encoding options application_name fallback_application_name keepalives keepalives_idle \
    keepalives_interval keepalives_count tcp_user_timeout replication gssencmode sslmode requiressl sslnegotiation \
    sslcompression sslcert sslkey sslkeylogfile sslpassword sslcertmode sslrootcert sslcrl sslcrldir sslsni \
    requirepeer ssl_min_protocol_version ssl_max_protocol_version min_protocol_version max_protocol_version \
    krbsrvname gsslib gssdelegation scram_client_key scram_server_key service target_session_attrs \
    load_balance_hosts oauth_issuer oauth_client_id oauth_client_secret oauth_scope";

const SECRETS: [&str; 5] =
    ["password", "sslpassword", "scram_client_key", "scram_server_key", "oauth_client_secret"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConninfoError {
    #[error("this is not a postgres:// URL, nor pairs such as `host=db dbname=shop`")]
    NeitherForm,
    #[error("this URL has an @ after its host")]
    StrayAt,
    #[error("this URL has an IPv6 address that is not of the form [::1] or [::1]:5432")]
    Brackets,
    #[error("a port is not a number from 1 to 65535")]
    Port,
    #[error("a value has a zero byte in it, or is not UTF-8")]
    Encoding,
    #[error("pair {0} is not one of libpq's keywords followed by = and a value")]
    Pair(usize),
    #[error("pair {0} has a quote that is not closed")]
    Quote(usize),
}

/// What a connection string says. It prints without its secrets.
#[derive(Clone, Default)]
pub struct Conninfo {
    pub values: BTreeMap<&'static str, String>,
    /// A URL's parameters that libpq does not know. Other clients add their own, such as Prisma's `schema`.
    pub unknown: Vec<(String, String)>,
    scheme: Option<&'static str>,
}

impl Conninfo {
    pub fn parse(text: &str) -> Result<Self, ConninfoError> {
        let (text, mut info) = (text.trim(), Self::default());
        if let Some((scheme, rest)) = text.split_once("://").filter(|(scheme, _)| !scheme.contains('=')) {
            let known = ["postgres", "postgresql"].into_iter().find(|it| it.eq_ignore_ascii_case(scheme));
            info.scheme = Some(known.ok_or(ConninfoError::NeitherForm)?);
            info.read_url(rest)?;
        } else if text.contains('=') {
            info.read_pairs(text)?;
        } else {
            return Err(ConninfoError::NeitherForm);
        }
        if info.values.values().any(|value| value.contains('\0')) {
            return Err(ConninfoError::Encoding);
        }
        info.values.get("port").map(|list| Self::ports(list)).transpose()?;
        Ok(info)
    }

    /// `name`, if libpq knows it.
    pub fn keyword(name: &str) -> Option<&'static str> {
        KEYWORDS.split_whitespace().find(|keyword| *keyword == name)
    }

    /// Reads a value of `port`. An empty item stands for the default.
    pub fn ports(list: &str) -> Result<Vec<u16>, ConninfoError> {
        let port = |item: &str| match item.trim() {
            "" => Ok(5432),
            digits => digits.parse().ok().filter(|port| *port > 0).ok_or(ConninfoError::Port),
        };
        list.split(',').map(port).collect()
    }

    pub fn has_secret(&self) -> bool {
        SECRETS.iter().any(|secret| self.values.contains_key(secret))
            || self.unknown.iter().any(|(name, _)| name.contains("password"))
    }

    fn read_url(&mut self, text: &str) -> Result<(), ConninfoError> {
        let (login, rest) = split_login(text);
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (servers, dbname) = place.split_once('/').unwrap_or((place, ""));
        let query = query.split('&').filter(|pair| !pair.is_empty());
        let query = query.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        // In `postgres://app:12/34@db`, the password would be taken for a port and a database, and so be shown.
        if dbname.contains('@') || query.clone().any(|(name, _)| name.contains('@')) {
            return Err(ConninfoError::StrayAt);
        }
        let (hosts, ports): (Vec<_>, Vec<_>) =
            servers.split(',').map(split_port).collect::<Result<_, _>>()?;
        let (host, port) = (&*hosts.join(","), &*ports.join(","));
        let parts =
            [("user", user), ("password", password), ("host", host), ("port", port), ("dbname", dbname)];
        for (keyword, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
            self.values.insert(keyword, decode(value)?);
        }
        for (name, value) in query {
            self.read_parameter(decode(name)?, value)?;
        }
        Ok(())
    }

    /// Also takes the spellings of JDBC and sqlx, and the `+` that URL libraries write between options.
    fn read_parameter(&mut self, name: String, encoded: &str) -> Result<(), ConninfoError> {
        let value = decode(encoded)?;
        if let Some(setting) = name.strip_prefix("options[").and_then(|rest| rest.strip_suffix(']')) {
            self.add_options(&format!("-c {setting}={}", value.replace('\\', r"\\").replace(' ', r"\ ")));
            return Ok(());
        }
        match name.as_str() {
            "options" => self.add_options(&decode(&encoded.replace("-c+", "-c ").replace("+-", " -"))?),
            "ssl" if value == "true" => self.set("sslmode", "require".into()),
            "ssl-mode" => self.set("sslmode", value),
            "ssl-root-cert" | "ssl-ca" => self.set("sslrootcert", value),
            "ssl-cert" => self.set("sslcert", value),
            "ssl-key" => self.set("sslkey", value),
            other => match Self::keyword(other) {
                Some(keyword) => self.set(keyword, value),
                None => self.unknown.push((name, value)),
            },
        }
        Ok(())
    }

    fn add_options(&mut self, more: &str) {
        let options = self.values.entry("options").or_default();
        *options = format!("{options} {more}").trim_start().into();
    }

    fn set(&mut self, keyword: &'static str, value: String) {
        match keyword {
            "requiressl" => {
                self.set("sslmode", if value.starts_with('1') { "require" } else { "prefer" }.into())
            }
            _ => drop(self.values.insert(keyword, value)),
        }
    }

    fn read_pairs(&mut self, mut text: &str) -> Result<(), ConninfoError> {
        let mut number = 0;
        while !text.is_empty() {
            number += 1;
            let (name, rest) = text.split_once('=').ok_or(ConninfoError::Pair(number))?;
            let keyword = Self::keyword(name.trim()).ok_or(ConninfoError::Pair(number))?;
            let (value, rest) = split_value(rest.trim_ascii_start()).ok_or(ConninfoError::Quote(number))?;
            self.set(keyword, value);
            text = rest.trim_ascii_start();
        }
        Ok(())
    }
}

/// Splits `user:password@` off. A password may hold `?` and `@`, and so may a query that follows no path.
fn split_login(text: &str) -> (&str, &str) {
    let head = text.split('/').next().unwrap_or_default();
    let Some(first) = head.find('@') else { return ("", text) };
    let mut names = head[..first].split(['?', '&']).skip(1).filter_map(|pair| pair.split_once('='));
    if head[..first].contains('?') && names.any(|(name, _)| Conninfo::keyword(name).is_some()) {
        return ("", text);
    }
    let end = head[first..].find('?').map_or(head.len(), |query| first + query);
    let last = head[..end].rfind('@').unwrap_or(first);
    (&text[..last], &text[last + 1..])
}

fn split_port(server: &str) -> Result<(&str, &str), ConninfoError> {
    let Some(bracketed) = server.strip_prefix('[') else {
        return Ok(server.split_once(':').unwrap_or((server, "")));
    };
    match bracketed.split_once(']').filter(|(address, _)| !address.is_empty()) {
        Some((address, "")) => Ok((address, "")),
        Some((address, port)) => Ok((address, port.strip_prefix(':').ok_or(ConninfoError::Brackets)?)),
        None => Err(ConninfoError::Brackets),
    }
}

/// A value ends at a space, or at its closing quote. `None` if that is missing.
fn split_value(text: &str) -> Option<(String, &str)> {
    let quoted = text.strip_prefix('\'');
    let (mut value, mut rest) = (String::new(), quoted.unwrap_or(text).chars());
    loop {
        match rest.next() {
            Some('\\') => value.extend(rest.next()),
            Some('\'') if quoted.is_some() => break,
            Some(space) if quoted.is_none() && space.is_ascii_whitespace() => break,
            Some(other) => value.push(other),
            None if quoted.is_some() => return None,
            None => break,
        }
    }
    Some((value, rest.as_str()))
}

fn decode(text: &str) -> Result<String, ConninfoError> {
    percent_decode_str(text).decode_utf8().map(Into::into).map_err(|_| ConninfoError::Encoding)
}

impl fmt::Display for Conninfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let get = |keyword: &str| self.values.get(keyword).map_or("", String::as_str);
        let Some(scheme) = self.scheme else {
            let shown = ["service", "host", "hostaddr", "port", "dbname", "user"];
            let shown = shown.into_iter().filter(|keyword| !get(keyword).is_empty());
            let pairs: Vec<_> = shown.map(|keyword| format!("{keyword}={}", get(keyword))).collect();
            return f.write_str(&if pairs.is_empty() { "***".into() } else { pairs.join(" ") });
        };
        let password = if get("password").is_empty() { "" } else { ":***" };
        let at = if get("user").is_empty() && password.is_empty() { "" } else { "@" };
        let server = |(host, port): (&str, &str)| {
            let host = if host.contains(':') && !host.starts_with('/') {
                format!("[{host}]")
            } else {
                host.replace('/', "%2F")
            };
            if port.is_empty() { host } else { format!("{host}:{port}") }
        };
        let servers: Vec<_> =
            get("host").split(',').zip(get("port").split(',').cycle()).map(server).collect();
        let slash = if get("dbname").is_empty() { "" } else { "/" };
        write!(f, "{scheme}://{}{password}{at}{}{slash}{}", get("user"), servers.join(","), get("dbname"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_string_prints_where_it_leads_and_no_secret() {
        for (text, shown) in [
            ("postgres://app:hunter2@db/shop?sslpassword=hunter2", "postgres://app:***@db/shop"),
            ("postgres://app:hun@ter?2@db", "***"),
            ("postgres://app:hun?ter#2@a:1,[::1]:2", "postgres://app:***@a:1,[::1]:2"),
            ("postgres://db?password=hunter@2&user=a@b", "postgres://a@b:***@db"),
            ("postgresql:///shop?host=/run/postgresql", "postgresql://%2Frun%2Fpostgresql/shop"),
            (r"password = 'hunter\' 2' host=db user=app", "host=db user=app"),
            ("host=db password=hunter 2", "***"),
            ("postgres://app:12/hunter2@db", "***"),
            ("postgres://app:hunter2", "***"),
        ] {
            assert_eq!(crate::config::Secret::new(text).to_string(), shown);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, error) in [
            ("shop", ConninfoError::NeitherForm),
            ("mysql://db/shop?a=b", ConninfoError::NeitherForm),
            ("postgres://[::1/shop", ConninfoError::Brackets),
            ("postgres://[::1]5432/shop", ConninfoError::Brackets),
            ("postgres://db:65536", ConninfoError::Port),
            ("postgres://app%00@db", ConninfoError::Encoding),
            ("host=db prot=1", ConninfoError::Pair(2)),
            ("host='db", ConninfoError::Quote(1)),
        ] {
            assert_eq!(Conninfo::parse(text).err(), Some(error), "{text}");
        }
    }
}
