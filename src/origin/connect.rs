//! Opening connections to the origin.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http::uri::{Authority, Scheme};
use http::{HeaderValue, Uri};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use socket2::SockRef;
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::{Error, Options, SetupError};
use crate::net::{KEEPALIVE, Stream};

pub struct Connector {
    address: Address,
    authority: Authority,
    timeout: Duration,
}

enum Address {
    Unix(PathBuf),
    Tcp { host: String, port: u16, tls: Option<(TlsConnector, ServerName<'static>)> },
}

impl Connector {
    pub fn new(options: &Options) -> Result<Self, SetupError> {
        let timeout = options.connect_timeout;
        if let Some(path) = options.url.strip_prefix("unix:") {
            let authority = Authority::from_static("localhost");
            return Ok(Self { address: Address::Unix(path.into()), authority, timeout });
        }
        let url: Uri = options.url.parse().map_err(|_| SetupError::Url)?;
        let authority = url.authority().ok_or(SetupError::Url)?.clone();
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let (port, tls) = match url.scheme_str() {
            Some("http") => (80, None),
            Some("https") => {
                let name = ServerName::try_from(host.clone()).map_err(|_| SetupError::Url)?;
                (443, Some((tls_connector(options.ca_file.as_deref())?, name)))
            }
            _ => return Err(SetupError::Url),
        };
        let address = Address::Tcp { host, port: authority.port_u16().unwrap_or(port), tls };
        Ok(Self { address, authority, timeout })
    }

    pub fn host(&self) -> HeaderValue {
        HeaderValue::from_str(self.authority.as_str()).expect("an authority is a valid header value")
    }

    pub fn scheme(&self) -> Scheme {
        if matches!(self.address, Address::Tcp { tls: Some(_), .. }) { Scheme::HTTPS } else { Scheme::HTTP }
    }

    /// Looks the host up anew each time. `protocol` is the name offered by ALPN.
    pub async fn connect(&self, protocol: &[u8]) -> Result<Box<dyn Stream>, Error> {
        let attempt = tokio::time::timeout(self.timeout, self.open(protocol)).await;
        attempt.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(Error::Connect)
    }

    async fn open(&self, protocol: &[u8]) -> io::Result<Box<dyn Stream>> {
        let (host, port, tls) = match &self.address {
            Address::Unix(path) => return Ok(Box::new(UnixStream::connect(path).await?)),
            Address::Tcp { host, port, tls } => (host.as_str(), *port, tls),
        };
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        Ok(match tls {
            Some((tls, name)) => {
                Box::new(tls.with_alpn(vec![protocol.into()]).connect(name.clone(), stream).await?)
            }
            None => Box::new(stream),
        })
    }
}

/// Trusts the certificates in `ca_file`, or else the system's.
pub fn tls_connector(ca_file: Option<&Path>) -> Result<TlsConnector, SetupError> {
    let certificates = match ca_file {
        Some(path) => CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|cause| SetupError::CaFile(path.into(), cause.into()))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    if roots.is_empty() {
        return Err(ca_file
            .map_or(SetupError::NoRoots, |path| SetupError::CaFile(path.into(), "it holds none".into())));
    }
    let config = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}
