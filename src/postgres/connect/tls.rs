//! TLS as libpq's `ssl…` parameters ask for it. Files are read for each connection, so they can be replaced.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::{fs, io};

use bytes::BytesMut;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, SupportedProtocolVersion};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;

use super::certificate::{self, Trust, Verifier};
use super::parameters::Parameters;
use super::socket::Host;
use super::wire::{Socket, unexpected};
use crate::postgres::Problem;

static SYSTEM_ROOTS: LazyLock<Arc<[CertificateDer]>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs.into());

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
enum Negotiation {
    Postgres,
    Direct,
}

#[derive(PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
enum CertMode {
    Disable,
    Allow,
    Require,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, strum::EnumString, strum::VariantNames)]
enum Version {
    #[strum(serialize = "tlsv1")]
    V10,
    #[strum(serialize = "tlsv1.1")]
    V11,
    #[strum(serialize = "tlsv1.2")]
    V12,
    #[strum(serialize = "tlsv1.3")]
    V13,
}

/// What a login runs over.
pub enum Channel {
    Plain,
    Tls {
        /// See [`certificate::end_point`].
        end_point: Option<Vec<u8>>,
    },
}

pub struct Tls {
    mode: SslMode,
    is_direct: bool,
    sends_name: bool,
    versions: Vec<&'static SupportedProtocolVersion>,
    roots: Roots,
    crl: Option<PathBuf>,
    crl_folder: Option<PathBuf>,
    cert_mode: CertMode,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    key_password: Option<String>,
}

enum Roots {
    System,
    Named(PathBuf),
    /// `~/.postgresql/root.crt`, if there is a home.
    Default(Option<PathBuf>),
}

impl Tls {
    pub fn new(parameters: &Parameters) -> Result<Self, Problem> {
        let roots = match parameters.text("sslrootcert") {
            Some("system") => Roots::System,
            Some(file) => Roots::Named(file.into()),
            None => Roots::Default(parameters.file("sslrootcert", ".postgresql/root.crt")),
        };
        let is_required = parameters.text("requiressl").is_some_and(|value| value.starts_with('1'));
        let mode = match (parameters.choice("sslmode")?, &roots) {
            (None | Some(SslMode::VerifyFull), Roots::System) => SslMode::VerifyFull,
            // Anyone can get a certificate for some name from a public authority.
            (Some(_), Roots::System) => {
                return Err(parameters.mistake("sslmode", "must be verify-full with sslrootcert=system"));
            }
            (mode, _) => mode.unwrap_or(if is_required { SslMode::Require } else { SslMode::Prefer }),
        };
        let is_direct = parameters.choice("sslnegotiation")? == Some(Negotiation::Direct);
        if is_direct && mode < SslMode::Require {
            return Err(parameters.mistake("sslmode", "must be at least require with sslnegotiation=direct"));
        }
        if let (SslMode::Require, Roots::Named(file)) = (mode, &roots)
            && !exists(file)
        {
            tracing::warn!("sslrootcert {} does not exist, so Postgres is not verified", shown(file));
        }
        let oldest = parameters.choice("ssl_min_protocol_version")?.unwrap_or(Version::V12);
        let newest = parameters.choice("ssl_max_protocol_version")?.unwrap_or(Version::V13);
        let versions = [(Version::V13, &TLS13), (Version::V12, &TLS12)].into_iter();
        let versions: Vec<_> =
            versions.filter(|(it, _)| (oldest..=newest).contains(it)).map(|it| it.1).collect();
        if versions.is_empty() {
            let what = "must be at least TLSv1.2, and at least ssl_min_protocol_version";
            return Err(parameters.mistake("ssl_max_protocol_version", what));
        }
        let crl_folder = parameters.text("sslcrldir").map(PathBuf::from);
        let crl = parameters.file("sslcrl", ".postgresql/root.crl");
        Ok(Self {
            sends_name: parameters.text("sslsni").is_none_or(|value| value.starts_with('1')),
            crl: crl.filter(|_| crl_folder.is_none() || parameters.text("sslcrl").is_some()),
            cert_mode: parameters.choice("sslcertmode")?.unwrap_or(CertMode::Allow),
            cert: parameters.file("sslcert", ".postgresql/postgresql.crt"),
            key: parameters.file("sslkey", ".postgresql/postgresql.key"),
            key_password: parameters.text("sslpassword").map(Into::into),
            mode,
            is_direct,
            versions,
            roots,
            crl_folder,
        })
    }

