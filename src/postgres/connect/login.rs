//! Answering the server's request for a password.

use std::io;
use std::path::PathBuf;

use bytes::{Buf, Bytes};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use postgres_protocol::message::frontend;
use strum::{VariantArray, VariantNames};

use super::files;
use super::parameters::{Parameters, Wish};
use super::scram::{Binding, Scram};
use super::socket::Host;
use super::tls::Channel;
use super::wire::{Wire, unexpected};
use crate::postgres::Problem;

// The kinds of `Authentication` message.
const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const GSS: u32 = 7;
const SSPI: u32 = 9;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

/// As `require_auth` names them.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, VariantArray, VariantNames)]
#[strum(serialize_all = "lowercase")]
enum Method {
    None,
    Password,
    Md5,
    Gss,
    Sspi,
    #[strum(serialize = "scram-sha-256")]
    Scram,
    Oauth,
}

pub struct Login {
    pub user: String,
    pub dbname: String,
    password: Option<String>,
    passfile: Option<PathBuf>,
    channel_binding: Wish,
    allowed: Vec<Method>,
}

/// Why a login failed.
pub enum Failure {
    /// The server said no, or hung up. It may say yes with TLS, or without.
    Rejected(Problem),
    /// No other way of connecting to this server is to be tried.
    Final(Problem),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Rejected(error.into())
    }
}

fn give_up(why: impl Into<String>) -> Failure {
    Failure::Final(Problem::Login(why.into()))
}

impl Login {
    pub fn new(parameters: &Parameters) -> Result<Self, Problem> {
        let own = || nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.name);
        let user = parameters.text("user").map(String::from).or_else(own);
        let user =
            user.ok_or_else(|| parameters.mistake("user", "is missing, and this process's has no name"))?;
        Ok(Self {
            dbname: parameters.text("dbname").unwrap_or(&user).into(),
            password: parameters.text("password").map(Into::into),
            passfile: parameters.file("passfile", ".pgpass"),
            channel_binding: parameters.choice("channel_binding")?.unwrap_or(Wish::Prefer),
            allowed: allowed_methods(&parameters.list("require_auth")).ok_or_else(|| {
                let methods = <Method as VariantNames>::VARIANTS.join(", ");
                parameters
                    .mistake("require_auth", &format!("must list some of {methods}, all or none after a !"))
            })?,
            user,
        })
    }

    /// Follows the startup message, and returns once the server has accepted the login.
    pub async fn authenticate(&self, wire: &mut Wire, host: &Host, channel: &Channel) -> Result<(), Failure> {
        let (kind, data) = request(wire).await?;
        let offers = |mechanism: &str| data.split(|byte| *byte == 0).any(|it| it == mechanism.as_bytes());
        let method = match kind {
            OK => Method::None,
            CLEARTEXT => Method::Password,
            MD5 => Method::Md5,
            GSS => Method::Gss,
            SSPI => Method::Sspi,
            SASL if offers(SCRAM_SHA_256) || offers(SCRAM_SHA_256_PLUS) => Method::Scram,
            SASL if offers("OAUTHBEARER") => Method::Oauth,
            _ => {
                return Err(give_up(
                    "the server asks for a kind of authentication that seawall does not know",
                ));
            }
        };
        if !self.allowed.contains(&method) {
            return Err(give_up(format!(
                "the server's authentication is {method}, which require_auth rules out"
            )));
        }
        let binding = self.binding(channel, method == Method::Scram && offers(SCRAM_SHA_256_PLUS))?;
        match method {
            Method::None => return Ok(()),
            Method::Password => {
                let password = self.password(host)?;
                wire.send(|out| frontend::password_message(&password, out)).await?;
            }
            Method::Md5 => {
                let salt = data[..].try_into().map_err(|_| unexpected())?;
                let hash = md5_hash(self.user.as_bytes(), &self.password(host)?, salt);
                wire.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            Method::Scram => scram(wire, self.password(host)?, binding).await?,
            Method::Gss | Method::Sspi | Method::Oauth => {
                let name = if method == Method::Oauth { "OAuth" } else { "GSSAPI or SSPI" };
                return Err(give_up(format!(
                    "the server asks for {name}, which seawall does not support. In pg_hba.conf, let role {} in by \
                     scram-sha-256 or cert",
                    self.user
                )));
            }
        }
        expect(wire, OK).await.map(drop)
    }

    fn binding(&self, channel: &Channel, is_offered: bool) -> Result<Binding, Failure> {
        match (self.channel_binding, channel) {
            (Wish::Disable, _) => Ok(Binding::No),
            (_, Channel::Tls { end_point: Some(hash) }) if is_offered => Ok(Binding::To(hash.clone())),
            (Wish::Require, _) => Err(give_up(format!(
                "channel_binding is require, but {}",
                match channel {
                    Channel::Plain => "the connection has no TLS",
                    Channel::Tls { .. } if is_offered =>
                        "the signature of the server's certificate names no hash",
                    Channel::Tls { .. } => "the server does not offer SCRAM with channel binding",
                }
            ))),
            (_, Channel::Tls { .. }) if !is_offered => Ok(Binding::NotOffered),
            _ => Ok(Binding::No),
        }
    }

    /// The file is read for each connection, so that a password can be changed with no restart.
    fn password(&self, host: &Host) -> Result<Vec<u8>, Failure> {
        if let Some(password) = &self.password {
            return Ok(password.clone().into());
        }
        let missing = format!("the server asks for the password of role {}", self.user);
        for (file, name) in self.passfile.iter().cycle().zip(host.aliases()) {
            let found = files::password(file, [&name, &host.port.to_string(), &self.dbname, &self.user]);
            if let Some(password) = found.map_err(|why| give_up(format!("{missing}, and {why}")))? {
                return Ok(password);
            }
        }
        Err(give_up(format!("{missing}. Give it in the URL, in PGPASSWORD or in ~/.pgpass")))
    }
}

