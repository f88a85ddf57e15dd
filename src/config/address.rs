//! Addresses to listen on, to connect to and to trust.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use http::Uri;
use ipnet::IpNet;
use url::Url;

use super::kinds::Parsed;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listen {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OriginUrl {
    /// `http` or `https` and an authority, with no path.
    Network(Uri),
    Unix(PathBuf),
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl fmt::Display for OriginUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network(uri) => f.write_str(uri.to_string().trim_end_matches('/')),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl std::str::FromStr for OriginUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        ORIGIN_URL.1(text.trim())
    }
}

pub const SOCKET: Parsed<SocketAddr> = Parsed("an IP address and port", socket);

pub const LISTEN: Parsed<Listen> =
    Parsed("an IP address and port, or unix:/path", |text| match unix_path(text) {
        Some(path) => Ok(Listen::Unix(path)),
        None => socket(text).map(Listen::Tcp),
    });

pub const ORIGIN_URL: Parsed<OriginUrl> = Parsed("an http:// or https:// URL, or unix:/path", |text| {
    if let Some(path) = unix_path(text) {
        return Ok(OriginUrl::Unix(path));
    }
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("this is not a URL such as \"http://127.0.0.1:3000\"")?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("the origin's URL cannot hold a user or password: clients send their own".to_owned());
    }
    if !url.path().trim_matches('/').is_empty() || url.query().is_some() || url.fragment().is_some() {
        return Err(
            "the origin's URL must end after its port: requests keep the path they came with".to_owned()
        );
    }
    url.origin().ascii_serialization().parse().map(OriginUrl::Network).map_err(|cause| format!("{cause}"))
});

pub const NETWORK: Parsed<IpNet> = Parsed("an IP address or a CIDR range", |text| {
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    network.map_err(|_| format!("{text:?} is not an address or a range such as \"10.0.0.0/8\""))
});

fn unix_path(text: &str) -> Option<PathBuf> {
    let path = text.strip_prefix("unix:")?;
    Some(path.trim_prefix("//")).filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn socket(text: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = text.trim_start_matches(':').parse::<u16>() {
        return Err(format!(
            "the address is missing: write \"127.0.0.1:{port}\" for this machine alone, or \"0.0.0.0:{port}\" for all"
        ));
    }
    let address =
        text.trim_start_matches("http://").trim_end_matches('/').replace("localhost:", "127.0.0.1:");
    address
        .parse()
        .map_err(|_| "this is not an address such as \"127.0.0.1:8080\" or \"[::]:8080\"".to_owned())
}
