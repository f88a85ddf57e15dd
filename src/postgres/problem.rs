//! What can stand in the way of following a database, each with its cure.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("postgres.url is not valid: {0}")]
    BadUrl(String),
    #[error("cannot reach Postgres: {0}")]
    Unreachable(String),
    #[error("cannot log in to Postgres: {0}")]
    Login(String),
    #[error("Postgres did not answer in time")]
    Timeout,
    #[error("Postgres refused: {message}")]
    Refused { code: String, message: String },
    #[error(
        "a connection pooler is in the way ({0}). seawall needs a direct connection: \
         point postgres.url at Postgres itself, usually on port 5432"
    )]
    Pooler(String),
    #[error("Postgres {0} is too old: seawall needs 14 or newer")]
    TooOld(i32),
    #[error(
        "postgres.url points at a standby. Point it at the primary, and list standbys in postgres.replicas"
    )]
    Standby,
    #[error(
        "wal_level is {0}, which carries no row changes. \
         Run: ALTER SYSTEM SET wal_level = logical; and restart Postgres"
    )]
    WalLevel(String),
    #[error("role {0} may not stream changes. Run as a superuser: ALTER ROLE {0} REPLICATION;")]
    NoReplicationRight(String),
    #[error(
        "synchronous_standby_names is '{0}', so seawall would become a synchronous standby and commits would \
         wait for it. List the real standbys in that setting, by their application_name in pg_stat_replication"
    )]
    WouldBeSynchronous(String),
    #[error(
        "{setting} is {limit} with {used} in use, and seawall never takes the last one. \
         Run: ALTER SYSTEM SET {setting} = {}; and restart Postgres", used + 5
    )]
    NoRoom { setting: &'static str, limit: i64, used: i64 },
    #[error(
        "publication {name} does not exist, and this role may not create it. \
         Run as the tables' owner: CREATE PUBLICATION {name}{clauses};"
    )]
    CannotCreatePublication { name: String, clauses: String },
    #[error(
        "publication {0} leaves some changes out. Run: ALTER PUBLICATION {0} SET \
         (publish = 'insert, update, delete, truncate', publish_via_partition_root = false);"
    )]
    PartialPublication(String),
    #[error(
        "publication {publication} leaves some changes out, and must, because {table} has no replica identity. \
         Give seawall another `name`, for a publication of its own"
    )]
    UnfitPublication { publication: String, table: String },
    #[error(
        "{table} is in publication {publication} with no usable replica identity, so the application's UPDATE and \
         DELETE fail. Give it a primary key, or run as the publication's owner: \
         ALTER PUBLICATION {publication} DROP TABLE ONLY {table};"
    )]
    Harmed { table: String, publication: String },
    #[error(
        "{0} has lost its replica identity and is locked by another session, so seawall publishes nothing until it \
         can take that table out"
    )]
    Suspended(String),
    #[error("`seawall pause` is running")]
    Paused,
    #[error("waiting for pg_restore to end, since it may be about to make the publication")]
    Restoring,
    #[error("the name could mean {0}. Give its schema, or mend this: {1}")]
    Ambiguous(String, Box<Problem>),
    #[error("a guard must see the key of every row of {table}, and {cure}")]
    Hidden { table: String, cure: String },
    #[error("table {table} does not exist{}. Mend depends_on, or give its schema", suggest(nearest))]
    UnknownTable { table: String, nearest: Option<String> },
    #[error("{table} has no column \"{column}\"{}. Mend depends_on", suggest(nearest))]
    UnknownColumn { table: String, column: String, nearest: Option<String> },
    #[error(
        "{0} has no primary key or replica identity, so publishing it would make the application's UPDATE \
         and DELETE fail. Add a primary key, or run: ALTER TABLE {0} REPLICA IDENTITY FULL;"
    )]
    NoIdentity(String),
    #[error(
        "the replica identity of {0} includes a generated column, so publishing it would make the \
         application's UPDATE and DELETE fail. Give it a primary key of plain columns, and run: \
         ALTER TABLE {0} REPLICA IDENTITY DEFAULT;"
    )]
    GeneratedIdentity(String),
    #[error(
        "{0} is unlogged, so its changes are not in the WAL. This locks it while it is rewritten. Run: ALTER TABLE {0} SET LOGGED;"
    )]
    Unlogged(String),
    #[error(
        "{table} is a {kind}, whose changes Postgres does not publish. \
         Leave it out of depends_on, and set the route's ttl to how stale it may get"
    )]
    Unpublishable { table: String, kind: &'static str },
    #[error(
        "{table} is not in publication {publication}, and this role may not add it. \
         Run as the owner of both: ALTER PUBLICATION {publication} ADD TABLE ONLY {table};"
    )]
    NotPublished { table: String, publication: String },
    #[error(
        "publication {publication} has a row filter or column list on {table}. Run: \
         ALTER PUBLICATION {publication} DROP TABLE ONLY {table}; ALTER PUBLICATION {publication} ADD TABLE ONLY {table};"
    )]
    Filtered { table: String, publication: String },
    #[error("{0} is locked by another session; seawall will publish it once it is free")]
    Locked(String),
    #[error("postgres.replicas[{0}]: {1}")]
    Replica(usize, Box<Problem>),
    #[error(
        "postgres.replicas[{0}] has been promoted, and postgres.url leads to another server. \
         Point postgres.url at the new primary, or take that standby off the list"
    )]
    Promoted(usize),
    #[error("a standby in postgres.replicas is paused or far behind; pg_stat_replication shows which")]
    ReplicaBehind,
    #[error(
        "standby {0:?} is paused or far behind, so changes are invalidated again as it replays them. \
         If the origin never reads from it, add it to postgres.ignore_standbys"
    )]
    StandbyBehind(String),
    #[error(
        "this role may not see how far the standbys have replayed, so each change is invalidated 8 more times over \
         a minute. Grant it pg_read_all_stats, or list those that the origin never reads in postgres.ignore_standbys"
    )]
    StandbysUnseen,
    #[error("waiting for a transaction that was already open to end; pg_stat_activity shows which")]
    OpenTransaction,
    #[error(
        "waiting for cache.second_delete, so that any replica has what was committed before the feed began"
    )]
    Settling,
    #[error("another instance holds the replication slot")]
    SlotTaken,
    #[error("the feed fell too far behind ({0}), and starts afresh so that Postgres can let the WAL go")]
    Behind(String),
    #[error("the change stream cannot go on from where it is ({0}), and starts afresh")]
    Impassable(String),
    #[error("the change stream broke: {0}")]
    Stream(String),
}