    /// Whether to ask for TLS over TCP at first, and whether to try the other way if that fails.
    pub fn plan(&self) -> (bool, bool) {
        (self.mode >= SslMode::Prefer, matches!(self.mode, SslMode::Allow | SslMode::Prefer))
    }

    /// Asks the server for TLS, and leaves the socket plain if it has none and that will do.
    pub async fn start(
        &self,
        mut socket: Box<dyn Socket>,
        host: &Host,
    ) -> io::Result<(Box<dyn Socket>, Channel)> {
        if !self.is_direct {
            let mut request = BytesMut::new();
            postgres_protocol::message::frontend::ssl_request(&mut request);
            socket.write_all(&request).await?;
            // One byte only: whatever came with it was not encrypted, and must not be taken for part of the session.
            match socket.read_u8().await? {
                b'S' => {}
                b'N' if self.mode < SslMode::Require => return Ok((socket, Channel::Plain)),
                b'N' => return Err(io::Error::other("the server has no TLS, which sslmode requires")),
                b'E' => {
                    return Err(io::Error::other("the server answered the request for TLS with an error"));
                }
                _ => return Err(unexpected()),
            }
        }
        // The name is only for SNI, which leaves out addresses. The verifier has its own copy.
        let name = ServerName::try_from(host.name.clone()).unwrap_or(std::net::Ipv4Addr::UNSPECIFIED.into());
        let connector = TlsConnector::from(Arc::new(self.config(host).map_err(io::Error::other)?));
        let stream = connector.connect(name, socket).await.map_err(certificate::explain)?;
        let (_, session) = stream.get_ref();
        if self.is_direct && session.alpn_protocol().is_none() {
            return Err(io::Error::other("the server did not agree to Postgres's protocol in direct TLS"));
        }
        let end_point = session.peer_certificates().and_then(<[_]>::first).and_then(certificate::end_point);
        Ok((Box::new(stream), Channel::Tls { end_point }))
    }

