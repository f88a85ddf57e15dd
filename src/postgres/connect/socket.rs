//! The hosts that a connection string names, and opening a socket to one.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, io};

use nix::unistd::{Uid, User};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};

use super::parameters::Parameters;
use super::wire::Socket;
use crate::postgres::Problem;

/// Where the usual builds of Postgres put their socket.
const SOCKET_FOLDERS: [&str; 3] = ["/var/run/postgresql", "/run/postgresql", "/tmp"];

#[derive(Clone, Debug, serde::Serialize)]
pub struct Host {
    /// A host's name or address, a socket's folder, or `@` and an abstract socket's name. It is empty for the default,
    /// and where only `hostaddr` is given.
    pub name: String,
    pub hostaddr: Option<IpAddr>,
    pub port: u16,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Host {
    pub(super) fn list(parameters: &Parameters) -> Result<Vec<Self>, Problem> {
        let (names, addresses, ports) =
            (parameters.list("host"), parameters.list("hostaddr"), parameters.ports()?);
        let count = names.len().max(addresses.len()).max(1);
        if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
            return Err(parameters.mistake("hostaddr", "must have one address for each host"));
        }
        if ports.len() != 1 && ports.len() != count {
            return Err(parameters.mistake("port", "must have one number, or one for each host"));
        }
        let host = |(index, port): (usize, &u16)| {
            let hostaddr = addresses.get(index).filter(|text| !text.is_empty()).map(|text| text.parse());
            Ok(Self {
                name: names.get(index).map_or("", |name| name.trim_matches(['[', ']'])).into(),
                hostaddr: hostaddr
                    .transpose()
                    .map_err(|_| parameters.mistake("hostaddr", "must be an IP address"))?,
                port: *port,
            })
        };
        ports.iter().cycle().take(count).enumerate().map(host).collect()
    }

    /// Where it leads now. The default is a socket in one of the usual folders, or else `localhost`.
    pub async fn addresses(&self) -> io::Result<Vec<Address>> {
        let socket = |folder: &str| Path::new(folder).join(format!(".s.PGSQL.{}", self.port));
        if let Some(address) = self.hostaddr {
            return Ok(vec![Address::Tcp((address, self.port).into())]);
        }
        let name = match self.name.as_str() {
            folder if self.is_socket() => return Ok(vec![Address::Unix(socket(folder))]),
            "" => match SOCKET_FOLDERS.into_iter().map(socket).find(|socket| socket.exists()) {
                Some(socket) => return Ok(vec![Address::Unix(socket)]),
                None => "localhost",
            },
            name => name,
        };
        Ok(tokio::net::lookup_host((name, self.port)).await?.map(Address::Tcp).collect())
    }

    fn is_socket(&self) -> bool {
        self.name.starts_with(['/', '@'])
    }

    /// What the password file may call it, best first.
    pub(super) fn aliases(&self) -> Vec<String> {
        match self.hostaddr {
            Some(address) if self.name.is_empty() => vec![address.to_string()],
            None if self.name.is_empty() => ["localhost", SOCKET_FOLDERS[0]].map(String::from).into(),
            _ if self.is_socket() => vec![self.name.clone(), "localhost".into()],
            _ => vec![self.name.clone()],
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

pub struct SocketOptions {
    keepalive: Option<TcpKeepalive>,
    user_timeout: Option<Duration>,
    required_peer: Option<String>,
}

impl SocketOptions {
    pub fn new(parameters: &Parameters) -> Self {
        let positive = |keyword| parameters.number(keyword).filter(|number| *number > 0);
        let seconds = |keyword, default| Duration::from_secs(positive(keyword).unwrap_or(default).into());
        let keepalive = TcpKeepalive::new()
            .with_time(seconds("keepalives_idle", 30))
            .with_interval(seconds("keepalives_interval", 10))
            .with_retries(positive("keepalives_count").unwrap_or(3));
        Self {
            keepalive: (parameters.number("keepalives") != Some(0)).then_some(keepalive),
            user_timeout: positive("tcp_user_timeout").map(|millis| Duration::from_millis(millis.into())),
            required_peer: parameters.text("requirepeer").map(Into::into),
        }
    }

    pub async fn open(&self, address: &Address) -> io::Result<Box<dyn Socket>> {
        Ok(match address {
            Address::Tcp(address) => Box::new(self.open_tcp(*address).await?),
            Address::Unix(path) => Box::new(self.open_unix(path).await?),
        })
    }

    async fn open_tcp(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        if let Some(keepalive) = &self.keepalive {
            SockRef::from(&stream).set_tcp_keepalive(keepalive)?;
        }
        if self.user_timeout.is_some() {
            #[cfg(target_os = "linux")]
            SockRef::from(&stream).set_tcp_user_timeout(self.user_timeout)?;
        }
        Ok(stream)
    }

    async fn open_unix(&self, path: &Path) -> io::Result<UnixStream> {
        let stream = match path.to_str().and_then(|path| path.strip_prefix('@')) {
            Some(name) => UnixStream::connect(format!("\0{name}")).await?,
            None => UnixStream::connect(path).await?,
        };
        if let Some(required) = &self.required_peer {
            let uid = stream.peer_cred()?.uid();
            let peer = User::from_uid(Uid::from_raw(uid))?.map_or(uid.to_string(), |user| user.name);
            if peer != *required {
                return Err(io::Error::other(format!(
                    "requirepeer is {required}, but the server runs as {peer}"
                )));
            }
        }
        Ok(stream)
    }
}