fn suggest(nearest: &Option<String>) -> String {
    nearest.as_ref().map_or_default(|name| format!(" (the nearest is {name})"))
}

impl Problem {
    pub const NO_PRIVILEGE: &str = "42501";
    pub const DUPLICATE: &str = "42710";
    pub const IN_USE: &str = "55006";
    pub const LOCK_TIMEOUT: &str = "55P03";
    /// By `statement_timeout` or an operator.
    pub const CANCELLED: &str = "57014";

    pub(super) const PROTOCOL_VIOLATION: &str = "08P01";
    /// By `pg_hba.conf`, mostly.
    pub(super) const NOT_ALLOWED: &str = "28000";
    /// The server is starting or stopping.
    pub(super) const NOT_NOW: &str = "57P03";

    // Codes of seawall's own, which carry a failure to connect through sqlx's pool.
    const UNREACHABLE: &str = "SW001";
    const LOGIN: &str = "SW002";
    const TIMEOUT: &str = "SW003";
    const POOLER: &str = "SW004";

    /// The SQLSTATE, if Postgres refused a statement.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Refused { code, .. } => Some(code),
            _ => None,
        }
    }

    /// Whether streaming from the same place again would meet the same end.
    pub fn rules_out_resuming(&self) -> bool {
        matches!(self, Self::Behind(_) | Self::Impassable(_))
    }

    /// For an error from the stream itself. Unless the connection was lost or ended by an operator, its cause is in
    /// the WAL or the slot: text that is not valid UTF-8, a row too big to send, a publication that did not exist yet.
    pub fn in_stream(self) -> Self {
        match self {
            Self::Refused { code, message } if !matches!(code.get(..2), Some("08" | "57")) => {
                Self::Impassable(message)
            }
            passing => passing,
        }
    }

    pub(super) fn refused(code: &str, message: &str) -> Self {
        match code {
            Self::UNREACHABLE => Self::Unreachable(message.into()),
            Self::LOGIN => Self::Login(message.into()),
            Self::TIMEOUT => Self::Timeout,
            // Poolers lose track of prepared statements.
            Self::POOLER | "42P05" | "26000" => Self::Pooler(message.into()),
            _ => Self::Refused { code: code.into(), message: message.into() },
        }
    }

    /// The code and message from which [`refused`](Self::refused) makes this failure to connect again.
    pub(super) fn as_refusal(&self) -> (&str, String) {
        match self {
            Self::Refused { code, message } => (code, message.clone()),
            Self::Unreachable(why) => (Self::UNREACHABLE, why.clone()),
            Self::Login(why) => (Self::LOGIN, why.clone()),
            Self::Pooler(why) => (Self::POOLER, why.clone()),
            Self::Timeout => (Self::TIMEOUT, self.to_string()),
            other => (Self::UNREACHABLE, other.to_string()),
        }
    }
}

impl From<sqlx::Error> for Problem {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(error) => Self::refused(&error.code().unwrap_or_default(), error.message()),
            sqlx::Error::Io(error) => Self::Unreachable(error.to_string()),
            other => Self::Unreachable(other.to_string()),
        }
    }
}

impl From<std::io::Error> for Problem {
    fn from(error: std::io::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}
