//! A URL to load: the server, and a path with a place for the key.

use std::fmt;
use std::fmt::NumBuffer;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use http::Uri;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

const KEY: &str = "{key}";
/// What people leave in a path, and a request line cannot hold.
const UNSENDABLE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub tls: bool,
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug)]
pub struct Template(String);

#[derive(Clone, Debug)]
pub struct Target {
    pub server: Server,
    pub path: Option<Template>,
}

impl Server {
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    }

    pub fn authority(&self) -> String {
        let host = if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() };
        if self.port == if self.tls { 443 } else { 80 } { host } else { format!("{host}:{}", self.port) }
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.authority())
    }
}

impl Template {
    pub fn new(path: &str) -> Result<Self> {
        let path = path.split('#').next().unwrap_or_default();
        let slash = if path.starts_with('/') { "" } else { "/" };
        let template = Self(format!("{slash}{}", utf8_percent_encode(path, UNSENDABLE)));
        template.path(u64::MAX).parse::<Uri>().context("the path cannot be sent")?;
        Ok(template)
    }

    pub fn has_key(&self) -> bool {
        self.0.contains(KEY)
    }

    pub fn path(&self, key: u64) -> String {
        fill(&self.0, key)
    }

    /// The key for which this template gives `path`.
    pub fn key_of(&self, path: &str) -> Option<u64> {
        let (before, after) = self.0.split_once(KEY)?;
        path.strip_prefix(before)?.strip_suffix(after)?.parse().ok()
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn fill(text: &str, key: u64) -> String {
    text.replace(KEY, key.format_into(&mut NumBuffer::new()))
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> Result<Self> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let tls = match &*scheme.to_ascii_lowercase() {
            "http" => false,
            "https" => true,
            _ => bail!("it must begin with http:// or https://"),
        };
        // Split here, since a URL parser would escape the braces of `{key}`.
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        ensure!(!authority.contains('@'), "send credentials with --header, not in the URL");
        let url = url::Url::parse(&format!("{scheme}://{authority}"))?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let server = Server { tls, host, port: url.port_or_known_default().unwrap_or_default() };
        Ok(Self { server, path: (!matches!(path, "" | "/")).then(|| Template::new(path)).transpose()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_as_people_type_them() {
        for (typed, server, path) in [
            ("localhost:8080/", "http://localhost:8080", None),
            (" HTTPS://Example.com:443/a b/{key}#top", "https://example.com", Some("/a%20b/7")),
            ("http://[::1]:81?id={key}", "http://[::1]:81", Some("/?id=7")),
        ] {
            let target: Target = typed.parse().unwrap();
            assert_eq!(target.server.to_string(), server);
            assert_eq!(target.path.map(|path| path.path(7)).as_deref(), path);
        }
        for wrong in ["ftp://host", "http://", "http://host:99999", "http://user:secret@host"] {
            assert!(wrong.parse::<Target>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn only_a_path_that_fits_has_a_key() {
        let template = Template::new("/products/{key}").unwrap();
        assert_eq!(template.key_of("/products/12"), Some(12));
        assert_eq!(template.key_of("/products/12/reviews"), None);
        assert_eq!(template.key_of("/orders/12"), None);
    }
}
