//! Trying a connection string's hosts in turn, until one gives the session that it asks for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use postgres_protocol::message::frontend;
use tokio::time::timeout;

use super::PATIENCE;
use super::login::{Failure, Login};
use super::parameters::{Parameters, Wish};
use super::socket::{Address, Host, SocketOptions};
use super::tls::{Channel, Tls};
use super::wire::{Frame, Wire};
use crate::postgres::Problem;

/// The longest message that is taken from a server that has not yet accepted the login.
const LOGIN_LIMIT: usize = 64 * 1024;

/// Addresses that did not answer in time, and when each was last tried. They go last, or each new connection would wait
/// for a dead host for longer than a request can. All of a process's connections share the list, so that they agree.
static SILENT: Mutex<BTreeMap<Address, Instant>> = Mutex::new(BTreeMap::new());

/// `target_session_attrs`
#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
enum Wanted {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

#[derive(PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
enum Balance {
    Disable,
    Random,
}

/// What a session begins with, besides what the connection string gives.
#[derive(Clone, Default)]
pub struct Startup {
    /// Parameters of the startup message, which win over `PGTZ`.
    pub parameters: Vec<(&'static str, &'static str)>,
    /// Settings that are sent after the connection string's `options`, and so win over them.
    pub settings: &'static [(&'static str, &'static str)],
}

/// A connection that has logged in and is ready for a query.
pub struct Session {
    pub wire: Wire,
    /// All that the server sent after it accepted the login, up to its `ReadyForQuery`.
    pub greeting: Vec<Frame>,
}

impl Session {
    fn is_on(&self, setting: &str) -> bool {
        let mut reports = self.greeting.iter().filter(|frame| frame.tag() == b'S');
        reports.any(|frame| frame.texts().take(2).eq([setting.as_bytes(), b"on"]))
    }

    fn is(&self, wanted: Wanted) -> bool {
        let is_standby = self.is_on("in_hot_standby");
        let is_read_only = is_standby || self.is_on("default_transaction_read_only");
        match wanted {
            Wanted::Any => true,
            Wanted::ReadWrite => !is_read_only,
            Wanted::ReadOnly => is_read_only,
            Wanted::Primary => !is_standby,
            Wanted::Standby | Wanted::PreferStandby => is_standby,
        }
    }
}

#[derive(Default)]
struct Search {
    /// What went wrong, and where.
    failures: Vec<(String, Problem)>,
    /// A primary, which `prefer-standby` takes if it finds no standby.
    second_best: Option<Session>,
}

pub struct Target {
    pub hosts: Vec<Host>,
    pub login: Login,
    socket: SocketOptions,
    tls: Tls,
    options: String,
    time_zone: String,
    wanted: Wanted,
    shuffles: bool,
    /// For each address.
    patience: Duration,
}

impl Target {
    pub fn new(parameters: &Parameters) -> Result<Self, Problem> {
        if parameters.choice("gssencmode")? == Some(Wish::Require) {
            let what = "is require, but seawall does not support GSSAPI. Encrypt with sslmode instead";
            return Err(parameters.mistake("gssencmode", what));
        }
        let seconds = parameters.number("connect_timeout").filter(|seconds| *seconds > 0);
        Ok(Self {
            hosts: Host::list(parameters)?,
            login: Login::new(parameters)?,
            socket: SocketOptions::new(parameters),
            tls: Tls::new(parameters)?,
            options: parameters.text("options").unwrap_or_default().into(),
            time_zone: parameters.text("timezone").unwrap_or_default().into(),
            wanted: parameters.choice("target_session_attrs")?.unwrap_or(Wanted::Any),
            shuffles: parameters.choice("load_balance_hosts")? == Some(Balance::Random),
            patience: seconds.map_or(PATIENCE, |seconds| Duration::from_secs(seconds.into())),
        })
    }

    pub async fn open(self: &Arc<Self>, startup: &Startup) -> Result<Session, Problem> {
        let (mut search, mut put_off) = (Search::default(), Vec::new());
        for host in self.in_order(self.hosts.iter().collect()) {
            for address in self.resolve(host, &mut search).await {
                if SILENT.lock().contains_key(&address) {
                    put_off.push((host, address));
                } else if let Some(session) = self.consider(host, &address, startup, &mut search).await? {
                    self.look_again(put_off);
                    return Ok(session);
                }
            }
        }
        if let Some(session) = search.second_best.take() {
            self.look_again(put_off);
            return Ok(session);
        }
        for (host, address) in put_off {
            if let Some(session) = self.consider(host, &address, startup, &mut search).await? {
                return Ok(session);
            }
        }
        search.second_best.ok_or_else(|| summarize(search.failures))
    }

    async fn resolve(&self, host: &Host, search: &mut Search) -> Vec<Address> {
        let found = timeout(self.patience, host.addresses()).await.map_err(|_| Problem::Timeout);
        self.in_order(found.and_then(|found| Ok(found?)).unwrap_or_else(|problem| {
            search.failures.push((host.name.clone(), problem));
            Vec::new()
        }))
    }

    /// `None` if the search goes on.
    async fn consider(
        &self,
        host: &Host,
        address: &Address,
        startup: &Startup,
        search: &mut Search,
    ) -> Result<Option<Session>, Problem> {
        let problem = match self.attempt(host, address, startup).await {
            Ok(session) if session.is(self.wanted) => return Ok(Some(session)),
            Ok(session) if self.wanted == Wanted::PreferStandby && search.second_best.is_none() => {
                search.second_best = Some(session);
                return Ok(None);
            }
            Ok(session) => {
                session.wire.close().await;
                Problem::Unreachable(format!("it is not {}, as target_session_attrs asks", self.wanted))
            }
            Err(problem) if leaves_other_hosts(&problem) => problem,
            Err(problem) => return Err(problem),
        };
        search.failures.push((address.to_string(), problem));
        Ok(None)
    }