fn allowed_methods(list: &[&str]) -> Option<Vec<Method>> {
    let excludes = list.iter().all(|item| item.starts_with('!'));
    let named = list.iter().map(|item| item[usize::from(excludes)..].parse().ok());
    let named: Vec<Method> = named.collect::<Option<_>>()?;
    Some(
        <Method as VariantArray>::VARIANTS
            .iter()
            .copied()
            .filter(|it| named.contains(it) != excludes)
            .collect(),
    )
}

async fn scram(wire: &mut Wire, password: Vec<u8>, binding: Binding) -> Result<(), Failure> {
    let mechanism = if matches!(binding, Binding::To(_)) { SCRAM_SHA_256_PLUS } else { SCRAM_SHA_256 };
    let scram = Scram::new(binding)?;
    wire.send(|out| frontend::sasl_initial_response(mechanism, scram.first_message().as_bytes(), out))
        .await?;
    let challenge = expect(wire, SASL_CONTINUE).await?;
    let answer = tokio::task::spawn_blocking(move || scram.answer(&password, &challenge));
    let (answer, proof) = answer.await.map_err(io::Error::from)??;
    wire.send(|out| frontend::sasl_response(answer.as_bytes(), out)).await?;
    if !proof.is(&expect(wire, SASL_FINAL).await?) {
        return Err(give_up("the server could not prove that it knows the password"));
    }
    Ok(())
}

async fn expect(wire: &mut Wire, expected: u32) -> Result<Bytes, Failure> {
    match request(wire).await? {
        (kind, data) if kind == expected => Ok(data),
        _ => Err(give_up("the server did not keep to the steps of its authentication")),
    }
}

async fn request(wire: &mut Wire) -> Result<(u32, Bytes), Failure> {
    loop {
        let frame = wire.receive().await?;
        match frame.tag() {
            b'R' => {
                let mut body = frame.into_body();
                return Ok((body.try_get_u32().map_err(|_| unexpected())?, body));
            }
            b'E' => return Err(Failure::Rejected(frame.problem())),
            b'N' => {}
            _ => return Err(unexpected().into()),
        }
    }
}
