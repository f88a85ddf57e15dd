//! The one way to Postgres, which takes the connection strings, environment and files that libpq takes.
//!
//! `parameters` gathers the settings, and `target` tries the hosts with `socket`, `tls` and `login`. The result is a
//! `wire` of raw messages. `replication` streams on one, and `bridge` hands one to sqlx.

mod bridge;
mod certificate;
mod files;
mod login;
mod parameters;
mod replication;
mod scram;
mod socket;
mod target;
mod tls;
mod wire;

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use sqlx::postgres::PgPoolOptions;
use sqlx::{PgConnection, PgPool};
use tokio::runtime::{Builder, Runtime};

use self::parameters::Parameters;
pub use self::replication::{Event, Replication};
pub use self::socket::{Address, Host};
use self::target::{Session, Startup, Target};
use super::Problem;
use crate::config::Conninfo;

pub const APPLICATION_NAME: &str = "seawall";

/// How long Postgres may take over a login or one of seawall's own statements before it counts as gone.
const PATIENCE: Duration = Duration::from_secs(5);

/// Shows whether the settings that it is sent with have reached Postgres.
const MARK: (&str, &str) = ("seawall.session", "on");

/// The decoder of rows and the guard's scan read dates as text.
const ISO_DATES: (&str, &str) = ("DateStyle", "ISO, MDY");

/// Returns a row if the mark has arrived. The setting is made here and not at the login, where it would hide a
/// read-only server from `target_session_attrs`.
const CLAIM: &str = "select pg_catalog.set_config('default_transaction_read_only', 'off', false) \
                     where pg_catalog.current_setting('seawall.session', true) = 'on'";

/// Settings that a role's or database's defaults must not change for seawall's own statements.
const SESSION: &[(&str, &str)] = &[
    MARK,
    // Whoever waits for a lock makes the application queue behind it.
    ("lock_timeout", "100ms"),
    ("statement_timeout", "4s"),
    ("idle_session_timeout", "0"),
    // The sessions of an instance whose machine has vanished would otherwise stay for two hours.
    ("tcp_keepalives_idle", "30"),
    ("tcp_keepalives_interval", "10"),
    ("tcp_keepalives_count", "3"),
    // A barrier's message must be flushed at once, and must not wait for a standby.
    ("synchronous_commit", "local"),
    ("extra_float_digits", "2"),
    // A serializable scan leaves predicate locks behind, over which the application's transactions can fail.
    ("default_transaction_isolation", "read committed"),
    // Turns rows hidden from a guard's scan into an error.
    ("row_security", "off"),
    ("jit", "off"),
    ("max_parallel_workers_per_gather", "0"),
];

/// `lock_timeout` bounds how long slot creation waits for one open transaction, and `wal_sender_timeout` how
/// long a frozen process keeps the slot.
const STREAM_SESSION: &[(&str, &str)] = &[
    MARK,
    ("statement_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("lock_timeout", "60s"),
    ("wal_sender_timeout", "10s"),
];

/// Carries the connections that the feed shares with requests, so that traffic cannot delay the feed.
static SHARED: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).thread_name("postgres").enable_all().build()
});

/// Runs a step that talks to Postgres, giving up if the server or the network has frozen.
pub async fn bounded<T, E: Into<Problem>>(step: impl Future<Output = Result<T, E>>) -> Result<T, Problem> {
    tokio::time::timeout(PATIENCE, step).await.map_err(|_| Problem::Timeout)?.map_err(Into::into)
}

#[derive(Clone)]
pub struct Database {
    target: Arc<Target>,
    info: Arc<Conninfo>,
}

impl Database {
    /// Reads a URL or `keyword=value` pairs, with the service and the environment that complete them.
    pub fn new(url: &str) -> Result<Self, Problem> {
        let info = Conninfo::parse(url).map_err(|error| Problem::BadUrl(error.to_string()))?;
        for (name, value) in &info.unknown {
            // A name with no value may be the rest of a password that has an `&` in it.
            let name = if value.is_empty() { "with no value" } else { name };
            tracing::warn!("a Postgres URL has an unknown parameter, which is ignored: {name}");
        }
        Self::of(info)
    }

    fn of(info: Conninfo) -> Result<Self, Problem> {
        Ok(Self { target: Target::new(&Parameters::gather(info.values.clone())?)?.into(), info: info.into() })
    }

    /// Another database of the same server.
    pub fn beside(&self, name: &str) -> Result<Self, Problem> {
        let mut info = Conninfo::clone(&self.info);
        info.values.insert("dbname", name.into());
        Self::of(info)
    }

    pub fn name(&self) -> &str {
        &self.target.login.dbname
    }

    pub fn hosts(&self) -> &[Host] {
        &self.target.hosts
    }

    /// A connection for seawall's own statements. The present runtime carries it.
    pub async fn connect(&self) -> Result<PgConnection, Problem> {
        bounded(bridge::connection(self.open(&own_startup()).await?)).await
    }

    /// One such connection, opened when it is needed and again after it breaks or has had its `lifetime`.
    pub fn on_demand(&self, lifetime: Option<Duration>) -> Result<PgPool, Problem> {
        let _runtime = SHARED.as_ref().map_err(|error| Problem::Unreachable(error.to_string()))?.enter();
        let pool = PgPoolOptions::new().max_connections(1).test_before_acquire(false).max_lifetime(lifetime);
        bridge::pool(pool.acquire_timeout(Duration::from_secs(1)), self.clone(), own_startup())
    }

    /// A pool whose connections have the role's own settings, apart from `parameters` such as `application_name`. It
    /// opens none until it is used. The present runtime carries them.
    pub fn pool(
        &self,
        pool: PgPoolOptions,
        parameters: &[(&'static str, &'static str)],
    ) -> Result<PgPool, Problem> {
        bridge::pool(pool, self.clone(), startup(parameters, &[]))
    }

    /// Logs in for replication. The connection can run commands until it is told to stream `publication` from `slot`.
    pub async fn replicate(&self, slot: &str, publication: &str) -> Result<Replication, Problem> {
        let parameters = [("application_name", APPLICATION_NAME), ("replication", "database"), ISO_DATES];
        Ok(Replication::new(self.open(&startup(&parameters, STREAM_SESSION)).await?.wire, slot, publication))
    }

    async fn open(&self, startup: &Startup) -> Result<Session, Problem> {
        let mut session = self.target.open(startup).await?;
        // To make the settings now would leave them on a connection that the pooler gives to the application next.
        if startup.settings.contains(&MARK) && bounded(session.wire.query(CLAIM)).await? == 0 {
            return Err(Problem::Pooler("it drops the settings that seawall sends when it connects".into()));
        }
        Ok(session)
    }
}

/// sqlx and the decoder of rows count on this encoding.
fn startup(parameters: &[(&'static str, &'static str)], settings: &'static [(&str, &str)]) -> Startup {
    Startup { parameters: [&[("client_encoding", "UTF8")], parameters].concat(), settings }
}

fn own_startup() -> Startup {
    startup(&[("application_name", APPLICATION_NAME), ("TimeZone", "UTC"), ISO_DATES], SESSION)
}

/// 128 bits that nobody can guess.
fn random_text() -> io::Result<String> {
    let mut bytes = [0; 16];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| io::Error::other("the system gives no random numbers"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