    /// Tries silent addresses in the background, so that one which is back regains its place.
    fn look_again(self: &Arc<Self>, put_off: Vec<(&Host, Address)>) {
        for (host, address) in put_off {
            match SILENT.lock().get_mut(&address) {
                Some(tried) if tried.elapsed() > self.patience => *tried = Instant::now(),
                _ => continue,
            }
            let (target, host) = (self.clone(), host.clone());
            tokio::spawn(async move {
                if let Ok(session) = target.attempt(&host, &address, &Startup::default()).await {
                    session.wire.close().await;
                }
            });
        }
    }

    fn in_order<T>(&self, mut list: Vec<T>) -> Vec<T> {
        if self.shuffles {
            fastrand::shuffle(&mut list);
        }
        list
    }

    async fn attempt(&self, host: &Host, address: &Address, startup: &Startup) -> Result<Session, Problem> {
        let outcome = timeout(self.patience, self.negotiate(host, address, startup)).await;
        let silent = &mut *SILENT.lock();
        silent.remove(address);
        outcome.unwrap_or_else(|_| {
            silent.insert(address.clone(), Instant::now());
            Err(Problem::Timeout)
        })
    }

    /// Logs in with TLS or without, and then the other way if `sslmode` leaves the choice.
    async fn negotiate(&self, host: &Host, address: &Address, startup: &Startup) -> Result<Session, Problem> {
        let (tls_first, has_choice) =
            if matches!(address, Address::Tcp(_)) { self.tls.plan() } else { (false, false) };
        let first = match self.log_in(host, address, startup, tls_first).await {
            Err(Failure::Rejected(problem)) if has_choice && problem.code() != Some(Problem::NOT_NOW) => {
                problem
            }
            Err(Failure::Rejected(problem) | Failure::Final(problem)) => return Err(problem),
            Ok(session) => return Ok(session),
        };
        self.log_in(host, address, startup, !tls_first).await.map_err(|failure| {
            let (Failure::Rejected(second) | Failure::Final(second)) = failure;
            more_telling(first, second)
        })
    }

    async fn log_in(
        &self,
        host: &Host,
        address: &Address,
        startup: &Startup,
        tls: bool,
    ) -> Result<Session, Failure> {
        let socket = self.socket.open(address).await.map_err(|error| Failure::Final(error.into()))?;
        let (socket, channel) =
            if tls { self.tls.start(socket, host).await? } else { (socket, Channel::Plain) };
        let mut wire = Wire::new(socket, LOGIN_LIMIT);
        let settings =
            startup.settings.iter().map(|(name, value)| format!(" -c {name}={}", value.replace(' ', r"\ ")));
        let options = self.options.clone() + &settings.collect::<String>();
        let own = [
            ("user", &*self.login.user),
            ("database", &self.login.dbname),
            ("options", options.trim_start()),
            ("TimeZone", &self.time_zone),
        ];
        let parameters =
            own.into_iter().chain(startup.parameters.iter().copied()).filter(|it| !it.1.is_empty());
        let parameters: Vec<_> = parameters.collect();
        wire.send(|out| frontend::startup_message(parameters, out)).await?;
        match self.login.authenticate(&mut wire, host, &channel).await {
            // The server has no TLS, so the other way would be this one again.
            Err(Failure::Rejected(problem)) if tls && matches!(channel, Channel::Plain) => {
                Err(Failure::Final(problem))
            }
            Err(failure) => Err(failure),
            Ok(()) => greet(wire).await.map_err(Failure::Final),
        }
    }
}

async fn greet(mut wire: Wire) -> Result<Session, Problem> {
    wire.limit = usize::MAX;
    let mut greeting = Vec::<Frame>::new();
    while greeting.last().is_none_or(|frame| frame.tag() != b'Z') {
        match wire.receive().await? {
            error if error.tag() == b'E' => return Err(error.problem()),
            frame => greeting.push(frame),
        }
    }
    Ok(Session { wire, greeting })
}

/// Of the failures with TLS and without. That `pg_hba.conf` has no line for one says less than what the other met.
fn more_telling(first: Problem, second: Problem) -> Problem {
    let is_vague = |problem: &Problem| problem.code() == Some(Problem::NOT_ALLOWED);
    match (&first, &second) {
        (Problem::Unreachable(why), Problem::Refused { code, message }) if is_vague(&second) => {
            Problem::refused(code, &format!("{message}. Before that, {why}"))
        }
        (Problem::Refused { message: why, .. }, Problem::Refused { code, message })
            if is_vague(&first) && is_vague(&second) && why != message =>
        {
            Problem::refused(code, &format!("{message}. Before that, {why}"))
        }
        (Problem::Unreachable(_), _) => second,
        _ if is_vague(&first) && !matches!(second, Problem::Unreachable(_)) => second,
        _ => first,
    }
}

/// As in libpq, a server that refuses the login ends the search.
fn leaves_other_hosts(problem: &Problem) -> bool {
    matches!(problem, Problem::Unreachable(_) | Problem::Timeout) || problem.code() == Some(Problem::NOT_NOW)
}

fn summarize(failures: Vec<(String, Problem)>) -> Problem {
    match &failures[..] {
        [(_, only)] if !matches!(only, Problem::Unreachable(_)) => only.clone(),
        _ => {
            let describe = |(place, problem): (String, Problem)| match problem {
                Problem::Unreachable(why) => format!("{place}: {why}"),
                other => format!("{place}: {other}"),
            };
            Problem::Unreachable(failures.into_iter().map(describe).collect::<Vec<_>>().join("; "))
        }
    }
}
