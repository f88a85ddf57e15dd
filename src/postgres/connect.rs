//! One URL, read once, for both SQL and replication connections.

use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use pgwire_replication::{ReplicationClient, ReplicationConfig, SslMode, TlsConfig};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgSslMode};
use sqlx::{ConnectOptions, PgConnection, PgPool};

use super::Problem;

pub const APPLICATION_NAME: &str = "seawall";

/// How long Postgres may take over one of seawall's own statements before it counts as gone.
const PATIENCE: Duration = Duration::from_secs(5);

/// Settings that a role's or database's defaults must not change for seawall's own statements.
const SESSION: [(&str, &str); 12] = [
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
    ("default_transaction_read_only", "off"),
    // A serializable scan leaves predicate locks behind, over which the application's transactions can fail.
    ("default_transaction_isolation", "read committed"),
    // Turns rows hidden from a guard's scan into an error.
    ("row_security", "off"),
    ("jit", "off"),
    ("max_parallel_workers_per_gather", "0"),
];

/// `lock_timeout` bounds how long slot creation waits for one open transaction, and `wal_sender_timeout` how
/// long a frozen process keeps the slot.
const STREAM_SESSION: &str = "-c DateStyle=ISO -c statement_timeout=0 -c idle_session_timeout=0 \
                              -c lock_timeout=60s -c wal_sender_timeout=10s";

/// What sqlx reads in a URL's query, apart from `options[NAME]`.
const PARAMETERS: &str = "sslmode ssl-mode sslrootcert ssl-root-cert ssl-ca sslcert ssl-cert sslkey ssl-key host hostaddr \
                          port dbname user password application_name options statement-cache-capacity";

/// Stands in for sqlx's own warning, which is silenced because it shows the value.
fn warn_of_unknown_parameters(url: &str) {
    let Ok(url) = url::Url::parse(url) else { return };
    let is_known =
        |name: &str| name.starts_with("options[") || PARAMETERS.split(' ').any(|known| known == name);
    for (name, value) in url.query_pairs().filter(|(name, _)| !is_known(name)) {
        // A name with no value may be the rest of a password that has an `&` in it.
        let name = if value.is_empty() { "with no value" } else { &name };
        tracing::warn!("a Postgres URL has an unknown parameter, which is ignored: {name}");
    }
}

/// Runs a step that talks to Postgres, giving up if the server or the network has frozen.
pub async fn bounded<T, E: Into<Problem>>(step: impl Future<Output = Result<T, E>>) -> Result<T, Problem> {
    tokio::time::timeout(PATIENCE, step).await.map_err(|_| Problem::Timeout)?.map_err(Into::into)
}

/// A replication connection, which is cut when dropped: a polite stop would wait for a server that may be frozen.
pub struct Replication(pub ReplicationClient);

impl Drop for Replication {
    fn drop(&mut self) {
        self.0.abort();
    }
}

#[derive(Clone)]
pub struct Database {
    options: PgConnectOptions,
}

impl Database {
    pub fn new(url: &str) -> Result<Self, Problem> {
        let options: PgConnectOptions = url.parse().map_err(|e| Problem::BadUrl(format!("{e}")))?;
        warn_of_unknown_parameters(url);
        let mut database =
            Self { options: options.application_name(APPLICATION_NAME).disable_statement_logging() };
        let mode = match database.options.get_ssl_mode() {
            // As in libpq, naming a root certificate makes `require` verify the chain.
            PgSslMode::Require if database.file("sslrootcert").is_some() => PgSslMode::VerifyCa,
            // sqlx would never try TLS, and so fail where libpq connects.
            PgSslMode::Allow => PgSslMode::Prefer,
            mode => mode,
        };
        database.options = database.options.ssl_mode(mode);
        Ok(database)
    }

    pub fn options(&self) -> &PgConnectOptions {
        &self.options
    }

    pub fn name(&self) -> &str {
        self.options.get_database().unwrap_or(self.options.get_username())
    }

    /// A connection for seawall's own statements.
    pub async fn connect(&self) -> Result<PgConnection, Problem> {
        bounded(self.options.clone().options(SESSION).connect()).await
    }

    /// One such connection, opened when it is needed and again after it breaks or has had its `lifetime`.
    pub fn on_demand(&self, lifetime: Option<Duration>) -> PgPool {
        let pool = PgPoolOptions::new().max_connections(1).test_before_acquire(false).max_lifetime(lifetime);
        pool.acquire_timeout(Duration::from_secs(1)).connect_lazy_with(self.options.clone().options(SESSION))
    }

    /// Logs in for replication. The client can run commands until it is told to stream `publication` from `slot`.
    pub async fn replicate(&self, slot: &str, publication: &str) -> Result<Replication, Problem> {
        let log_in = async |config| {
            let mut replication = Replication(ReplicationClient::connect_gated(config).await?);
            bounded(replication.0.identify_system()).await.map(|_| replication)
        };
        let mut config = self.replication(slot, publication);
        let attempt = log_in(config.clone()).await;
        // The library checks the host's name even under verify-ca, where any name will do. Its refusal lists those
        // on the certificate.
        if let (SslMode::VerifyCa, Err(Problem::Stream(refusal))) = (config.tls.mode, &attempt)
            && let Some((_, names)) = refusal.split_once("DnsName(\"")
        {
            config.tls.sni_hostname = names.split('"').next().map(|name| name.replace('*', "any"));
            return log_in(config).await;
        }
        attempt
    }

    fn replication(&self, slot: &str, publication: &str) -> ReplicationConfig {
        let options = &self.options;
        let socket = options.get_socket().map(|directory| directory.display().to_string());
        let host = socket.unwrap_or_else(|| options.get_host().into());
        let mode = match options.get_ssl_mode() {
            _ if host.starts_with('/') => SslMode::Disable,
            PgSslMode::Disable => SslMode::Disable,
            PgSslMode::Allow | PgSslMode::Prefer => SslMode::Prefer,
            PgSslMode::Require => SslMode::Require,
            PgSslMode::VerifyCa => SslMode::VerifyCa,
            PgSslMode::VerifyFull => SslMode::VerifyFull,
        };
        let tls = TlsConfig {
            mode,
            ca_pem_path: self.file("sslrootcert"),
            sni_hostname: Some(host.trim_matches(['[', ']']).into()),
            client_cert_pem_path: self.file("sslcert"),
            client_key_pem_path: self.file("sslkey"),
        };
        ReplicationConfig::new(host, options.get_username(), self.password(), self.name(), slot, publication)
            .with_port(options.get_port())
            .with_tls(tls)
            .with_application_name(APPLICATION_NAME)
            .with_options(STREAM_SESSION)
            .with_status_interval(Duration::from_millis(250))
            .with_wakeup_interval(Duration::from_secs(1))
            // It counts rows, and one row can be megabytes.
            .with_buffer_size(16)
    }

    /// sqlx also looks in the environment and `.pgpass`, and shows what it found only through its URL.
    fn password(&self) -> String {
        let url = self.options.to_url_lossy();
        let password = percent_decode_str(url.password().unwrap_or_default()).decode_utf8_lossy();
        stringprep::saslprep(&password).unwrap_or(password.clone()).into_owned()
    }

    fn file(&self, parameter: &str) -> Option<PathBuf> {
        let url = self.options.to_url_lossy();
        let (_, value) = url.query_pairs().find(|(name, _)| name == parameter)?;
        value.strip_prefix("file: ").map(PathBuf::from)
    }
}