    fn config(&self, host: &Host) -> Result<ClientConfig, String> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier =
            Verifier { trust: self.trust(host)?, algorithms: provider.signature_verification_algorithms };
        let builder =
            ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&self.versions);
        let builder = builder.map_err(|error| error.to_string())?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match self.identity()? {
            // `with_client_auth_cert` would refuse a version 1 certificate.
            Some((chain, key)) => {
                let key = provider.key_provider.load_private_key(key);
                let key = key.map_err(|error| format!("sslkey cannot be used: {error}"))?;
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(
                    chain, key,
                ))))
            }
            None => builder.with_no_client_auth(),
        };
        (config.enable_sni, config.alpn_protocols) = (self.sends_name, vec![b"postgresql".into()]);
        Ok(config)
    }

    /// `None` if any certificate will do.
    fn trust(&self, host: &Host) -> Result<Option<Trust>, String> {
        let verifies = self.mode >= SslMode::VerifyCa;
        let roots = match &self.roots {
            // To refuse a certificate would only lead to a connection with no TLS at all.
            _ if self.mode < SslMode::Require => return Ok(None),
            Roots::Named(file) if verifies => read_all("sslrootcert", file)?.into(),
            Roots::Named(file) | Roots::Default(Some(file)) if exists(file) => {
                read_all("sslrootcert", file)?.into()
            }
            _ if verifies => SYSTEM_ROOTS.clone(),
            _ => return Ok(None),
        };
        let name = (self.mode == SslMode::VerifyFull).then(|| host.name.clone());
        if name.as_deref() == Some("") {
            return Err("sslmode=verify-full needs a host, to compare with the server's certificate".into());
        }
        Ok(Some(Trust { roots, name, revocations: self.revocations()? }))
    }

    fn revocations(&self) -> Result<Vec<CertificateRevocationListDer<'static>>, String> {
        let mut files: Vec<_> = self.crl.iter().filter(|file| exists(file)).cloned().collect();
        if let Some(folder) = &self.crl_folder {
            let entries = fs::read_dir(folder).map_err(|error| unreadable("sslcrldir", folder, error))?;
            // As `openssl rehash` names them.
            let is_list = |file: &PathBuf| {
                file.extension().and_then(|it| it.to_str()?.strip_prefix('r')?.parse::<u32>().ok()).is_some()
            };
            files.extend(entries.flatten().map(|entry| entry.path()).filter(is_list));
            if files.is_empty() {
                return Err(unreadable("sslcrldir", folder, "it has no list. Run `openssl rehash` on it"));
            }
        }
        let lists: Result<Vec<_>, _> = files.iter().map(|file| read_all("sslcrl", file)).collect();
        Ok(lists?.concat())
    }

    fn identity(&self) -> Result<Option<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>, String> {
        let Some(cert) =
            self.cert.as_ref().filter(|file| self.cert_mode != CertMode::Disable && exists(file))
        else {
            return match self.cert_mode {
                CertMode::Require => Err("sslcertmode is require, but there is no sslcert".into()),
                _ => Ok(None),
            };
        };
        let file = self.key.as_ref().ok_or("there is an sslcert, but no sslkey")?;
        let key = read(file).map_err(|error| unreadable("sslkey", file, error))?;
        let key = self.decode_key(key).map_err(|why| unreadable("sslkey", file, why))?;
        Ok(Some((read_all("sslcert", cert)?, key)))
    }

    fn decode_key(&self, contents: Vec<u8>) -> Result<PrivateKeyDer<'static>, &'static str> {
        let text = String::from_utf8_lossy(&contents);
        if text.contains("Proc-Type: 4,ENCRYPTED") {
            return Err("it is encrypted in OpenSSL's old format. Convert it with `openssl pkcs8 -topk8`");
        }
        let Some(start) = text.find("-----BEGIN ENCRYPTED PRIVATE KEY") else {
            let key = PrivateKeyDer::from_pem_slice(&contents).or_else(|_| PrivateKeyDer::try_from(contents));
            return key.map_err(|_| "it holds no private key");
        };
        let password = self.key_password.as_ref().ok_or("it is encrypted, and there is no sslpassword")?;
        let block: String = text[start..].split_inclusive("END ENCRYPTED PRIVATE KEY-----").take(1).collect();
        let key = pkcs8::Document::from_pem(&block).ok().and_then(|(_, document)| {
            let key =
                document.decode_msg::<pkcs8::EncryptedPrivateKeyInfoRef>().ok()?.decrypt(password).ok()?;
            Some(PrivateKeyDer::Pkcs8(key.as_bytes().to_vec().into()))
        });
        key.ok_or("sslpassword does not decrypt it")
    }
}

/// A parameter may hold the PEM text itself in place of a path.
fn inline(file: &Path) -> Option<&str> {
    file.to_str().filter(|text| text.contains("-----BEGIN"))
}

fn exists(file: &Path) -> bool {
    // A file that may not be looked at must fail the connection, not switch its checks off.
    inline(file).is_some() || file.try_exists().unwrap_or_else(|_| !is_in_closed_home(file))
}

/// A service's user often inherits a `HOME` that it may not enter.
fn is_in_closed_home(file: &Path) -> bool {
    std::env::home_dir().is_some_and(|home| file.parent() == Some(&home.join(".postgresql")))
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    inline(file).map_or_else(|| fs::read(file), |text| Ok(text.into()))
}

fn read_all<T: PemObject>(keyword: &str, file: &Path) -> Result<Vec<T>, String> {
    let contents = read(file).map_err(|error| unreadable(keyword, file, error))?;
    let items = T::pem_slice_iter(&contents).collect::<Result<Vec<_>, _>>().ok();
    let items = items.filter(|items| !items.is_empty());
    items.ok_or_else(|| unreadable(keyword, file, "it does not hold what it should, in PEM"))
}

fn shown(file: &Path) -> String {
    if inline(file).is_some() { "(given as text)".into() } else { file.display().to_string() }
}

fn unreadable(keyword: &str, file: &Path, why: impl std::fmt::Display) -> String {
    format!("cannot read {keyword} {}: {why}", shown(file))
}
